"""The answer for two models that are run side by side."""

from dataclasses import replace

from numstab_core.analyses.diff.diff import DIFFING, diff_subject
from numstab_core.analyses.diff.diff_options import check_question
from numstab_core.analyses.diff.opening_candidates import Candidate, GraphFile, stored_candidate
from numstab_core.analyses.diff.sides import as_it_is
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue, transformer
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.subject import GraphSubject
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import DiffRequest
from numstab_core.service.working.model_runs import any_subject_for, files_of_model
from numstab_core.service.working.sources import find, pinned
from numstab_core.tensors.comparing.matching import parse_map


def diff(request: DiffRequest, access: Access, progress: Progress) -> Answer:
    given = request.candidate
    format, renames = (
        check_question(given is not None, request.itself, request.format),
        parse_map(request.renames.splitlines()),
    )
    if given and not (given.location or given.upload):
        raise NumstabError("The candidate is missing. Upload it, or give its path or Hugging Face id.")
    is_the_port = given is not None and given.location == catalogue.FAULTY_PORT
    if given and given.location in catalogue.EXAMPLES and not is_the_port:
        raise NumstabError("This example can be the reference of a run, but not its candidate.")
    files = files_of_model(request.subject, access)
    subject = any_subject_for(request.subject, request.inputs, InputOptions(apart=True), DIFFING, access, progress)
    candidate: Candidate | GraphFile | None = None
    if given and is_the_port:
        candidate = Candidate(as_it_is(transformer.faulty_port()), given.label)
    elif given:
        found = find(given, access, progress, apart=False)  # which holds it to what the server allows
        files = replace(files, stamps=tuple(dict(files.stamps + found.stamps).items()))
        with isolated(CPU):
            places = access.paths(given.upload) if given.upload else [access.resolve(given.location)]
            candidate = stored_candidate(places, given.label, subject, progress)
    run = diff_subject(subject, candidate, request.itself, format, renames, progress)
    model, is_graph = pinned(request.subject, access), isinstance(subject, GraphSubject)
    return Answer(request, run.source, model=model, files=files, runs={run.source: run}, is_graph=is_graph)
