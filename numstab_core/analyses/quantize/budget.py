"""The limits that a quantised model must keep. Nothing here loads torch."""

import math
import re
from dataclasses import dataclass
from typing import Any

from numstab_core.analyses.quantize.quantize_options import FileKind, QuantizeSettings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.exporters.gguf.named_mixes import mix_name
from numstab_core.results.outputs.outcome import Outcome

_PREFIXES = "kmgt"  # of a unit of size


@dataclass(frozen=True)
class Budget:
    """The limit that a mix of formats must meet. At most one field is set, apart from `max_time`."""

    bits: float | None = None  # stored for each weight of the layers that are quantised, scales included
    size: int | None = None  # of the files of weights, in bytes
    max_kl: float | None = None
    like: str | None = None  # the size and the speed of llama-quantize's file of this name, such as Q4_K_M
    min_sqnr_db: float | None = None
    max_time: float | None = None  # of an ONNX graph, as a share of its time in fp32

    @property
    def max_error(self) -> float | None:
        """The limit on `error_in`, if it is the error that is limited."""
        return 10 ** (-self.min_sqnr_db / 10) if self.min_sqnr_db else self.max_kl

    def error_in(self, outcome: Outcome) -> float:
        """A measured error in this budget's terms: the KL, or the error's energy over the output's."""
        if not outcome.scored:
            return math.inf
        return 10 ** (-outcome.sqnr_db / 10) if self.min_sqnr_db else outcome.kl or 0.0

    def __str__(self) -> str:
        limits = [
            f"{self.bits:g} bits per weight" if self.bits else "",
            f"the size of {self.like}" if self.like else "",
            size_text(self.size) if self.size and not self.like else "",
            f"a KL of {self.max_kl:g}" if self.max_kl else "",
            f"an SQNR of {self.min_sqnr_db:g} dB" if self.min_sqnr_db else "",
            f"{self.max_time:g} of fp32's time" if self.max_time else "",
        ]
        return " and ".join(filter(None, limits)) or "none"


def parse_budget(settings: QuantizeSettings, max_time: Any = None, **limits: Any) -> Budget:
    """Parse the user's budget, whose `limits` are named as Budget's fields.

    Raises NumstabError unless there is one. A single format needs none, and a time may stand alone or beside it.
    """
    given = {name: value for name, value in limits.items() if value is not None}
    if len(given) > 1:
        raise NumstabError(f"Give one budget, not {' and '.join(given)}.")
    if max_time is not None:
        if settings.file_kind is not FileKind.ONNX:
            raise NumstabError("max_time is for an ONNX graph, whose kernels numstab can time.")
        given["max_time"] = max_time
    if not given and len(settings.formats) > 1:
        raise NumstabError("A mix of formats needs a budget: give bits, size, max_kl or min_sqnr_db.")
    size = given.get("size")
    if isinstance(size, str) and mix_name(size):
        if settings.file_kind is not FileKind.GGUF:
            raise NumstabError(f"{size} is the size of a GGUF file. End the destination's name in .gguf.")
        return Budget(like=mix_name(size))
    if isinstance(size, str):
        given["size"] = _parse_size(size)
    for name, value in given.items():
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise NumstabError(f"{name} must be a number above 0, not {value!r}.")
    if size is not None:
        given["size"] = max(int(given["size"]), 1)
    return Budget(**given)


def _parse_size(text: str) -> float:
    """The bytes in a size such as 4GB or 3.5GiB."""
    match = re.fullmatch(r"(?P<number>\d*\.?\d+)\s*(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?", text.strip().lower())
    if not match:
        raise NumstabError(
            f"{text!r} is not a size. Give one such as 4GB, 350MB or 3.5GiB, or for GGUF a name such as Q4_K_M."
        )
    power = _PREFIXES.index(match["prefix"]) + 1 if match["prefix"] else 0
    return float(match["number"]) * math.pow(1024 if match["binary"] else 1000, power)
