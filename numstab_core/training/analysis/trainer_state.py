"""Reads the curves in the trainer_state.json of a Hugging Face Trainer."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.files import limits
from numstab_core.results.details import TrainingDetails
from numstab_core.results.run import ANY_FORMAT, Run
from numstab_core.results.table import from_rows
from numstab_core.results.training import curves as curve
from numstab_core.results.verdicts import verdict_of, worst_first
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.rule import Location
from numstab_core.rules.training.curve_rules import curve_findings
from numstab_core.rules.training.loss_rules import EVALUATION, FailedEvaluation
from numstab_core.rules.training.training_curves import TrainingCurves


def is_trainer_state(path: Path) -> bool:
    return "trainer_state" in path.name.lower() and path.suffix.lower() == ".json"


def read_trainer_state(path: Path) -> Run:
    """Judge a Trainer's log, as a Run that has curves and no rows."""
    try:
        if path.stat().st_size > limits.HEADER_BYTES:
            raise NumstabError(f"{path.name} is larger than the limit of {limits.HEADER_BYTES:,} bytes.")
        history = json.loads(path.read_bytes())["log_history"]
        curves = curve.from_notes(_notes(history))
        evaluations = list(_failed_evaluations(history))
    except OSError as error:
        raise NumstabError(f"{path.name} cannot be read: {error.strerror}.") from error
    except NumstabError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise NumstabError(
            f"{path.name} is not a Trainer's state: JSON with a `log_history` of steps ({error})."
        ) from error
    if curves.empty:
        raise NumstabError(f"{path.name} has logged no training loss yet. Lower the Trainer's logging_steps.")
    findings = worst_first([*curve_findings(TrainingCurves(curves)), *EVALUATION.findings(*evaluations)])
    verdicts = {ANY_FORMAT: verdict_of(findings)}
    evidence = (
        f"The Trainer's log of {counted(len(curves), 'step')}; no layer was checked. The Trainer averages the loss "
        "between logged steps, and by default leaves NaN out of that average."
    )
    details = TrainingDetails(curve.as_details(curves), eps=None).as_dict()
    return Run(
        kind=RunKind.TRAINING,
        source=path.name,
        table=from_rows([]),
        verdicts=verdicts,
        findings=findings,
        evidence=evidence,
        details=details,
    )


def _notes(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn the log's entries into the notes that a recording has for its steps."""
    notes: list[dict[str, Any]] = [
        {"step": int(entry["step"])} | {key: float(entry[key]) for key in curve.MEASURED if entry.get(key) is not None}
        for entry in history
        if "loss" in entry
    ]
    # A lone bad norm at the very end is taken for a skip too, and the rules say how sure that is.
    recovers = len(notes) > 1 and _non_finite_figure(notes[-2]) is None
    for note in reversed(notes):
        name = _non_finite_figure(note)
        if name:
            # A NaN update would be for good, so a finite norm after it shows that a scaler skipped the step.
            note["skipped"] = name == "grad_norm" and recovers
            note["fault"] = {"phase": "unknown", "name": name, "module": "", "value": note[name]}
        else:
            recovers = True
    return notes


def _failed_evaluations(history: list[dict[str, Any]]) -> Iterator[FailedEvaluation]:
    for name in dict.fromkeys(key for entry in history for key in entry if re.fullmatch("eval_.*loss", key)):
        logged = [entry for entry in history if entry.get(name) is not None]
        failed = [entry for entry in logged if not math.isfinite(float(entry[name]))]
        if failed:
            yield FailedEvaluation(
                name, Location(step=int(failed[0]["step"])), has_recovered=failed[-1] is not logged[-1]
            )


def _non_finite_figure(note: dict[str, Any]) -> str | None:
    return next((key for key in ("loss", "grad_norm") if not math.isfinite(note.get(key, 0))), None)
