"""What a run's layers show over time: headroom that runs out, gradients that vanish, updates that are lost."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS
from numstab_core.results.verdicts import Finding
from numstab_core.rules.training.updates import update_findings

_FEWEST_POINTS, _MOST_POINTS = 5, 200
_HORIZON = 4.0  # times the length of the run so far
_NEAR_BITS = 10.0
_LEAST_GROWTH, _LEAST_FIT = 1.25, 0.9
LAST_STEPS = 3  # of those recorded, which stand for the run as it is now
_VANISHED_NORM, _VANISHED_SHARE = 1e-8, 1e-6


def layer_findings(table: pd.DataFrame, failure: int | None, eps: float | None) -> Iterator[Finding]:
    """From the steps before the first `failure`."""
    steps = np.unique(table["step"].dropna().to_numpy("int64"))
    if not (steps := steps if failure is None else steps[steps < failure]).size:
        return
    recent = steps[min(len(steps) // 2, max(len(steps) - _FEWEST_POINTS, 0)) :]
    chosen = table["step"].isin(recent[::-1][:: -(-len(recent) // _MOST_POINTS)])
    rows = table.loc[chosen, ["step", "name", "module", "role", "format", "peak"]]
    for format in rows["format"].unique():
        yield from _headroom(rows[(rows["format"] == format) & (rows["role"] != "gradient")], format, int(steps[0]))
    last = table[table["step"].isin(steps[-LAST_STEPS:])]
    yield from _vanishing(last)
    yield from update_findings(last, eps)


def _fit(steps: NDArray[np.float64], values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """For each row of values: the slope of the line through them, and the line."""
    centred = steps - steps.mean()
    slope = values @ centred / (centred @ centred)
    return slope, values.mean(1, keepdims=True) + slope[:, None] * centred


def _headroom(rows: pd.DataFrame, format: str, first_step: int) -> Iterator[Finding]:
    """Each peak is extended along a straight line or an exponential, whichever it has followed more closely."""
    peaks = rows.groupby(["name", "module", "step"])["peak"].max().unstack()
    largest = FORMATS[format].largest
    if peaks.shape[1] < _FEWEST_POINTS:
        return
    peaks = peaks[((peaks > 0) & (peaks <= largest)).all(axis=1) & (peaks.iloc[:, -1] > largest * 2**-_NEAR_BITS)]
    steps, values = peaks.columns.to_numpy(float), peaks.to_numpy()
    logs = np.log2(values)
    (rate, curve), (slope, line) = _fit(steps, logs), _fit(steps, values)
    with np.errstate(all="ignore"):
        misfits = [((logs - fit) ** 2).mean(1) for fit in (curve, np.log2(line.clip(1e-300)))]
        exponential = misfits[0] < misfits[1]
        left = np.where(exponential, (np.log2(largest) - curve[:, -1]) / rate, (largest - line[:, -1]) / slope).clip(1)
        steady = (np.minimum(*misfits) < (1 - _LEAST_FIT) * logs.var(1)) & (
            values[:, -1] > _LEAST_GROWTH * values[:, 0]
        )
    due = np.flatnonzero(steady & (rate > 0) & (slope > 0) & (left <= _HORIZON * (steps[-1] - first_step)))
    for index in due[np.argsort(left[due])]:
        (name, module), step = peaks.index[index], round(steps[-1] + left[index])
        pace = (
            f"doubles every {1 / rate[index]:,.0f} steps"
            if exponential[index]
            else f"grows by {slope[index]:.3g} a step"
        )
        message = (
            f"{name} is running out of headroom in {format}. Its peak is {values[index, -1]:.4g} at step "
            f"{steps[-1]:,.0f} and {pace}: at that pace it overflows near step {step:,}."
        )
        advice = "Slow its growth with weight decay or a norm, or keep this layer in a format with more range."
        yield Finding("headroom_running_out", "risky", message, advice, name, module, "", format, step)


def _vanishing(last: pd.DataFrame) -> Iterator[Finding]:
    """Of matrices only: a bias before a norm or a softmax rightly has no gradient."""
    matrices = last["name"][(last["role"] == "weight") & (last["shape"].list.len() > 1)].unique()
    rows = last[last["name"].isin([f"{name}.grad" for name in matrices])]
    if rows["step"].nunique() < 2:  # behind a zero-initialised layer, the first step has no gradient
        return
    norms = (np.hypot(rows["mean"], rows["std"]) * np.sqrt(rows["count"])).groupby([rows["name"], rows["module"]]).max()
    for (name, module), norm in (
        norms[(norms < _VANISHED_NORM) & (norms < _VANISHED_SHARE * norms.max())].sort_values().items()
    ):
        message = (
            f"{name} has vanished: its norm stays under {norm:.3g}, while the largest layer's is {norms.max():.3g}."
        )
        advice = "This layer is not learning. Look for saturated or dead activations after it, or add a residual path."
        yield Finding("vanishing_gradient", "risky", message, advice, name, module, step=int(rows["step"].max()))
