"""Decides which ops caused the output's error, and how much of it each did. See docs/models.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from numstab_core.engine.baseline import TracedRun
from numstab_core.engine.bisection import failing_alone, tipping_op
from numstab_core.engine.group_search import OpGroup, Parts, halved, halves
from numstab_core.engine.op_records import OpRecord, by_site
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Status

_Site = list[OpRecord]  # all its executions

_NEGLIGIBLE_HARM = 1e-8  # 80 dB: below what rounding the output to fp16 costs
_HARMFUL = 1e-3  # 30 dB: far more than one op's rounding does
_MOST_SUSPECTS, _SUSPECT_SHARE = 3, 0.1  # each suspect costs a run, which a smaller share is not worth
_EXPLAINED = 0.1  # if the shares add up to less of the real harm than this, gradients have missed its cause
_REPRODUCED = 0.25  # of the real harm: an experiment within a bit of the real error has brought the failure back
_ESTIMATE_ERROR = 2  # the factor by which an estimated harm can be off
_MOST_RUNS, _RUNS_IF_ACCEPTABLE = 32, 12  # without gradients. The first finds one op among thousands.
_LEAST_ERROR = 1e-15  # relative, for an op whose rounding changed nothing that was measured


class Experiment(Protocol):
    def __call__(self, ops: Sequence[OpRecord], clip: bool = False) -> Outcome:
        """The outcome with only these ops rounded; with `clip`, their overflows are clipped."""


@dataclass(frozen=True)
class Blame:
    overflows: list[OpRecord] = field(default_factory=list)  # those that change the output, in order
    trigger: OpRecord | None = None  # a rounding that is no overflow, and yet breaks the run
    shares: dict[OpRecord, float] = field(default_factory=dict)
    measured: set[OpRecord] = field(default_factory=set)  # whose shares come from an experiment, not an estimate
    explained: float = 1.0  # the share of the output's real harm that the ops' harms add up to


def assign_blame(trial: TracedRun, acceptable: bool, experiment: Experiment) -> Blame:
    """`acceptable` says that the error is small enough to leave unexplained, which saves a bisection."""
    ops, outcome = trial.ops, trial.outcome
    # An exception has an earlier cause only if something had gone wrong before it.
    sudden = outcome.status is Status.RAISED and not any(op.accumulated.mismatched for op in ops)
    sudden &= not (trial.raised and trial.raised.follows_rounding)
    if sudden or outcome.status is Status.REFERENCE_NOT_FINITE:
        return Blame()
    overflows = _harmful_overflows(ops, outcome, experiment)
    inexact = [op for op in ops if op.inexact and op.counterpart]
    if not outcome.scored:
        before = set(ops[: ops.index(overflows[0])] if overflows else ops)
        trigger = tipping_op(
            [op for op in inexact if op in before], lambda chosen: _fails_alike(experiment(chosen), outcome)
        )
        # Without a score no error can be weighed, so the cause takes all.
        first = [trigger] if trigger else overflows[:1]
        return Blame(overflows, trigger, dict.fromkeys(first, 1.0), set(filter(None, [trigger])))

    if trial.differentiable or overflows:
        harms = {op: op.own.harm for op in ops if op.sensitive and op.own.harm}
        harms |= {op: _NEGLIGIBLE_HARM for op in overflows if op not in harms}
        measured = _measured_harms(harms, overflows, experiment)
    else:
        harms, measured = _harms_by_halving(inexact, outcome.harm, acceptable, experiment)
    trigger = None
    if not acceptable and not overflows and sum((harms | measured).values()) < _EXPLAINED * outcome.harm:
        trigger = tipping_op(inexact, lambda chosen: experiment(chosen).harm > _REPRODUCED * outcome.harm)
        measured |= {trigger: outcome.harm} if trigger else {}
    harms |= measured
    total = sum(harms.values())
    shares = {op: harm / total for op, harm in harms.items() if total}
    return Blame(overflows, trigger, shares, set(measured), total / outcome.harm if outcome.harm else 1.0)


def _fails_alike(experiment: Outcome, outcome: Outcome) -> bool:
    """A NaN and an exception are one kind of failure, since a NaN that becomes an index raises."""
    return experiment.status is outcome.status or {experiment.status, outcome.status} == {
        Status.NOT_FINITE,
        Status.RAISED,
    }


def _measured_harms(
    estimates: dict[OpRecord, float], overflows: list[OpRecord], experiment: Experiment
) -> dict[OpRecord, float]:
    """Of the sites with the highest estimates, each rounded alone."""

    def estimate(site: list[OpRecord]) -> float:
        return sum(estimates[op] for op in site)

    sites, total = sorted(by_site(estimates).values(), key=lambda site: -estimate(site)), sum(estimates.values())
    suspects = sites[:1] + [site for site in sites[1:_MOST_SUSPECTS] if estimate(site) > _SUSPECT_SHARE * total]
    # An overflow's estimate takes it to be clipped. Unless the model does clip it, the real harm is far greater.
    suspects += [site for site in sites if site not in suspects and set(site) & set(overflows[:_MOST_SUSPECTS])]
    measured: dict[OpRecord, float] = {}
    for site in suspects:
        if (harm := experiment(site).harm) == math.inf:  # the real run is finite, so there the model clips it
            harm = experiment(site, clip=True).harm
        if 0 < harm < math.inf:
            whole = estimate(site)
            measured |= {op: estimates[op] / whole * harm for op in site}
    return measured


def _harms_by_halving(
    ops: list[OpRecord], harm: float, acceptable: bool, experiment: Experiment
) -> tuple[dict[OpRecord, float], dict[OpRecord, float]]:
    """Of all, and of those that were rounded alone. Within a group, each op's own relative error stands in."""
    errors = {op: max(op.own.noise / op.own.signal if op.own.signal else 0.0, _LEAST_ERROR) for op in ops}
    sites, mean = list(by_site(ops).values()), sum(errors.values()) / max(len(errors), 1)
    if not harm or not sites:
        return {}, {}

    def size_of(site: _Site) -> float:
        return sum(errors[op] + mean for op in site)  # an op that lost much is alone sooner

    def harm_of(chosen: Sequence[_Site]) -> float:
        """A part that does more harm than the whole did so by chance, as when it tips a decision."""
        return min(experiment([op for site in chosen for op in site]).harm, harm)

    def worst(groups: list[OpGroup[_Site]]) -> tuple[OpGroup[_Site], Parts[_Site]] | None:
        group = max((each for each in groups if len(each.items) > 1), key=lambda each: each.harm, default=None)
        is_suspect = group and group.harm > _SUSPECT_SHARE * sum(each.harm for each in groups)
        return (group, halves(group.items, size_of)) if group and is_suspect else None

    harms, measured = dict[OpRecord, float](), dict[OpRecord, float]()
    runs = _RUNS_IF_ACCEPTABLE if acceptable else _MOST_RUNS
    for group in halved([OpGroup(sites, harm)], worst, harm_of, runs):
        total = sum(errors[op] for site in group.items for op in site)
        own = {op: group.harm * errors[op] / total for site in group.items for op in site if group.harm}
        harms |= own
        measured |= own if len(group.items) == 1 else {}
    return harms, measured


def _harmful_overflows(ops: list[OpRecord], outcome: Outcome, experiment: Experiment) -> list[OpRecord]:
    """Gradients decide most. Where they are zero or missing, an infinity can still do harm, so it is tried.

    So is one whose stake would matter if its n elements all erred the same way, as in a sum, for n times the harm.
    """
    harmful, doubtful = set(), []
    for op in ops:
        own = op.own
        if not (own.overflow or own.broken or (own.hidden_overflow and not any(each.overflowed for each in op.inputs))):
            continue
        if op.sensitive and (own.broken or own.overflow_stake > _NEGLIGIBLE_HARM):
            harmful.add(op)
        elif not outcome.scored or not op.sensitive or own.overflow_stake * own.overflow > _NEGLIGIBLE_HARM:
            doubtful.append(op)
    limit = max(_REPRODUCED * outcome.harm, _NEGLIGIBLE_HARM)
    limit = min(limit, _HARMFUL) if outcome.scored else limit  # the worst overflow must not hide the others

    def does_harm(chosen: Sequence[OpRecord]) -> bool:
        by_rounding = sum(op.own.harm for op in chosen if op.sensitive and outcome.scored)
        return experiment(chosen).harm >= limit + _ESTIMATE_ERROR * by_rounding

    harmful.update(failing_alone(doubtful, does_harm))
    return [op for op in ops if op in harmful]
