"""What the engine asks of a task: to score a candidate's outputs against the reference's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numstab_core.engine.batch_metrics import BatchMetrics
from numstab_core.engine.executable import Execution, Generated, Outputs
from numstab_core.results.outputs.outcome import Metric, Outcome, SampleCount
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.vocabulary import Status


@dataclass(frozen=True)
class InputAxis:
    """A way in which one batch could be larger: a text's length, or a picture's sides."""

    size: int
    unit: str  # such as "tokens"
    limit: int | None  # the model's own, if it declares one
    dimensions: int  # how many of the tensor's axes grow together
    resized: Callable[[int], Any]  # gives the batch cut to a size, or repeated up to it
    smallest: int = 0  # to which it can be cut, as a text cannot be into the tokens of its picture


class Scorer(Protocol):
    """Holds the reference's outputs for some batches, and scores other outputs against them."""

    @property
    def finite(self) -> bool:
        """Whether the reference's outputs are finite."""

    @property
    def extent(self) -> SampleCount:
        """How much of them is scored."""

    def probe(self, outputs: Outputs) -> list[tuple[Any, Any]]:
        """Random gradients for the outputs, scaled so that the mean of (gradient . error)**2 is the error's harm."""

    def score(self, outputs: Outputs, for_metrics: bool) -> list[BatchMetrics]:
        """Score each batch. Without `for_metrics`, only what the harm needs is computed."""

    def unscored(self, status: Status) -> list[BatchMetrics]:
        """An entry for each batch that says why it has no score."""


class Scoring(Protocol):
    """The part of a task that the engine uses. models/tasks/task.py has the tasks."""

    @property
    def generated_batches(self) -> int | None:
        """For how many batches both sides generate. None means all."""

    def size_of(self, batch: Any) -> int:
        """About how many tokens, patches or frames a batch has."""

    def part_of(self, batch: Any) -> str:
        """The part of the model that a batch runs, where no batch runs them all, as in a pipeline. Else it is empty."""

    def largest_of(self, batches: Sequence[Any]) -> Any:
        """The batch with the largest examples."""

    def size_text(self, batch: Any) -> str:
        """The size of a batch's examples, in words that follow "has"."""

    def axes_of(self, batch: Any) -> Sequence[InputAxis]:
        """The ways in which a batch may be able to grow."""

    def scorer(self, outputs: Outputs, batches: Sequence[Any]) -> Scorer:
        """A scorer for these outputs of the reference."""

    def outcome(self, batch_metrics: Sequence[BatchMetrics]) -> Outcome:
        """Pool the batches' scores, and add the task's own metrics."""

    def generate(self, model: Any, batch: Any) -> Generated: ...

    def generation_metrics(self, reference: list[Generated], candidate: list[Generated]) -> dict[str, Metric]: ...

    def focused_on(self, part: OutputSlice, batch: Any) -> "Scoring":
        """The same task with this slice's error added to the harm, so that blame and searches look there."""

    def for_any_model(self) -> "Scoring":
        """A task that assumes nothing of the outputs, for a model that may name or shape them in its own way."""


def score_execution(scorer: Scorer, execution: Execution, for_metrics: bool = True) -> list[BatchMetrics]:
    """Score each batch of a run, or say why that cannot be done."""
    if not scorer.finite:
        return scorer.unscored(Status.REFERENCE_NOT_FINITE)
    if execution.raised:
        return scorer.unscored(Status.RAISED)
    return scorer.score(execution.outputs, for_metrics)
