"""The result of `convert`."""

from dataclasses import dataclass

from numstab_core.results.checks import Check


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, whichever kind of file that was."""

    destination: str
    bytes_before: int  # of the floating-point tensors and their scales, as a scan counts them
    bytes_after: int
    formats: dict[str, str]  # the format that each of those tensors was written in, by its name
    overflowed: tuple[str, ...]  # the tensors that were kept wide or saturated
    notes: tuple[str, ...]
    fp32_nodes: tuple[str, ...] = ()  # of an ONNX graph: those that were kept wide
    verdict: str | None = None  # of a written graph, which was run against the original
    checks: tuple[Check, ...] = ()  # that this verdict rests on
