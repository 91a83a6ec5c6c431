"""The rules for a run's loss: whether it is alive, and whether it spikes or diverges."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.training.training_curves import SHORTEST_WINDOW, TrainingCurves, last_rows, lasts, usual_before

_MOST_SPIKES = 20
_QUARTILES_PER_DEVIATION = 1.349  # the interquartile range of a normal distribution


@dataclass(frozen=True)
class LossRise:
    """How far the loss lies above what is usual. The rule's condition gets every step at once, and its words one."""

    loss: Any
    usual: Any
    deviation: Any  # the standard deviation that the usual quartiles imply
    early_loss: float
    location: Location = Location()  # noqa: RUF009
    back_by: int | None = None  # the step by which nine tenths of the rise are gone
    is_lasting: bool = False


SPIKES: RuleTable[LossRise] = RuleTable()


@SPIKES.rule(
    "loss_spike",
    lambda rise: Severity.RISKY if rise.is_lasting else Severity.INFO,
    when=lambda rise: (
        rise.loss - rise.usual > np.maximum(10 * rise.deviation, 0.25 * abs(rise.usual)).clip(0.1 * rise.early_loss)
    ),
    basis="Ten deviations are not noise, even with heavy tails. A quarter of the usual loss, and a tenth of the early "
    "one, keep the jitter of a smooth or converged run out.",
)
def loss_spike(rise: LossRise) -> FindingText:
    outcome = "It has not come back." if rise.back_by is None else f"It is back by step {rise.back_by:,}."
    if not rise.is_lasting and rise.back_by is not None:
        outcome = "It is back at once, as after a hard batch."
    return FindingText(
        f"The loss spikes to {rise.loss:.4g} at step {rise.location.step:,}, from about {rise.usual:.4g}. {outcome}",
        "Look at that step's batch. If spikes recur, lower the learning rate or Adam's beta2, or clip the gradients.",
    )


def _spikes(curves: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding for each unbroken stretch of high loss, the lasting and the highest first."""
    if curves.empty:
        return
    loss, steps = curves["loss"], curves["step"]
    early_loss = abs(loss.iloc[:SHORTEST_WINDOW].median())
    usual = usual_before(loss)
    deviation = (usual_before(loss, 0.75) - usual_before(loss, 0.25)) / _QUARTILES_PER_DEVIATION
    rise = loss - usual
    is_high = loss_spike.when(LossRise(loss, usual, deviation, early_loss))
    is_lasting = lasts(steps, is_high)
    stretch_numbers = (~is_high).cumsum()[is_high]
    peaks = rise[is_high].groupby(stretch_numbers).idxmax()
    for index in sorted(peaks, key=lambda peak: (is_lasting[peak], rise[peak]), reverse=True)[:_MOST_SPIKES]:
        recovered = steps[(steps > steps[index]) & (loss <= usual[index] + rise[index] / 10)]
        spike = LossRise(
            loss=loss[index],
            usual=usual[index],
            deviation=deviation[index],
            early_loss=early_loss,
            location=Location(step=int(steps[index])),
            back_by=next(iter(recovered), None),
            is_lasting=bool(is_lasting[index]),
        )
        yield loss_spike.finding(spike)


_CLIMB, _BLOW_UP = 3.0, 100.0  # times the early loss


def _limit_passed(run: TrainingCurves) -> float | None:
    """Return the limit that a diverging loss has passed, or None if it does not diverge.

    That covers what is no spike: a blow-up before any loss has become usual, or a slow climb.
    """
    loss = run.with_loss["loss"]
    if len(loss) < 2:
        return None
    first = loss.iloc[0]
    early = loss.iloc[:SHORTEST_WINDOW]
    late = loss.iloc[-SHORTEST_WINDOW:]
    if first > 0 and early.max() > _BLOW_UP * first and early.median() > _CLIMB * first:
        return float(_BLOW_UP * first)
    limit = float(early.max() + (_CLIMB - 1) * early.abs().max())
    return limit if late.min() > limit else None


def is_diverging(run: TrainingCurves) -> bool:
    return _limit_passed(run) is not None


TREND: RuleTable[TrainingCurves] = RuleTable()


@TREND.rule(
    "diverging_loss",
    Severity.RISKY,
    when=is_diverging,
    basis="An untrained model's loss is about the worst that a healthy run sees, so three times that is no phase.",
)
def diverging_loss(run: TrainingCurves) -> FindingText:
    loss = run.with_loss["loss"]
    limit = _limit_passed(run)
    assert limit is not None
    step = int(run.with_loss["step"][loss > limit].iloc[0])
    return FindingText(
        f"The loss diverges: from {loss.iloc[0]:.4g} at first, it passes {limit:.4g} at step {step:,}, reaches "
        f"{loss.max():.4g} and ends at {loss.iloc[-1]:.4g}.",
        "Lower the learning rate, or warm it up.",
        Location(step=step),
    )


def _frozen_steps(run: TrainingCurves) -> pd.DataFrame:
    """Return the last steps, over which the loss has had exactly one value."""
    loss = run.with_loss["loss"]
    return last_rows(run.with_loss, loss == loss.iloc[-1]) if len(loss) else pd.DataFrame()


def _is_dead(run: TrainingCurves) -> bool:
    frozen = _frozen_steps(run)
    if len(frozen) < 3 or frozen["step"].iloc[-1] - frozen["step"].iloc[0] < SHORTEST_WINDOW:
        return False
    before = run.with_loss["loss"].iloc[: -len(frozen)].iloc[-3:]
    if before.empty:  # a policy's loss may be 0 by construction, and still have a gradient
        return not (frozen["grad_norm"] > 0).any()
    return bool((before - frozen["loss"].iloc[0]).abs().min() > 0.1 * run.early_loss)


@TREND.rule(
    "dead_loss",
    Severity.UNSAFE,
    when=lambda run: _is_dead(run) and not is_diverging(run),
    basis="A loss that converges comes to rest by degrees. One that drops onto a value by a tenth of its early size, "
    "and never leaves it, has stopped depending on the model.",
)
def dead_loss(run: TrainingCurves) -> FindingText:
    first = _frozen_steps(run).iloc[0]
    return FindingText(
        f"The loss is dead: from step {first['step']:,} on, it is exactly {first['loss']:.4g} at every step.",
        "A Trainer logs 0 where every loss was NaN, so scan the checkpoint for NaN. Otherwise look for batches whose "
        "labels are all ignored, or for an output that has become constant.",
        Location(step=int(first["step"])),
    )


def loss_findings(run: TrainingCurves) -> list[Finding]:
    return [*_spikes(run.with_loss), *TREND.findings(run)]


@dataclass(frozen=True)
class FailedEvaluation:
    """One loss of a Trainer's evaluations, at the first step at which it was not finite."""

    name: str
    location: Location
    has_recovered: bool


EVALUATION: RuleTable[FailedEvaluation] = RuleTable()


@EVALUATION.rule(
    "dead_loss",
    lambda loss: Severity.RISKY if loss.has_recovered else Severity.UNSAFE,
    when=lambda loss: True,
    basis="Unlike the training loss, it is logged as it is.",
)
def evaluation_not_finite(loss: FailedEvaluation) -> FindingText:
    return FindingText(
        f"{loss.name} is not finite at step {loss.location.step:,}.",
        "Scan the checkpoint for NaN. If it has none, look for an overflow in 16 bits, or a batch without labels.",
    )
