"""Reads a recording, with all its ranks. It holds only measurements, so it is judged as it is opened."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pandas as pd
import pyarrow as pa

from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.checks import CheckName
from numstab_core.results.details import TrainingDetails
from numstab_core.results.run import Run
from numstab_core.results.skipped import Skipped
from numstab_core.results.storage import container
from numstab_core.results.table import from_arrow, values_in
from numstab_core.results.training import curves as curve
from numstab_core.results.training.update_links import Links
from numstab_core.results.verdicts import Thresholds, verdict_of, worst_first
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.stored.stored_table import judge_tensors
from numstab_core.rules.training.curve_rules import curve_findings
from numstab_core.rules.training.faults import dropped_findings
from numstab_core.rules.training.layer_ranges import layer_findings
from numstab_core.rules.training.link_rules import link_findings
from numstab_core.rules.training.recording_rules import as_forecasts, matters_in_training
from numstab_core.rules.training.training_curves import TrainingCurves
from numstab_core.training.analysis.precisions import precision_forecasts
from numstab_core.training.analysis.trainer_state import is_trainer_state
from numstab_core.training.recording.writing.journal import first_rank_path, rank_path

_MOST_RANKS = 100_000  # that a header is believed to have
_RANKS_NAMED = 8

Batches = list[container.StoredBatch]


class _MissingSteps(NamedTuple):
    name: str
    reason: str
    steps: int


def read_recording(path: Path, content: container.Content, run: int | None = None) -> Run:
    """Judge the recording at `path`, whose `content` has been read, together with the files of its other ranks.

    `run` picks one of the runs in the file, counted from 1. By default it is the latest.
    """
    header = content.header
    ranks = {header["rank"]: content}
    for file in rank_files(path)[1:]:
        other_rank = container.read(file)
        if other_rank.header.get("model") != header["model"]:
            raise NumstabError(f"{file.name} and {path.name} are not recordings of the same model.")
        ranks[other_rank.header["rank"]] = other_rank
    count = len(container.runs_in(content.batches))
    if run is not None and run not in range(1, count + 1):
        raise NumstabError(f"{path.name} holds {counted(count, 'run')}, counted from 1, so it has no run {run!r}.")
    runs_back = 0 if run is None else count - run
    return _judged(header, dict(sorted(ranks.items())), runs_back)


def rank_files(path: Path) -> list[Path]:
    """List the file, and then those of its other ranks that lie beside it."""
    if is_trainer_state(path):
        return [path]
    with reading_file(path.name):
        header = container.header_of(path)
        count = min(header["ranks"], _MOST_RANKS) if header["kind"] == container.RECORDING else 0
        others = (rank_path(first_rank_path(path), rank) for rank in range(count) if rank != header["rank"])
        return [path, *(other for other in others if other != path and other.is_file() and other.stat().st_size)]


def _judged(header: dict[str, Any], ranks: dict[int, container.Content], runs_back: int) -> Run:
    """Make a Run of all ranks. `runs_back` is 0 for the latest run in the files, and 1 for the one before."""
    runs = {rank: container.runs_in(content.batches) for rank, content in ranks.items()}
    chosen = {rank: of_rank[-1 - runs_back] if runs_back < len(of_rank) else [] for rank, of_rank in runs.items()}
    tables = [container.joined(chosen[rank], content.schema) for rank, content in ranks.items()]
    rows = pa.concat_tables(tables, promote_options="default")
    table = from_arrow(rows.sort_by("step") if len(tables) > 1 else rows)
    notes = [batch.note for batches in chosen.values() for batch in batches if batch.note]
    world_size = min(int(header["ranks"]), _MOST_RANKS)
    curves = curve.from_notes(notes, world_size)
    first_rank_notes = [batch.note for batch in next(iter(chosen.values())) if batch.note]
    followed = [(note["step"], msgspec.convert(note["links"], Links)) for note in first_rank_notes if "links" in note]

    replaced = max(_replaced_steps(ranks[rank].batches, batches) for rank, batches in chosen.items())
    values = values_in(table)
    skipped = (
        *_skipped(ranks, world_size, notes, values),
        *_unmeasured_formats(table, notes, header["formats"], values),
        *_filtered_out(notes),
    )
    evidence = [
        _evidence(table, curves, world_size=world_size, ranks_read=len(ranks), replaced_steps=replaced),
        *_other_runs(next(iter(runs.values())), runs_back),
        *(f"{entry.name} was not checked: {entry.reason}." for entry in skipped),
    ]
    unjudged = Run(
        kind=RunKind.TRAINING,
        source=str(header["source"]),
        table=table,
        verdicts=dict.fromkeys(map(str, header["formats"]), Verdict.SAFE),
        findings=(),
        evidence=" ".join(evidence),
        skipped=skipped,
        details=TrainingDetails(curve.as_details(curves), _latest_eps(notes)).as_dict(),
    )
    return with_coverage(_with_findings(unjudged, curves, notes, followed))


def _latest_eps(notes: list[dict[str, Any]]) -> float | None:
    return next((float(note["eps"]) for note in reversed(notes) if note.get("eps") is not None), None)


def _with_findings(
    unjudged: Run, curves: pd.DataFrame, notes: list[dict[str, Any]], followed: list[tuple[int, Links]]
) -> Run:
    """Put the curves, the links, the layers and the tensors before their rules."""
    failure = curve.first_failure(curves)
    followed = [(step, links) for step, links in followed if failure is None or step < failure]
    eps = _latest_eps(notes)
    rescaled = [note["step"] for note in notes if note.get("rescaled")]
    used = _formats_used(unjudged.table, notes)
    if curves["loss_scale"].notna().any():  # only fp16 needs a loss scaler
        used.add("fp16")
    run = unjudged
    if len(run.table):  # a run that switched to fp16 would take a loss scaler
        run = judge_tensors(run, Thresholds(), scaled_gradients="fp16" not in used or any(curves["loss_scale"] > 1))
    weights = set(run.table["name"][run.table["role"] == "weight"].unique())
    judged_curves = TrainingCurves(curves)
    findings = worst_first(
        [
            *curve_findings(judged_curves),
            *dropped_findings(notes),
            *link_findings(
                followed, judged_curves.is_at_rest, forecasts_fp16="fp16" in unjudged.verdicts.keys() - used
            ),
            *layer_findings(run.table, curves, failure, eps, rescaled),
            *(finding for finding in run.findings if matters_in_training(finding, failure, weights)),
        ]
    )
    verdicts = {format: verdict_of(findings, format) for format in (*unjudged.verdicts, *run.verdicts)}
    details = TrainingDetails(
        curves=curve.as_details(curves),
        eps=eps,
        unused_formats=[format for format in verdicts if format not in used],
        overflowed_format=curve.overflowed_format(curves),
        followed=_links_measured([links for _, links in followed]),
        rescaled_steps=rescaled,
    )
    run = replace(run, findings=findings, verdicts=verdicts, details=details.as_dict())
    details = msgspec.structs.replace(details, precisions=precision_forecasts(run))
    return replace(run, findings=worst_first(as_forecasts(findings, details.unused_formats)), details=details.as_dict())


def _links_measured(followed: list[Links]) -> list[str]:
    """Name the checks that these steps can answer. It takes two of them to see a weight move."""
    names: list[str] = [CheckName.TRUE_SIZE] if any(links.handovers for links in followed) else []
    if sum(links.follows_weights for links in followed) > 1:
        names += [CheckName.MOVED, CheckName.SEEN]
    return names


def _formats_used(table: pd.DataFrame, notes: list[dict[str, Any]]) -> set[str]:
    """Return the formats of the run's tensors and of its autocast."""
    return {*map(str, table["dtype"].unique()), *(note["autocast"] for note in notes if "autocast" in note)}


def _unmeasured_formats(
    table: pd.DataFrame, notes: list[dict[str, Any]], measured: list[str], values: int
) -> Iterator[Skipped]:
    """Yield each 16-bit format that the run uses but was not checked in, where updates may be lost unseen."""
    used = _formats_used(table, notes)
    for format in MODEL_FORMATS:
        if format in used and format not in measured:
            yield Skipped(format, "the run uses it, but the recorder's `formats` leave it out", unread=max(values, 1))


def _filtered_out(notes: list[dict[str, Any]]) -> Iterator[Skipped]:
    count = max((int(note.get("left_out", 0)) for note in notes), default=0)
    if count:
        reason = f"the recorder's `include` or `exclude` leaves out {count:,} of its weights and outputs"
        yield Skipped("Part of the model", reason, unread=1)


def _replaced_steps(in_file: Batches, run: Batches) -> int:
    """Count the steps that a resumption from an earlier step replaced. They lie in the file among the run's own."""
    if not run:
        return 0
    indices = {id(batch): index for index, batch in enumerate(in_file)}
    return indices[id(run[-1])] - indices[id(run[0])] + 1 - len(run)


def _other_runs(runs: list[Batches], runs_back: int) -> Iterator[str]:
    """Yield sentences on which of the file's runs this is, and on how the one before it ended."""
    number = len(runs) - runs_back
    if len(runs) > 1:
        yield f"This is run {number:,} of the {len(runs):,} in the file; ns.load(path, run=N) opens another."
    if number > 1:
        previous = runs[number - 2]
        failure = curve.first_failure(curve.from_notes([batch.note for batch in previous if batch.note]))
        if failure is not None:
            yield f"The run before it broke at step {failure:,}."


def _skipped(
    ranks: dict[int, container.Content], world_size: int, notes: list[dict[str, Any]], values: int
) -> tuple[Skipped, ...]:
    """List the steps that are not in the files. Each is taken to have had as many values as those that are."""
    missing: list[_MissingSteps] = []
    for rank, content in ranks.items():
        missing += _gaps(content, of_rank=f" of rank {rank}" if world_size > 1 else "")
    unwritten = sum(int(note.get("unwritten", 0)) for note in notes)
    if unwritten:
        missing.append(
            _MissingSteps("Part of the run", f"{counted(unwritten, 'step')} could not be written", unwritten)
        )
    errors = [str(note["error"]) for note in notes if "error" in note]
    if errors:
        reason = f"the recorder failed at {counted(len(errors), 'step')} ({errors[0]})"
        missing.append(_MissingSteps("Part of the run", reason, steps=len(errors)))
    absent = [str(rank) for rank in range(world_size) if rank not in ranks]
    if absent:
        named = [*absent[:_RANKS_NAMED], "more"] if len(absent) > _RANKS_NAMED else absent
        reason = f"no file was found for {'ranks' if len(absent) > 1 else 'rank'} {listed(named)}"
        missing.append(_MissingSteps("Part of the run", reason, steps=len(absent) * len(notes) // len(ranks)))
    if not notes:
        missing.append(_MissingSteps("The run", "no step has finished yet", steps=1))
    values_per_step = values / max(len(notes), 1)
    return tuple(
        Skipped(name, reason, unread=max(round(steps * values_per_step), 1)) for name, reason, steps in missing
    )


def _gaps(content: container.Content, of_rank: str) -> Iterator[_MissingSteps]:
    """Yield the stretches of one rank's file that are damaged or cut off."""

    def name_after(batches: int) -> str:
        note = content.batches[batches - 1].note if batches else None
        return f"What follows step {note['step']:,}{of_rank}" if note else f"The start{of_rank}"

    for gap in content.gaps:
        reason = f"the file is damaged there, which costs at least {counted(gap.batches, 'step')}"
        yield _MissingSteps(name_after(gap.after), reason, steps=gap.batches)
    if content.torn:
        reason = "the file is cut off there, or is still being written"
        yield _MissingSteps(name_after(len(content.batches)), reason, steps=1)


def _evidence(table: pd.DataFrame, curves: pd.DataFrame, world_size: int, ranks_read: int, replaced_steps: int) -> str:
    """Say what the recording holds."""
    if curves.empty:
        return "The recording holds no step."
    first, last = curves["step"].iloc[0], curves["step"].iloc[-1]
    span = f"{len(curves):,} steps, {first:,} to {last:,}" if len(curves) > 1 else f"step {first:,}"
    tensors = counted(table["name"].nunique(), "tensor")
    if len(curves) > 1 and not table.empty:
        tensors += f" at {table['step'].nunique():,} of them"
    parts = [f"Loss and gradient norm at {span}; {tensors}."]
    if world_size > 1:
        parts.append(f"{ranks_read:,} of {world_size:,} ranks: the loss is their mean.")
    if len(table) and not (table["role"] == "activation").any():
        parts.append("Activations were not recorded.")
    if replaced_steps:
        parts.append(f"The run was resumed from an earlier step, which replaced {counted(replaced_steps, 'step')}.")
    return " ".join(parts)
