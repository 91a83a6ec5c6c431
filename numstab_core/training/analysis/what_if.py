"""What a mixed-precision setting or a loss scaler would do to the gradients that a Run holds."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS, Format
from numstab_core.results.details import LossScales, ScaleWindow, TraceDetails, TrainingDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import verdict_of
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.rules.training.layer_ranges import LAST_STEPS
from numstab_core.rules.training.loss_scale_rules import (
    FLUSHED_FOR_GOOD,
    SCALED_STEP,
    ScaledStep,
    may_overflow,
    scale_window,
)
from numstab_core.rules.training.update_rules import lost_by_layer, overall_share
from numstab_core.tensors.scanning import loss_scale
from numstab_core.training.loss_scaler import LossScaler

# The format of the passes, and that of the weights which the optimizer updates.
MODES = {"mixed": ("fp16", "fp32"), "fp16": ("fp16", "fp16"), "bf16": ("bf16", "bf16"), "fp32": ("fp32", "fp32")}
_SWEPT_STEPS = 6  # from all along a run, since sweeping every step would be slow


@dataclass(frozen=True)
class MixedPrecision:
    """A setting to try on the Training page: one of MODES, and a fixed loss scale."""

    mode: str = "mixed"
    scaling: bool = True
    scale: float = 65536.0

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise NumstabError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}.")
        if self.scale not in 2.0**loss_scale.POWERS:
            raise NumstabError(f"scale must be a power of two from 2^-24 to 2^40, not {self.scale!r}.")


@dataclass(frozen=True)
class Forecast:
    """What a setting would do to a run's gradients and updates."""

    verdict: Verdict
    message: str
    swept: pd.DataFrame  # the SQNR, underflow and overflow at each loss scale
    window: ScaleWindow
    fails_at_any_scale: bool = False


def sound_rows(run: Run) -> pd.DataFrame:
    """Return the rows of the steps before any failure."""
    failure = next((finding.step for finding in run.findings if finding.kind == "non_finite"), None)
    return run.table if failure is None else run.table[run.table["step"] < failure]


def recent_rows(run: Run) -> pd.DataFrame:
    """Return the rows of the last few recorded steps before any failure."""
    table = sound_rows(run)
    steps = np.unique(table["step"].dropna().to_numpy("int64"))
    return table[table["step"].isin(steps[-LAST_STEPS:])] if steps.size else table


def _swept(rows: pd.DataFrame, format: Format) -> pd.DataFrame:
    """Try every loss scale on these rows' gradients. Each has a row in every format, of which one is enough."""
    gradients = rows[(rows["role"] == "gradient") & (rows["format"] == rows["format"].iloc[0])]
    return loss_scale.try_loss_scales(gradients[loss_scale.COLUMNS].to_dict("records"), format)


def _unflushed_rows(run: Run) -> pd.DataFrame:
    """Return the rows whose gradients still have their small values: if a run flushed any, those of rescaled steps."""
    rows = sound_rows(run)
    rescaled = rows[rows["step"].isin(run.details.get("rescaled_steps", ()))]
    return rescaled if len(rescaled) else rows


def _is_flushed_for_good(run: Run) -> bool:
    """Whether the run lost gradients to fp16, and none of its steps could be run again to see what they were."""
    has_lost = any(finding.is_serious and finding.kind in ("underflow", "no_gradient") for finding in run.findings)
    is_fp16 = run.kind == RunKind.TRAINING and (run.table["dtype"] == "fp16").any()
    return bool(has_lost and is_fp16 and not run.details.get("rescaled_steps"))


def swept_lately(run: Run, format: Format) -> pd.DataFrame:
    """Try every loss scale on the latest step that has gradients."""
    rows = _unflushed_rows(run)
    latest = rows["step"][rows["role"] == "gradient"].max()
    return _swept(rows if pd.isna(latest) else rows[rows["step"] == latest], format)


def _swept_throughout(run: Run, format: Format) -> pd.DataFrame:
    """Try every loss scale on the last steps, some from all along the run, and the one with its largest gradient."""
    rows = _unflushed_rows(run)
    peaks = rows[rows["role"] == "gradient"].groupby("step")["peak"].max()
    if len(peaks) < 2:
        return _swept(rows, format)
    stride = math.ceil(len(peaks) / _SWEPT_STEPS)
    steps = {*peaks.index[::stride], *peaks.index[-LAST_STEPS:], peaks.idxmax()}
    swept = _swept(rows[rows["step"].isin(steps)], format)
    if run.kind != RunKind.TRAINING or swept.empty:
        return swept
    curves = _curves(run)
    recording_interval = len(curves) / len(peaks)
    is_sound = (curves["fault"] == "") & (curves["step"] <= rows["step"].max() + recording_interval)
    highest = _peaks(run, curves)[is_sound].max()
    overflows_unseen = may_overflow(swept["scale"] * highest, format) & (swept["overflow"] == 0)
    one_value = 1 / rows["count"].sum()
    return swept.assign(
        sqnr_db=swept["sqnr_db"].mask(overflows_unseen), overflow=swept["overflow"].mask(overflows_unseen, one_value)
    )


def _curves(run: Run) -> pd.DataFrame:
    return (
        TrainingDetails.of(run).curves.frame().reindex(columns=["step", "grad_norm", "loss_scale", "skipped", "fault"])
    )


def _peaks(run: Run, curves: pd.DataFrame) -> "pd.Series[float]":
    """Estimate each step's largest gradient. Between recorded steps, it is taken to keep its last ratio to the norm."""
    gradients = run.table.loc[run.table["role"] == "gradient", ["step", "peak"]]
    measured = curves["step"].map(gradients.groupby("step")["peak"].max()).astype(float)
    norm = curves["grad_norm"].where(np.isfinite(curves["grad_norm"]))
    is_comparable = (norm > 0) & ~curves["step"].isin(run.details.get("rescaled_steps", ()))
    ratio = (measured / norm.where(is_comparable)).ffill().bfill()
    return measured.fillna(norm * ratio).ffill().bfill()


def _traced_scales(run: Run) -> LossScales | None:
    return TraceDetails.of(run).loss_scale if run.kind == RunKind.TRACE else None


def modes_for(run: Run) -> list[str]:
    """List the modes that the Run can answer for. A trace keeps its gradients' figures for its own format alone."""
    if _traced_scales(run):
        return [mode for mode, (passes, _) in MODES.items() if passes in run.verdicts]
    return list(MODES) if (recent_rows(run)["role"] == "gradient").any() else []


def _forward_overflow(run: Run, format: str) -> str | None:
    """Name the first weight or activation that overflows the format, if any does. No loss scale can help then."""
    table = run.table
    beyond = (table["peak"] > FORMATS[format].largest) & (table["max"] > 0)  # a mask's fill is negative
    beyond |= (table["inf"] > 0) & ~table["is_mask"] & (table["dtype"] == format)
    names = table["name"][beyond & table["role"].isin(["activation", "weight"])]
    if len(names):
        return str(names.iloc[0])
    # A step that broke between two recorded ones has no rows of its activations, only its finding.
    if run.kind == RunKind.TRAINING and TrainingDetails.of(run).overflowed_format == format:
        return next((finding.name for finding in run.findings if finding.kind == "non_finite"), None)
    return None


def forecast(run: Run, setting: MixedPrecision) -> Forecast:
    """Judge one training step under `setting`, and find the loss scales that would be safe."""
    passes, weights = MODES[setting.mode]
    format = FORMATS[passes]
    rows = recent_rows(run)
    traced = _traced_scales(run)
    window: ScaleWindow
    if traced:
        window = traced
        swept = pd.DataFrame(traced.sweep)
        forward_overflow = traced.forward_overflow
    else:
        swept = _swept_throughout(run, format)
        forward_overflow = _forward_overflow(run, passes)
        window = scale_window(swept, format, forward_overflow, lately=swept_lately(run, format))
        if forward_overflow is None and _is_flushed_for_good(run):
            return Forecast(Verdict.RISKY, "", swept.iloc[:0], FLUSHED_FOR_GOOD)
    if forward_overflow is not None or swept.empty:
        return Forecast(Verdict.UNSAFE, window.advice, swept, window, fails_at_any_scale=True)

    scale = setting.scale if setting.scaling else None
    at_scale = swept[swept["scale"] == (scale or 1.0)].iloc[0]
    step = ScaledStep(
        format=format,
        scale=scale,
        thresholds=run.thresholds,
        sqnr_db=at_scale["sqnr_db"],
        underflow=at_scale["underflow"],
        overflow=at_scale["overflow"],
        weights=weights,
        lost_updates=overall_share(lost_by_layer(rows[rows["format"] == weights]), "lost_updates"),
    )
    findings = list(SCALED_STEP.findings(step))
    return Forecast(verdict_of(findings), " ".join(finding.message for finding in findings), swept, window)


def replay(run: Run, scaler: LossScaler, format: str = "fp16") -> pd.DataFrame:
    """Run `scaler` over a recording. Returns its scale at each step, and whether it would skip that step."""
    curves = _curves(run)
    peaks = _peaks(run, curves)
    # The lowest scale that overflows. Of a step that the real scaler skipped, all that is known is that its own did.
    limits = (FORMATS[format].largest / peaks.where(peaks > 0)).fillna(math.inf)
    faulty = curves["fault"] != ""
    was_skipped = (curves["fault"] == "backward") & curves["skipped"]
    limits = limits.mask(faulty, 0).mask(was_skipped, limits.clip(upper=curves["loss_scale"]))
    scales = []
    for limit in limits.tolist():
        scales.append(scaler.get_scale())
        scaler.update(scales[-1] >= limit)
    return pd.DataFrame({"step": curves["step"], "loss_scale": scales, "skipped": limits <= scales})
