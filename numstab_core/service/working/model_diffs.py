"""The answer for two models that are run side by side."""

from dataclasses import replace

from numstab_core.analyses.diff.diff import DIFF_RUN_OPTIONS, diff_pair
from numstab_core.analyses.diff.diff_options import check_diff_options
from numstab_core.analyses.diff.model_pair import pair_up
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue, transformer
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.candidate_models import open_candidate
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.results.verdicts import Thresholds
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, SourceFiles
from numstab_core.service.requests import DiffRequest, SourceSpec
from numstab_core.service.working.opening_models import files_of_model, open_requested_model
from numstab_core.service.working.sources import open_source_spec, with_absolute_path
from numstab_core.tensors.comparing.matching import parse_map


def diff(request: DiffRequest, access: Access, progress: Progress) -> Answer:
    format = check_diff_options(request.candidate is not None, request.itself, request.format)
    renames = parse_map(request.renames.splitlines())
    if request.candidate:
        _check_candidate(request.candidate)
    files = files_of_model(request.subject, access)
    batching = InputOptions(apart=True)
    model = open_requested_model(request.subject, request.inputs, batching, DIFF_RUN_OPTIONS, access, progress)
    candidate = None
    if request.candidate:
        source, files = _candidate_source(request.candidate, files, access, progress)
        candidate = open_candidate(source, model, progress)
    run = diff_pair(pair_up(model, candidate, request.itself, format), renames, Thresholds(), progress)
    return Answer(
        request,
        run.source,
        model=with_absolute_path(request.subject, access),
        files=files,
        runs={run.source: run},
        is_graph=model.executable.is_graph,
    )


def _check_candidate(candidate: SourceSpec) -> None:
    if not (candidate.location or candidate.upload):
        raise NumstabError("The candidate is missing. Upload it, or give its path or Hugging Face id.")
    if candidate.location in catalogue.EXAMPLES and candidate.location != catalogue.FAULTY_PORT:
        raise NumstabError("This example can be the reference of a run, but not its candidate.")


def _candidate_source(
    candidate: SourceSpec, files: SourceFiles, access: Access, progress: Progress
) -> tuple[ModelSource, SourceFiles]:
    """Where the candidate is, and the reference's files with the candidate's added."""
    if candidate.location == catalogue.FAULTY_PORT:
        return ModelSource(module=transformer.faulty_port(), label=candidate.label), files
    opened = open_source_spec(candidate, access, progress, apart=False)  # which holds it to what the server allows
    places = access.paths(candidate.upload) if candidate.upload else [access.resolve(candidate.location)]
    beside = files_of_model(candidate, access)  # the same for its tokenizer and settings
    stamps = dict(files.stamps + opened.stamps + beside.stamps)
    return ModelSource(tuple(places), label=candidate.label), replace(files, stamps=tuple(stamps.items()))
