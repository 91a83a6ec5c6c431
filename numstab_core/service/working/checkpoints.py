"""The answers that need only stored tensors: opening, comparing, converting, and one tensor's error map."""

import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec.structs import replace as with_fields

from numstab_core.analyses.convert.convert import convert_source
from numstab_core.analyses.convert.written_sizes import written_sizes
from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.examples import catalogue
from numstab_core.examples.tensor_history import example_history
from numstab_core.files.sources.checkpoint import Checkpoint, Source, arrays_in, label_for
from numstab_core.files.sources.file_versions import FileVersions, versions_of
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.targets import parse_target, parse_targets, table_format
from numstab_core.results.run import Run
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
    WrittenSizesRequest,
)
from numstab_core.service.viewing import USUAL_FORMATS, view_of
from numstab_core.service.working.sources import open_source_spec, reopen
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.compare import compare_sources, parse_compare_options
from numstab_core.tensors.comparing.matching import match_tensors, parse_map
from numstab_core.tensors.converting.format_patterns import parse_formats_by_pattern
from numstab_core.tensors.converting.tradeoffs import WrittenSizes
from numstab_core.tensors.scan import scan_source, with_formats
from numstab_core.tensors.scanning.error_map import ErrorMap, ReadBeforeAndAfter, cast_pairs, error_map
from numstab_core.training.analysis.recordings import rank_files

# The plain formats cost little more than one does, and choosing among them later then needs no second read.
SCANNED_AT_ONCE = parse_targets(dict.fromkeys([*FORMATS, *USUAL_FORMATS]))
_MANY_TENSORS = 5000  # with more, each format's rows and findings cost more than the read


def open_files(request: OpenRequest, access: Access, progress: Progress) -> Answer:
    """Scan each checkpoint that the request names, and load each file of saved results."""
    spec = request.subject
    if spec.location == catalogue.HISTORY:
        return Answer(request, spec.label, runs={spec.label: example_history()})
    opened = open_source_spec(spec, access, progress)
    runs = _load_saved_runs(opened.saved_results)
    for index, (label, source) in enumerate(opened.sources.items()):
        stage = stage_progress(progress, index / len(opened.sources), (index + 1) / len(opened.sources))
        has_many = sum(len(checkpoint.tensors) for checkpoint in source.checkpoints) > _MANY_TENSORS
        formats = parse_targets(USUAL_FORMATS) if has_many else SCANNED_AT_ONCE
        runs[label] = scan_source(source, formats, Thresholds(), progress=stage)
    may_grow = not spec.upload and next(iter(runs.values())).kind == RunKind.TRAINING
    files = SourceFiles(
        stamps=opened.stamps,
        scanned=tuple(opened.sources),
        opened_as=opened.opened_as,
        joinable=opened.joinable,
        recording=str(opened.saved_results[0].absolute()) if may_grow else "",
    )
    answer = Answer(
        request,
        label_for(list(runs)),
        model=opened.model,
        files=files,
        runs=runs,
        is_graph=opened.is_graph,
        draws=opened.draws,
    )
    return _with_worst_run_first(answer) if len(runs) > 1 else answer


def _load_saved_runs(paths: Sequence[Path]) -> dict[str, Run]:
    """Load files of results, by name. Uploads that share a name lie in numbered folders, which tell them apart."""
    names_differ = len({path.name for path in paths}) == len(paths)
    runs = {}
    for path in paths:
        name = path.name if names_differ else f"{path.parent.name}/{path.name}"
        run = load(path)
        runs[name] = replace(run, source=name) if run.kind == RunKind.TRAINING else run
    return runs


def _with_worst_run_first(answer: Answer) -> Answer:
    def verdict_ranks(name: str) -> list[int]:
        verdicts = view_of(answer, name).run.verdicts.values()
        return sorted((Verdict(verdict).rank for verdict in verdicts), reverse=True)

    names = sorted(answer.runs, key=verdict_ranks, reverse=True)
    return replace(answer, runs={name: answer.runs[name] for name in names})


def has_grown(answer: Answer) -> bool:
    """Whether a recording has more steps, or more ranks, than when it was read."""
    if not answer.files.recording:
        return False
    return versions_of(rank_files(Path(answer.files.recording))) != answer.files.stamps


def open_plan(request: OpenPlanRequest, access: Access, progress: Progress) -> Answer:
    assert request.subject.upload
    plan = Plan.load(access.paths(request.subject.upload)[0])
    return Answer(request, plan.source, plan=plan)


def compare(request: CompareRequest, access: Access, progress: Progress) -> Answer:
    reference, reference_stamps = _open_side("reference", request.subject, access, progress)
    candidate, candidate_stamps = _open_side("candidate", request.candidate, access, progress)
    options = parse_compare_options(request.computed_in, request.treat_as, request.renames.splitlines())
    run = compare_sources(reference, candidate, options, Thresholds(), progress=progress)
    stamps_by_path = dict(reference_stamps + candidate_stamps)
    files = SourceFiles(stamps=tuple(stamps_by_path.items()), scanned=(run.source,))
    return Answer(request, run.source, files=files, runs={run.source: run})


def _open_side(side: str, spec: SourceSpec, access: Access, progress: Progress) -> tuple[Source, FileVersions]:
    """Open the reference or the candidate of a comparison, as one source."""
    if not spec.location and not spec.upload:
        raise NumstabError(f"The {side} is missing. Upload it, or give its path or Hugging Face id.")
    opened = open_source_spec(spec, access, progress, apart=False)
    if opened.saved_results:
        raise NumstabError(f"{opened.saved_results[0].name} holds results, not tensors, so it cannot be the {side}.")
    (source,) = opened.sources.values()
    return source, opened.stamps


def reopen_sources(answer: Answer, access: Access) -> dict[str, Source]:
    """Open again the checkpoints that an answer scanned, by the keys of their runs."""
    assert isinstance(answer.request, OpenRequest)
    return reopen(answer.request.subject, answer.files.stamps, access)


def scan_more_formats(answer: Answer, step: ScanMoreFormats, access: Access, progress: Progress) -> Answer:
    rescanned = {
        label: with_formats(answer.runs[label], source, parse_targets(step.formats), progress)
        for label, source in reopen_sources(answer, access).items()
    }
    return replace(answer, runs=answer.runs | rescanned)


def _converted_name(as_one_file: bool) -> Path:
    return Path("converted.safetensors" if as_one_file else "converted")


def sizes_to_write(query: WrittenSizesRequest, access: Access, progress: Progress) -> WrittenSizes:
    return written_sizes(reopen(query.subject, query.stamps, access)[query.variant], _converted_name(query.as_one_file))


def convert(answer: Answer, step: ConvertMix, access: Access, progress: Progress) -> Answer:
    path = access.uploads / step.destination.folder / _converted_name(step.as_one_file)
    source = reopen_sources(answer, access)[step.variant]
    conversion = convert_source(source, path, parse_formats_by_pattern(step.mix), "refuse", progress)
    download = pack_for_download(path, step.destination, progress)
    converted = ConvertedCheckpoint(variant=step.variant, mix=step.mix, file=download, notes=conversion.notes)
    return replace(answer, converted=converted)


def pack_for_download(folder: Path, upload: Upload, progress: Progress) -> Upload:
    """Make one file to download of a file or a folder that lies within `upload`: its only file, or a zip of them."""
    paths = [path for path in (folder, *folder.rglob("*")) if path.is_file()]
    file = paths[0]
    if len(paths) > 1:
        progress(1, "Packing")
        file = folder.with_name(f"{folder.name}.zip")
        with zipfile.ZipFile(file, "w") as archive:
            for path in paths:
                method = zipfile.ZIP_STORED if path.suffix == ".safetensors" else zipfile.ZIP_DEFLATED
                archive.write(path, path.relative_to(folder), method)
        shutil.rmtree(folder)
    return with_fields(upload, names=(file.relative_to(folder.parent).as_posix(),), label=file.name)


def array_names(upload: Upload, access: Access, progress: Progress) -> list[str]:
    return list(arrays_in(access.paths(upload)))


def map_errors(query: ErrorMapRequest, access: Access, progress: Progress) -> ErrorMap:
    """Map one tensor's error: the candidate's against the reference in a comparison, and else that of rounding it."""
    request = query.request
    pairs: ReadBeforeAndAfter
    if isinstance(request, CompareRequest):
        reference = _compared_checkpoint(request.subject, query.stamps, access)
        candidate = _compared_checkpoint(request.candidate, query.stamps, access)
        matched, _ = match_tensors(reference, candidate, parse_map(request.renames.splitlines()))
        pair = next(pair for pair in matched if pair.name == query.name)
        shape = pair.reference.shape
        pairs = pair.read
    else:
        tensor = reopen(request.subject, query.stamps, access)[query.variant].tensor(query.name, query.step)
        assert tensor
        shape = tensor.shape
        pairs = cast_pairs(replace(tensor, peak=query.peak), parse_target(query.format))
    return error_map(pairs, shape, table_format(query.format), query.window, query.relative)


def _compared_checkpoint(spec: SourceSpec, stamps: FileVersions, access: Access) -> Checkpoint:
    (source,) = reopen(spec, stamps, access, apart=False).values()
    return without_bookkeeping(source).checkpoints[0]
