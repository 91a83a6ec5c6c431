"""What is known of every step of a run, as a frame with a row for each."""

from typing import Any

import pandas as pd

from numstab_core.results.details import Curves

MEASURED = ("loss", "grad_norm", "learning_rate", "loss_scale")  # NaN where unknown, too
_PHASES = ("weights", "optimizer", "batch", "forward", "loss", "backward", "unknown")


def from_notes(notes: list[dict[str, Any]]) -> pd.DataFrame:
    """Notes on the same step come from several ranks, and are merged."""
    frame = pd.DataFrame(notes, columns=["step", *MEASURED, "skipped", "largest"])
    frame = frame.astype({"step": "int64"} | dict.fromkeys(MEASURED, float))
    frame = frame.assign(skipped=frame["skipped"].eq(True), largest=frame["largest"].astype("string").fillna(""))
    steps = frame.groupby("step")
    merged = steps[list(MEASURED)].max().assign(loss=steps["loss"].mean())
    merged = merged.where(steps[list(MEASURED)].count().eq(steps.size(), axis=0))  # NaN if any rank's is
    merged = merged.assign(skipped=steps["skipped"].any(), largest=steps["largest"].first())
    faults: dict[int, dict[str, Any]] = {}
    for note in sorted((n for n in notes if n.get("fault")), key=lambda n: _PHASES.index(n["fault"]["phase"])):
        faults.setdefault(note["step"], note["fault"])
    return merged.assign(
        fault=pd.Series([faults.get(step) for step in merged.index], merged.index, object)
    ).reset_index()


def as_details(curves: pd.DataFrame) -> Curves:
    """For a Run's details, without the curves that were never measured."""
    known = [key for key in MEASURED if curves[key].notna().any() or (key == "loss" and curves["fault"].any())]
    phases = [fault["phase"] if fault else "" for fault in curves["fault"]]
    return Curves(**{key: curves[key].tolist() for key in ("step", *known, "skipped")}, fault=phases)


def failures(curves: pd.DataFrame) -> pd.DataFrame:
    """The steps that were not finite, less those where only a scaler's gradients overflowed, as they are meant to."""
    faulty = curves[curves["fault"].notna()]
    by_design = faulty["skipped"] & faulty["fault"].map(lambda fault: fault["phase"]).isin(("backward", "unknown"))
    return faulty[~by_design]


def first_failure(curves: pd.DataFrame) -> int | None:
    return next(iter(failures(curves)["step"].tolist()), None)
