"""The follow-ups that quantise a model's layers."""

import re
from dataclasses import replace

from numstab_core.analyses.trace.calibration import candidate_of
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.schemes import USUAL_SCHEMES
from numstab_core.files.sources.file_versions import unchanged
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.subject import Subject
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, QuantisedModel
from numstab_core.service.requests import OpenRequest, QuantiseToBudget, ScoreLayers, TraceRequest, TraceSchemes
from numstab_core.service.viewing import scores_for
from numstab_core.service.working.checkpoints import packed
from numstab_core.service.working.model_runs import subject_for


def trace_schemes(answer: Answer, step: TraceSchemes, access: Access, progress: Progress) -> Answer:
    """A model may have no layer to quantise. For the usual schemes, that is part of its answer, and no failure."""
    assert isinstance(answer.request, TraceRequest)
    asked = [candidate_of(name, Recipe.CAST, step.activations, step.kv_cache, step.keep) for name in step.formats]
    effort = RunOptions(parse_device(answer.request.device), candidates=len(asked), traces=len(asked))
    subject = _subject(answer, InputOptions(), effort, access, progress)
    try:
        runs = trace_each(subject, asked, effort, Thresholds(), progress)
    except NumstabError as error:
        if step != TraceSchemes(USUAL_SCHEMES):
            raise
        return replace(answer, quantise_error=access.without_paths(str(error)))
    return replace(answer, runs=answer.runs | runs)


def score(answer: Answer, step: ScoreLayers, access: Access, progress: Progress) -> Answer:
    from numstab_core.analyses.quantize import quantize  # the examples start seconds sooner without transformers

    try:
        subject = _subject(answer, InputOptions(apart=True), quantize.QUANTISING, access, progress)
        scores = quantize.score_subject(subject, step.settings, access.uploads, progress)
    except NumstabError as error:
        if answer.layer_scores or step.settings.keep:
            raise
        return replace(answer, quantise_error=access.without_paths(str(error)))
    return replace(answer, layer_scores=(*answer.layer_scores, scores))


def quantise(answer: Answer, step: QuantiseToBudget, access: Access, progress: Progress) -> Answer:
    from numstab_core.analyses.quantize import quantize

    subject = _subject(answer, InputOptions(apart=True), quantize.QUANTISING, access, progress)
    name = re.sub(r"[^\w.-]+", "-", subject.label.rpartition("/")[2], flags=re.ASCII).strip(".-")[:80] or "model"
    folder, scores = access.uploads / step.destination.folder / f"{name}-quantised", scores_for(answer, step.settings)
    result = quantize.quantise_subject(subject, step.settings, step.budget, folder, progress, scores)
    made = QuantisedModel(
        step.settings, step.budget, replace(result, destination=folder.name), packed(folder, step.destination, progress)
    )
    return replace(
        answer, quantised_models=(*(replace(earlier, file=None) for earlier in answer.quantised_models), made)
    )


def _subject(answer: Answer, manner: InputOptions, effort: RunOptions, access: Access, progress: Progress) -> Subject:
    assert answer.model
    assert isinstance(answer.request, OpenRequest | TraceRequest)
    if not unchanged(answer.files.stamps):
        raise NumstabError(f"{answer.subject} has changed since it was opened. Open it again.")
    return subject_for(answer.model, answer.request.inputs, manner, effort, access, progress)
