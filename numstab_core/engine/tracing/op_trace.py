"""Traces a model op by op on a few batches, against a recorded run of the same model at full precision."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numstab_core.base.progress import Progress
from numstab_core.engine.batch_metrics import BatchMetrics, check_scorable, pool_batches
from numstab_core.engine.evaluate import measure
from numstab_core.engine.executable import Execution, Outputs, Raised, Recording, Traceable
from numstab_core.engine.judging.growth import Growth
from numstab_core.engine.judging.reach import WeightUse
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpRecord, by_site
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.engine.scorer import Scorer, Scoring, score_execution
from numstab_core.results.outputs.origins import NonFiniteOrigin
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped

_NEAR_THE_END_OF_FP32 = 2.0**120


@dataclass(frozen=True)
class TracedRun:
    """One candidate with a record of each of its ops, and its score on the batches that were traced."""

    precision: Precision
    outcome: Outcome
    batch_metrics: list[BatchMetrics]
    raised: Raised | None
    ops: list[OpRecord]
    unmeasured: tuple[Skipped, ...]
    infinite_tensors: Mapping[str, bool]
    differentiable: bool
    weight_use: WeightUse | None = None
    growths: Sequence[Growth] = ()  # the counted sites that are on course to overflow on a larger input
    higher_peaks: dict[OpRecord, float] = field(default_factory=dict)  # on batches that were not traced

    def peak(self, op: OpRecord) -> float:
        """The largest of the op's values that reach the output."""
        if self.differentiable and not op.sensitive and (op.counterpart or op.inputs):
            return 0.0
        return math.inf if op.own.broken else self.own_peak(op)

    def own_peak(self, op: OpRecord) -> float:
        """The largest of the op's values on any batch, whether or not it reaches the output."""
        return self.higher_peaks.get(op, op.own.peak)

    def narrow_peak(self) -> float:
        """The largest value in the narrow format that reaches the output."""
        return max((self.peak(op) for op in self.ops if op.format == self.precision.narrow), default=0.0)

    def overflow_in_reference(self) -> Site | None:
        """The first op that overflows in the fp32 reference too.

        The two runs can then agree on a finite output that is wrong, and only float64 can tell.
        """
        return next((op.site for op in self.ops if _overflows_on_both_sides(op)), None)

    def counted_sites(self) -> dict[Site, OpRecord]:
        """The narrow sites whose peak reaches the output, as a mask's does not, with their highest execution."""
        highest = (max(executions, key=lambda op: op.values.peak) for executions in by_site(self.ops).values())
        narrow = (op for op in highest if op.format == self.precision.narrow)
        finite = (op for op in narrow if op.values.finite == math.prod(op.shape))
        return {op.site: op for op in finite if self.peak(op) >= 0.99 * op.values.peak > 0}

    def with_peaks(self, peaks: Mapping[Site, float]) -> "TracedRun":
        """This run, told of each site's highest value on any batch."""
        higher = {
            op: peaks[site] for site, op in self.counted_sites().items() if op.own.peak < peaks.get(site, 0) < math.inf
        }
        return replace(self, higher_peaks=higher)

    def with_room_for(self, peaks: Mapping[Site, float]) -> "TracedRun":
        """This run, as if these sites reached these peaks."""
        higher = {op: peaks[op.site] for op in self.ops if op.own.peak < peaks.get(op.site, 0)}
        return replace(self, higher_peaks=self.higher_peaks | higher)


class Baseline:
    """A model's full-precision run on a few batches. The judge and the searches trace their candidates against it."""

    def __init__(self, model: Traceable, task: Scoring, batches: Sequence[Any]) -> None:
        self.model = model
        self.task = task
        self.batches = batches

        def probe(outputs: Outputs) -> list[tuple[Any, Any]]:
            return task.scorer(outputs, batches).probe(outputs)

        self.recording: Recording = model.record(batches, probe)
        self.scorer: Scorer = task.scorer(self.recording.outputs, batches)
        check_scorable(self.scorer.extent)
        self.first_non_finite: NonFiniteOrigin | None = None
        if not self.scorer.finite:
            self.first_non_finite = self.recording.first_non_finite()

    def trace(self, precision: Precision, progress: Progress) -> TracedRun:
        execution = self.recording.trace(precision, progress)
        batch_metrics = score_execution(self.scorer, execution)
        return TracedRun(
            precision=precision,
            outcome=self.task.outcome(batch_metrics),
            batch_metrics=batch_metrics,
            raised=execution.raised,
            ops=execution.ops,
            unmeasured=(*execution.unmeasured, *_unmatched_overflows(execution.ops)),
            infinite_tensors=execution.infinite_tensors,
            differentiable=not self.recording.why_no_gradients,
            weight_use=execution.weight_use,
        )

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        """The outcome with only these ops rounded. This is how blame tests a suspicion."""
        execution = self.recording.round_only(precision, ops, clip)
        return pool_batches(score_execution(self.scorer, execution, for_metrics=False))

    def measure_rounded(self, precision: Precision, ops: Sequence[OpRecord]) -> Outcome:
        """The same with all its slices and measures, so that it can be judged."""
        return self.task.outcome(score_execution(self.scorer, self.recording.round_only(precision, ops, clip=False)))

    def measure(self, precision: Precision) -> Outcome:
        """The outcome on these batches under another Precision, without tracing."""
        return measure(_Replay(self.recording.outputs), self.model.under(precision), self.task, self.batches)

    def measure_on(self, batches: Sequence[Any]) -> Outcome:
        """The outcome at full precision on changed copies of these batches, against that on the batches themselves."""
        return measure(_Replay(self.recording.outputs), self.model.under(IN_FP32), self.task, batches)


@dataclass(frozen=True)
class _Replay:
    """Stands in for the reference on the batches that were recorded, which saves running it again."""

    outputs: Outputs
    precision = IN_FP32
    traceable = None

    def run(self, batches: Sequence[Any]) -> Iterator[Execution]:
        return (Execution([output]) for output in self.outputs)


def _overflows_on_both_sides(op: OpRecord) -> bool:
    if op.format.name == "fp16":  # it overflows long before fp32 does
        return False
    infinities = op.values.positive_inf
    if op.function in op_names.GROWING or op.function == "pow" or op.values.max > _NEAR_THE_END_OF_FP32:
        infinities += op.values.negative_inf
    elif op.function not in op_names.OVERFLOWING:
        return False
    return infinities > op.accumulated.mismatched


def _unmatched_overflows(ops: Sequence[OpRecord]) -> list[Skipped]:
    """The overflows in ops that the full-precision run lacks. No experiment can show those to be harmless."""
    sites = dict.fromkeys(op.site for op in ops if op.own.overflow and op.inputs and not op.counterpart)
    reason = "it overflows, and the full-precision run has no such op to compare it with"
    return [Skipped(str(site), reason, unread=1) for site in sites]
