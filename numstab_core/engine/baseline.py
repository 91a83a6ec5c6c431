"""Joins running and comparing: each candidate is run by a `Runner`, then scored against the one reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from numstab_core.base.progress import Progress
from numstab_core.engine import op_names
from numstab_core.engine.batch_metrics import BatchMetrics, check_scorable, pooled
from numstab_core.engine.executable import Execution, Outputs, Raised, Runner
from numstab_core.engine.op_records import OpRecord, by_site
from numstab_core.engine.precision import Precision
from numstab_core.results.origins import NonFiniteOrigin
from numstab_core.results.outcome import Outcome, SampleCount
from numstab_core.results.run import Skipped
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Status

_NEAR_THE_END_OF_FP32 = 2.0**120


class Scorer(Protocol):
    """Holds the reference's outputs for some batches. A task makes it."""

    @property
    def finite(self) -> bool:
        """Whether those outputs are."""

    @property
    def extent(self) -> SampleCount: ...

    def probe(self, outputs: Outputs) -> list[tuple[Any, Any]]:
        """Random gradients for the outputs, scaled so that the mean of (gradient . error)**2 is the error's harm."""

    def tally(self, outputs: Outputs, for_metrics: bool) -> list[BatchMetrics]:
        """One for each batch."""

    def unscored(self, status: Status) -> list[BatchMetrics]: ...


class Scoring(Protocol):
    """What the engine needs of a task."""

    def scorer(self, outputs: Outputs, batches: Sequence[Any]) -> Scorer: ...

    def outcome(self, tallies: Sequence[BatchMetrics]) -> Outcome:
        """With the task's own metrics."""


def tallies_of(scorer: Scorer, run: Execution, for_metrics: bool = True) -> list[BatchMetrics]:
    if not scorer.finite:
        return scorer.unscored(Status.REFERENCE_NOT_FINITE)
    return scorer.unscored(Status.RAISED) if run.raised else scorer.tally(run.outputs, for_metrics)


def overflows_on_both_sides(op: str, format: str, highest: float, infinite: int, mismatched: int) -> bool:
    """Whether an op overflows in the fp32 reference too, going by these columns of its row.

    The two runs can then agree on a finite output that is wrong, and only float64 can tell.
    """
    grows = op in op_names.GROWING or op == "pow" or highest > _NEAR_THE_END_OF_FP32
    return grows and infinite > mismatched and format != "fp16"  # which overflows alone


@dataclass(frozen=True)
class TracedRun:
    """One candidate, traced and scored. It keeps no outputs."""

    precision: Precision
    outcome: Outcome
    tallies: list[BatchMetrics]
    raised: Raised | None
    ops: list[OpRecord]
    unmeasured: tuple[Skipped, ...]
    infinite_tensors: tuple[str, ...]
    differentiable: bool
    higher_peaks: dict[OpRecord, float] = field(default_factory=dict)  # on batches that were not traced

    def peak(self, op: OpRecord) -> float:
        """Of the op's values that reach the output."""
        if self.differentiable and not op.sensitive and (op.counterpart or op.inputs):
            return 0.0
        return math.inf if op.own.broken else self.own_peak(op)

    def own_peak(self, op: OpRecord) -> float:
        return self.higher_peaks.get(op, op.own.peak)

    def overflow_in_reference(self) -> Site | None:
        for op in self.ops:
            infinite = op.values.positive_inf + op.values.negative_inf
            if overflows_on_both_sides(op.site.op, op.format.name, op.values.max, infinite, op.accumulated.mismatched):
                return op.site
        return None

    def counted_sites(self) -> dict[Site, OpRecord]:
        """Those whose largest value reaches the output, as a mask's does not, each with its highest execution."""
        highest = (max(ops, key=lambda op: op.values.peak) for ops in by_site(self.ops).values())
        finite = (op for op in highest if op.values.finite == math.prod(op.shape))
        return {op.site: op for op in finite if self.peak(op) >= 0.99 * op.values.peak > 0}

    def with_peaks(self, peaks: Mapping[Site, float]) -> "TracedRun":
        """`peaks` are the highest on any batch."""
        ops = self.counted_sites().items()
        return replace(self, higher_peaks={op: peaks[s] for s, op in ops if op.own.peak < peaks.get(s, 0) < math.inf})


@dataclass(frozen=True)
class Baseline:
    """A runner whose reference has been recorded. A trace, a survey and a search trace their candidates on one."""

    runner: Runner
    task: Scoring
    scorer: Scorer
    differentiable: bool
    first_non_finite: NonFiniteOrigin | None  # in the reference, if its output is not finite

    def trace(self, precision: Precision, progress: Progress) -> TracedRun:
        run = self.runner.trace(precision, progress)
        tallies = tallies_of(self.scorer, run)
        found = run.raised, run.ops, run.unmeasured, run.infinite_tensors
        return TracedRun(precision, self.task.outcome(tallies), tallies, *found, self.differentiable)

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        return pooled(tallies_of(self.scorer, self.runner.round_only(precision, ops, clip), for_metrics=False))

    def run(self, precision: Precision) -> Outcome:
        """Without tracing."""
        runs = list(self.runner.run(precision))
        joined = Execution([output for run in runs for output in run.outputs])
        return pooled(tallies_of(self.scorer, next((run for run in runs if run.raised), joined), for_metrics=False))


def recorded_baseline(runner: Runner, task: Scoring) -> Baseline:
    reference = runner.record_reference(lambda found: task.scorer(found, runner.batches).probe(found))
    check_scorable((scorer := task.scorer(reference.outputs, runner.batches)).extent)
    first_non_finite = None if scorer.finite else reference.first_non_finite()
    return Baseline(runner, task, scorer, reference.differentiable, first_non_finite)
