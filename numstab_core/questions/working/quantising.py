"""The follow-ups that quantise a model's layers."""

import re
from dataclasses import replace

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.memory import Effort
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.execution.schemes import USUAL_SCHEMES
from numstab_core.files.sources.stamps import unchanged
from numstab_core.models.inputs.prompt import Prompt
from numstab_core.models.loading.subject import Subject
from numstab_core.models.tracing.quantised import candidate_of
from numstab_core.models.tracing.survey import trace_each
from numstab_core.questions.access import Access
from numstab_core.questions.answers import Answer, Made
from numstab_core.questions.requests import Open, Quantise, ScoreLayers, Trace, TraceSchemes
from numstab_core.questions.viewing import scores_for
from numstab_core.questions.working.checkpoints import packed
from numstab_core.questions.working.models import subject_for
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe


def trace_schemes(answer: Answer, step: TraceSchemes, access: Access, progress: Progress) -> Answer:
    """A model may have no layer to quantise. For the usual schemes, that is part of its answer, and no failure."""
    assert isinstance(answer.request, Trace)
    asked = [candidate_of(name, Recipe.CAST, step.activations, step.kv_cache, step.keep) for name in step.formats]
    effort = Effort(parse_device(answer.request.device), candidates=len(asked), traces=len(asked))
    subject = _subject(answer, Prompt(), effort, access, progress)
    try:
        runs = trace_each(subject, asked, effort, Thresholds(), progress)
    except NumstabError as error:
        if step != TraceSchemes(USUAL_SCHEMES):
            raise
        return replace(answer, unquantisable=access.without_paths(str(error)))
    return replace(answer, runs=answer.runs | runs)


def score(answer: Answer, step: ScoreLayers, access: Access, progress: Progress) -> Answer:
    from numstab_core.models.quantising import searching  # the examples start seconds sooner without transformers

    try:
        subject = _subject(answer, Prompt(apart=True), searching.QUANTISING, access, progress)
        scores = searching.score_subject(subject, step.settings, access.uploads, progress)
    except NumstabError as error:
        if answer.scores or step.settings.keep:
            raise
        return replace(answer, unquantisable=access.without_paths(str(error)))
    return replace(answer, scores=(*answer.scores, scores))


def quantise(answer: Answer, step: Quantise, access: Access, progress: Progress) -> Answer:
    from numstab_core.models.quantising import searching

    subject = _subject(answer, Prompt(apart=True), searching.QUANTISING, access, progress)
    name = re.sub(r"[^\w.-]+", "-", subject.label.rpartition("/")[2], flags=re.ASCII).strip(".-")[:80] or "model"
    folder, scores = access.uploads / step.destination.folder / f"{name}-quantised", scores_for(answer, step.settings)
    result = searching.quantise_subject(subject, step.settings, step.budget, folder, progress, scores)
    made = Made(
        step.settings, step.budget, replace(result, destination=folder.name), packed(folder, step.destination, progress)
    )
    return replace(answer, made=(*(replace(earlier, file=None) for earlier in answer.made), made))


def _subject(answer: Answer, manner: Prompt, effort: Effort, access: Access, progress: Progress) -> Subject:
    assert answer.model
    assert isinstance(answer.request, Open | Trace)
    if not unchanged(answer.files.stamps):
        raise NumstabError(f"{answer.subject} has changed since it was opened. Open it again.")
    return subject_for(answer.model, answer.request.inputs, manner, effort, access, progress)
