"""What a mixed-precision setting or a loss scaler would do to the gradients that a Run holds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.details import (
    LossScales,
    ScaleWindow,
    TraceDetails,
    TrainingDetails,
)
from numstab_core.results.run import Run
from numstab_core.results.verdicts import verdict_of
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.rules.training.layers import LAST_STEPS
from numstab_core.rules.training.loss_scale import SCALED_STEP, ScaledStep, scale_window
from numstab_core.rules.training.updates import lost_by_layer, overall
from numstab_core.tensors.scanning import loss_scale
from numstab_core.training.loss_scaler import LossScaler

# The format of the passes, and that of the weights which the optimizer updates.
MODES = {"mixed": ("fp16", "fp32"), "fp16": ("fp16", "fp16"), "bf16": ("bf16", "bf16"), "fp32": ("fp32", "fp32")}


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


def recent_rows(run: Run) -> pd.DataFrame:
    """The last few steps before any failure."""
    table = run.table
    steps = np.unique(table["step"].dropna().to_numpy("int64"))
    failure = next((f.step for f in run.findings if f.kind == "non_finite"), None)
    sound = steps if failure is None else steps[steps < failure]
    return table[table["step"].isin(sound[-LAST_STEPS:])] if steps.size else table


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
    return str(names.iloc[0]) if len(names) else None


def forecast(run: Run, setting: MixedPrecision) -> Forecast:
    passes, weights = MODES[setting.mode]
    format, rows, scale = FORMATS[passes], recent_rows(run), setting.scale if setting.scaling else 1.0
    window: ScaleWindow
    if traced := _traced_scales(run):
        window, swept, broken = traced, pd.DataFrame(traced.sweep), traced.forward_overflow
    else:
        gradients = rows[(rows["role"] == "gradient") & (rows["format"] == rows["format"].iloc[0])]
        swept = loss_scale.sweep(gradients[loss_scale.COLUMNS].to_dict("records"), format)
        window = scale_window(swept, format, broken := _forward_overflow(run, passes))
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
    """The scale at each step of a recording, and whether the scaler would skip it.

    Between recorded steps, the largest gradient is taken to keep its last ratio to the gradient norm.
    """
    curves = (
        TrainingDetails.of(run).curves.frame().reindex(columns=["step", "grad_norm", "loss_scale", "skipped", "fault"])
    )
    gradients = run.table.loc[run.table["role"] == "gradient", ["step", "peak"]]
    measured = curves["step"].map(gradients.groupby("step")["peak"].max()).astype(float)
    norm = curves["grad_norm"].where(np.isfinite(curves["grad_norm"]))
    peaks = measured.fillna(norm * (measured / norm.where(norm > 0)).ffill().bfill()).ffill().bfill()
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
