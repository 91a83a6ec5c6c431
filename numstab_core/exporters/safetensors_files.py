"""Writes a checkpoint again in other formats, as safetensors. See docs/converting.md."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.files.readers.dispatch import MODEL_SUFFIXES
from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.files.writers import carrying
from numstab_core.files.writers import destination as output
from numstab_core.files.writers.safetensors_writer import reserve
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.numerics.summary import Summary
from numstab_core.rules.stored_tensors import is_quantised_by_default
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.converting.chunk_cast import TensorCast, survey_chunk, write_chunk
from numstab_core.tensors.converting.format_patterns import check_writable, matching_patterns
from numstab_core.tensors.naming import label_all
from numstab_core.tensors.parallel.chunks import reduce_chunks

OVERFLOW_CHOICES = ("refuse", "keep", "saturate")
_NAMES_SHOWN = 30
_FLUSHED = 0.1
_SCALES_NOTE = "Each scaled tensor must be multiplied by its NAME_scale, so from_pretrained cannot load this."
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote."""

    destination: str
    bytes_before: int  # of the floating-point tensors and their scales, as a scan counts them
    bytes_after: int
    formats: dict[str, str]  # of each of those
    overflowed: tuple[str, ...]  # the tensors that were kept wide or saturated
    notes: tuple[str, ...]
    fp32_nodes: tuple[str, ...] = ()  # of an ONNX graph: those that were kept wide
    verdict: str | None = None  # of a written graph, which was run against the original


@dataclass(frozen=True)
class Surveyed:
    """The cast of each tensor, and the names of those that something is to be said of."""

    casts: dict[str, TensorCast]
    overflowed: list[str]
    broken: list[str]  # with NaN
    notes: dict[str, list[str]]


def only_checkpoint(source: Source) -> Checkpoint:
    if len(source.checkpoints) > 1:
        raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Choose one to convert.")
    return without_bookkeeping(source).checkpoints[0]


def surveyed(chosen: list[TensorCast], overflow: str, progress: Progress) -> Surveyed:
    """Reads each tensor once. Raises NumstabError if one overflows, and that is to be refused."""
    summaries = reduce_chunks(chosen, survey_chunk, progress)
    casts, overflowed, broken, flushed = {}, [], [], []
    for cast, summary in zip(chosen, summaries, strict=True):
        if _overflows(cast.format, summary):
            overflowed.append(cast.name)
            cast = TensorCast(cast.tensor, None) if overflow == "keep" else cast
        flushed += [cast.name] * _is_flushed(cast.format, summary)
        broken += [cast.name] * bool(summary.values.nan)
        casts[cast.name] = replace(cast, peak=summary.values.peak if summary.values.finite else 0.0)
    if overflowed and overflow == "refuse":
        raise NumstabError(
            f"Nothing was written, since {counted(len(overflowed), 'tensor')} would overflow: {_listed(overflowed)}. "
            "Set overflow to keep, which leaves those as they are, or to saturate."
        )

    notes = {
        f"{'Kept as they were' if overflow == 'keep' else 'Saturated'}, as they overflow": overflowed,
        f"{_FLUSHED:.0%} or more of the nonzero values became zero in": flushed,
        "These hold NaN, which stays NaN": broken,
    }
    return Surveyed(casts, overflowed, broken, notes)


def sentences(notes: Mapping[str, list[str]]) -> tuple[str, ...]:
    return tuple(f"{note}: {_listed(names)}." for note, names in notes.items() if names)


def convert_tensors(
    source: Source, destination: Path, by_pattern: dict[str, Target | None], overflow: str, progress: Progress
) -> Conversion:
    """Each tensor under its own name, and its scales beside it."""
    check_writable(by_pattern.values())
    checkpoint = only_checkpoint(source)
    files = output.output_files(checkpoint, destination)
    wanted = {name for file in files for name in file.names}
    chosen = [cast for cast in chosen_casts(checkpoint, by_pattern) if cast.name in wanted]
    casts = (survey := surveyed(chosen, overflow, stage_progress(progress, 0, 0.25))).casts
    everything = casts | {name: TensorCast(entry, None) for name, entry in checkpoint.verbatim.items()}
    scaled = {name for name, cast in casts.items() if isinstance(cast.format, ScaledFormat)}
    with output.drafting(destination) as draft:
        _write(draft, files, everything, stage_progress(progress, 0.25, 1))
        used = {cast.dtype for cast in casts.values()}
        dtype = next((found.name for found in used if len(used) == 1 and found.itemsize > 1), None)
        is_file = output.is_one_file(destination)
        beside = (
            carrying.left_behind(files) if is_file else carrying.carry_over(draft, files, checkpoint, dtype, scaled)
        )

    measured = {name: cast for name, cast in casts.items() if name in checkpoint.tensors}
    left_out = [name for name in (*checkpoint.tensors, *(s.name for s in checkpoint.skipped)) if name not in wanted]
    named = tuple(name for names in beside.values() for name in names)  # a folder's name stands for its files
    notes = {
        **survey.notes,
        "These are tied to other tensors, and were written as copies, which the size leaves out": sorted(
            wanted & checkpoint.ties.keys()
        ),
        "Left out, as no part of the model or as something that safetensors cannot hold": left_out,
        "These files were not read, and so not converted": [
            entry.name for entry in source.left_out if not entry.name.startswith(named)
        ],
        "Only tensors were written, and no plain numbers, text or objects from": [
            part.label for file in files for part in file.parts if part.label.lower().endswith(_PICKLES)
        ],
        "This is a folder of safetensors, whatever its name says": [destination.name]
        * (not is_file and destination.name.lower().endswith(MODEL_SUFFIXES)),
        **beside,
    }
    return Conversion(
        str(destination),
        sum(checkpoint.tensors[name].stored_bytes for name in measured),
        sum(cast.bytes_after for cast in measured.values()),
        {name: (cast.format or checkpoint.tensors[name].format).name for name, cast in measured.items()},
        tuple(survey.overflowed),
        (*sentences(notes), *[_SCALES_NOTE] * bool(scaled)),
    )


def chosen_casts(checkpoint: Checkpoint, by_pattern: dict[str, Target | None]) -> list[TensorCast]:
    """A tied tensor gets one format under all its names: that of the first pattern to cover any of them."""
    tensors = checkpoint.tensors | checkpoint.ties
    labels, patterns = label_all(tensors.values()), matching_patterns(tensors, by_pattern)
    order = {pattern: (pattern not in tensors, index) for index, pattern in enumerate(by_pattern)}
    formats: dict[object, Target | None] = {}
    for name in sorted(patterns, key=lambda name: order[patterns[name]]):
        tensor, format = tensors[name], by_pattern[patterns[name]]
        allowed = (
            not format
            or format.bits >= 16
            or name in by_pattern
            or is_quantised_by_default(len(tensor.shape), labels[name].role)
        )
        formats.setdefault(tensor.identity, format if allowed else None)
    return [TensorCast(tensor, formats.get(tensor.identity)) for tensor in tensors.values()]


def _overflows(format: Target | None, summary: Summary) -> bool:
    """An infinity counts too, if the format has none."""
    infinite = summary.values.positive_inf + summary.values.negative_inf
    if isinstance(format, ScaledFormat):
        return bool(infinite) or summary.values.peak > format.largest
    return format is not None and bool(summary.damage[0].overflow or (infinite and not format.has_infinity))


def _is_flushed(format: Target | None, summary: Summary) -> bool:
    nonzero = summary.values.finite - summary.values.zeros
    return isinstance(format, Format) and bool(summary.damage[0].underflow >= max(_FLUSHED * nonzero, 1))


def _write(folder: Path, files: list[output.OutputFile], casts: dict[str, TensorCast], progress: Progress) -> None:
    written, work = [], []
    for file in files:
        specs = {own: casts[name].specs(own) for name, own in file.names.items()}
        flat = {name: spec for own in specs.values() for name, spec in own.items()}
        if len(flat) < sum(map(len, specs.values())) or len(specs) < len(file.names) or "__metadata__" in flat:
            raise NumstabError(f"In {file.path}, two tensors, or a tensor and a scale, would have the same name.")
        slots = reserve(folder / file.path, flat, {"format": "pt"} | file.metadata)
        work += [replace(casts[name], slots=tuple(slots[n] for n in specs[own])) for name, own in file.names.items()]
        written.append((file, slots))
    for _ in reduce_chunks([cast for cast in work if cast.size], write_chunk, progress):
        pass
    output.write_indexes(folder, written)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)
