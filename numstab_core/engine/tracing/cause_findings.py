"""Says why an op's rounding does harm. It gathers the facts, and rules/running/causes.py judges and words them."""

import math
from collections.abc import Iterator
from typing import TypedDict

from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpRecord, by_site, row_names
from numstab_core.engine.tracing.blame import Blame
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import DB_PER_BIT
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import OpType, Recipe, Severity
from numstab_core.rules.running.causes import (
    CANCELLATION_REACH,
    CAUSES,
    DOMINANT_SHARE,
    NOTABLE_SHARE,
    HarmfulOp,
    LaterSum,
)
from numstab_core.rules.running.device_notes import with_device_note

# Where single ops explain less than this share of the output's error, a finding says so. An estimate can be off by a
# factor of two, and this allows twice that.
_MOSTLY_UNEXPLAINED = 0.25


class TracedOpFields(TypedDict):
    """The fields of `TracedOp`, which every case of the rules for ops starts with."""

    name: str
    site: Site
    format: Format
    recipe: Recipe


class CauseExplainer:
    """Makes the findings that blame an op of one traced run.

    `OpExplainer` builds on it for the forward pass, and a trace's `gradient_finding` calls it for the backward pass.
    """

    def __init__(self, run: TracedRun) -> None:
        self.run = run
        self.format = run.precision.narrow
        self.names = row_names(run.ops)

    def case_fields(self, name: str, site: Site) -> TracedOpFields:
        """The common fields of a case about the table's row `name`."""
        return TracedOpFields(name=name, site=site, format=self.format, recipe=Recipe(self.run.precision.recipe))

    def _fields_of(self, op: OpRecord) -> TracedOpFields:
        return self.case_fields(self.names[op.key], op.site)

    def _ops_after(self, op: OpRecord) -> list[OpRecord]:
        return self.run.ops[self.run.ops.index(op) + 1 :]

    def _culprits(self, blame: Blame, severity: Severity) -> Iterator[Finding]:
        """The ops with most of the error. A run that is not safe always has one, or else a quantised layer."""
        sites = by_site(op for op in blame.shares if not op.layer)
        has_layers = any(op.layer for op in blame.shares)
        shares = {site: sum(blame.shares[op] for op in executions) for site, executions in sites.items()}
        for rank, site in enumerate(sorted(shares, key=lambda site: -shares[site])):
            if severity is Severity.INFO:
                least_share = DOMINANT_SHARE
            elif rank or has_layers:
                least_share = NOTABLE_SHARE
            else:
                least_share = 0.0
            if shares[site] < least_share:
                return
            op = max(sites[site], key=lambda execution: blame.shares[execution])
            effect = _share_text(op, shares[site], len(sites[site]), blame, severity)
            yield self.cause(op, severity, effect)

    def cause(self, op: OpRecord, severity: Severity, effect: str) -> Finding:
        """The finding that says why this op does harm. `effect` is a sentence on what that harm is."""
        culprit = HarmfulOp(
            **self._fields_of(op),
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
            kernel=op.kernel,
            accumulates=op.function in op_names.RUNNING_SUMS,
            constant_names=dict(zip(op.constants, op.constant_names, strict=False)),
        )
        return with_device_note(CAUSES.choose(culprit), op.kernel)

    def _score_made_by(self, op: OpRecord) -> float:
        """The peak score of the next fused attention, if the op's result becomes its queries or keys."""
        carriers = {op}
        for later in self._ops_after(op):
            if later.peak_score:
                queries_and_keys = later.inputs[:2]
                return later.peak_score if carriers.intersection(queries_and_keys) else 0.0
            if carriers.intersection(later.inputs) and later.op_type is not OpType.NORM:
                carriers.add(later)
        return 0.0

    def _later_sums(self, op: OpRecord) -> Iterator[LaterSum]:
        """The sums at or a few steps after this op, where a cancellation could magnify its error."""
        steps_from_op = {op: 0.0}
        for later in (op, *self._ops_after(op)):
            if later is not op:
                nearest = min((steps_from_op.get(operand, math.inf) for operand in later.inputs), default=math.inf)
                if nearest >= CANCELLATION_REACH:
                    continue
                steps_from_op[later] = nearest + 1
            if later.function in op_names.SUMS or later.op_type in (OpType.NORM, OpType.REDUCTION):
                site = None if later is op else later.site
                yield LaterSum(site, bits_in=later.sqnr_in_db / DB_PER_BIT, bits_out=later.sqnr_db / DB_PER_BIT)


def _share_text(op: OpRecord, share: float, executions: int, blame: Blame, severity: Severity) -> str:
    """Say how much of the output's error comes from all executions of the op's site."""
    if blame.explained < _MOSTLY_UNEXPLAINED and severity is not Severity.INFO:
        return (
            f"It makes {share:.0%} of the error that single ops explain, but that is only "
            f"{blame.explained:.0%} of the output's. The rest comes from ops acting together, or elsewhere."
        )
    basis = "measured" if op in blame.measured else "estimated"
    if executions > 1:
        basis += f", over {executions:,} executions"
    text = f"It makes {share:.0%} of the output's error ({basis})."
    if share < NOTABLE_SHARE:
        text += " No one op dominates, so a fix must cover several."
    return text
