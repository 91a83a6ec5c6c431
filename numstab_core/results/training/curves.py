"""A run's curves: a frame with a row for each step, which has its loss, gradient norm and the like."""

from typing import Any

import pandas as pd

from numstab_core.results.details import Curves
from numstab_core.results.outputs.origins import Cause

MEASURED = ("loss", "grad_norm", "learning_rate", "loss_scale")  # NaN where unknown, too
# What a step's note says of a step that was not finite: its phase, name, module and value, and its `origin` if running
# the step again found the op.
Fault = dict[str, Any]

# Where a fault can lie, in the order of a step.
_PHASES = ("weights", "optimizer", "batch", "forward", "loss", "backward", "unknown")


def from_notes(notes: list[dict[str, Any]], ranks: int = 1) -> pd.DataFrame:
    """Make the curves from the steps' notes. Notes on the same step come from several ranks, and are merged.

    The loss is then their mean, each other figure their largest, and the fault that of the earliest phase. Where each
    rank has a part of the gradients, their norm is known only from all `ranks`.
    """
    frame = pd.DataFrame(notes, columns=["step", *MEASURED, "norm_part", "skipped", "largest"])
    frame = frame.astype({"step": "int64"} | dict.fromkeys((*MEASURED, "norm_part"), float))
    frame = frame.assign(skipped=frame["skipped"].eq(True), largest=frame["largest"].astype("string").fillna(""))
    steps = frame.groupby("step")
    merged = steps[list(MEASURED)].max().assign(loss=steps["loss"].mean())
    merged = merged.where(steps[list(MEASURED)].count().eq(steps.size(), axis=0))  # NaN if any rank's is
    whole_norm = (frame["norm_part"] ** 2).groupby(frame["step"]).sum(min_count=ranks) ** 0.5
    merged["grad_norm"] = merged["grad_norm"].fillna(whole_norm)
    merged = merged.assign(skipped=steps["skipped"].any(), largest=steps["largest"].first())
    faults: dict[int, Fault] = {}
    faulty_notes = [note for note in notes if note.get("fault")]
    for note in sorted(faulty_notes, key=lambda note: _PHASES.index(note["fault"]["phase"])):
        faults.setdefault(note["step"], note["fault"])
    fault_column = pd.Series([faults.get(step) for step in merged.index], index=merged.index, dtype=object)
    return merged.assign(fault=fault_column).reset_index()


def as_details(curves: pd.DataFrame) -> Curves:
    """Convert the curves for a Run's details, leaving out those that were never measured."""
    known = [key for key in MEASURED if curves[key].notna().any() or (key == "loss" and curves["fault"].any())]
    phases = [fault["phase"] if fault else "" for fault in curves["fault"]]
    return Curves(**{key: curves[key].tolist() for key in ("step", *known, "skipped")}, fault=phases)


def failures(curves: pd.DataFrame) -> pd.DataFrame:
    """Return the steps that were not finite, less those where only a scaler's gradients overflowed, as they may."""
    faulty = curves[curves["fault"].notna()]
    by_design = faulty["skipped"] & faulty["fault"].map(lambda fault: fault["phase"]).isin(("backward", "unknown"))
    return faulty[~by_design]


def first_failure(curves: pd.DataFrame) -> int | None:
    """Return the number of the first step that failed, if any did."""
    return next(iter(failures(curves)["step"].tolist()), None)


def overflowed_format(curves: pd.DataFrame) -> str | None:
    """Return the format that an op overflowed at the first step that failed, if that was the cause."""
    origin = next((fault.get("origin") for fault in failures(curves)["fault"]), None)
    return origin.get("format") if origin and origin.get("cause") == Cause.OVERFLOW else None
