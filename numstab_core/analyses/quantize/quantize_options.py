"""What a quantisation is asked for: the formats to choose from, and the kind of file. Nothing here loads torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from numstab_core.analyses.defaults import ROUNDINGS, USUAL_FORMATS, USUAL_GGUF_FORMATS, USUAL_ONNX_FORMATS
from numstab_core.base.errors import NumstabError
from numstab_core.engine.quantising.schemes import Scheme, activations_name, parse_scheme
from numstab_core.exporters.compressed_tensors.writable_formats import is_writable, needs_bf16
from numstab_core.exporters.onnx.writable_formats import check_scheme
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.files.writers.destination import is_gguf
from numstab_core.numerics.formats import FP32, MODEL_FORMATS
from numstab_core.numerics.scaled.targets import GGML_FORMATS, ScaledFormat, parse_target
from numstab_core.results.vocabulary import Word
from numstab_core.tensors.converting.format_patterns import KEEP

# What forms offer: each kind that can be written, in the sizes that runtimes have kernels for.
OFFERED_WEIGHT_FORMATS = (
    *("int4:group128", "int4:group64", "int4:group32", "int4:group128:asym", "int4:group64:asym", "int4:group32:asym"),
    *("mxfp4:near", "nvfp4", "fp8_e4m3:channel", "int8:channel", "int8:group128", KEEP),
)


class FileKind(Word):
    """What a quantised model is written as."""

    FOLDER = "folder"
    GGUF = "gguf"
    ONNX = "onnx"

    @staticmethod
    def of(destination: Path) -> "FileKind":
        if is_graph(destination):
            return FileKind.ONNX
        return FileKind.GGUF if is_gguf(destination) else FileKind.FOLDER

    @property
    def suffix(self) -> str:
        return "" if self is FileKind.FOLDER else f".{self}"


_USUAL_FORMATS = {FileKind.FOLDER: USUAL_FORMATS, FileKind.GGUF: USUAL_GGUF_FORMATS, FileKind.ONNX: USUAL_ONNX_FORMATS}


@dataclass(frozen=True)
class QuantizeSettings:
    """How `quantize` may quantise a model: everything that the layers' scores depend on."""

    formats: tuple[str, ...] = USUAL_FORMATS  # or schemes' names. With KEEP among them, a layer may stay as it is.
    activations: str | None = None
    rounding: str = ROUNDINGS[0]
    keep: tuple[str, ...] = ()  # patterns for the layers that must stay as they are
    file_kind: FileKind = FileKind.FOLDER

    @property
    def schemes(self) -> dict[str, Scheme]:
        """The formats of the weights and the activations that each name in `formats` stands for."""
        return {name: _scheme(name, self.activations) for name in self.formats if name != KEEP}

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
    file_kind: FileKind = FileKind.FOLDER,
) -> QuantizeSettings:
    """Parse the user's options. Raises NumstabError unless each format can be written in such a file."""
    if formats is None:
        formats = _USUAL_FORMATS[file_kind]
    if rounding not in ROUNDINGS:
        raise NumstabError(f"rounding must be {' or '.join(ROUNDINGS)}, not {rounding!r}.")
    words = formats.replace(",", " ").split() if isinstance(formats, str) else map(str, formats or ())
    names = tuple(dict.fromkeys(map(_format_name, words)))
    settings = QuantizeSettings(
        formats=names, activations=activations, rounding=rounding, keep=keep, file_kind=file_kind
    )
    if not settings.schemes:
        example = "Q4_K" if file_kind is FileKind.GGUF else "int4:group64"
        raise NumstabError(f"Give at least one format of 8 bits or fewer, such as {example}.")
    if file_kind is FileKind.GGUF:
        _check_for_gguf(settings)
    elif file_kind is FileKind.ONNX:
        for scheme in settings.schemes.values():
            check_scheme(scheme)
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
