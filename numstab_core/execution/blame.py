"""Decides which ops caused the output's error, and how much of it each did. See docs/models.md."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from numstab_core.execution.bisection import failing_alone, tipping_step
from numstab_core.execution.records import OpRecord
from numstab_core.models.tasks.scoring import Outcome
from numstab_core.results.sites import Site

_NEGLIGIBLE_HARM = 1e-8  # 80 dB: below what rounding the output to fp16 costs
_MOST_SUSPECTS, _SUSPECT_SHARE = 3, 0.1
_EXPLAINED = 0.1  # if the shares add up to less of the real harm than this, gradients have missed its cause


class Experiment(Protocol):
    def __call__(self, chosen: Sequence[OpRecord], clip: bool = False) -> Outcome:
        """The outcome with only these steps rounded; with `clip`, their overflows are clipped."""


@dataclass(frozen=True)
class Blame:
    overflows: list[OpRecord]  # those that change the output, in order
    trigger: OpRecord | None  # a rounding that is no overflow, and yet breaks the run
    shares: dict[OpRecord, float]
    measured: set[OpRecord]


def by_site(steps: Sequence[OpRecord]) -> dict[Site, list[OpRecord]]:
    sites: dict[Site, list[OpRecord]] = {}
    for step in steps:
        sites.setdefault(step.key.site, []).append(step)
    return sites


def assign_blame(steps: list[OpRecord], outcome: Outcome, acceptable: bool, experiment: Experiment) -> Blame:
    overflows = _harmful_overflows(steps, outcome, experiment)
    inexact = [step for step in steps if step.inexact and step.counterpart]
    if not outcome.finite:
        earlier = [step for step in inexact if not overflows or steps.index(step) < steps.index(overflows[0])]
        trigger = tipping_step(earlier, lambda chosen: not experiment(chosen).finite)
        # Nothing after the first NaN can be weighed, so its cause takes all.
        first = [trigger] if trigger else overflows[:1]
        return Blame(overflows, trigger, dict.fromkeys(first, 1.0), set(filter(None, [trigger])))

    harms = {step: step.own.harm for step in steps if step.sensitive and step.own.harm}
    harms |= {step: _NEGLIGIBLE_HARM for step in overflows if step not in harms}
    sites = sorted(by_site(list(harms)).values(), key=lambda site: -sum(harms[step] for step in site))
    total = sum(harms.values())
    suspects = sites[:1] + [
        site for site in sites[1:_MOST_SUSPECTS] if sum(map(harms.__getitem__, site)) > _SUSPECT_SHARE * total
    ]
    # An overflow's estimate takes it to be clipped. Unless the model does clip it, the real harm is far greater.
    suspects += [site for site in sites if site not in suspects and set(site) & set(overflows[:_MOST_SUSPECTS])]
    measured: set[OpRecord] = set()
    for site in suspects:
        estimate = sum(harms[step] for step in site)
        if (harm := experiment(site).harm) == math.inf:  # the real run is finite, so there the model clips it
            harm = experiment(site, clip=True).harm
        if 0 < harm < math.inf:
            harms |= {step: harms[step] / estimate * harm for step in site}
            measured.update(site)

    trigger = None
    if not acceptable and not overflows and sum(harms.values()) < _EXPLAINED * outcome.harm:
        trigger = tipping_step(inexact, lambda chosen: experiment(chosen).harm > outcome.harm / 4)
        if trigger:
            harms[trigger] = outcome.harm
            measured.add(trigger)
    total = sum(harms.values())
    return Blame(overflows, trigger, {step: harm / total for step, harm in harms.items() if total}, measured)


def _overflowed(step: OpRecord) -> bool:
    return bool(step.own.overflow or step.own.hidden_overflow)


def _harmful_overflows(steps: list[OpRecord], outcome: Outcome, experiment: Experiment) -> list[OpRecord]:
    """Gradients decide most. Where they are zero or missing, an infinity can still do harm, so it is tried."""
    harmful, doubtful = set(), []
    for step in steps:
        own = step.own
        if not (own.overflow or own.broken or (own.hidden_overflow and not any(map(_overflowed, step.inputs)))):
            continue
        if step.sensitive and (own.broken or own.overflow_stake > _NEGLIGIBLE_HARM):
            harmful.add(step)
        elif not outcome.finite or not step.sensitive:
            doubtful.append(step)
    limit = max(outcome.harm / 4, _NEGLIGIBLE_HARM)
    harmful.update(failing_alone(doubtful, lambda chosen: experiment(chosen).harm >= limit))
    return [step for step in steps if step in harmful]
