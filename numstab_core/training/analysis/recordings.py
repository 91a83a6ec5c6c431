"""Reads a recording, with all its ranks. It holds only measurements, so it is judged as it is opened."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.results import container
from numstab_core.results import curves as curve
from numstab_core.results.details import TrainingDetails
from numstab_core.results.run import Run, Skipped
from numstab_core.results.table import from_arrow, values_in
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_first
from numstab_core.results.vocabulary import RunKind, Severity, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.stored_table import judge_tensors
from numstab_core.rules.training.curve_rules import curve_findings
from numstab_core.rules.training.faults import dropped_findings
from numstab_core.rules.training.layer_ranges import layer_findings
from numstab_core.training.analysis.trainer_state import is_trainer_state
from numstab_core.training.recording.journal import first_rank_path, rank_path

_MOST_RANKS = 100_000


def read_recording(path: Path, content: container.Content, run: int | None = None) -> Run:
    """From the content of the file at `path`, and that of its other ranks. Its runs are counted from 1."""
    header = content.header
    ranks = {header["rank"]: content}
    for file in files_of(path)[1:]:
        found = container.read(file)
        if found.header.get("model") != header["model"]:
            raise NumstabError(f"{file.name} and {path.name} are not recordings of the same model.")
        ranks[found.header["rank"]] = found
    count = len(container.runs_in(content.batches))
    if run is not None and run not in range(1, count + 1):
        raise NumstabError(f"{path.name} holds {counted(count, 'run')}, counted from 1, so it has no run {run!r}.")
    return _judged(header, dict(sorted(ranks.items())), (run or count) - count)


def files_of(path: Path) -> list[Path]:
    """The file, then those of its other ranks that lie beside it."""
    if is_trainer_state(path):
        return [path]
    with blaming(path.name):
        header = container.header_of(path)
        count = min(header["ranks"], _MOST_RANKS) if header["kind"] == container.RECORDING else 0
        others = (rank_path(first_rank_path(path), rank) for rank in range(count) if rank != header["rank"])
        return [path, *(other for other in others if other != path and other.is_file() and other.stat().st_size)]


def _judged(header: dict[str, Any], ranks: dict[int, container.Content], back: int) -> Run:
    """`back` is 0 for the latest run, and -1 for the one before."""
    runs = {rank: container.runs_in(content.batches) for rank, content in ranks.items()}
    standing = {rank: own[back - 1] if len(own) > -back else [] for rank, own in runs.items()}
    tables = [container.joined(standing[rank], content.schema) for rank, content in ranks.items()]
    rows = pa.concat_tables(tables, promote_options="default")
    table = from_arrow(rows.sort_by("step") if len(tables) > 1 else rows)
    notes = [batch.note for batches in standing.values() for batch in batches if batch.note]
    curves = curve.from_notes(notes)
    eps = next((float(note["eps"]) for note in reversed(notes) if note.get("eps") is not None), None)
    details = TrainingDetails(curve.as_details(curves), eps).as_dict()
    overruled = max(_overruled(ranks[rank].batches, own) for rank, own in standing.items())
    size = min(int(header["ranks"]), _MOST_RANKS)
    lost = _lost(ranks, size, notes, values_in(table))
    evidence = " ".join(
        (
            _evidence(table, curves, size, len(ranks), overruled),
            *_other_runs(next(iter(runs.values())), back),
            *(f"{e.name} was not checked: {e.reason}." for e in lost),
        )
    )
    verdicts = dict.fromkeys(map(str, header["formats"]), Verdict.SAFE)
    run = Run(RunKind.TRAINING, str(header["source"]), table, verdicts, (), evidence, lost, details=details)

    failure = curve.first_failure(curves)
    if len(table):
        run = judge_tensors(run, Thresholds(), scaled_gradients=bool((curves["loss_scale"] > 1).any()))
    # From the first NaN on, every other NaN is its consequence.
    stored = [f for f in run.findings if failure is None or f.step is None or f.step < failure or f.kind == "overflow"]
    stored = [finding for finding in stored if finding.kind != "all_zero"]  # as any fresh bias is
    of_layers = layer_findings(run.table, curves, failure, eps)
    findings = worst_first([*curve_findings(curves), *dropped_findings(notes), *of_layers, *stored])
    verdicts = {format: verdict_of(findings, format) for format in (*verdicts, *run.verdicts)}
    used = {*map(str, table["dtype"].unique()), *(note["autocast"] for note in notes if "autocast" in note)}
    used |= {"fp16"} if curves["loss_scale"].notna().any() else set()
    unused = [format for format in verdicts if format not in used]
    findings = worst_first(_as_a_forecast(finding) if finding.format in unused else finding for finding in findings)
    details = TrainingDetails(curve.as_details(curves), eps, unused).as_dict()
    return with_coverage(replace(run, findings=findings, verdicts=verdicts, details=details))


def _overruled(batches: list[container.StoredBatch], run: list[container.StoredBatch]) -> int:
    """A run's last batch is never overruled, so those that are lie among its own."""
    places = {id(batch): place for place, batch in enumerate(batches)}
    return places[id(run[-1])] - places[id(run[0])] + 1 - len(run) if run else 0


def _as_a_forecast(finding: Finding) -> Finding:
    advice = f"This run does not use {finding.format}. This matters only if you switch to it."
    return (
        replace(finding, severity=Severity.INFO, advice=advice)
        if finding.is_serious
        else replace(finding, advice=advice)
    )


def _other_runs(runs: list[list[container.StoredBatch]], back: int) -> Iterator[str]:
    if len(runs) > 1:
        number = len(runs) + back
        yield f"This is run {number:,} of the {len(runs):,} in the file; ns.load(path, run=N) opens another."
    for batches in runs[: len(runs) + back - 1][-1:]:
        curves = curve.from_notes([batch.note for batch in batches if batch.note])
        if (failure := curve.first_failure(curves)) is not None:
            yield f"The run before it broke at step {failure:,}."


def _lost(
    ranks: dict[int, container.Content], size: int, notes: list[dict[str, Any]], values: int
) -> tuple[Skipped, ...]:
    """The steps that are not in the files. Each is taken to have had as many values as those that are."""
    found = [entry for rank, content in ranks.items() for entry in _gaps(content, f" of rank {rank}" * (size > 1))]
    if unwritten := sum(int(note.get("unwritten", 0)) for note in notes):
        found.append(("Part of the run", f"{counted(unwritten, 'step')} could not be written", unwritten))
    if missing := [str(rank) for rank in range(size) if rank not in ranks]:
        which = f"rank{'s' * (len(missing) > 1)} {listed(missing[:8] + ['more'] * (len(missing) > 8))}"
        found.append(("Part of the run", f"no file was found for {which}", len(missing) * len(notes) // len(ranks)))
    if not notes:
        found.append(("The run", "no step has finished yet", 1))
    each = values / max(len(notes), 1)
    return tuple(Skipped(name, reason, unread=max(round(steps * each), 1)) for name, reason, steps in found)


def _gaps(content: container.Content, of_rank: str) -> Iterator[tuple[str, str, int]]:
    def following(count: int) -> str:
        note = content.batches[count - 1].note if count else None
        return f"What follows step {note['step']:,}{of_rank}" if note else f"The start{of_rank}"

    for gap in content.gaps:
        yield (
            following(gap.after),
            f"the file is damaged there, which costs at least {counted(gap.batches, 'step')}",
            gap.batches,
        )
    if content.torn:
        yield following(len(content.batches)), "the file is cut off there, or is still being written", 1


def _evidence(table: pd.DataFrame, curves: pd.DataFrame, size: int, ranks: int, overruled: int) -> str:
    if curves.empty:
        return "The recording holds no step."
    first, last = curves["step"].iloc[0], curves["step"].iloc[-1]
    span = f"{len(curves):,} steps, {first:,} to {last:,}" if len(curves) > 1 else f"step {first:,}"
    tensors = counted(table["name"].nunique(), "tensor")
    tensors += f" at {table['step'].nunique():,} of them" * (len(curves) > 1 and not table.empty)
    parts = [f"Loss and gradient norm at {span}; {tensors}."]
    if size > 1:
        parts.append(f"{ranks:,} of {size:,} ranks: the loss is their mean, and the norm their largest.")
    if len(table) and not (table["role"] == "activation").any():
        parts.append("Activations were not recorded.")
    if overruled:
        parts.append(f"The run was resumed from an earlier step, which replaced {counted(overruled, 'step')}.")
    return " ".join(parts)
