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
from numstab_core.rules.rule import Location, RuleTable, Words
from numstab_core.rules.training.faults import fault_text, fault_words

# What is usual at a step is the median of up to 50 before it, which no short spike can move. It takes 8 to say.
_WINDOW, _SHORTEST_WINDOW = 50, 8
_MOST_SPIKES = 20


class Training:
    """A run's curves, with a row for each step."""

    location = Location()

    def __init__(self, curves: pd.DataFrame) -> None:
        self.curves, self.failed = curves, failures(curves)
        self.skipped = curves[curves["skipped"] & curves["fault"].notna()].drop(self.failed.index, errors="ignore")
        self.scaled = curves[curves["loss_scale"].notna()]
        # If it never recovers, what follows the first NaN says nothing more.
        if (failure := first_failure(curves)) is not None and not np.isfinite(curves["loss"].iloc[-1]):
            curves = curves[curves["step"] < failure]
        self.with_norm, self.with_loss = (curves[np.isfinite(curves[key])] for key in ("grad_norm", "loss"))

    @cached_property
    def early_norm(self) -> float:
        """0 if there is none to go by."""
        norm = self.with_norm["grad_norm"]
        return float(norm.iloc[: min(_SHORTEST_WINDOW, len(norm) // 2)].median()) if len(norm) > 1 else 0.0


def _usual(values: "pd.Series[float]", quantile: float = 0.5) -> "pd.Series[float]":
    return values.rolling(_WINDOW, _SHORTEST_WINDOW).quantile(quantile).shift()


CURVES: RuleTable[Training] = RuleTable()


@CURVES.rule(
    "non_finite",
    Severity.UNSAFE,
    when=lambda run: len(run.failed),
    basis="One step that is not finite spoils the weights for good, unless a loss scaler skips it.",
)
def non_finite(run: Training) -> Words:
    step, fault = int(run.failed["step"].iloc[0]), run.failed["fault"].iloc[0]
    more = f" {counted(len(run.failed) - 1, 'later step')} went the same way." if len(run.failed) > 1 else ""
    words = fault_words(step, fault)
    return words._replace(message=words.message + more)


@CURVES.rule(
    "skipped_steps",
    lambda run: Severity.RISKY if 100 <= len(run.skipped) > len(run.curves) / 10 else Severity.INFO,
    when=lambda run: len(run.skipped),
    basis="GradScaler skips some 16 steps at most to find its level, then one in 2,000. 100 steps and a tenth of the "
    "run are far beyond both.",
)
def skipped_steps(run: Training) -> Words:
    step, fault = int(run.skipped["step"].iloc[0]), run.skipped["fault"].iloc[0]
    return Words(
        f"The loss scaler skipped {len(run.skipped):,} of {counted(len(run.curves), 'step')}. "
        f"{fault_text(step, fault)}",
        "A few skips are normal while a dynamic scale settles. If they keep coming, lower the scale or use bf16.",
        Location(module=str(fault["module"]), step=step),
    )


def _ends_in_doubt(run: Training) -> bool:
    """A scaler's overflow is an infinity more often than a NaN, and it seldom comes just once."""
    last = run.curves.iloc[-1] if len(run.skipped) == 1 else None
    return (
        last is not None
        and bool(last["skipped"])
        and last["fault"]["phase"] == "unknown"
        and math.isnan(last["grad_norm"])
    )


@CURVES.rule("last_step", Severity.RISKY, when=_ends_in_doubt, basis="Unknown is never fine.")
def ends_in_doubt(run: Training) -> Words:
    return Words(
        "The last logged gradient norm is NaN, and no later step shows whether a loss scaler skipped that update.",
        "In fp16 with a scaler, it did no harm. Otherwise scan the checkpoint for NaN.",
        Location(step=int(run.curves["step"].iloc[-1])),
    )


def _at_floor(run: Training) -> "pd.Series[bool]":
    scale = run.scaled["loss_scale"]
    return (scale <= 1) & run.scaled["skipped"] & (scale.cummax() > 1)


def _fallen(run: Training) -> "pd.Series[bool]":
    """Against the highest scale that has worked, since the first steps back off from one that never did."""
    scale = run.scaled["loss_scale"]
    return _at_floor(run) | (scale * 2**6 <= scale.where(~run.scaled["skipped"], 0).cummax())


@CURVES.rule(
    "loss_scale_collapse",
    lambda run: Severity.UNSAFE if _at_floor(run).any() else Severity.RISKY,
    when=lambda run: _fallen(run).any(),
    basis="A healthy scale moves a halving or two about its level, so six are a collapse. Gradients that overflow at a "
    "scale of 1 are beyond any scaling.",
)
def loss_scale_collapse(run: Training) -> Words:
    fallen = run.scaled[_fallen(run)]
    step = int(fallen["step"].iloc[0])
    return Words(
        f"The loss scale collapses: by step {step:,} it has fallen from {power_text(run.scaled['loss_scale'].max())}, "
        f"and it reaches {power_text(fallen['loss_scale'].min())}.",
        "Gradients keep overflowing, or are NaN for another reason. Look at the first layer that is not finite.",
        Location(step=step),
    )


_EXPLOSION = 100.0


def _exploded(run: Training) -> pd.DataFrame:
    """Those steps, with the norm that was usual. A converged run has a tiny norm, and may leave it without harm."""
    norm, early = run.with_norm["grad_norm"], run.early_norm
    usual = _usual(norm).clip(lower=early / _EXPLOSION, upper=early).fillna(early)
    steps: pd.DataFrame = run.with_norm.assign(usual=usual)[norm > _EXPLOSION * usual]
    return steps


@CURVES.rule(
    "exploding_gradient",
    Severity.RISKY,
    when=lambda run: run.early_norm and len(_exploded(run)),
    basis="A hard batch can raise the norm tenfold, so the bar is another tenfold above that.",
)
def exploding_gradient(run: Training) -> Words:
    first = _exploded(run).iloc[0]
    layer = f" Its largest part is in {module_text(first['largest'])}." if first["largest"] else ""
    return Words(
        f"The gradient norm explodes at step {first['step']:,}: {first['grad_norm']:.3g}, where "
        f"{first['usual']:.3g} was usual. It reaches {run.with_norm['grad_norm'].max():.3g}.{layer}",
        "Clip the gradients, or lower the learning rate.",
        Location(module=first["largest"], step=int(first["step"])),
    )


def _vanished(run: Training) -> "pd.Series[bool]":
    norm: pd.Series[float] = run.with_norm["grad_norm"]
    return norm < 1e-6 * run.early_norm


def _has_converged(run: Training) -> bool:
    loss = run.with_norm["loss"]
    return bool(abs(loss.iloc[-_SHORTEST_WINDOW:].median()) < 0.01 * abs(loss.iloc[0]))


@CURVES.rule(
    "vanishing_gradient",
    Severity.RISKY,
    when=lambda run: run.early_norm and _vanished(run).iloc[-_SHORTEST_WINDOW:].all() and not _has_converged(run),
    basis="A millionth of the first norms is near their fp32 rounding. Only a loss under 1% of its start earns it.",
)
def vanishing_gradient(run: Training) -> Words:
    step = int(run.with_norm["step"][_vanished(run)[::-1].cummin()[::-1]].iloc[0])
    return Words(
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
    back_by: int | None = None


SPIKES: RuleTable[LossRise] = RuleTable()


@SPIKES.rule(
    "loss_spike",
    Severity.RISKY,
    when=lambda at: at.loss - at.usual > np.maximum(10 * at.deviation, 0.25 * abs(at.usual)).clip(0.1 * at.early_loss),
    basis="Ten deviations are not noise, even with heavy tails. A quarter of the usual loss, and a tenth of the early "
    "one, keep the jitter of a smooth or converged run out.",
)
def loss_spike(at: LossRise) -> Words:
    outcome = "It has not come back." if at.back_by is None else f"It is back by step {at.back_by:,}."
    return Words(
        f"The loss spikes to {at.loss:.4g} at step {at.location.step:,}, from about {at.usual:.4g}. {outcome}",
        "Look at that step's batch. If spikes recur, lower the learning rate or Adam's beta2, or clip the gradients.",
    )


def _spikes(curves: pd.DataFrame) -> Iterator[Finding]:
    """One for each unbroken stretch, highest first."""
    if curves.empty:
        return
    loss, steps, early = curves["loss"], curves["step"], abs(curves["loss"].iloc[:_SHORTEST_WINDOW].median())
    usual, deviation = _usual(loss), (_usual(loss, 0.75) - _usual(loss, 0.25)) / 1.349
    rise, high = loss - usual, loss_spike.when(LossRise(loss, usual, deviation, early))
    peaks = rise[high].groupby((~high).cumsum()[high]).idxmax()
    for index in rise[peaks].nlargest(_MOST_SPIKES).index:
        back = steps[(steps > steps[index]) & (loss <= usual[index] + rise[index] / 10)]
        location, back_by = Location(step=int(steps[index])), next(iter(back), None)
        yield loss_spike.finding(LossRise(loss[index], usual[index], deviation[index], early, location, back_by))


_CLIMB = 3.0


def _limit_passed(run: Training) -> float | None:
    """By what is no spike: a blow-up before any loss has become usual, or a slow climb."""
    if len(loss := run.with_loss["loss"]) < 2:
        return None
    first, early, late = loss.iloc[0], loss.iloc[:_SHORTEST_WINDOW], loss.iloc[-_SHORTEST_WINDOW:]
    if first > 0 and early.max() > _EXPLOSION * first and early.median() > _CLIMB * first:
        return float(_EXPLOSION * first)
    limit = float(early.max() + (_CLIMB - 1) * early.abs().max())
    return limit if late.min() > limit else None


TREND: RuleTable[Training] = RuleTable()


@TREND.rule(
    "diverging_loss",
    Severity.RISKY,
    when=lambda run: _limit_passed(run) is not None,
    basis="An untrained model's loss is about the worst that a healthy run sees, so three times that is no phase.",
)
def diverging_loss(run: Training) -> Words:
    loss, limit = run.with_loss["loss"], _limit_passed(run)
    assert limit is not None
    step = int(run.with_loss["step"][loss > limit].iloc[0])
    return Words(
        f"The loss diverges: from {loss.iloc[0]:.4g} at first, it passes {limit:.4g} at step {step:,}, reaches "
        f"{loss.max():.4g} and ends at {loss.iloc[-1]:.4g}.",
        "Lower the learning rate, or warm it up.",
        Location(step=step),
    )


def curve_findings(curves: pd.DataFrame) -> list[Finding]:
    run = Training(curves)
    return [*CURVES.findings(run), *_spikes(run.with_loss), *TREND.findings(run)]
