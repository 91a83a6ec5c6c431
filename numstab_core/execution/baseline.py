"""Joins running and comparing: each candidate is run by a `Runner`, then scored against the one reference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from numstab_core.base.progress import Progress
from numstab_core.execution.precision import Precision
from numstab_core.execution.records import OpRecord
from numstab_core.execution.runner import Cost, Execution, Outputs, Raised, Reference, Runner
from numstab_core.results.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Status

AnyRunner = TypeVar("AnyRunner", bound=Runner)
ItsRunner = TypeVar("ItsRunner", bound=Runner, covariant=True)


class Scorer(Protocol):
    """Holds the reference's output. A task makes it."""

    finite: bool  # whether that output is
    tokens: int | None  # how many rows of logits it has, if it has any

    @property
    def scores_by_sqnr(self) -> bool:
        """Whether there are outputs that are not logits."""

    @property
    def extent(self) -> str:
        """How much is scored, such as "34 tokens"."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    def probe(self, outputs: Outputs) -> list[tuple[Any, Any]]:
        """Random gradients for the outputs, scaled so that the mean of (gradient . error)**2 is the error's harm."""

    def score(self, outputs: Outputs) -> Outcome: ...

    def unscored(self, status: Status) -> Outcome: ...


class Scoring(Protocol):
    """What the engine needs of a task."""

    def scorer(self, outputs: Outputs, batches: Sequence[Any]) -> Scorer: ...


@dataclass(frozen=True)
class Trial:
    """One candidate, run and scored. It keeps no outputs."""

    precision: Precision
    outcome: Outcome
    raised: Raised | None
    ops: list[OpRecord]
    infinite_tensors: tuple[str, ...]
    cost: Cost | None
    differentiable: bool

    def peak(self, op: OpRecord) -> float:
        """Of the op's values that reach the output."""
        if self.differentiable and not op.sensitive and (op.counterpart or op.inputs):
            return 0.0
        return math.inf if op.own.broken else op.own.peak


@dataclass(frozen=True)
class Baseline(Generic[ItsRunner]):
    """A runner whose reference has been run. A trace, a survey and a search try all their candidates on one."""

    runner: ItsRunner
    scorer: Scorer
    differentiable: bool
    first_non_finite: Site | None  # in the reference, if its output is not finite

    def run(self, precision: Precision) -> Trial:
        return self._scored(precision, self.runner.run(precision))

    def trace(self, precision: Precision, progress: Progress) -> Trial:
        return self._scored(precision, self.runner.trace(precision, progress))

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        return self._scored(precision, self.runner.round_only(precision, ops, clip)).outcome

    def _scored(self, precision: Precision, run: Execution) -> Trial:
        if not self.scorer.finite:
            outcome = self.scorer.unscored(Status.REFERENCE_NOT_FINITE)
        else:
            outcome = self.scorer.unscored(Status.RAISED) if run.raised else self.scorer.score(run.outputs)
        return Trial(precision, outcome, run.raised, run.ops, run.infinite_tensors, run.cost, self.differentiable)


def recorded_baseline(runner: AnyRunner, task: Scoring) -> Baseline[AnyRunner]:
    """For candidates that are traced."""
    return _baseline(
        runner, task, runner.record_reference(lambda found: task.scorer(found, runner.batches).probe(found))
    )


def plain_baseline(runner: AnyRunner, task: Scoring) -> Baseline[AnyRunner]:
    """For candidates that are only run, in far less memory."""
    return _baseline(runner, task, runner.run_reference())


def _baseline(runner: AnyRunner, task: Scoring, reference: Reference) -> Baseline[AnyRunner]:
    scorer = task.scorer(reference.outputs, runner.batches)
    return Baseline(runner, scorer, reference.differentiable, None if scorer.finite else reference.first_non_finite())
