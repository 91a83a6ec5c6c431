"""What a run's loss, gradient norm and loss scale show. The rules are in docs/training.md."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.base.phrases import counted, power_text
from numstab_core.results.curves import failures, first_failure
from numstab_core.results.verdicts import Finding

_WINDOW, _SHORTEST_WINDOW = 50, 8  # steps that say what is usual
_EXPLOSION = 100.0
_VANISHED = 1e-6
_SPIKE_DEVIATIONS = 10.0
_CLIMB = 3.0
_COLLAPSE = 2.0**6
_MOST_SPIKES = 20
_ADVICE = {
    "forward": "No loss scale can help: the forward pass is at fault. If this layer's input, weights or output were "
    "growing, keep it in fp32 or bf16, or slow the growth. If not, look at this step's batch.",
    "loss": "Compute the loss in fp32, and look for a logarithm of zero, a division by zero or a batch with no labels.",
    "backward": "In fp16, use a lower loss scale. Otherwise look at the ops after this layer for a square root, "
    "logarithm or division at zero, also in a branch that is not taken.",
    "unknown": "Record the run with ns.record to learn the layer.",
}


def curve_findings(curves: pd.DataFrame) -> Iterator[Finding]:
    yield from _failure(curves)
    yield from _skipped(curves)
    yield from _collapse(curves[curves["loss_scale"].notna()])
    if (failure := first_failure(curves)) is not None and not np.isfinite(curves["loss"].iloc[-1]):
        curves = curves[curves["step"] < failure]
    yield from _norms(curves[np.isfinite(curves["grad_norm"])])
    with_loss = curves[np.isfinite(curves["loss"])]
    yield from _spikes(with_loss)
    yield from _divergence(with_loss)


def fault_text(step: int, fault: dict[str, Any]) -> str:
    value, layer = "NaN" if math.isnan(fault["value"]) else "infinite", fault["module"] or "the model"
    return (
        f"At step {step:,}, "
        + {
            "forward": f"the output of {layer} is the first to be {value}.",
            "loss": f"the loss is {value}"
            + (f", though every layer's output, up to {layer}, is finite." if fault["module"] else "."),
            "backward": f"the loss is finite, but the gradient is {value}, first in {layer} ({fault['name']}).",
            "unknown": f"the logged {fault['name']} is {value}.",
        }[fault["phase"]]
    )


def _failure(curves: pd.DataFrame) -> Iterator[Finding]:
    if len(failed := failures(curves)):
        step, fault = int(failed["step"].iloc[0]), failed["fault"].iloc[0]
        more = f" {counted(len(failed) - 1, 'later step')} went the same way." if len(failed) > 1 else ""
        message, advice = fault_text(step, fault) + more, _ADVICE[fault["phase"]]
        yield Finding("non_finite", "unsafe", message, advice, str(fault["name"]), str(fault["module"]), step=step)


def _skipped(curves: pd.DataFrame) -> Iterator[Finding]:
    skipped = curves[curves["skipped"] & curves["fault"].notna()].drop(failures(curves).index, errors="ignore")
    if len(skipped):
        step, fault = int(skipped["step"].iloc[0]), skipped["fault"].iloc[0]
        message = (
            f"{len(skipped):,} of {len(curves):,} steps were skipped by the loss scaler. {fault_text(step, fault)}"
        )
        stuck = len(skipped) >= 2 * _WINDOW and len(skipped) > len(curves) / 10
        advice = "A few are how a dynamic scale finds its level. If they keep coming, lower the scale or use bf16."
        yield Finding(
            "skipped_steps", "risky" if stuck else "info", message, advice, "", str(fault["module"]), step=step
        )


def _collapse(curves: pd.DataFrame) -> Iterator[Finding]:
    """Against the highest scale that has worked, since the first steps back off from one that never did."""
    scale = curves["loss_scale"]
    worked = scale.where(~curves["skipped"], 0).cummax()
    floor = (scale <= 1) & curves["skipped"] & (scale.cummax() > 1)
    if (fallen := floor | (scale * _COLLAPSE <= worked)).any():
        step, lowest = int(curves["step"][fallen].iloc[0]), scale[fallen].min()
        message = (
            f"The loss scale collapses: by step {step:,} it has fallen from {power_text(scale.max())}, and it reaches "
            f"{power_text(lowest)}."
        )
        advice = (
            "Gradients keep overflowing, or are NaN for another reason. Look at the first layer that is not finite."
        )
        yield Finding("loss_scale_collapse", "unsafe" if floor.any() else "risky", message, advice, step=step)


def _usual(values: "pd.Series[float]", quantile: float = 0.5) -> "pd.Series[float]":
    return values.rolling(_WINDOW, _SHORTEST_WINDOW).quantile(quantile).shift()


def _norms(curves: pd.DataFrame) -> Iterator[Finding]:
    norm, loss = curves["grad_norm"], curves["loss"]
    if len(curves) < 2 or not (early := norm.iloc[: min(_SHORTEST_WINDOW, len(norm) // 2)].median()):
        return
    # A run that has converged has a tiny norm, and may leave it without harm.
    baseline = _usual(norm).clip(lower=early / _EXPLOSION, upper=early).fillna(early)
    if (high := norm > _EXPLOSION * baseline).any():
        first = curves[high].iloc[0]
        layer = f" Its largest part is in {first['largest']}." if first["largest"] else ""
        message = (
            f"The gradient norm explodes at step {first['step']:,}: {first['grad_norm']:.3g}, where "
            f"{baseline[high].iloc[0]:.3g} was usual. It reaches {norm.max():.3g}.{layer}"
        )
        advice = "Clip the gradients, or lower the learning rate."
        yield Finding("exploding_gradient", "risky", message, advice, "", first["largest"], step=int(first["step"]))
    converged = abs(loss.iloc[-_SHORTEST_WINDOW:].median()) < 0.01 * abs(loss.iloc[0])
    if (low := norm < _VANISHED * early).iloc[-_SHORTEST_WINDOW:].all() and not converged:
        step = int(curves["step"][low[::-1].cummin()[::-1]].iloc[0])
        message = f"The gradient norm vanishes from step {step:,} on: {norm.iloc[-1]:.3g}, after {early:.3g} at first."
        advice = "Unless the run has converged, look for saturated or dead activations, or for underflow in fp16."
        yield Finding("vanishing_gradient", "risky", message, advice, step=step)


def _spikes(curves: pd.DataFrame) -> Iterator[Finding]:
    """One for each unbroken stretch, highest first."""
    if curves.empty:
        return
    loss = curves["loss"]
    usual, deviation = _usual(loss), (_usual(loss, 0.75) - _usual(loss, 0.25)) / 1.349
    least = 0.1 * abs(loss.iloc[:_SHORTEST_WINDOW].median())
    high = (rise := loss - usual) > np.maximum(_SPIKE_DEVIATIONS * deviation, 0.25 * usual.abs()).clip(least)
    peaks = rise[high].groupby((~high).cumsum()[high]).idxmax()
    for index in rise[peaks].nlargest(_MOST_SPIKES).index:
        step = int(curves["step"][index])
        back = (curves["step"] > step) & (loss <= usual[index] + rise[index] / 10)
        outcome = f"It is back by step {curves['step'][back].iloc[0]:,}." if back.any() else "It has not come back."
        message = f"The loss spikes to {loss[index]:.4g} at step {step:,}, from about {usual[index]:.4g}. {outcome}"
        advice = (
            "Look at that step's batch. If spikes recur, lower the learning rate or Adam's beta2, or "
            "clip the gradients."
        )
        yield Finding("loss_spike", "risky", message, advice, step=step)


def _divergence(curves: pd.DataFrame) -> Iterator[Finding]:
    """What is no spike: a blow-up before any loss has become usual, or a slow climb."""
    if len(curves) < 2:
        return
    loss = curves["loss"]
    first, early, late = loss.iloc[0], loss.iloc[:_SHORTEST_WINDOW], loss.iloc[-_SHORTEST_WINDOW:]
    if first > 0 and early.max() > _EXPLOSION * first and early.median() > _CLIMB * first:
        limit = _EXPLOSION * first
    elif not late.min() > (limit := early.max() + (_CLIMB - 1) * early.abs().max()):
        return
    step = int(curves["step"][loss > limit].iloc[0])
    message = (
        f"The loss diverges: from {first:.4g} at first, it passes {limit:.4g} at step {step:,}, reaches "
        f"{loss.max():.4g} and ends at {loss.iloc[-1]:.4g}."
    )
    yield Finding("diverging_loss", "risky", message, "Lower the learning rate, or warm it up.", step=step)
