"""Puts a trial and its blame before the rules, which give the words."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numstab_core.engine import op_names
from numstab_core.engine.blame import Blame
from numstab_core.engine.op_records import OpRecord, by_site, row_names
from numstab_core.engine.op_trace import TracedRun
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import DB_PER_BIT
from numstab_core.results.origins import Cause
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import OpType, Recipe, Severity, Status
from numstab_core.rules.outputs import ALWAYS_SAID, OUTPUT, Output, by_size_of_error, failure_text
from numstab_core.rules.running.causes import (
    CANCELLATION_REACH,
    CAUSES,
    DOMINANT_SHARE,
    NOTABLE_SHARE,
    HarmfulOp,
    LaterSum,
)
from numstab_core.rules.running.ops import (
    CONCEALED_OVERFLOW,
    DRIFT,
    FUSED_SCORES,
    INFINITE_TENSOR,
    LARGE_CONSTANT,
    LOST_EPSILON,
    OVERFLOW,
    PEAK,
    RAISING,
    ConcealedOverflow,
    LargeConstant,
    LostEpsilon,
    OpPeak,
    Overflow,
    RaisingOp,
    TracedOp,
    UnexplainedDivergence,
)

_MOSTLY_UNEXPLAINED = 0.25  # an estimate can be off by a factor of two, and this is twice that


class Explainer:
    """Makes the rules' cases from the ops of one trial."""

    def __init__(self, run: TracedRun) -> None:
        self.run, self.format, self.names = run, run.precision.narrow, row_names(run.ops)

    def about(self, name: str, site: Site) -> tuple[str, Site, Format, Recipe]:
        """The fields of a `TracedOp`."""
        return name, site, self.format, Recipe(self.run.precision.recipe)

    def _about_op(self, op: OpRecord) -> tuple[str, Site, Format, Recipe]:
        return self.about(self.names[op.key], op.site)

    def all_findings(self, blame: Blame, output: Output) -> list[Finding]:
        """Everything that is wrong with the forward pass: its values' range, and the causes of the output's error."""
        about_output = [finding for finding in OUTPUT.findings(output) if finding.kind in ALWAYS_SAID]
        return self._assembled(list(self._causes_and_ranges(blame, output)), about_output, output)

    def range_findings(self, blame: Blame, output: Output) -> list[Finding]:
        """The findings that can make a run worse than its output's figures say. They need only `blame.overflows`."""
        about_ops = self._overflows(blame)
        if not blame.overflows and self.run.outcome.scored:
            about_ops += self._near_overflows(output)
        return self._assembled(about_ops, [], output)

    def _assembled(self, about_ops: list[Finding], about_output: list[Finding], output: Output) -> list[Finding]:
        """These findings in their order, among those that need no blame."""
        about_tensors = list(self._infinite_tensors())
        explained = {finding.module for finding in about_tensors}  # an infinite weight or buffer is cause enough
        about_ops = [op for op in about_ops if op.module not in explained or op.kind in ("overflow", "nan")]
        with_bad_constants = {finding.module for finding in about_ops if finding.kind == "constant"}
        findings = [
            *about_tensors,
            *about_ops,
            *self._exception(),
            *about_output,
            *self._fused_scores(output),
            *self._lost_epsilons(with_bad_constants),
        ]
        return list(dict.fromkeys(findings))

    def _infinite_tensors(self) -> Iterator[Finding]:
        for name in self.run.infinite_tensors:
            module, _, leaf = name.rpartition(".")
            yield from INFINITE_TENSOR.findings(TracedOp(*self.about(name, Site(module, leaf))))

    def _exception(self) -> Iterator[Finding]:
        if raised := self.run.raised:
            facts = raised.text, raised.constants, raised.constant_overflows, raised.no_kernel
            yield RAISING.choose(RaisingOp(*self.about("", raised.site), *facts, raised.follows_rounding))

    def _causes_and_ranges(self, blame: Blame, output: Output) -> Iterator[Finding]:
        outcome, severity = self.run.outcome, Severity.of(by_size_of_error(output))
        if outcome.status is Status.REFERENCE_NOT_FINITE:
            origin = output.first_non_finite
            yield replace(
                OUTPUT.choose(output), kind="overflow" if origin and origin.cause is Cause.OVERFLOW else "nan"
            )
            return
        if not outcome.scored and blame.trigger and not blame.trigger.layer:
            yield self.cause(blame.trigger, severity, f"That is enough to {failure_text(outcome)}.{self._tipped()}")
        yield from self._overflows(blame)
        if blame.overflows or self.run.raised:
            return
        if outcome.scored:
            yield from self._culprits(blame, severity)
            yield from self._near_overflows(output)
        if severity is not Severity.INFO and not blame.shares:
            drifts = (
                UnexplainedDivergence(*self._about_op(op), op.sqnr_db, output.thresholds, severity)
                for op in self.run.ops
            )
            yield next(DRIFT.findings(*drifts), None) or worst_first(OUTPUT.findings(output))[0]

    def _overflows(self, blame: Blame) -> list[Finding]:
        """The constants and the ops that overflow. A module whose constant does needs no second finding."""
        constants = list(self._large_constants(blame))
        explained = {finding.module for finding in constants}
        overflows = (self._overflow(executions) for executions in by_site(blame.overflows).values())
        return constants + [finding for finding in overflows if finding.module not in explained]

    def _near_overflows(self, output: Output) -> list[Finding]:
        """The overflows that the output hardly shows, and the ops that come close to one."""
        return [*self._muffled_overflows(output), *self._headroom(output)]

    def _tipped(self) -> str:
        steps = (op for op in self.run.ops if op.function in op_names.STEPS and op.accumulated.noise)
        op = next(steps, None) if self.run.outcome.status is Status.OTHER_SHAPE else None
        return f" It makes {op.site} give another whole number, which any earlier rounding could do." if op else ""

    def _large_constants(self, blame: Blame) -> Iterator[Finding]:
        """A bound that becomes infinite bounds no less than the format does."""
        outcome, harmful = self.run.outcome, {op.site for op in blame.overflows}
        effect = "That changes the output." if outcome.scored else f"That is enough to {failure_text(outcome)}."
        for op, *_ in by_site(op for op in self.run.ops if op.constant_names).values():
            for name, value in zip(op.constant_names, op.constants, strict=True):
                is_idle = op.site not in harmful and (op.function in op_names.CLAMPS or op.format != self.format)
                if np.isinf(cast(value, self.format.name)) and not is_idle:
                    case = LargeConstant(*self._about_op(op), name, value, effect * (op.site in harmful))
                    yield LARGE_CONSTANT.choose(case)

    def _lost_epsilons(self, named: set[str]) -> Iterator[Finding]:
        """One finding stands for all."""
        users = (op for op in self.run.ops if op.function in op_names.EPSILON_USERS and op.site.module not in named)
        lost = {
            op.site: (op, name, value)
            for op in reversed(list(users))
            for name, value in zip(op.constant_names, op.constants, strict=False)
            if 0 < value <= self.format.smallest / 2
        }
        for op, name, value in list(lost.values())[-1:]:
            yield LOST_EPSILON.choose(LostEpsilon(*self._about_op(op), name, value, len(lost) - 1))

    def _overflow(self, executions: list[OpRecord]) -> Finding:
        op, peak = executions[0], max(each.own.peak for each in executions)
        downwards = op.values.negative_inf and not op.values.positive_inf and op.function in op_names.SUMS
        masked = any(each.values.max <= 0 and each.values.min < -self.format.largest / 2 for each in op.inputs)
        return OVERFLOW.choose(
            Overflow(*self._about_op(op), op.own, math.prod(op.shape), peak, bool(downwards and masked))
        )

    def _muffled_overflows(self, output: Output) -> Iterator[Finding]:
        limit, weighed = output.thresholds.risky_sqnr_db, self.run.differentiable
        matters = (op for op in self.run.ops if op.own.overflow_stake and (op.sensitive or not weighed))
        for op, *_ in by_site(op for op in matters if op.own.overflow and op.sqnr_in_db >= limit).values():
            wrong = (later for later in self._finite_after(op) if later.sqnr_db < limit)
            if first := next(filter(self._is_above_underflow, wrong), None):
                yield CONCEALED_OVERFLOW.choose(
                    ConcealedOverflow(
                        *self._about_op(op), op.own, math.prod(op.shape), op.own.peak, False, first.site, first.sqnr_db
                    )
                )

    def _is_above_underflow(self, op: OpRecord) -> bool:
        """Else zero is near enough, as for a saturated sigmoid."""
        least = math.prod(op.shape) * self.format.smallest_normal**2
        return op.accumulated.signal.decibels > 10 * math.log10(least)

    def _finite_after(self, op: OpRecord) -> Iterator[OpRecord]:
        """The ops that swallow its infinities, and those that take their results."""
        infinite, swallowing = {op}, set[OpRecord]()
        for later in self.run.ops[self.run.ops.index(op) + 1 :]:
            if infinite.intersection(later.inputs):
                (infinite if later.accumulated.mismatched else swallowing).add(later)
            if later in swallowing or swallowing.intersection(later.inputs):
                yield later

    def _headroom(self, output: Output) -> Iterator[Finding]:
        weighed = any(op.sensitive for op in self.run.ops)
        fitting = (
            op
            for op in self.run.ops
            if op.format == self.format
            and (op.sensitive or not weighed)
            and not op.own.overflow  # which was found harmless
            and op.own.peak <= self.format.largest
        )
        peak = self.run.own_peak
        highest = (max(executions, key=peak) for executions in by_site(fitting).values())
        return PEAK.findings(*(OpPeak(*self._about_op(op), peak(op), output.thresholds) for op in highest))

    def _fused_scores(self, output: Output) -> Iterator[Finding]:
        highest = sorted((op for op in self.run.ops if op.peak_score), key=lambda op: -op.peak_score)[:1]
        return FUSED_SCORES.findings(*(OpPeak(*self._about_op(op), op.peak_score, output.thresholds) for op in highest))

    def _culprits(self, blame: Blame, severity: Severity) -> Iterator[Finding]:
        """The ops with most of the error. A run that is not safe always has one, or else a quantised layer."""
        sites, has_layers = by_site(op for op in blame.shares if not op.layer), any(op.layer for op in blame.shares)
        shares = {site: sum(blame.shares[op] for op in executions) for site, executions in sites.items()}
        for rank, site in enumerate(sorted(shares, key=lambda site: -shares[site])):
            if shares[site] < (
                DOMINANT_SHARE if severity is Severity.INFO else NOTABLE_SHARE if rank or has_layers else 0
            ):
                return
            op = max(sites[site], key=lambda each: blame.shares[each])
            basis = "measured" if op in blame.measured else "estimated"
            times = f", over {len(sites[site]):,} executions" if len(sites[site]) > 1 else ""
            spread = " No one op dominates, so a fix must cover several." if shares[site] < NOTABLE_SHARE else ""
            effect = f"It makes {shares[site]:.0%} of the output's error ({basis}{times}).{spread}"
            if blame.explained < _MOSTLY_UNEXPLAINED and severity is not Severity.INFO:
                effect = (
                    f"It makes {shares[site]:.0%} of the error that single ops explain, but that is only "
                    f"{blame.explained:.0%} of the output's. The rest comes from ops acting together, or elsewhere."
                )
            yield self.cause(op, severity, effect)

    def cause(self, op: OpRecord, severity: Severity, effect: str) -> Finding:
        culprit = HarmfulOp(
            *self._about_op(op),
            severity=severity,
            effect=effect,
            values=op.values,
            own=op.own,
            guards=op.constants if op.function in op_names.GUARDS else (),
            from_integers=op.from_integers,
            absorbed=op.absorbed,
            rounds_operands=any(op.rounded_operands),
            later_sums=list(self._later_sums(op)),
            peak_score=self._score_made_by(op),
            epsilons=op.epsilons,
            accumulates=op.function in op_names.RUNNING_SUMS,
            constant_names=dict(zip(op.constants, op.constant_names, strict=False)),
        )
        return CAUSES.choose(culprit)

    def _score_made_by(self, op: OpRecord) -> float:
        """The peak score of the next fused attention, if the op's result becomes its queries or keys."""
        carriers = {op}
        for later in self.run.ops[self.run.ops.index(op) + 1 :]:
            if later.peak_score:
                return later.peak_score if carriers.intersection(later.inputs[:2]) else 0.0
            if carriers.intersection(later.inputs) and later.op_type is not OpType.NORM:
                carriers.add(later)
        return 0.0

    def _later_sums(self, op: OpRecord) -> Iterator[LaterSum]:
        distance = {op: 0.0}
        for later in self.run.ops[self.run.ops.index(op) :]:
            if later is not op:
                nearest = min((distance.get(each, math.inf) for each in later.inputs), default=math.inf)
                if nearest >= CANCELLATION_REACH:
                    continue
                distance[later] = nearest + 1
            if later.function in op_names.SUMS or later.op_type in (OpType.NORM, OpType.REDUCTION):
                site = None if later is op else later.site
                yield LaterSum(site, later.sqnr_in_db / DB_PER_BIT, later.sqnr_db / DB_PER_BIT)
