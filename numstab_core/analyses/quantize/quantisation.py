"""What `quantize` gives."""

from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

from numstab_core.base.phrases import size_text
from numstab_core.exporters.onnx.writable_formats import time_sentence
from numstab_core.results.checks import Check, CheckStatus
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.outputs.output_error import error_text
from numstab_core.results.showing import lines
from numstab_core.results.showing.export import strict_json

_NEARLY_ALL = 0.99  # of the weights


@dataclass(frozen=True, repr=False)
class Quantisation:
    """A folder, a GGUF file or an ONNX file that was written, loaded again, and measured."""

    destination: str
    bytes: int  # of its files of weights
    bits: float  # for each weight of the layers that could be quantised, scales included
    formats: dict[str, str]  # by module or node
    held_out: OutputFigures  # on inputs that neither scoring nor rounding saw
    met: bool  # the budget
    verdict: str  # of that output, by the rules of a trace
    estimate: float  # before anything was written: the KL, or without logits, the error's energy over the output's
    notes: tuple[str, ...]
    checks: tuple[Check, ...] = ()  # that the verdict rests on
    stored_bytes: int = 0  # of the model as it was
    overall_bits: float = 0.0  # for each of the model's weights, quantised or not
    quantised_share: float = 0.0  # of those weights
    runtime: str = "transformers"  # in which it was measured
    made_up: bool = False  # whether the inputs were
    time: float | None = None  # of an ONNX file, as a share of the original's in fp32
    fp32_nodes: tuple[str, ...] = ()  # of an ONNX file: those that were left out, as other tools' `nodes_to_exclude`

    @property
    def cause(self) -> str:
        """Why it is not safe. It is empty if no check has failed."""
        failures = (check.text for check in self.checks if check.status == CheckStatus.FAILED)
        return self.held_out.shortfall or " ".join(failures)

    def to_json(self) -> str:
        return strict_json(asdict(self))

    def text(self, verbose: bool = False) -> str:
        """What was written and measured, as the command prints it. `verbose` adds the notes and each check."""
        text = [f"Wrote {Path(self.destination).name}, and {how_it_ran(self.runtime)}. {headline(self)}"]
        if self.cause:
            text.append(f"Cause: {self.cause}")
        text += lines.table_lines([("format", "layers"), *Counter(self.formats.values()).most_common()])
        text += lines.fp32_node_lines(self.fp32_nodes)
        if verbose:
            return lines.as_text([*text, *lines.checks_in_full(self.checks), *self.notes])
        return lines.as_text([*text, *lines.checks_in_brief(self.checks)])

    def __repr__(self) -> str:
        return self.text()


def how_it_ran(runtime: str) -> str:
    """What was done to measure a written model, as the second half of a sentence."""
    if runtime == "torch":
        return "read it back into torch, since llama.cpp was not found"
    return f"ran it in {runtime}"


def size_sentence(result: Quantisation) -> str:
    """The size of the whole first, since a few quantised layers say little about it."""
    size = f"It takes {size_text(result.bytes)}"
    if not result.overall_bits:  # it was kept by a release that did not count them
        return f"{size}, at {result.bits:.2f} bits per quantised weight."
    sentence = f"{size}, from {size_text(result.stored_bytes)}, which is {result.overall_bits:.2f} bits per weight."
    if result.quantised_share < _NEARLY_ALL:
        sentence += f" {result.quantised_share:.0%} of the weights are quantised."
        sentence += f" All that can be quantised averages {result.bits:.2f} bits."
    return sentence


def headline(result: Quantisation) -> str:
    missed = "" if result.met else " It misses its budget."
    inputs = "made-up inputs" if result.made_up else "held-out inputs"
    figures = f"On {inputs} it has {error_text(result.held_out, with_top1=True)}. It is {result.verdict}."
    time = f" {time_sentence(result.time)}" if result.time else ""
    return f"{size_sentence(result)} {figures}{time}{missed}"
