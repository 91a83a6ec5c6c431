"""Hands each request and follow-up to the function that does it."""

from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue
from numstab_core.service import requests
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import FollowUp, Request, Work
from numstab_core.service.working import checkpoints
from numstab_core.service.working.models import lone_weights

_WITHOUT_A_MODEL = (
    requests.OpenRequest,
    requests.PutInModel,
    requests.CompareRequest,
    requests.OpenPlanRequest,
    requests.GradcheckRequest,
    requests.ScanMoreFormats,
    requests.ConvertMix,
)


def runs_a_model(work: Work) -> bool:
    """Whether the work loads a model, so that few of its kind may run at once."""
    return not isinstance(work, _WITHOUT_A_MODEL)


def answer(request: Request | requests.PutInModel, access: Access, progress: Progress) -> Answer:
    """Answer a request. Those that need no torch come first, so that they never wait for its import."""
    match request:
        case requests.OpenRequest() if request.subject.location not in catalogue.TRAINING_RUNS:
            return checkpoints.open_files(request, access, progress)
        case requests.PutInModel():
            return lone_weights.put_in_model(request, access, progress)
        case requests.CompareRequest():
            return checkpoints.compare(request, access, progress)
        case requests.OpenPlanRequest():
            return checkpoints.open_plan(request, access, progress)
    progress(0, "Loading torch")
    from numstab_core.service.working import gradient_checks
    from numstab_core.service.working.models import model_diffs, model_runs

    match request:
        case requests.OpenRequest():
            return model_runs.train_example(request, access, progress)
        case requests.DiffRequest():
            return model_diffs.diff(request, access, progress)
        case requests.TraceRequest():
            return model_runs.trace(request, access, progress)
        case requests.PlanRequest():
            return model_runs.find_fix(request, access, progress)
        case requests.StabilityRequest():
            return model_runs.check_stability(request, access, progress)
        case requests.GradcheckRequest():
            return gradient_checks.check_gradient(request, access, progress)


def follow_up(earlier: Answer, step: FollowUp, access: Access, progress: Progress) -> Answer:
    """Do a follow-up, and return the earlier answer with its result added."""
    match step:
        case requests.ScanMoreFormats():
            return checkpoints.scan_more_formats(earlier, step, access, progress)
        case requests.ConvertMix():
            return checkpoints.convert(earlier, step, access, progress)
    progress(0, "Loading torch")
    from numstab_core.service.working.models import model_runs, quantised_models, written_fixes

    match step:
        case requests.WriteFix():
            return written_fixes.write_fix(earlier, step, access, progress)
        case requests.MeasureSensitivity():
            return model_runs.measure_sensitivity(earlier, step, access, progress)
        case requests.TraceRecipe():
            return model_runs.trace_recipe(earlier, step, access, progress)
        case requests.MeasureMix():
            return model_runs.measure(earlier, step, access, progress)
        case requests.ScoreLayers():
            return quantised_models.score(earlier, step, access, progress)
        case requests.QuantiseToBudget():
            return quantised_models.quantise(earlier, step, access, progress)
        case requests.TraceSchemes():
            return quantised_models.trace_schemes(earlier, step, access, progress)
