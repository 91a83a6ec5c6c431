"""What a mixed-precision setting or a loss scaler would do to the gradients that a Run holds."""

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
from numstab_core.rules.training.loss_scale_rules import SCALED_STEP, ScaledStep, scale_window
from numstab_core.rules.training.update_rules import lost_by_layer, overall
from numstab_core.tensors.scanning import loss_scale
from numstab_core.training.loss_scaler import LossScaler

# The format of the passes, and that of the weights which the optimizer updates.
MODES = {"mixed": ("fp16", "fp32"), "fp16": ("fp16", "fp16"), "bf16": ("bf16", "bf16"), "fp32": ("fp32", "fp32")}
_SWEPT_STEPS = 6
_UNSEEN_MARGIN = 2.0  # for the peaks of steps that were not recorded, and of gradients inside a layer


@dataclass(frozen=True)
class MixedPrecision:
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
    verdict: Verdict
    message: str
    swept: pd.DataFrame
    window: ScaleWindow


def _sound_rows(run: Run) -> pd.DataFrame:
    """Those before any failure."""
    failure = next((f.step for f in run.findings if f.kind == "non_finite"), None)
    return run.table if failure is None else run.table[run.table["step"] < failure]


def recent_rows(run: Run) -> pd.DataFrame:
    """The last few steps of those."""
    table = _sound_rows(run)
    steps = np.unique(table["step"].dropna().to_numpy("int64"))
    return table[table["step"].isin(steps[-LAST_STEPS:])] if steps.size else table


def _swept(rows: pd.DataFrame, format: Format) -> pd.DataFrame:
    gradients = rows[(rows["role"] == "gradient") & (rows["format"] == rows["format"].iloc[0])]
    return loss_scale.sweep(gradients[loss_scale.COLUMNS].to_dict("records"), format)


def _swept_throughout(run: Run, format: Format) -> pd.DataFrame:
    """Over the last steps, some from all along the run, and the one with its largest gradient."""
    rows = _sound_rows(run)
    peaks = rows[rows["role"] == "gradient"].groupby("step")["peak"].max()
    if len(peaks) < 2:
        return _swept(rows, format)
    steps = {*peaks.index[:: -(-len(peaks) // _SWEPT_STEPS)], *peaks.index[-LAST_STEPS:], peaks.idxmax()}
    swept = _swept(rows[rows["step"].isin(steps)], format)
    if run.kind != RunKind.TRAINING or swept.empty:
        return swept
    curves = _curves(run)
    highest = _peaks(run, curves)[
        (curves["fault"] == "") & (curves["step"] <= rows["step"].max() + len(curves) / len(peaks))
    ].max()
    beyond = (swept["scale"] * highest >= format.largest / _UNSEEN_MARGIN) & (swept["overflow"] == 0)
    return swept.assign(
        sqnr_db=swept["sqnr_db"].mask(beyond), overflow=swept["overflow"].mask(beyond, 1 / rows["count"].sum())
    )


def _curves(run: Run) -> pd.DataFrame:
    return (
        TrainingDetails.of(run).curves.frame().reindex(columns=["step", "grad_norm", "loss_scale", "skipped", "fault"])
    )


def _peaks(run: Run, curves: pd.DataFrame) -> "pd.Series[float]":
    """Each step's largest gradient. Between recorded steps, it is taken to keep its last ratio to the norm."""
    gradients = run.table.loc[run.table["role"] == "gradient", ["step", "peak"]]
    measured = curves["step"].map(gradients.groupby("step")["peak"].max()).astype(float)
    norm = curves["grad_norm"].where(np.isfinite(curves["grad_norm"]))
    return measured.fillna(norm * (measured / norm.where(norm > 0)).ffill().bfill()).ffill().bfill()


def _traced_scales(run: Run) -> LossScales | None:
    return TraceDetails.of(run).loss_scale if run.kind == RunKind.TRACE else None


def modes_for(run: Run) -> list[str]:
    """Those that the Run can answer for. A trace keeps its gradients' figures for its own format alone."""
    if _traced_scales(run):
        return [mode for mode, (passes, _) in MODES.items() if passes in run.verdicts]
    return list(MODES) if (recent_rows(run)["role"] == "gradient").any() else []


def _forward_overflow(run: Run, format: str) -> str | None:
    table = run.table
    beyond = (table["peak"] > FORMATS[format].largest) & (table["max"] > 0)  # a mask's fill is negative
    beyond |= (table["inf"] > 0) & ~table["is_mask"] & (table["dtype"] == format)
    names = table["name"][beyond & table["role"].isin(["activation", "weight"])]
    # A step that broke between two recorded ones has no rows of its activations, only its finding.
    failures = (f.name for f in run.findings if f.kind == "non_finite" and f"{format} ends at" in f.message)
    return str(names.iloc[0]) if len(names) else next(failures, None)


def forecast(run: Run, setting: MixedPrecision) -> Forecast:
    passes, weights = MODES[setting.mode]
    format, rows, scale = FORMATS[passes], recent_rows(run), setting.scale if setting.scaling else 1.0
    window: ScaleWindow
    if traced := _traced_scales(run):
        window, swept, broken = traced, pd.DataFrame(traced.sweep), traced.forward_overflow
    else:
        swept, broken = _swept_throughout(run, format), _forward_overflow(run, passes)
        window = scale_window(swept, format, broken, lately=_swept(rows, format))
    if broken is not None or swept.empty:
        return Forecast(Verdict.UNSAFE, window.advice, swept, window)

    at = swept[swept["scale"] == scale].iloc[0]
    lost = overall(lost_by_layer(rows[rows["format"] == weights]), "lost_updates")
    figures = at["sqnr_db"], at["underflow"], at["overflow"], weights, lost
    findings = list(
        SCALED_STEP.findings(ScaledStep(format, scale if setting.scaling else None, run.thresholds, *figures))
    )
    return Forecast(verdict_of(findings), " ".join(finding.message for finding in findings), swept, window)


def replay(run: Run, scaler: LossScaler, format: str = "fp16") -> pd.DataFrame:
    """The scale at each step of a recording, and whether the scaler would skip it."""
    curves = _curves(run)
    peaks = _peaks(run, curves)
    # The lowest scale that overflows. Of a step that the real scaler skipped, all that is known is that its own did.
    limits = FORMATS[format].largest / peaks.fillna(0)
    faulty = curves["fault"] != ""
    known = (curves["fault"] == "backward") & curves["skipped"]
    limits = limits.mask(faulty, 0).mask(known, limits.clip(upper=curves["loss_scale"]))
    scales = []
    for limit in limits.tolist():
        scales.append(scaler.get_scale())
        scaler.update(scales[-1] >= limit)
    return pd.DataFrame({"step": curves["step"], "loss_scale": scales, "skipped": limits <= scales})
