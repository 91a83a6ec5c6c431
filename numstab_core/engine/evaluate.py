"""Runs a reference and its candidates on the same batches, and scores each candidate against the reference."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from numstab_core.engine.batch_metrics import BatchMetrics, check_scorable, pool_batches
from numstab_core.engine.executable import Cost, Executable, Execution, Generated, Generating, Raised
from numstab_core.engine.judging.reach import WeightUse
from numstab_core.engine.precision import Precision
from numstab_core.engine.scorer import Scorer, Scoring, score_execution
from numstab_core.results.outputs.outcome import Outcome, SampleCount
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped


class Aligned(NamedTuple):
    """The outputs of two different models for one batch, under the same names."""

    reference: Any
    candidate: Any
    missing: Collection[str] = ()  # the names of the outputs that only the reference gives


Align = Callable[[Any, Any], Aligned]  # takes the reference's output and the candidate's


@dataclass(frozen=True)
class BatchResult:
    """What is kept of a candidate's run on one batch. It is small, so there can be thousands."""

    metrics: BatchMetrics
    raised: Raised | None
    peaks: dict[Site, float]
    cost: Cost | None
    missing_outputs: Collection[str] = ()
    unmeasured: tuple[Skipped, ...] = ()
    is_finite_throughout: bool = False


class ScoredBatch(NamedTuple):
    """One candidate's run of one batch, as it is merged into its Evaluation."""

    result: BatchResult
    weight_use: WeightUse | None


class Workers(Protocol):
    """Other processes that have opened the same reference and candidates."""

    def scored_batches(self, candidates: Sequence[Precision], batches: Sequence[Any]) -> Iterator[list[ScoredBatch]]:
        """What the function of this name gives there, for the candidates that have these precisions."""


@dataclass(frozen=True)
class Generation:
    """The text or pictures that each side generated for the first batches, or the exception that stopped it."""

    reference: list[Generated] | Raised
    candidate: list[Generated] | Raised

    def part(self, batches: slice) -> "Generation":
        reference, candidate = (
            side if isinstance(side, Raised) else side[batches] for side in (self.reference, self.candidate)
        )
        return Generation(reference, candidate)


@dataclass
class Evaluation:
    """One candidate's scores against the reference, batch by batch. `evaluate` makes it, and `judge` reads it."""

    reference: Executable
    candidate: Executable
    task: Scoring
    batches: Sequence[Any]
    align: Align | None = None
    results: list[BatchResult] = field(default_factory=list)  # for the batches that have been run so far
    generation: Generation | None = None
    weight_use: WeightUse | None = None  # the candidate's, over all the batches

    @property
    def batch_metrics(self) -> list[BatchMetrics]:
        return [result.metrics for result in self.results]

    def outcome(self) -> Outcome:
        """The scores of all batches pooled, with the task's own metrics."""
        outcome = self.task.outcome(self.batch_metrics)
        if self.generation is None or not outcome.scored:
            return outcome
        reference, candidate = self.generation.reference, self.generation.candidate
        if isinstance(reference, Raised) or isinstance(candidate, Raised) or not reference:
            return outcome
        return replace(outcome, metrics=outcome.metrics | self.task.generation_metrics(reference, candidate))

    def part(self, batches: slice) -> "Evaluation":
        """The evaluation of only some batches, such as those that a search has not seen."""
        generation = self.generation.part(batches) if self.generation else None
        return replace(self, batches=self.batches[batches], results=self.results[batches], generation=generation)

    def harms(self) -> list[float]:
        """The harm of each batch by itself."""
        return [pool_batches([metrics]).harm for metrics in self.batch_metrics]

    def first_raised(self) -> Raised | None:
        return next((result.raised for result in self.results if result.raised), None)

    def total_cost(self) -> Cost | None:
        costs = [result.cost for result in self.results if result.cost]
        return sum(costs[1:], costs[0]) if costs else None

    def highest_peaks(self) -> dict[Site, float]:
        """Each op's largest value on any batch."""
        return merge_peaks(result.peaks for result in self.results)


def merge_peaks(by_batch: Iterable[Mapping[Site, float]]) -> dict[Site, float]:
    """Each op's largest peak over several batches."""
    highest: dict[Site, float] = {}
    for peaks in by_batch:
        highest |= {site: peak for site, peak in peaks.items() if peak > highest.get(site, 0.0)}
    return highest


def evaluate(
    reference: Executable,
    candidates: Sequence[Executable],
    task: Scoring,
    batches: Sequence[Any],
    *,
    after_batch: Callable[[list[Evaluation]], None] = lambda evaluations: None,
    align: Align | None = None,
    generate: bool = True,
    workers: Workers | None = None,
) -> list[Evaluation]:
    """Score each candidate against the reference. Every verdict on a running model starts here.

    The reference runs once for all candidates, and no output outlives its batch. `after_batch` sees the evaluations
    as they grow. `align` is for a candidate that is another model, with outputs of its own. A search, which only
    wants a figure, can save time by turning `generate` off. With `workers`, the batches run there, and only the text
    or pictures are generated here.
    """
    evaluations = [Evaluation(reference, candidate, task, batches, align) for candidate in candidates]
    if workers:
        scored = workers.scored_batches([candidate.precision for candidate in candidates], batches)
    else:
        scored = scored_batches(reference, candidates, task, batches, align)
    for by_candidate in scored:
        for evaluation, (result, weight_use) in zip(evaluations, by_candidate, strict=True):
            evaluation.results.append(result)
            if weight_use:
                evaluation.weight_use = weight_use.together_with(evaluation.weight_use or weight_use)
        after_batch(evaluations)
    for evaluation in evaluations:
        check_scorable(sum((metrics.extent for metrics in evaluation.batch_metrics), SampleCount()))
    if generate:
        _add_generations(reference, evaluations, task, batches[: task.generated_batches])
    return evaluations


def evaluate_while_tracing(
    reference: Executable, candidates: Sequence[Executable], task: Scoring, batches: Sequence[Any]
) -> list[Evaluation]:
    """Like `evaluate`, for batches so few that the judge will trace them all against this same reference.

    The evaluations have no results until the judge takes them from its trace, which saves running both sides twice.
    """
    evaluations = [Evaluation(reference, candidate, task, batches) for candidate in candidates]
    _add_generations(reference, evaluations, task, batches[: task.generated_batches])
    return evaluations


def measure(reference: Executable, candidate: Executable, task: Scoring, batches: Sequence[Any]) -> Outcome:
    """One candidate's figures, for a step of a search or an experiment. They are not a verdict."""
    (evaluation,) = evaluate(reference, [candidate], task, batches, generate=False)
    return evaluation.outcome()


def scored_batches(
    reference: Executable,
    candidates: Sequence[Executable],
    task: Scoring,
    batches: Sequence[Any],
    align: Align | None,
) -> Iterator[list[ScoredBatch]]:
    """Run the candidates on each batch in turn, and score them against the reference's run of it."""
    candidate_runs = [candidate.run(batches) for candidate in candidates]
    for batch, expected in zip(batches, reference.run(batches), strict=True):
        scorer = task.scorer(expected.outputs, [batch])
        yield [_score_batch(task, align, batch, expected, scorer, next(run)) for run in candidate_runs]


def _score_batch(
    task: Scoring, align: Align | None, batch: Any, expected: Execution, scorer: Scorer, execution: Execution
) -> ScoredBatch:
    missing: Collection[str] = ()
    if align and not execution.raised:
        reference_output, candidate_output, missing = align(expected.outputs[0], execution.outputs[0])
        scorer = task.scorer([reference_output], [batch])
        execution = replace(execution, outputs=[candidate_output])
    (metrics,) = score_execution(scorer, execution)
    result = BatchResult(
        metrics,
        execution.raised,
        execution.peaks,
        execution.cost,
        missing,
        execution.unmeasured,
        execution.is_finite_throughout,
    )
    return ScoredBatch(result, execution.weight_use)


def _add_generations(
    reference: Executable, evaluations: Sequence[Evaluation], task: Scoring, batches: Sequence[Any]
) -> None:
    """Have the reference generate once, and then each candidate that can."""
    can_generate = any(isinstance(evaluation.candidate, Generating) for evaluation in evaluations)
    if not (batches and can_generate and isinstance(reference, Generating)):
        return
    expected = reference.generate(batches, task.generate)
    if expected is None:
        return
    for evaluation in evaluations:
        if isinstance(expected, Raised):
            evaluation.generation = Generation(expected, [])
        elif isinstance(evaluation.candidate, Generating):
            generated = evaluation.candidate.generate(batches, task.generate)
            evaluation.generation = None if generated is None else Generation(expected, generated)
