"""Turns a traced run and its blame into findings. It gathers the facts, and rules/running judges and words them."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpRecord, by_site
from numstab_core.engine.tracing.blame import Blame
from numstab_core.engine.tracing.cause_findings import CauseExplainer
from numstab_core.numerics.casting import cast
from numstab_core.results.outputs.origins import Cause
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import Severity, Status
from numstab_core.rules.outputs import ALWAYS_SHOWN_KINDS, OUTPUT, OutputCase, failure_text, verdict_by_error_size
from numstab_core.rules.running.device_notes import with_device_note
from numstab_core.rules.running.op_failures import DRIFT, RAISING, RaisingOp, UnexplainedDivergence, without_a_culprit
from numstab_core.rules.running.ops import (
    CAST_TABLE,
    CONCEALED_OVERFLOW,
    FUSED_SCORES,
    GROWTH,
    INFINITE_TENSOR,
    INTERMEDIATE,
    LARGE_CONSTANT,
    LOST_EPSILON,
    OVERFLOW,
    PEAK,
    ConcealedOverflow,
    GrowingPeak,
    InfiniteTensor,
    IntermediatePeak,
    LargeConstant,
    LostEpsilon,
    OpPeak,
    Overflow,
)


class OpExplainer(CauseExplainer):
    """Makes all the findings about the forward pass of one traced run: its ranges, and the causes. `judge` calls it."""

    def all_findings(self, blame: Blame, output: OutputCase) -> list[Finding]:
        """Everything that is wrong with the forward pass: its values' range, and the causes of the output's error."""
        about_output = [finding for finding in OUTPUT.findings(output) if finding.kind in ALWAYS_SHOWN_KINDS]
        return self._assembled(list(self._causes_and_ranges(blame, output)), about_output, output)

    def range_findings(self, blame: Blame, output: OutputCase) -> list[Finding]:
        """The findings that can make a run worse than its output's figures say. They need only `blame.overflows`."""
        if self.run.outcome.status is Status.REFERENCE_NOT_FINITE:  # then no overflow can be shown to matter
            return self._assembled([], [], output)
        about_ops = self._overflows(blame)
        if not blame.overflows and self.run.outcome.scored:
            about_ops += self._near_overflows(output)
        return self._assembled(about_ops, [], output)

    def _assembled(self, about_ops: list[Finding], about_output: list[Finding], output: OutputCase) -> list[Finding]:
        """Add the findings that need no blame to these, and put them all in order without repeats."""
        about_tensors = list(self.infinite_tensors())
        explained = {finding.module for finding in about_tensors}  # an infinite weight or buffer is cause enough
        about_ops = [op for op in about_ops if op.module not in explained or op.kind in ("overflow", "nan")]
        with_bad_constants = {finding.module for finding in about_ops if finding.kind == "constant"}
        findings = [
            *about_tensors,
            *about_ops,
            *self._intermediates(output),
            *self._exception(),
            *about_output,
            *self._fused_scores(output),
            *self._lost_epsilons(with_bad_constants),
        ]
        return list(dict.fromkeys(findings))

    def infinite_tensors(self) -> Iterator[Finding]:
        """The weights and buffers that the cast makes infinite."""
        for name, came_so in self.run.infinite_tensors.items():
            module, _, attribute = name.rpartition(".")
            yield from INFINITE_TENSOR.findings(
                InfiniteTensor(**self.case_fields(name, Site(module, attribute)), came_so=came_so)
            )

    def _exception(self) -> Iterator[Finding]:
        """The op that raised, if one did."""
        raised = self.run.raised
        if raised:
            case = RaisingOp(
                **self.case_fields("", raised.site),
                text=raised.text,
                constants=raised.constants,
                constant_overflows=raised.constant_overflows,
                no_kernel=raised.no_kernel,
                follows_rounding=raised.follows_rounding,
            )
            yield RAISING.choose(case)

    def _causes_and_ranges(self, blame: Blame, output: OutputCase) -> Iterator[Finding]:
        """The ops that break the output or overflow. Only if there are none, those that cause its error."""
        outcome = self.run.outcome
        severity = Severity.of(verdict_by_error_size(output))
        if outcome.status is Status.REFERENCE_NOT_FINITE:
            origin = output.first_non_finite
            kind = "overflow" if origin and origin.cause is Cause.OVERFLOW else "nan"
            yield replace(OUTPUT.choose(output), kind=kind)
            return
        if not outcome.scored and blame.trigger and not blame.trigger.layer:
            effect = f"That is enough to {failure_text(outcome)}.{self._changed_integer_note()}"
            yield self.cause(blame.trigger, severity, effect)
        yield from self._overflows(blame)
        if blame.overflows or self.run.raised:
            return
        if outcome.scored:
            yield from self._culprits(blame, severity)
            yield from self._near_overflows(output)
        if severity is not Severity.INFO and not blame.shares:
            yield self._unexplained_divergence(output, severity)

    def _unexplained_divergence(self, output: OutputCase, severity: Severity) -> Finding:
        """Where no op can be blamed: the first op whose result has drifted too far, or else the output itself."""
        cases = (
            UnexplainedDivergence(
                **self._fields_of(op), sqnr_db=op.sqnr_db, thresholds=output.thresholds, severity=severity
            )
            for op in self.run.ops
        )
        return next(DRIFT.findings(*cases), None) or without_a_culprit(worst_first(OUTPUT.findings(output))[0])

    def _overflows(self, blame: Blame) -> list[Finding]:
        """The constants and the ops that overflow. A module whose constant does needs no second finding."""
        constants = list(self._large_constants(blame))
        explained = {finding.module for finding in constants}
        overflows = (self._overflow(executions) for executions in by_site(blame.overflows).values())
        return constants + [finding for finding in overflows if finding.module not in explained]

    def _near_overflows(self, output: OutputCase) -> list[Finding]:
        """The overflows that the output hardly shows, and the ops that come close to one."""
        return [
            *self._concealed_overflows(output),
            *self._cast_tables(output),
            *self._low_headroom(output),
            *self._growing_peaks(),
        ]

    def _cast_tables(self, output: OutputCase) -> Iterator[Finding]:
        """The casts that make part of a constant tensor infinite. One that only falls to -inf is taken for a mask."""
        casts = (op for op in self.run.ops if op.function in op_names.CASTS and not op.inputs)
        tables = (op for op in casts if math.prod(op.shape) > 1)  # a single number has no part that is yet to be used
        for op, *_ in by_site(op for op in tables if op.own.overflow and op.values.positive_inf).values():
            yield CAST_TABLE.choose(OpPeak(**self._fields_of(op), peak=op.own.peak, thresholds=output.thresholds))

    def _growing_peaks(self) -> Iterator[Finding]:
        """The op that is on course to overflow at the smallest size, in each module that has one."""
        largest = self.format.largest
        ops = self.run.counted_sites() if self.run.growths else {}
        reported = set()
        for growth in sorted(self.run.growths, key=lambda growth: growth.size_at(largest)):
            if growth.site.module not in reported:
                reported.add(growth.site.module)
                case = GrowingPeak(
                    **self._fields_of(ops[growth.site]),
                    peak=growth.peak,
                    size=growth.axis.size,
                    unit=growth.axis.unit,
                    overflows_at=growth.size_at(largest),
                    size_limit=growth.axis.limit,
                )
                yield GROWTH.choose(case)

    def _changed_integer_note(self) -> str:
        """A sentence on the op, such as a floor, whose changed result gave the output another shape, if any."""
        if self.run.outcome.status is Status.OTHER_SHAPE:
            for op in self.run.ops:
                if op.function in op_names.STEPS and op.accumulated.noise:
                    return f" It makes {op.site} give another whole number, which any earlier rounding could do."
        return ""

    def _large_constants(self, blame: Blame) -> Iterator[Finding]:
        """The constants in the code that are infinite in the format."""
        outcome = self.run.outcome
        harmful_sites = {op.site for op in blame.overflows}
        harm = "That changes the output." if outcome.scored else f"That is enough to {failure_text(outcome)}."
        for op, *_ in by_site(op for op in self.run.ops if op.constant_names).values():
            is_harmful = op.site in harmful_sites
            # A clamp's bound that becomes infinite bounds no less than the format does.
            if not is_harmful and (op.function in op_names.CLAMPS or op.format != self.format):
                continue
            effect = harm if is_harmful else ""
            for name, value in zip(op.constant_names, op.constants, strict=True):
                if np.isinf(cast(value, self.format.name)):
                    case = LargeConstant(**self._fields_of(op), constant=name, value=value, effect=effect)
                    yield LARGE_CONSTANT.choose(case)

    def _lost_epsilons(self, reported_modules: set[str]) -> Iterator[Finding]:
        """One finding for all the epsilons that round to zero, outside the modules that are already reported."""
        lost: dict[Site, tuple[OpRecord, str, float]] = {}
        for op in reversed(self.run.ops):  # so that a site's earliest execution is the one that is kept
            if op.function in op_names.EPSILON_USERS and op.site.module not in reported_modules:
                for name, value in zip(op.constant_names, op.constants, strict=False):
                    if 0 < value <= self.format.smallest / 2:
                        lost[op.site] = (op, name, value)
        if lost:
            op, name, value = list(lost.values())[-1]
            case = LostEpsilon(**self._fields_of(op), constant=name, value=value, others=len(lost) - 1)
            yield LOST_EPSILON.choose(case)

    def _overflow(self, executions: list[OpRecord]) -> Finding:
        """The finding for one site, from its executions that overflow."""
        op = executions[0]
        sums_downwards = op.values.negative_inf and not op.values.positive_inf and op.function in op_names.SUMS
        takes_mask = any(
            operand.values.max <= 0 and operand.values.min < -self.format.largest / 2 for operand in op.inputs
        )
        case = Overflow(
            **self._fields_of(op),
            own=op.own,
            size=math.prod(op.shape),
            peak=max(execution.own.peak for execution in executions),
            adds_mask=bool(sums_downwards and takes_mask),
        )
        return with_device_note(OVERFLOW.choose(case), op.kernel)

    def _concealed_overflows(self, output: OutputCase) -> Iterator[Finding]:
        """The overflows that a later op turns into finite but wrong values."""
        limit_db = output.thresholds.risky_sqnr_db
        overflowing = (
            op
            for op in self.run.ops
            if op.own.overflow_stake
            and (op.sensitive or not self.run.differentiable)
            and op.own.overflow
            and op.sqnr_in_db >= limit_db
        )
        for op, *_ in by_site(overflowing).values():
            wrong_ops = (later for later in self._finite_after(op) if later.sqnr_db < limit_db)
            first_wrong = next(filter(self._is_above_underflow, wrong_ops), None)
            if first_wrong:
                case = ConcealedOverflow(
                    **self._fields_of(op),
                    own=op.own,
                    size=math.prod(op.shape),
                    peak=op.own.peak,
                    adds_mask=False,
                    spoilt=first_wrong.site,
                    sqnr_db=first_wrong.sqnr_db,
                )
                yield with_device_note(CONCEALED_OVERFLOW.choose(case), op.kernel)

    def _is_above_underflow(self, op: OpRecord) -> bool:
        """Whether the op's true result is in the format's normal range. If not, zero is near enough to it."""
        least_energy = math.prod(op.shape) * self.format.smallest_normal**2
        return op.accumulated.signal.decibels > 10 * math.log10(least_energy)

    def _finite_after(self, op: OpRecord) -> Iterator[OpRecord]:
        """The ops that turn this op's infinities into finite values, and those that take their results."""
        infinite = {op}
        finite_again: set[OpRecord] = set()
        for later in self._ops_after(op):
            if infinite.intersection(later.inputs):
                if later.accumulated.mismatched:
                    infinite.add(later)
                else:
                    finite_again.add(later)
            if later in finite_again or finite_again.intersection(later.inputs):
                yield later

    def _low_headroom(self, output: OutputCase) -> Iterator[Finding]:
        """The sites whose peak fits the format, but comes close to its largest value."""
        knows_sensitivity = any(op.sensitive for op in self.run.ops)
        fitting = (
            op
            for op in self.run.ops
            if op.format == self.format
            and (op.sensitive or not knows_sensitivity)
            and not op.own.overflow  # which was found harmless
            and op.own.peak <= self.format.largest
        )
        for executions in by_site(fitting).values():
            op = max(executions, key=self.run.own_peak)
            case = OpPeak(**self._fields_of(op), peak=self.run.own_peak(op), thresholds=output.thresholds)
            yield from PEAK.findings(case)

    def _fused_scores(self, output: OutputCase) -> Iterator[Finding]:
        """The fused attention with the highest scores, if an unfused one would not hold them."""
        op = max((op for op in self.run.ops if op.peak_score), key=lambda op: op.peak_score, default=None)
        if op:
            case = OpPeak(**self._fields_of(op), peak=op.peak_score, thresholds=output.thresholds)
            yield from FUSED_SCORES.findings(case)

    def _intermediates(self, output: OutputCase) -> Iterator[Finding]:
        """The worst value inside each fused node, if it overflows or comes close."""
        for executions in by_site(op for op in self.run.ops if op.intermediates).values():
            cases = (
                IntermediatePeak(
                    **self._fields_of(op),
                    peak=value.peak,
                    thresholds=output.thresholds,
                    intermediate=value.name,
                    is_in_every_kernel=value.is_in_every_kernel,
                )
                for op in executions
                for value in op.intermediates
            )
            highest_first = sorted(cases, key=lambda case: -case.peak)
            yield from worst_first(INTERMEDIATE.findings(*highest_first))[:1]
