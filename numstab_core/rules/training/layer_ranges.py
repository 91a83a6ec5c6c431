"""The rules for what a run's layers show over time: headroom that runs out, and gradients that fade."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS, FP16, Format
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Role, Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.training.training_curves import TrainingCurves
from numstab_core.rules.training.update_rules import update_findings

LAST_STEPS = 3  # of those recorded, which stand for the run as it is now
_RECENT = 40  # steps, in which a run that still underflows has been rescaled again
_FEWEST_POINTS = 5  # to fit a trend to, since fewer fit any line
_MOST_POINTS = 200  # more only take longer


def layer_findings(
    table: pd.DataFrame, curves: pd.DataFrame, failure: int | None, eps: float | None, rescaled: list[int]
) -> Iterator[Finding]:
    """Judge the trends of the peaks, the gradients and the updates, over the steps before the first `failure`."""
    steps = np.unique(table["step"].dropna().to_numpy("int64"))
    if failure is not None:
        steps = steps[steps < failure]
    if not steps.size:
        return
    second_half = steps[min(len(steps) // 2, max(len(steps) - _FEWEST_POINTS, 0)) :]
    stride = math.ceil(len(second_half) / _MOST_POINTS)
    chosen = table["step"].isin(second_half[::-stride])  # counted from the end, so that the last step is one
    rows = table.loc[chosen, ["step", "name", "module", "role", "format", "peak"]]
    for format in rows["format"].unique():
        forward_rows = rows[(rows["format"] == format) & (rows["role"] != Role.GRADIENT)]
        yield from PEAK_TREND.findings(*_trends(forward_rows, FORMATS[format], int(steps[0])))
    last = table[table["step"].isin(steps[-LAST_STEPS:])]
    # A gradient that is all zeros has no size. The step that was last run at a higher scale shows what it had.
    unflushed = [*steps[-LAST_STEPS:], *[step for step in rescaled if step >= steps[-1] - _RECENT][-1:]]
    underflows = list(NARROW_GRADIENT.findings(*_narrow_gradients(table[table["step"].isin(unflushed)], curves)))
    yield from underflows or LAYER_GRADIENT.findings(*_gradients(last))
    yield from update_findings(last, eps)


@dataclass(frozen=True)
class PeakTrend:
    """A tensor's rising peak, extended along a line or an exponential, whichever it has followed more closely."""

    name: str
    module: str
    format: Format
    first_peak: float
    peak: float
    step: float  # of `peak`
    run_length: float
    exponential: bool
    pace: float  # doublings a step if it is exponential, and otherwise its rise in a step
    unexplained: float  # the share of the variance that the trend leaves
    steps_left: float

    @property
    def location(self) -> Location:
        return Location(self.name, self.module, format=self.format.name, step=round(self.step + self.steps_left))


PEAK_TREND: RuleTable[PeakTrend] = RuleTable()


@PEAK_TREND.rule(
    "headroom_running_out",
    Severity.RISKY,
    when=lambda trend: (
        trend.peak > trend.format.largest * 2**-10
        and trend.peak > 1.25 * trend.first_peak
        and trend.unexplained < 0.1
        and trend.steps_left <= 4 * trend.run_length
    ),
    basis="Peaks grow early in any run and then settle. So the peak must be within 10 bits of the limit and have grown "
    "by a quarter, the trend must explain nine tenths of that, and it is not followed beyond 4 times the run so far.",
)
def headroom_running_out(trend: PeakTrend) -> FindingText:
    pace = f"grows by {trend.pace:.3g} per step"
    if trend.exponential:
        pace = f"doubles every {counted(max(round(1 / trend.pace), 1), 'step')}"
    return FindingText(
        f"{trend.name} is running out of headroom in {trend.format.name}. Its peak is {trend.peak:.4g} at step "
        f"{trend.step:,.0f} and {pace}: at that pace it overflows near step {trend.location.step:,}.",
        "Slow its growth with weight decay or a norm, or keep this layer in a format with more range.",
    )


def _fit(steps: NDArray[np.float64], values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Fit a line to each row of values. Returns the slopes, and the lines' values at the steps."""
    centred = steps - steps.mean()
    slope = values @ centred / (centred @ centred)
    return slope, values.mean(1, keepdims=True) + slope[:, None] * centred


def _trends(rows: pd.DataFrame, format: Format, first_step: int) -> Iterator[PeakTrend]:
    """Yield the trend of each peak that rises and still fits the format, the soonest to overflow first."""
    peaks = rows.groupby(["name", "module", "step"])["peak"].max().unstack()
    largest = format.largest
    if peaks.shape[1] < _FEWEST_POINTS:
        return
    peaks = peaks[((peaks > 0) & (peaks <= largest)).all(axis=1)]
    steps = peaks.columns.to_numpy(float)
    values = peaks.to_numpy()
    logs = np.log2(values)
    rate, log_line = _fit(steps, logs)
    slope, line = _fit(steps, values)
    with np.errstate(all="ignore"):
        # Both fits are scored on the logarithms, so that they can be compared.
        exponential_misfit = ((logs - log_line) ** 2).mean(1)
        linear_misfit = ((logs - np.log2(line.clip(1e-300))) ** 2).mean(1)
        exponential = exponential_misfit < linear_misfit
        unexplained = np.minimum(exponential_misfit, linear_misfit) / logs.var(1)
        left_if_exponential = (np.log2(largest) - log_line[:, -1]) / rate
        left_if_linear = (largest - line[:, -1]) / slope
        steps_left = np.where(exponential, left_if_exponential, left_if_linear).clip(1)
    rising = np.flatnonzero((rate > 0) & (slope > 0))
    for index in rising[np.argsort(steps_left[rising])]:
        name, module = peaks.index[index]
        yield PeakTrend(
            name=name,
            module=module,
            format=format,
            first_peak=values[index, 0],
            peak=values[index, -1],
            step=steps[-1],
            run_length=steps[-1] - first_step,
            exponential=exponential[index],
            pace=rate[index] if exponential[index] else slope[index],
            unexplained=unexplained[index],
            steps_left=steps_left[index],
        )


@dataclass(frozen=True)
class LayerGradient:
    """The gradient of one weight matrix, which may have vanished."""

    location: Location
    norm: float  # its highest over the last steps
    largest_norm: float  # of any layer


LAYER_GRADIENT: RuleTable[LayerGradient] = RuleTable()


@LAYER_GRADIENT.rule(
    "vanishing_gradient",
    Severity.RISKY,
    when=lambda layer: layer.norm < 1e-8 and layer.norm < 1e-6 * layer.largest_norm,
    basis="Below Adam's usual eps of 1e-8, updates shrink with the gradient. A millionth of the largest layer's tells "
    "that from a run that has converged.",
)
def vanishing_gradient(layer: LayerGradient) -> FindingText:
    size = f"stays under {layer.norm:.3g}" if layer.norm else "is exactly 0"
    return FindingText(
        f"{layer.location.name} has vanished: its norm {size}, while the largest layer's is {layer.largest_norm:.3g}.",
        "This layer is not learning. Look for saturated or dead activations after it, or add a residual path.",
    )


def _gradients(last: pd.DataFrame) -> list[LayerGradient]:
    """List the gradients of the weight matrices, the smallest first.

    A bias before a norm or a softmax rightly has none, so vectors are left out.
    """
    matrices = set(last["name"][(last["role"] == Role.WEIGHT) & (last["shape"].list.len().to_numpy() > 1)])
    weights = last["name"][last["role"] == Role.WEIGHT].unique()
    rows = last[last["name"].isin([f"{name}.grad" for name in weights])]
    if rows["step"].nunique() < 2:  # behind a zero-initialised layer, the first step has no gradient
        return []
    norms = (np.hypot(rows["mean"], rows["std"]) * np.sqrt(rows["count"])).groupby([rows["name"], rows["module"]]).max()
    step = int(rows["step"].max())
    largest = norms.max()  # of vectors too, since in a dead network only the last bias has a gradient
    return [
        LayerGradient(Location(name, module, step=step), norm, largest)
        for (name, module), norm in norms.sort_values().items()
        if name.removesuffix(".grad") in matrices
    ]


@dataclass(frozen=True)
class NarrowGradient:
    """The smallest of the gradients that a run really holds in fp16."""

    location: Location
    size: float  # the root mean square of its nonzero values, in fp16's smallest steps. Its highest in the last steps.
    is_scaled: bool


NARROW_GRADIENT: RuleTable[NarrowGradient] = RuleTable()


@NARROW_GRADIENT.rule(
    "underflow",
    lambda gradient: Severity.UNSAFE if gradient.size < 2 else Severity.RISKY,
    when=lambda gradient: gradient.size < 5,
    basis="Five steps leave 25 dB, the limit for an output. Under two, much of the gradient has become zero.",
)
def underflow(gradient: NarrowGradient) -> FindingText:
    return FindingText(
        f"{gradient.location.name} underflows in fp16: its values are only about {gradient.size:.2g} times the "
        f"format's smallest, {FP16.smallest:.2g}.",
        "Raise the loss scale, or train in bf16." if gradient.is_scaled else "Use a GradScaler, or train in bf16.",
    )


def _narrow_gradients(last: pd.DataFrame, curves: pd.DataFrame) -> Iterator[NarrowGradient]:
    """Yield the smallest fp16 gradient of any module's output, if there is one.

    Those of parameters are left out, since a bias before a norm or a softmax rightly has none.
    """
    is_narrow = (last["role"] == Role.GRADIENT) & (last["dtype"] == FP16.name) & (last["zeros"] < last["count"])
    rows = last[is_narrow & last["name"].str.endswith("output.grad")]
    if rows.empty:
        return
    scale = rows["step"].map(curves.set_index("step")["loss_scale"]).astype(float)
    size = np.hypot(rows["mean"], rows["std"]) * np.sqrt(rows["count"] / (rows["count"] - rows["zeros"]))
    sizes = (size * scale.fillna(1) / FP16.smallest).groupby([rows["name"], rows["module"]]).max().dropna()
    if scale.notna().any() and TrainingCurves(curves).has_converged:  # its scale has only yet to rise
        return
    for (name, module), least in sizes.nsmallest(1).items():
        location = Location(name, module, format=FP16.name, step=int(rows["step"].max()))
        yield NarrowGradient(location, size=least, is_scaled=bool(scale.notna().any()))
