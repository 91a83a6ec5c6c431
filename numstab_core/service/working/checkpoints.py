"""The answers that need only stored tensors: opening, comparing, converting, and one tensor's error map."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from numstab_core.analyses.convert.convert import convert_source
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, part_of
from numstab_core.examples import catalogue
from numstab_core.examples.tensor_history import example_history
from numstab_core.files.sources.checkpoint import Source, arrays_in, label_for
from numstab_core.files.sources.file_versions import stamps_of
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.targets import parse_target, parse_targets, table_format
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import RunKind, Verdict
from numstab_core.saved_results import load
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, ConvertedCheckpoint, SourceFiles
from numstab_core.service.requests import (
    CompareRequest,
    ConvertMix,
    ErrorMapRequest,
    OpenPlanRequest,
    OpenRequest,
    ScanMoreFormats,
    SourceSpec,
    Upload,
)
from numstab_core.service.viewing import USUAL_FORMATS, view_of
from numstab_core.service.working.sources import Found, find, reopened
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.compare import compare_sources, manner_of
from numstab_core.tensors.comparing.matching import match, parse_map
from numstab_core.tensors.converting.format_patterns import parse_formats_by_pattern
from numstab_core.tensors.scan import scan_source, with_formats
from numstab_core.tensors.scanning.error_map import ErrorMap, Pairs, cast_pairs, error_map
from numstab_core.training.analysis.recordings import files_of

# The plain formats cost little more than one does, and choosing among them later then needs no second read.
SCANNED_AT_ONCE = parse_targets(dict.fromkeys([*FORMATS, *USUAL_FORMATS]))


def open_given(request: OpenRequest, access: Access, progress: Progress) -> Answer:
    given = request.subject
    if given.location == catalogue.HISTORY:
        return Answer(request, given.label, runs={given.label: example_history()})
    found = find(given, access, progress)
    runs = {path.name: load(path) for path in found.saved}
    if len(runs) < len(found.saved):  # they have one name, and each lies in a numbered folder
        runs = {f"{path.parent.name}/{path.name}": load(path) for path in found.saved}
    runs = {name: replace(run, source=name) if run.kind == RunKind.TRAINING else run for name, run in runs.items()}
    for index, (label, source) in enumerate(found.sources.items()):
        stage = part_of(progress, index / len(found.sources), (index + 1) / len(found.sources))
        runs[label] = scan_source(source, SCANNED_AT_ONCE, Thresholds(), progress=stage)
    may_grow = not given.upload and next(iter(runs.values())).kind == RunKind.TRAINING
    recording = str(found.saved[0].absolute()) if may_grow else ""
    files = SourceFiles(found.stamps, tuple(found.sources), found.opened_as, found.joinable, recording)
    answer = Answer(request, label_for(list(runs)), model=found.model, files=files, runs=runs, is_graph=found.is_graph)
    return _worst_first(answer) if len(runs) > 1 else answer


def _worst_first(answer: Answer) -> Answer:
    def ranks(name: str) -> list[int]:
        return sorted((Verdict(found).rank for found in view_of(answer, name).run.verdicts.values()), reverse=True)

    return replace(answer, runs={name: answer.runs[name] for name in sorted(answer.runs, key=ranks, reverse=True)})


def has_grown(answer: Answer) -> bool:
    """Whether a recording has more steps, or more ranks, than when it was read."""
    return bool(answer.files.recording) and stamps_of(files_of(Path(answer.files.recording))) != answer.files.stamps


def open_plan(request: OpenPlanRequest, access: Access, progress: Progress) -> Answer:
    assert request.subject.upload
    plan = Plan.load(access.paths(request.subject.upload)[0])
    return Answer(request, plan.source, plan=plan)


def _side(name: str, given: SourceSpec, access: Access, progress: Progress) -> Found:
    if not given.location and not given.upload:
        raise NumstabError(f"The {name} is missing. Upload it, or give its path or Hugging Face id.")
    if (found := find(given, access, progress, apart=False)).saved:
        raise NumstabError(f"{found.saved[0].name} holds results, not tensors, so it cannot be the {name}.")
    return found


def compare(request: CompareRequest, access: Access, progress: Progress) -> Answer:
    sides = (
        _side("reference", request.subject, access, progress),
        _side("candidate", request.candidate, access, progress),
    )
    (reference,), (candidate,) = (side.sources.values() for side in sides)
    manner = manner_of(request.computed_in, request.treat_as, request.renames.splitlines())
    run = compare_sources(reference, candidate, manner, Thresholds(), progress=progress)
    files = SourceFiles(tuple(dict(sides[0].stamps + sides[1].stamps).items()), (run.source,))
    return Answer(request, run.source, files=files, runs={run.source: run})


def sources_of(answer: Answer, access: Access) -> dict[str, Source]:
    assert isinstance(answer.request, OpenRequest)
    return reopened(answer.request.subject, answer.files.stamps, access)


def scan_more(answer: Answer, step: ScanMoreFormats, access: Access, progress: Progress) -> Answer:
    more = {
        label: with_formats(answer.runs[label], source, parse_targets(step.formats), progress)
        for label, source in sources_of(answer, access).items()
    }
    return replace(answer, runs=answer.runs | more)


def convert(answer: Answer, step: ConvertMix, access: Access, progress: Progress) -> Answer:
    folder = access.uploads / step.destination.folder / "converted"
    source, formats = sources_of(answer, access)[step.variant], parse_formats_by_pattern(step.mix)
    notes = convert_source(source, folder, formats, "refuse", progress).notes
    return replace(
        answer, converted=ConvertedCheckpoint(step.variant, step.mix, packed(folder, step.destination, progress), notes)
    )


def packed(folder: Path, upload: Upload, progress: Progress) -> Upload:
    """For a download: one file as it is, and a folder of several as a zip. The folder lies in that upload's."""
    file, *others = folder.rglob("*")
    if others:
        progress(1, "Packing")
        with zipfile.ZipFile(file := folder.with_name(f"{folder.name}.zip"), "w") as archive:
            for path in folder.rglob("*"):
                archive.write(path, path.relative_to(folder))
        shutil.rmtree(folder)
    return with_fields(upload, names=(file.relative_to(folder.parent).as_posix(),), label=file.name)


def array_names(upload: Upload, access: Access, progress: Progress) -> list[str]:
    return list(arrays_in(access.paths(upload)))


def map_errors(asked: ErrorMapRequest, access: Access, progress: Progress) -> ErrorMap:
    request = asked.request
    pairs: Pairs
    if isinstance(request, CompareRequest):
        sides = (reopened(side, asked.stamps, access, apart=False) for side in (request.subject, request.candidate))
        reference, candidate = (without_bookkeeping(*side.values()).checkpoints[0] for side in sides)
        matched, _ = match(reference, candidate, parse_map(request.renames.splitlines()))
        pair = next(pair for pair in matched if pair.name == asked.name)
        shape, pairs = pair.reference.shape, pair.read
    else:
        tensor = reopened(request.subject, asked.stamps, access)[asked.variant].tensor(asked.name, asked.step)
        assert tensor
        shape, pairs = tensor.shape, cast_pairs(replace(tensor, peak=asked.peak), parse_target(asked.format))
    return error_map(pairs, shape, table_format(asked.format), asked.window, asked.relative)
