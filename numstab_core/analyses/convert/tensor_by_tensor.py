"""Converts any checkpoint to safetensors, one tensor at a time and without its model. See docs/converting.md."""

from pathlib import Path

from numstab_core.analyses.convert.cast_choice import choose_casts, only_checkpoint
from numstab_core.analyses.convert.cast_survey import survey_casts
from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.exporters.safetensors_files import SafetensorsExporter
from numstab_core.files.readers.dispatch import MODEL_SUFFIXES
from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.files.writers.carrying import Notes
from numstab_core.files.writers.destination import OutputFile, draft_for, is_one_file, output_files
from numstab_core.files.writers.notes import note_sentences
from numstab_core.numerics.scaled.targets import ScaledFormat
from numstab_core.tensors.converting.format_patterns import check_writable
from numstab_core.tensors.converting.selection import FormatsByPattern

_SCALES_NOTE = "Each scaled tensor must be multiplied by its NAME_scale, so from_pretrained cannot load this."
_PICKLE_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl")


def convert_tensors(
    source: Source, destination: Path, by_pattern: FormatsByPattern, overflow: str, progress: Progress
) -> Conversion:
    """Write each tensor under its own name in the format that `by_pattern` gives it, with any scales beside it."""
    check_writable(by_pattern.values())
    checkpoint = only_checkpoint(source)
    files = output_files(checkpoint, destination)
    written_names = {name for file in files for name in file.names}
    casts = [cast for cast in choose_casts(checkpoint, by_pattern) if cast.name in written_names]
    survey = survey_casts(casts, overflow, stage_progress(progress, 0, 0.25))
    with draft_for(destination) as draft:
        path = draft / destination.name if is_one_file(destination) else draft
        stayed_behind = SafetensorsExporter(checkpoint).write(survey.casts, path, stage_progress(progress, 0.25, 1))

    names_by_note = survey.notes | _notes_on_source(source, checkpoint, files, stayed_behind)
    if not is_one_file(destination) and destination.name.lower().endswith(MODEL_SUFFIXES):
        names_by_note["This is a folder of safetensors, whatever its name says"] = [destination.name]
    notes = note_sentences(names_by_note | stayed_behind)
    if any(isinstance(cast.format, ScaledFormat) for cast in survey.casts.values()):
        notes = (*notes, _SCALES_NOTE)

    without_ties = {name: cast for name, cast in survey.casts.items() if name in checkpoint.tensors}
    return Conversion(
        destination=str(destination),
        bytes_before=sum(checkpoint.tensors[name].stored_bytes for name in without_ties),
        bytes_after=sum(cast.bytes_after for cast in without_ties.values()),
        formats={name: (cast.format or checkpoint.tensors[name].format).name for name, cast in without_ties.items()},
        overflowed=tuple(survey.overflowed),
        notes=notes,
    )


def _notes_on_source(source: Source, checkpoint: Checkpoint, files: list[OutputFile], stayed_behind: Notes) -> Notes:
    """What of the source was duplicated or left out. Files that `stayed_behind` names are not named again."""
    written_names = {name for file in files for name in file.names}
    tied = sorted(written_names & checkpoint.ties.keys())

    stored_names = [*checkpoint.tensors, *(entry.name for entry in checkpoint.skipped)]
    left_out = [name for name in stored_names if name not in written_names]

    # These are matched as prefixes, since a folder's name stands for its files.
    already_named = tuple(name for names in stayed_behind.values() for name in names)
    unread_files = [entry.name for entry in source.left_out if not entry.name.startswith(already_named)]

    pickles = [part.label for file in files for part in file.parts if part.label.lower().endswith(_PICKLE_SUFFIXES)]
    return {
        "These are tied to other tensors, and were written as copies, which the size leaves out": tied,
        "Left out, as no part of the model or as something that safetensors cannot hold": left_out,
        "These files were not read, and so not converted": unread_files,
        "Only tensors were written, and no plain numbers, text or objects from": pickles,
    }
