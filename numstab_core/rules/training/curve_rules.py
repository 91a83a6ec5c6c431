"""The rules for a run's loss, gradient norm and loss scale."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.base.phrases import counted, power_text
from numstab_core.results.curves import failures, first_failure
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import module_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.training.faults import fault_text, fault_words

# What is usual at a step is the median of up to 50 before it, which no short spike can move. It takes 8 to say.
_WINDOW = 50
_SHORTEST_WINDOW = 8
_MOST_SPIKES = 20
_QUARTILES_PER_DEVIATION = 1.349  # the interquartile range of a normal distribution


class TrainingCurves:
    """A run's curves, with a row for each step, and the subsets of those rows that the rules look at."""

    location = Location()

    def __init__(self, curves: pd.DataFrame) -> None:
        self.curves = curves
        self.failed = failures(curves)
        self.skipped = curves[curves["skipped"] & curves["fault"].notna()].drop(self.failed.index, errors="ignore")
        self.scaled = curves[curves["loss_scale"].notna()]
        # If it never recovers, what follows the first NaN says nothing more.
        failure = first_failure(curves)
        if failure is not None and not np.isfinite(curves["loss"].iloc[-1]):
            curves = curves[curves["step"] < failure]
        self.with_norm = curves[np.isfinite(curves["grad_norm"])]
        self.with_loss = curves[np.isfinite(curves["loss"])]

    @cached_property
    def early_norm(self) -> float:
        """The median gradient norm of the first steps, or 0 if there is none to go by."""
        norm = self.with_norm["grad_norm"]
        return float(norm.iloc[: min(_SHORTEST_WINDOW, len(norm) // 2)].median()) if len(norm) > 1 else 0.0


def _usual(values: "pd.Series[float]", quantile: float = 0.5) -> "pd.Series[float]":
    """Return, for each step, a quantile of the values at the steps before it."""
    return values.rolling(_WINDOW, _SHORTEST_WINDOW).quantile(quantile).shift()


def _skips_too_often(run: TrainingCurves) -> bool:
    return len(run.skipped) >= 100 and len(run.skipped) > len(run.curves) / 10


CURVES: RuleTable[TrainingCurves] = RuleTable()


@CURVES.rule(
    "non_finite",
    Severity.UNSAFE,
    when=lambda run: len(run.failed),
    basis="One step that is not finite spoils the weights for good, unless a loss scaler skips it.",
)
def non_finite(run: TrainingCurves) -> FindingText:
    step = int(run.failed["step"].iloc[0])
    fault = run.failed["fault"].iloc[0]
    more = f" {counted(len(run.failed) - 1, 'later step')} went the same way." if len(run.failed) > 1 else ""
    words = fault_words(step, fault)
    return words._replace(message=words.message + more)


@CURVES.rule(
    "skipped_steps",
    lambda run: Severity.RISKY if _skips_too_often(run) else Severity.INFO,
    when=lambda run: len(run.skipped),
    basis="GradScaler skips some 16 steps at most to find its level, then one in 2,000. 100 steps and a tenth of the "
    "run are far beyond both.",
)
def skipped_steps(run: TrainingCurves) -> FindingText:
    step = int(run.skipped["step"].iloc[0])
    fault = run.skipped["fault"].iloc[0]
    return FindingText(
        f"The loss scaler skipped {len(run.skipped):,} of {counted(len(run.curves), 'step')}. "
        f"{fault_text(step, fault)}",
        "A few skips are normal while a dynamic scale settles. If they keep coming, lower the scale or use bf16.",
        Location(module=str(fault["module"]), step=step),
    )


def _ends_in_doubt(run: TrainingCurves) -> bool:
    """Whether a log ends with its only NaN norm, which may or may not be a step that a scaler skipped.

    A scaler's overflow is an infinity more often than a NaN, and it seldom comes just once.
    """
    if len(run.skipped) != 1:
        return False
    last = run.curves.iloc[-1]
    return bool(last["skipped"]) and last["fault"]["phase"] == "unknown" and math.isnan(last["grad_norm"])


@CURVES.rule("last_step", Severity.RISKY, when=_ends_in_doubt, basis="Unknown is never fine.")
def ends_in_doubt(run: TrainingCurves) -> FindingText:
    return FindingText(
        "The last logged gradient norm is NaN, and no later step shows whether a loss scaler skipped that update.",
        "In fp16 with a scaler, it did no harm. Otherwise scan the checkpoint for NaN.",
        Location(step=int(run.curves["step"].iloc[-1])),
    )


def _at_floor(run: TrainingCurves) -> "pd.Series[bool]":
    """Mark the steps that were skipped although the scale had come down to 1."""
    scale = run.scaled["loss_scale"]
    return (scale <= 1) & run.scaled["skipped"] & (scale.cummax() > 1)


def _has_collapsed(run: TrainingCurves) -> "pd.Series[bool]":
    """Mark the steps whose scale is far below the highest that has worked.

    The first steps back off from a scale that never worked, which is no collapse.
    """
    scale = run.scaled["loss_scale"]
    highest_that_worked = scale.where(~run.scaled["skipped"], 0).cummax()
    return _at_floor(run) | (scale * 2**6 <= highest_that_worked)


@CURVES.rule(
    "loss_scale_collapse",
    lambda run: Severity.UNSAFE if _at_floor(run).any() else Severity.RISKY,
    when=lambda run: _has_collapsed(run).any(),
    basis="A healthy scale moves a halving or two about its level, so six are a collapse. Gradients that overflow at a "
    "scale of 1 are beyond any scaling.",
)
def loss_scale_collapse(run: TrainingCurves) -> FindingText:
    fallen = run.scaled[_has_collapsed(run)]
    step = int(fallen["step"].iloc[0])
    return FindingText(
        f"The loss scale collapses: by step {step:,} it has fallen from {power_text(run.scaled['loss_scale'].max())}, "
        f"and it reaches {power_text(fallen['loss_scale'].min())}.",
        "Gradients keep overflowing, or are NaN for another reason. Look at the first layer that is not finite.",
        Location(step=step),
    )


_EXPLOSION = 100.0  # times the usual norm, or the first loss


def _exploded(run: TrainingCurves) -> pd.DataFrame:
    """Return the steps whose norm exploded, with the `usual` norm at each.

    A converged run has a tiny norm, and may leave it without harm, so the usual norm has a floor.
    """
    norm = run.with_norm["grad_norm"]
    early = run.early_norm
    usual = _usual(norm).clip(lower=early / _EXPLOSION, upper=early).fillna(early)
    steps: pd.DataFrame = run.with_norm.assign(usual=usual)[norm > _EXPLOSION * usual]
    return steps


@CURVES.rule(
    "exploding_gradient",
    Severity.RISKY,
    when=lambda run: run.early_norm and len(_exploded(run)),
    basis="A hard batch can raise the norm tenfold, so the bar is another tenfold above that.",
)
def exploding_gradient(run: TrainingCurves) -> FindingText:
    first = _exploded(run).iloc[0]
    layer = f" Its largest part is in {module_text(first['largest'])}." if first["largest"] else ""
    return FindingText(
        f"The gradient norm explodes at step {first['step']:,}: {first['grad_norm']:.3g}, where "
        f"{first['usual']:.3g} was usual. It reaches {run.with_norm['grad_norm'].max():.3g}.{layer}",
        "Clip the gradients, or lower the learning rate.",
        Location(module=first["largest"], step=int(first["step"])),
    )


def _vanished(run: TrainingCurves) -> "pd.Series[bool]":
    norm: pd.Series[float] = run.with_norm["grad_norm"]
    return norm < 1e-6 * run.early_norm


def _has_converged(run: TrainingCurves) -> bool:
    loss = run.with_norm["loss"]
    return bool(abs(loss.iloc[-_SHORTEST_WINDOW:].median()) < 0.01 * abs(loss.iloc[0]))


@CURVES.rule(
    "vanishing_gradient",
    Severity.RISKY,
    when=lambda run: run.early_norm and _vanished(run).iloc[-_SHORTEST_WINDOW:].all() and not _has_converged(run),
    basis="A millionth of the first norms is near their fp32 rounding. Only a loss under 1% of its start earns it.",
)
def vanishing_gradient(run: TrainingCurves) -> FindingText:
    stays_vanished = _vanished(run)[::-1].cummin()[::-1]
    step = int(run.with_norm["step"][stays_vanished].iloc[0])
    return FindingText(
        f"The gradient norm vanishes from step {step:,} on: {run.with_norm['grad_norm'].iloc[-1]:.3g}, after "
        f"{run.early_norm:.3g} at first.",
        "Unless the run has converged, look for saturated or dead activations, or for underflow in fp16.",
        Location(step=step),
    )


@dataclass(frozen=True)
class LossRise:
    """How far the loss lies above what is usual. The rule's condition gets every step at once, and its words one."""

    loss: Any
    usual: Any
    deviation: Any  # the standard deviation that the usual quartiles imply
    early_loss: float
    location: Location = Location()  # noqa: RUF009
    back_by: int | None = None  # the step by which nine tenths of the rise are gone


SPIKES: RuleTable[LossRise] = RuleTable()


@SPIKES.rule(
    "loss_spike",
    Severity.RISKY,
    when=lambda rise: (
        rise.loss - rise.usual > np.maximum(10 * rise.deviation, 0.25 * abs(rise.usual)).clip(0.1 * rise.early_loss)
    ),
    basis="Ten deviations are not noise, even with heavy tails. A quarter of the usual loss, and a tenth of the early "
    "one, keep the jitter of a smooth or converged run out.",
)
def loss_spike(rise: LossRise) -> FindingText:
    outcome = "It has not come back." if rise.back_by is None else f"It is back by step {rise.back_by:,}."
    return FindingText(
        f"The loss spikes to {rise.loss:.4g} at step {rise.location.step:,}, from about {rise.usual:.4g}. {outcome}",
        "Look at that step's batch. If spikes recur, lower the learning rate or Adam's beta2, or clip the gradients.",
    )


def _spikes(curves: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding for each unbroken stretch of high loss, the highest first."""
    if curves.empty:
        return
    loss, steps = curves["loss"], curves["step"]
    early_loss = abs(loss.iloc[:_SHORTEST_WINDOW].median())
    usual = _usual(loss)
    deviation = (_usual(loss, 0.75) - _usual(loss, 0.25)) / _QUARTILES_PER_DEVIATION
    rise = loss - usual
    is_high = loss_spike.when(LossRise(loss, usual, deviation, early_loss))
    stretch_numbers = (~is_high).cumsum()[is_high]
    peaks = rise[is_high].groupby(stretch_numbers).idxmax()
    for index in rise[peaks].nlargest(_MOST_SPIKES).index:
        recovered = steps[(steps > steps[index]) & (loss <= usual[index] + rise[index] / 10)]
        spike = LossRise(
            loss=loss[index],
            usual=usual[index],
            deviation=deviation[index],
            early_loss=early_loss,
            location=Location(step=int(steps[index])),
            back_by=next(iter(recovered), None),
        )
        yield loss_spike.finding(spike)


_CLIMB = 3.0  # times the early loss


def _limit_passed(run: TrainingCurves) -> float | None:
    """Return the limit that a diverging loss has passed, or None if it does not diverge.

    That covers what is no spike: a blow-up before any loss has become usual, or a slow climb.
    """
    loss = run.with_loss["loss"]
    if len(loss) < 2:
        return None
    first = loss.iloc[0]
    early = loss.iloc[:_SHORTEST_WINDOW]
    late = loss.iloc[-_SHORTEST_WINDOW:]
    if first > 0 and early.max() > _EXPLOSION * first and early.median() > _CLIMB * first:
        return float(_EXPLOSION * first)
    limit = float(early.max() + (_CLIMB - 1) * early.abs().max())
    return limit if late.min() > limit else None


TREND: RuleTable[TrainingCurves] = RuleTable()


@TREND.rule(
    "diverging_loss",
    Severity.RISKY,
    when=lambda run: _limit_passed(run) is not None,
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


def curve_findings(curves: pd.DataFrame) -> list[Finding]:
    """Judge a run's curves, as `results.curves.from_notes` gives them."""
    run = TrainingCurves(curves)
    return [*CURVES.findings(run), *_spikes(run.with_loss), *TREND.findings(run)]
