"""The answer for two models that are run side by side."""

from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.diff.diff import DIFF_RUN_OPTIONS, diff_one, diff_several
from numstab_core.analyses.diff.diff_options import DiffOptions, check_diff_options
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue, example_files, transformer
from numstab_core.files.llama_cpp.split_files import with_other_parts
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.results.verdicts import Thresholds
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, SourceFiles
from numstab_core.service.requests import DiffRequest, SourceSpec
from numstab_core.service.working.models.opening_models import files_of_model, open_requested_model
from numstab_core.service.working.sources import open_source_spec, with_absolute_path
from numstab_core.tensors.comparing.matching import parse_map

_EXAMPLE_CANDIDATES = (catalogue.FAULTY_PORT, *catalogue.GGUF_FILES)


def diff(request: DiffRequest, access: Access, progress: Progress) -> Answer:
    format = check_diff_options(request.candidate is not None, request.itself, request.format, request.runtime)
    options = DiffOptions(
        format, parse_map(request.renames.splitlines()), Thresholds(), request.runtime, request.itself
    )
    candidates = [request.candidate, *request.others] if request.candidate else []
    for candidate in candidates:
        _check_candidate(candidate)
    files = files_of_model(request.subject, access)
    batching = InputOptions(apart=True)
    model = open_requested_model(request.subject, request.inputs, batching, DIFF_RUN_OPTIONS, access, progress)
    sources = []
    for candidate in candidates:
        source, files = _candidate_source(candidate, files, access, progress)
        sources.append(source)
    answer = Answer(
        request,
        model.label,
        model=with_absolute_path(request.subject, access),
        files=files,
        is_graph=model.executable.is_graph,
    )
    if request.others:
        ranking = diff_several(model, sources, options, progress)
        failures = "\n".join(f"{name} could not be run. {reason}" for name, reason in ranking.failures.items())
        subject = f"{len(sources)} candidates against {model.label}"
        return replace(answer, subject=subject, runs=dict(ranking.runs), run_error=access.without_paths(failures))
    run = diff_one(model, options, next(iter(sources), None), progress)
    return replace(answer, subject=run.source, runs={run.source: run})


def _check_candidate(candidate: SourceSpec) -> None:
    if not (candidate.location or candidate.upload):
        raise NumstabError("The candidate is missing. Upload it, or give its path or Hugging Face id.")
    if candidate.location in catalogue.EXAMPLES and candidate.location not in _EXAMPLE_CANDIDATES:
        raise NumstabError("This example can be the reference of a run, but not its candidate.")


def _candidate_source(
    candidate: SourceSpec, files: SourceFiles, access: Access, progress: Progress
) -> tuple[ModelSource, SourceFiles]:
    """Where the candidate is, and the reference's files with the candidate's added."""
    if candidate.location == catalogue.FAULTY_PORT:
        return ModelSource(module=transformer.faulty_port(), label=candidate.label), files
    if candidate.location in catalogue.GGUF_FILES:
        progress(0, f"Making {candidate.label}")
        return ModelSource((example_files.path_of(candidate.location),), label=candidate.label), files
    opened = open_source_spec(candidate, access, progress, apart=False)  # which holds it to what the server allows
    places = access.paths(candidate.upload) if candidate.upload else [access.resolve(candidate.location)]
    if not candidate.upload and isinstance(places[0], Path):
        access.check(candidate.location, with_other_parts([places[0]]))
    beside = files_of_model(candidate, access)  # the same for its tokenizer and settings
    stamps = dict(files.stamps + opened.stamps + beside.stamps)
    return ModelSource(tuple(places), label=candidate.label), replace(files, stamps=tuple(stamps.items()))
