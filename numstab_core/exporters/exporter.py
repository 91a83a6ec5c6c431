"""What the analyses ask of a kind of file: to write a model in chosen formats, and to open what was written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from numstab_core.base.progress import Progress
from numstab_core.engine.evaluate import Evaluation, evaluate
from numstab_core.engine.executable import Executable, Execution, Traceable
from numstab_core.engine.precision import Precision
from numstab_core.engine.scorer import Scoring
from numstab_core.files.writers.carrying import Notes

Formats = TypeVar("Formats", contravariant=True)


class Exporter(Protocol[Formats]):
    """Writes one model as one kind of file: Python code, safetensors, compressed-tensors, GGUF or ONNX.

    Its `Formats` say what each part is written in. They are a Precision, except for stored tensors that have no model.
    """

    def write(self, formats: Formats, destination: Path, progress: Progress) -> Notes:
        """Write the file or folder, and return notes on what stayed behind. Raises NumstabError if it cannot."""


class RunnableExporter(Exporter[Precision], Protocol):
    """An exporter whose file can be run, so that a verdict can be about the very thing that the user gets."""

    def open(self, precision: Precision, destination: Path) -> Executable:
        """Load what `write` has written, as its user will. Raises NumstabError if that fails."""


@dataclass(frozen=True)
class WrittenModel:
    """A written file as an Executable, which stands for the original model under a Precision."""

    run_batches: Callable[[Sequence[Any]], Iterator[Execution]]
    precision: Precision
    traceable: Traceable  # the original, on which the judge looks at the range of each op

    def run(self, batches: Sequence[Any]) -> Iterator[Execution]:
        return self.run_batches(batches)


def evaluate_written(
    exporter: RunnableExporter,
    precision: Precision,
    destination: Path,
    reference: Executable,
    task: Scoring,
    batches: Sequence[Any],
    progress: Progress,
) -> Evaluation:
    """Open a written file, and evaluate it against the model that it was made from."""

    def report(evaluations: list[Evaluation]) -> None:
        progress(len(evaluations[0].results) / len(batches), "Running what was written")

    progress(0, "Loading what was written")
    (evaluation,) = evaluate(reference, [exporter.open(precision, destination)], task, batches, after_batch=report)
    return evaluation
