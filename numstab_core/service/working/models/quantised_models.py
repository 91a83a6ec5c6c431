"""The follow-ups that quantise a model's layers."""

import re
from dataclasses import replace

from numstab_core.analyses.quantize.quantize_options import FileKind
from numstab_core.analyses.trace.calibration import candidate_of
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.analyses.trace.scheme_verdicts import judge_schemes
from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.quantising.schemes import USUAL_SCHEMES
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, QuantisedModel
from numstab_core.service.requests import QuantiseToBudget, ScoreLayers, TraceRequest, TraceSchemes
from numstab_core.service.viewing import scores_for
from numstab_core.service.working.checkpoints import pack_for_download
from numstab_core.service.working.models.opening_models import reopen_model


def trace_schemes(answer: Answer, step: TraceSchemes, access: Access, progress: Progress) -> Answer:
    """Add a trace for each scheme. The usual ones get only their verdicts, until one is asked for by itself."""
    assert isinstance(answer.request, TraceRequest)
    asked = [candidate_of(name, Recipe.CAST, step.activations, step.kv_cache, step.keep) for name in step.formats]
    run_options = RunOptions(parse_device(answer.request.device), candidates=len(asked))
    model = reopen_model(answer, InputOptions(), run_options, access, progress)
    if step != TraceSchemes(USUAL_SCHEMES):
        return replace(answer, runs=answer.runs | trace_each(model, asked, run_options, Thresholds(), progress))
    try:
        runs = judge_schemes(model, [name for name in USUAL_SCHEMES if name not in answer.runs], run_options, progress)
    except NumstabError as error:  # as when it has no layer to quantise, which is part of the answer
        return replace(answer, quantise_error=access.without_paths(str(error)))
    return replace(answer, runs=answer.runs | runs)


def score(answer: Answer, step: ScoreLayers, access: Access, progress: Progress) -> Answer:
    """Add each layer's cost in each format. If the first try shows that no folder can be made, the answer says so."""
    from numstab_core.analyses.quantize import quantize  # the examples start seconds sooner without transformers

    try:
        model = reopen_model(answer, quantize.QUANTIZE_INPUTS, quantize.QUANTIZE_RUN_OPTIONS, access, progress)
        scores = quantize.score_layers(model, step.settings, access.uploads, progress)
    except NumstabError as error:
        has_folder_scores = any(scores.settings.file_kind is FileKind.FOLDER for scores in answer.layer_scores)
        if has_folder_scores or step.settings.keep or step.settings.file_kind is not FileKind.FOLDER:
            raise
        return replace(answer, quantise_error=access.without_paths(str(error)))
    return replace(answer, layer_scores=(*answer.layer_scores, scores))


def quantise(answer: Answer, step: QuantiseToBudget, access: Access, progress: Progress) -> Answer:
    """Add a quantised folder or file to download. Earlier ones keep their figures, and give up their files."""
    from numstab_core.analyses.quantize import quantize

    model = reopen_model(answer, quantize.QUANTIZE_INPUTS, quantize.QUANTIZE_RUN_OPTIONS, access, progress)
    name = re.sub(r"[^\w.-]+", "-", model.label.rpartition("/")[2], flags=re.ASCII).strip(".-")[:80] or "model"
    name = f"{name.removesuffix('.onnx')}-quantised{step.settings.file_kind.suffix}"
    written = access.uploads / step.destination.folder / name
    scores = scores_for(answer, step.settings)
    result = quantize.quantize_loaded(model, step.settings, step.budget, Thresholds(), written, progress, scores)
    download = pack_for_download(written, step.destination, progress)
    quantised = QuantisedModel(step.settings, step.budget, replace(result, destination=written.name), download)
    earlier = (replace(previous, file=None) for previous in answer.quantised_models)
    return replace(answer, quantised_models=(*earlier, quantised))
