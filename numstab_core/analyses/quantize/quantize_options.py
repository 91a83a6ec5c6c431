"""What a quantisation is asked for: the formats to choose from, and a budget. Nothing here loads torch."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from numstab_core.analyses.defaults import ROUNDINGS, USUAL_FORMATS, USUAL_GGUF_FORMATS
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.engine.schemes import Scheme, activations_name, parse_scheme
from numstab_core.exporters.compressed_tensors.writable_formats import is_writable, needs_bf16
from numstab_core.exporters.gguf.named_mixes import mix_name
from numstab_core.numerics.formats import FP32, MODEL_FORMATS
from numstab_core.numerics.scaled.targets import GGML_FORMATS, ScaledFormat, parse_target
from numstab_core.tensors.converting.format_patterns import KEEP

# What forms offer: each kind that can be written, in the sizes that runtimes have kernels for.
OFFERED_WEIGHT_FORMATS = (
    *("int4:group128", "int4:group64", "int4:group32", "int4:group128:asym", "int4:group64:asym", "int4:group32:asym"),
    *("mxfp4:near", "nvfp4", "fp8_e4m3:channel", "int8:channel", "int8:group128", KEEP),
)
_BYTES_PER_UNIT = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}


@dataclass(frozen=True)
class QuantizeSettings:
    """How `quantize` may quantise a model: everything that the layers' scores depend on."""

    formats: tuple[str, ...] = USUAL_FORMATS  # or schemes' names. With KEEP among them, a layer may stay as it is.
    activations: str | None = None
    rounding: str = ROUNDINGS[0]
    keep: tuple[str, ...] = ()  # patterns for the layers that must stay as they are

    @property
    def schemes(self) -> dict[str, Scheme]:
        """The formats of the weights and the activations that each name in `formats` stands for."""
        return {name: _scheme(name, self.activations) for name in self.formats if name != KEEP}

    @property
    def is_for_gguf(self) -> bool:
        return any(name in GGML_FORMATS for name in self.formats)

    @property
    def needs_bf16(self) -> bool:
        return any(needs_bf16(scheme.weights) for scheme in self.schemes.values())


def _scheme(name: str, activations: str | None) -> Scheme:
    """Parse a scheme. MXFP4 activations get the rule by which the library picks their scales at run time."""
    scheme = parse_scheme(name, activations)
    if isinstance(scheme.activations, ScaledFormat) and scheme.activations.name.startswith("mxfp4"):
        return replace(scheme, activations=parse_target("mxfp4:near"))
    return scheme


def _format_name(word: str) -> str:
    """The standard name of a format or a scheme. Any format of 16 bits or more means that a layer is kept."""
    if word.strip().lower() == KEEP:
        return KEEP
    name = parse_scheme(word).name
    return KEEP if name in (FP32.name, *MODEL_FORMATS) else name


def parse_quantize_settings(
    formats: str | Iterable[str] | None,
    activations: str | None,
    rounding: str,
    keep: tuple[str, ...],
    as_gguf: bool = False,
) -> QuantizeSettings:
    """Parse the user's options. Raises NumstabError unless each format can be written: `as_gguf`, or as a folder."""
    if formats is None:
        formats = USUAL_GGUF_FORMATS if as_gguf else USUAL_FORMATS
    if rounding not in ROUNDINGS:
        raise NumstabError(f"rounding must be {' or '.join(ROUNDINGS)}, not {rounding!r}.")
    words = formats.replace(",", " ").split() if isinstance(formats, str) else map(str, formats or ())
    names = tuple(dict.fromkeys(map(_format_name, words)))
    settings = QuantizeSettings(formats=names, activations=activations, rounding=rounding, keep=keep)
    if not settings.schemes:
        example = "Q4_K" if as_gguf else "int4:group64"
        raise NumstabError(f"Give at least one format of 8 bits or fewer, such as {example}.")
    if as_gguf:
        _check_for_gguf(settings)
    else:
        _check_for_a_folder(settings)
    return settings


def _check_for_gguf(settings: QuantizeSettings) -> None:
    for name in settings.schemes:
        if name not in GGML_FORMATS:
            raise NumstabError(f"A GGUF file cannot hold {name}. Choose from {', '.join(GGML_FORMATS)}.")
    if settings.activations:
        raise NumstabError("llama.cpp rounds activations in its own way, so a GGUF file takes no format for them.")


def _check_for_a_folder(settings: QuantizeSettings) -> None:
    for scheme in settings.schemes.values():
        if scheme.name in GGML_FORMATS:
            raise NumstabError(f"{scheme.name} is one of llama.cpp's formats. End the destination's name in .gguf.")
        if not is_writable(scheme.weights):
            raise NumstabError(
                f"No model can be loaded in {scheme.name}, though `trace` can show its harm. What can be written is "
                "int4, int8 and fp8_e4m3, each with a scale such as :channel or :group64, and nvfp4 and mxfp4."
            )
        if scheme.activations and not is_writable(scheme.activations):
            raise NumstabError(
                f"No model can be loaded with activations in {activations_name(scheme.activations)}. Give int4, int8 "
                "or fp8_e4m3 with :token, :tensor or :blockN, or nvfp4 or mxfp4."
            )


@dataclass(frozen=True)
class Budget:
    """The limit that a mix of formats must meet. At most one field is set."""

    bits: float | None = None  # stored for each weight of the layers that are quantised, scales included
    size: int | None = None  # of the files of weights, in bytes
    max_kl: float | None = None
    like: str | None = None  # the size and the speed of llama-quantize's file of this name, such as Q4_K_M

    def __str__(self) -> str:
        if self.bits is not None:
            return f"{self.bits:g} bits per weight"
        if self.like:
            return f"the size of {self.like}"
        if self.size is not None:
            return size_text(self.size)
        return f"a KL of {self.max_kl:g}" if self.max_kl else "none"


def parse_budget(bits: Any, size: Any, max_kl: Any, settings: QuantizeSettings) -> Budget:
    """Parse the user's budget. Raises NumstabError unless there is one, or none for a single format."""
    given = {name: value for name, value in (("bits", bits), ("size", size), ("max_kl", max_kl)) if value is not None}
    if len(given) > 1:
        raise NumstabError(f"Give one budget, not {' and '.join(given)}.")
    if not given and len(settings.formats) > 1:
        raise NumstabError("A mix of formats needs a budget: give bits, size or max_kl.")
    if isinstance(size, str) and mix_name(size):
        if not settings.is_for_gguf:
            raise NumstabError(f"{size} is the size of a GGUF file. End the destination's name in .gguf.")
        return Budget(like=mix_name(size))
    if isinstance(size, str):
        size = given["size"] = _parse_size(size)
    for name, value in given.items():
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise NumstabError(f"{name} must be a number above 0, not {value!r}.")
    return Budget(bits=bits, size=None if size is None else int(size), max_kl=max_kl)


def _parse_size(text: str) -> float:
    """The bytes in a size such as 4GB or 3.5GiB."""
    match = re.fullmatch(r"(?P<number>\d*\.?\d+)\s*(?P<unit>(?:[kmgt]i?)?)b?", text.strip().lower())
    if not match:
        raise NumstabError(
            f"{text!r} is not a size. Give one such as 4GB, 350MB or 3.5GiB, or for GGUF a name such as Q4_K_M."
        )
    return float(match["number"]) * _BYTES_PER_UNIT[match["unit"]]
