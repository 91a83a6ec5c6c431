"""Hands each request and follow-up to the function that does it."""

from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue
from numstab_core.service import requests
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer
from numstab_core.service.requests import FollowUp, Request
from numstab_core.service.working import checkpoints


def runs_a_model(work: Request | FollowUp) -> bool:
    light = requests.Open | requests.Compare | requests.OpenPlan | requests.CheckGradient
    return not isinstance(work, light | requests.MoreFormats | requests.ConvertMix)


def answer(request: Request, access: Access, progress: Progress) -> Answer:
    match request:
        case requests.Open() if request.subject.place != catalogue.TRAINING:
            return checkpoints.open_given(request, access, progress)
        case requests.Compare():
            return checkpoints.compare(request, access, progress)
        case requests.OpenPlan():
            return checkpoints.open_plan(request, access, progress)
    progress(0, "Loading torch")
    from numstab_core.service.working import gradient_checks, model_diffs, model_runs

    match request:
        case requests.Open():
            return model_runs.train_example(request, access, progress)
        case requests.Diff():
            return model_diffs.diff(request, access, progress)
        case requests.Trace():
            return model_runs.trace(request, access, progress)
        case requests.FindFix():
            return model_runs.find_fix(request, access, progress)
        case requests.CheckStability():
            return model_runs.check_stability(request, access, progress)
        case requests.CheckGradient():
            return gradient_checks.check_gradient(request, access, progress)


def follow_up(earlier: Answer, step: FollowUp, access: Access, progress: Progress) -> Answer:
    match step:
        case requests.MoreFormats():
            return checkpoints.scan_more(earlier, step, access, progress)
        case requests.ConvertMix():
            return checkpoints.convert(earlier, step, access, progress)
    progress(0, "Loading torch")
    from numstab_core.service.working import model_runs, onnx_fixes, quantised_models

    match step:
        case requests.WriteFix():
            return onnx_fixes.write_fix(earlier, step, access, progress)
        case requests.Weigh():
            return model_runs.weigh(earlier, step, access, progress)
        case requests.MeasureMix():
            return model_runs.measure(earlier, step, access, progress)
        case requests.ScoreLayers():
            return quantised_models.score(earlier, step, access, progress)
        case requests.Quantise():
            return quantised_models.quantise(earlier, step, access, progress)
        case requests.TraceSchemes():
            return quantised_models.trace_schemes(earlier, step, access, progress)
