"""Reads a recording, with all its ranks. It holds only measurements, so it is judged as it is opened."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.results import container
from numstab_core.results import curves as curve
from numstab_core.results.details import (
    TrainingDetails,
)
from numstab_core.results.run import Run
from numstab_core.results.table import from_arrow
from numstab_core.results.verdicts import Thresholds, verdict_of, worst_first
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.stored_table import judge_tensors
from numstab_core.rules.training.curves import curve_findings
from numstab_core.rules.training.layers import layer_findings
from numstab_core.training.analysis.trainer_state import is_trainer_state
from numstab_core.training.recording.journal import first_rank_path, rank_path

_MOST_RANKS = 100_000


def read_recording(path: Path, batches: list[container.StoredBatch]) -> Run:
    """From the batches of the file at `path`, and those of its other ranks."""
    header = batches[0].header
    ranks = {header["rank"]: batches}
    for file in files_of(path)[1:]:
        found = list(container.batches(file))
        if found[0].header.get("model") != header["model"]:
            raise NumstabError(f"{file.name} and {path.name} are not recordings of the same model.")
        ranks[found[0].header["rank"]] = found
    return _judged(header, dict(sorted(ranks.items())))


def files_of(path: Path) -> list[Path]:
    """The file, then those of its other ranks that lie beside it."""
    if is_trainer_state(path):
        return [path]
    with blaming(path.name):
        header = next(container.batches(path)).header
        count = min(header["ranks"], _MOST_RANKS) if header["kind"] == container.RECORDING else 0
        others = (rank_path(first_rank_path(path), rank) for rank in range(count) if rank != header["rank"])
        return [path, *(other for other in others if other != path and other.is_file() and other.stat().st_size)]


def _standing(batches: list[container.StoredBatch]) -> list[container.StoredBatch]:
    """A run that was resumed from an earlier step overrules what came after that step."""
    kept: list[container.StoredBatch] = []
    earliest = np.inf
    for batch in reversed(batches):
        if batch.note and batch.note["step"] < earliest:
            kept.append(batch)
            earliest = batch.note["step"]
    return kept[::-1]


def _judged(header: dict[str, Any], ranks: dict[int, list[container.StoredBatch]]) -> Run:
    standing = {rank: _standing(batches) for rank, batches in ranks.items()}
    tables = [container.joined(standing[rank], batches[0].rows.schema) for rank, batches in ranks.items()]
    rows = pa.concat_tables(tables, promote_options="default")
    table = from_arrow(rows.sort_by("step") if len(tables) > 1 else rows)
    notes = [batch.note for batches in standing.values() for batch in batches if batch.note]
    curves = curve.from_notes(notes)
    eps = next((float(note["eps"]) for note in reversed(notes) if note.get("eps") is not None), None)
    details = TrainingDetails(curve.as_details(curves), eps).as_dict()
    overruled = max(len(ranks[rank]) - 1 - len(kept) for rank, kept in standing.items())
    evidence = _evidence(table, curves, int(header["ranks"]), list(ranks), overruled, notes)
    verdicts = dict.fromkeys(map(str, header["formats"]), Verdict.SAFE)
    run = Run(RunKind.TRAINING, str(header["source"]), table, verdicts, (), evidence, details=details)

    failure = curve.first_failure(curves)
    if len(table):
        run = judge_tensors(run, Thresholds(), scaled_gradients=bool((curves["loss_scale"] > 1).any()))
    # From the first NaN on, every other NaN is its consequence.
    stored = [f for f in run.findings if failure is None or f.step is None or f.step < failure or f.kind == "overflow"]
    stored = [finding for finding in stored if finding.kind != "all_zero"]  # as any fresh bias is
    findings = worst_first([*curve_findings(curves), *layer_findings(run.table, failure, eps), *stored])
    verdicts = {format: verdict_of(findings, format) for format in (*verdicts, *run.verdicts)}
    return with_coverage(replace(run, findings=findings, verdicts=verdicts))


def _evidence(
    table: pd.DataFrame, curves: pd.DataFrame, size: int, ranks: list[int], overruled: int, notes: list[dict[str, Any]]
) -> str:
    if curves.empty:
        return "No step has finished yet, so nothing was checked."
    span = f"{counted(len(curves), 'step')}, {curves['step'].iloc[0]:,} to {curves['step'].iloc[-1]:,}"
    tensors = f"{counted(table['name'].nunique(), 'tensor')} at {table['step'].nunique():,} of them"
    parts = [f"Loss and gradient norm at {span}; {tensors}."]
    if size > 1:
        missing = [str(rank) for rank in range(min(size, _MOST_RANKS)) if rank not in ranks]
        lacking = (
            f" No file was found for rank {listed(missing[:8])}{' and more' * (len(missing) > 8)}." if missing else ""
        )
        parts.append(f"{len(ranks):,} of {size:,} ranks: the loss is their mean, and the norm their largest.{lacking}")
    if len(table) and not (table["role"] == "activation").any():
        parts.append("Activations were not recorded.")
    if overruled:
        parts.append(f"The run was resumed from an earlier step, which hides {counted(overruled, 'step')}.")
    if unwritten := sum(int(note.get("unwritten", 0)) for note in notes):
        parts.append(f"{counted(unwritten, 'step')} could not be written, and were not checked.")
    return " ".join(parts)
