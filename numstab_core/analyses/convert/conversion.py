"""The result of `convert`."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from numstab_core.base.phrases import size_text
from numstab_core.results.checks import Check
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.showing import lines


@dataclass(frozen=True, repr=False)
class Conversion:
    """What `convert` wrote, whichever kind of file that was."""

    destination: str
    bytes_before: int  # of the floating-point tensors and their scales, as a scan counts them
    bytes_after: int
    formats: dict[str, str]  # the format that each of those tensors was written in, by its name
    overflowed: tuple[str, ...]  # the tensors that were kept wide or saturated
    notes: tuple[str, ...]
    fp32_nodes: tuple[str, ...] = ()  # of an ONNX graph: those that were kept wide
    verdict: str | None = None  # of a written graph, GGUF file or fix, which was run against the original
    checks: tuple[Check, ...] = ()  # that this verdict rests on
    output: OutputFigures | None = None  # of that run

    def text(self, verbose: bool = False) -> str:
        """What was written, and what stayed behind, as the command prints it. `verbose` adds what each check found."""
        sizes = f"{size_text(self.bytes_after)} of weights, from {size_text(self.bytes_before)}"
        text = [f"Wrote {Path(self.destination).name}: {sizes}."]
        text += lines.table_lines([("format", "tensors"), *Counter(self.formats.values()).most_common()])
        text += lines.fp32_node_lines(self.fp32_nodes)
        checks = lines.checks_in_full(self.checks) if verbose else lines.checks_in_brief(self.checks)
        return lines.as_text([*text, *self.notes, *checks])

    def __repr__(self) -> str:
        return self.text()
