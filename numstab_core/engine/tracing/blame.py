"""Decides which ops caused the output's error, and how much of it each did. See docs/models.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from numstab_core.engine.ops.op_records import OpRecord, by_site
from numstab_core.engine.tracing.bisection import failing_alone, tipping_op
from numstab_core.engine.tracing.group_search import OpGroup, Parts, halves, split_groups
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.vocabulary import Status

_Executions = list[OpRecord]  # all those of one op in the model's code

_NEGLIGIBLE_HARM = 1e-8  # 80 dB: below what rounding the output to fp16 costs
_HARMFUL = 1e-3  # 30 dB: far more than one op's rounding does
_MOST_SUSPECTS = 3  # each costs a run
_SUSPECT_SHARE = 0.1  # of the harm. A smaller share is not worth a run.
_EXPLAINED = 0.1  # if the shares add up to less of the real harm than this, gradients have missed its cause
_REPRODUCED = 0.25  # of the real harm: an experiment within a bit of the real error has brought the failure back
_ESTIMATE_ERROR = 2  # the factor by which an estimated harm can be off
_MOST_RUNS = 32  # of a search without gradients, which is enough to find one op among thousands
_RUNS_IF_ACCEPTABLE = 12  # of that search, where the error is too small to need a culprit
_LEAST_ERROR = 1e-15  # relative, for an op whose rounding changed nothing that was measured


class Experiment(Protocol):
    """Runs the reference again with some of its ops rounded. A back end supplies it."""

    def __call__(self, ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        """The outcome with only these ops rounded; with `clip`, their overflows are clipped."""


@dataclass(frozen=True)
class Blame:
    """Which ops are behind a run's error. `assign_blame` makes it, and a trace's findings are written from it."""

    overflows: list[OpRecord] = field(default_factory=list)  # those that change the output, in order
    trigger: OpRecord | None = None  # a rounding that is no overflow, and yet breaks the run
    shares: dict[OpRecord, float] = field(default_factory=dict)  # of the output's error; they add up to 1
    measured: set[OpRecord] = field(default_factory=set)  # whose shares come from an experiment, not an estimate
    explained: float = 1.0  # the share of the output's real harm that the ops' harms add up to


def assign_blame(run: TracedRun, acceptable: bool, experiment: Experiment) -> Blame:
    """Finds the ops behind a traced run's error, from their estimated harms and a few experiments.

    `acceptable` says that the error is small enough to leave unexplained, which saves a bisection.
    """
    ops, outcome = run.ops, run.outcome
    if _raised_without_warning(run) or outcome.status is Status.REFERENCE_NOT_FINITE:
        return Blame()
    overflows = harmful_overflows(ops, outcome, experiment)
    if not outcome.scored:
        return _blame_for_failure(run, overflows, experiment)

    inexact = _inexact_ops(ops)
    if run.differentiable or overflows:
        harms = {op: op.own.harm for op in ops if op.sensitive and op.own.harm}
        harms |= {op: _NEGLIGIBLE_HARM for op in overflows if op not in harms}
        measured = _measured_harms(harms, overflows, experiment)
    else:
        other_ops = [op for op in inexact if not op.layer]
        others_harm = outcome.harm if other_ops == inexact or not other_ops else experiment(other_ops).harm
        harms, measured = _harms_by_halving(other_ops, min(others_harm, outcome.harm), acceptable, experiment)
        measured |= {op: sum(op.layer.harms) for op in inexact if op.layer and any(op.layer.harms)}
    harms |= measured

    trigger = None
    if not acceptable and not overflows and sum(harms.values()) < _EXPLAINED * outcome.harm:
        trigger = tipping_op(inexact, lambda chosen: experiment(chosen).harm > _REPRODUCED * outcome.harm)
        if trigger:
            harms[trigger] = measured[trigger] = outcome.harm
    total = sum(harms.values())
    return Blame(
        overflows=overflows,
        trigger=trigger,
        shares={op: harm / total for op, harm in harms.items() if total},
        measured=set(measured),
        explained=total / outcome.harm if outcome.harm else 1.0,
    )


def _raised_without_warning(run: TracedRun) -> bool:
    """Whether the run raised though nothing had gone wrong before, so that no earlier op can be the cause."""
    if run.outcome.status is not Status.RAISED:
        return False
    if run.raised and run.raised.follows_rounding:
        return False
    return not any(op.accumulated.mismatched for op in run.ops)


def _inexact_ops(ops: list[OpRecord]) -> list[OpRecord]:
    """The ops that an experiment can round, and whose rounding changes something."""
    return [op for op in ops if op.inexact and op.counterpart]


def _blame_for_failure(run: TracedRun, overflows: list[OpRecord], experiment: Experiment) -> Blame:
    """Blames a run that has no score. No error can be weighed there, so the first cause takes all the blame."""
    before_overflow = run.ops[: run.ops.index(overflows[0])] if overflows else run.ops
    trigger = tipping_op(_inexact_ops(before_overflow), lambda chosen: _fails_alike(experiment(chosen), run.outcome))
    if trigger:
        return Blame(overflows=overflows, trigger=trigger, shares={trigger: 1.0}, measured={trigger})
    return Blame(overflows=overflows, shares=dict.fromkeys(overflows[:1], 1.0))


def _fails_alike(experiment: Outcome, outcome: Outcome) -> bool:
    """Whether two runs fail in the same way. A NaN and an exception do, since a NaN that becomes an index raises."""
    statuses = {experiment.status, outcome.status}
    return len(statuses) == 1 or statuses == {Status.NOT_FINITE, Status.RAISED}


def _measured_harms(
    estimates: dict[OpRecord, float], overflows: list[OpRecord], experiment: Experiment
) -> dict[OpRecord, float]:
    """Measures the harm of the sites with the highest estimates, by rounding each alone."""

    def estimate(site: _Executions) -> float:
        return sum(estimates[op] for op in site)

    sites = sorted(by_site(estimates).values(), key=lambda site: -estimate(site))
    total = sum(estimates.values())
    suspects = sites[:1] + [site for site in sites[1:_MOST_SUSPECTS] if estimate(site) > _SUSPECT_SHARE * total]
    # An overflow's estimate takes it to be clipped. Unless the model does clip it, the real harm is far greater.
    suspects += [site for site in sites if site not in suspects and set(site) & set(overflows[:_MOST_SUSPECTS])]
    measured: dict[OpRecord, float] = {}
    for site in suspects:
        harm = experiment(site).harm
        if harm == math.inf:  # the real run is finite, so there the model clips it
            harm = experiment(site, clip=True).harm
        if 0 < harm < math.inf:
            site_estimate = estimate(site)
            measured |= {op: estimates[op] / site_estimate * harm for op in site}
    return measured


def _harms_by_halving(
    ops: list[OpRecord], output_harm: float, acceptable: bool, experiment: Experiment
) -> tuple[dict[OpRecord, float], dict[OpRecord, float]]:
    """Estimates each op's harm by rounding groups of ops. Returns the estimates, and the subset that was measured.

    A group's harm is shared among its ops by their own relative errors.
    """
    if not output_harm or not ops:
        return {}, {}
    errors = {op: max(op.own.noise / op.own.signal if op.own.signal else 0.0, _LEAST_ERROR) for op in ops}
    mean_error = sum(errors.values()) / len(errors)

    def split_weight(site: _Executions) -> float:
        return sum(errors[op] + mean_error for op in site)  # an op that lost much is alone sooner

    def harm_of(sites: Sequence[_Executions]) -> float:
        harm = experiment([op for site in sites for op in site]).harm
        return min(harm, output_harm)  # a part does more harm than the whole only by chance, as by tipping a decision

    def split_worst(groups: list[OpGroup[_Executions]]) -> tuple[OpGroup[_Executions], Parts[_Executions]] | None:
        divisible = [group for group in groups if len(group.items) > 1]
        worst = max(divisible, key=lambda group: group.harm, default=None)
        if worst and worst.harm > _SUSPECT_SHARE * sum(group.harm for group in groups):
            return worst, halves(worst.items, split_weight)
        return None

    all_sites = OpGroup(list(by_site(ops).values()), output_harm)
    most_runs = _RUNS_IF_ACCEPTABLE if acceptable else _MOST_RUNS
    harms: dict[OpRecord, float] = {}
    measured: dict[OpRecord, float] = {}
    for group in split_groups([all_sites], split_worst, harm_of, most_runs):
        if not group.harm:
            continue
        members = [op for site in group.items for op in site]
        group_error = sum(errors[op] for op in members)
        member_harms = {op: group.harm * errors[op] / group_error for op in members}
        harms |= member_harms
        if len(group.items) == 1:
            measured |= member_harms
    return harms, measured


def harmful_overflows(ops: list[OpRecord], outcome: Outcome, experiment: Experiment) -> list[OpRecord]:
    """The ops whose overflow changes the output, in the order in which they ran.

    Gradients decide most. Where they are zero or missing, an infinity can still do harm, so an experiment decides. It
    also does for an overflow that would matter if its n elements all erred the same way, for n times the harm.
    """
    harmful = set()
    doubtful = []
    for op in filter(_starts_an_overflow, ops):
        error = op.own
        if op.sensitive and (error.broken or error.overflow_stake > _NEGLIGIBLE_HARM):
            harmful.add(op)
        elif not outcome.scored or not op.sensitive or error.overflow_stake * error.overflow > _NEGLIGIBLE_HARM:
            doubtful.append(op)
    limit = max(_REPRODUCED * outcome.harm, _NEGLIGIBLE_HARM)
    if outcome.scored:
        limit = min(limit, _HARMFUL)  # the worst overflow must not hide the others

    def does_harm(chosen: Sequence[OpRecord]) -> bool:
        by_rounding = sum(op.own.harm for op in chosen if op.sensitive and outcome.scored)
        return experiment(chosen).harm >= limit + _ESTIMATE_ERROR * by_rounding

    harmful.update(failing_alone(doubtful, does_harm))
    return [op for op in ops if op in harmful]


def _starts_an_overflow(op: OpRecord) -> bool:
    """Whether the op overflows or breaks by itself, and does not just hand on an overflow that it was given."""
    if op.own.overflow or op.own.broken:
        return True
    return bool(op.own.hidden_overflow) and not any(source.overflowed for source in op.inputs)
