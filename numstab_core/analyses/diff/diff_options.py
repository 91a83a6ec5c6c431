"""Checks the options of a diff. Nothing here loads torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from numstab_core.backends.llama_cpp.library import LLAMA_CPP, required_library
from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import MODEL_FORMATS, Format, parse_format
from numstab_core.results.verdicts import Thresholds

# The execution modes in which a model can be compared with itself, and what the candidate is then called.
SELF_COMPARISONS = {
    "attention": "with sdpa, not eager attention",
    "batched": "padded in a batch",
    "cached": "decoding with a cache",
}


@dataclass(frozen=True)
class DiffOptions:
    """How each candidate is run and judged."""

    format: Format | None
    renames: Mapping[str, str]
    thresholds: Thresholds
    runtime: str | None = None
    itself: str | None = None  # one of SELF_COMPARISONS, in place of a candidate
    device: str | None = None


def _canonical_name(format: str) -> str:
    try:
        return parse_format(format).name
    except NumstabError:
        return format


def check_diff_options(
    has_candidate: bool, itself: str | None, format: str | None, runtime: str | None = None
) -> Format | None:
    """Check a diff's options before anything is loaded, and return the format to run the candidate in, if any."""
    if itself not in (None, *SELF_COMPARISONS):
        raise NumstabError(f"itself must be one of {', '.join(SELF_COMPARISONS)}, not {itself!r}.")
    if runtime:
        if runtime != LLAMA_CPP:
            raise NumstabError(f"runtime must be {LLAMA_CPP}, not {runtime!r}.")
        if format or not has_candidate:
            raise NumstabError(f"{LLAMA_CPP} runs a GGUF file in its own types. Give such a candidate, and no format.")
        required_library()
    if has_candidate and itself:
        raise NumstabError("Give either a candidate, or a way to run the model against itself, not both.")
    if not (has_candidate or itself or format):
        raise NumstabError(
            f"Give a candidate, a format, or a way to run the model against itself: {', '.join(SELF_COMPARISONS)}."
        )
    if format and _canonical_name(format) not in ("fp32", *MODEL_FORMATS):
        raise NumstabError(f"A candidate runs in fp32, fp16 or bf16, not {format}. `numstab trace` takes fewer bits.")
    return parse_format(format) if format else None
