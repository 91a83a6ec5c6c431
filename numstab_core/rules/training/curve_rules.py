"""The rules for a run's gradient norm and loss scale, and for its steps that were not finite."""

import math

import pandas as pd

from numstab_core.base.phrases import counted, power_text
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import module_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.training.faults import fault_text, fault_words
from numstab_core.rules.training.loss_rules import is_diverging, loss_findings
from numstab_core.rules.training.training_curves import (
    CONVERGED,
    SHORTEST_WINDOW,
    TrainingCurves,
    last_rows,
    lasts,
    usual_before,
)

_SEARCH = 24  # steps, in which a dynamic loss scale comes down from any start to its level


def _severity_of_skips(run: TrainingCurves) -> Severity:
    if len(run.curves) > _SEARCH and run.curves["skipped"].iloc[-_SEARCH - 1 :].all():
        return Severity.UNSAFE
    return Severity.RISKY if len(run.skipped) > _SEARCH + len(run.curves) / 10 else Severity.INFO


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
    before = TrainingCurves(run.curves[run.curves["step"] < step])
    if is_diverging(before) or _has_exploded(before):
        more += " The run had been diverging before it."
        words = words._replace(advice="Lower the learning rate, warm it up, or clip the gradients.")
    return words._replace(message=words.message + more)


@CURVES.rule(
    "skipped_steps",
    _severity_of_skips,
    when=lambda run: len(run.skipped),
    basis="GradScaler skips a few steps to find its level, then one in 2,000. A tenth of the run is far beyond that. "
    "A scale that never finds a level lets no update through.",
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


_EXPLOSION = 100.0  # times the usual norm


def _exploded(run: TrainingCurves) -> pd.DataFrame:
    """Return the steps whose norm exploded, with the `usual` norm at each.

    A converged run has a tiny norm, and may leave it without harm, so the usual norm has a floor.
    """
    norm = run.with_norm["grad_norm"]
    early = run.early_norm
    usual = usual_before(norm).clip(lower=early / _EXPLOSION, upper=early).fillna(early)
    is_high = (norm > _EXPLOSION * usual) & (norm > norm.iloc[0])
    is_no_hard_batch = lasts(run.with_norm["step"], is_high) | (norm > _EXPLOSION * early)
    steps: pd.DataFrame = run.with_norm.assign(usual=usual)[is_high & is_no_hard_batch]
    return steps


def _has_exploded(run: TrainingCurves) -> bool:
    return bool(run.early_norm and len(_exploded(run)))


@CURVES.rule(
    "exploding_gradient",
    Severity.RISKY,
    when=_has_exploded,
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


def _without_gradient(run: TrainingCurves) -> pd.DataFrame:
    """Return the steps whose gradient is exactly zero, although there is loss left to learn from."""
    steps = run.with_norm
    has_none = (steps["grad_norm"] == 0) & (steps["loss"].abs() > CONVERGED * run.early_loss)
    starved: pd.DataFrame = steps[has_none]
    return starved


def _is_starved(run: TrainingCurves) -> bool:
    return len(_without_gradient(run)) >= max(len(run.with_norm) / 4, 3)


@CURVES.rule(
    "no_gradient",
    Severity.UNSAFE,
    when=_is_starved,
    basis="A loss that is not zero has a gradient, unless something clamps or flushes it. An odd batch may be clamped "
    "whole, but not a quarter of them.",
)
def zero_gradients(run: TrainingCurves) -> FindingText:
    steps = _without_gradient(run)["step"]
    return FindingText(
        f"No gradient arrives: every one is exactly zero at {len(steps):,} of {counted(len(run.curves), 'step')}, from "
        f"step {steps.iloc[0]:,} on, although the loss is not.",
        "Look for a clamp, a round or a weight of all zeros on the way to the loss. If the run is in fp16, they may "
        "underflow: use a GradScaler, or train in bf16.",
        Location(step=int(steps.iloc[0])),
    )


def _steps_at_rest(run: TrainingCurves) -> pd.DataFrame:
    """Return the last steps, over which the learning rate has been zero."""
    return last_rows(run.curves, run.curves["learning_rate"] == 0)


@CURVES.rule(
    "not_updated",
    lambda run: Severity.UNSAFE if len(_steps_at_rest(run)) > len(run.curves) / 2 else Severity.RISKY,
    when=lambda run: len(_steps_at_rest(run)) >= max(len(run.curves) / 10, 4),
    basis="A schedule reaches zero at its last step. One that stays there for a tenth of the run was made too short.",
)
def zero_learning_rate(run: TrainingCurves) -> FindingText:
    step = int(_steps_at_rest(run)["step"].iloc[0])
    return FindingText(
        f"The learning rate is zero from step {step:,} on, so the optimizer moves nothing.",
        "Give the schedule the run's true length, and step it once for each update.",
        Location(step=step),
    )


def _vanished(run: TrainingCurves) -> "pd.Series[bool]":
    norm: pd.Series[float] = run.with_norm["grad_norm"]
    return norm < 1e-6 * run.early_norm


def _ends_vanished(run: TrainingCurves) -> bool:
    return bool(run.early_norm and _vanished(run).iloc[-SHORTEST_WINDOW:].all())


@CURVES.rule(
    "vanishing_gradient",
    Severity.RISKY,
    when=lambda run: _ends_vanished(run) and not run.has_converged and not _is_starved(run),
    basis="A millionth of the first norms is near their fp32 rounding. Only a loss under 1% of its start earns it.",
)
def vanishing_gradient(run: TrainingCurves) -> FindingText:
    step = int(last_rows(run.with_norm, _vanished(run))["step"].iloc[0])
    return FindingText(
        f"The gradient norm vanishes from step {step:,} on: {run.with_norm['grad_norm'].iloc[-1]:.3g}, after "
        f"{run.early_norm:.3g} at first.",
        "Unless the run has converged, look for saturated or dead activations, or for underflow in fp16.",
        Location(step=step),
    )


def curve_findings(run: TrainingCurves) -> list[Finding]:
    return [*CURVES.findings(run), *loss_findings(run)]
