"""Hands each request and follow-up to the function that does it."""

from numstab_core.base.progress import Progress
from numstab_core.examples import catalogue
from numstab_core.questions import requests
from numstab_core.questions.access import Access
from numstab_core.questions.answers import Answer
from numstab_core.questions.requests import FollowUp, Request
from numstab_core.questions.working import checkpoints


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
    from numstab_core.questions.working import diffing, gradients, models

    match request:
        case requests.Open():
            return models.train_example(request, access, progress)
        case requests.Diff():
            return diffing.diff(request, access, progress)
        case requests.Trace():
            return models.trace(request, access, progress)
        case requests.FindFix():
            return models.find_fix(request, access, progress)
        case requests.CheckStability():
            return models.check_stability(request, access, progress)
        case requests.CheckGradient():
            return gradients.check_gradient(request, access, progress)


def follow_up(earlier: Answer, step: FollowUp, access: Access, progress: Progress) -> Answer:
    match step:
        case requests.MoreFormats():
            return checkpoints.scan_more(earlier, step, access, progress)
        case requests.ConvertMix():
            return checkpoints.convert(earlier, step, access, progress)
    progress(0, "Loading torch")
    from numstab_core.questions.working import graphs, models, quantising

    match step:
        case requests.WriteFix():
            return graphs.write_fix(earlier, step, access, progress)
        case requests.Weigh():
            return models.weigh(earlier, step, access, progress)
        case requests.MeasureMix():
            return models.measure(earlier, step, access, progress)
        case requests.ScoreLayers():
            return quantising.score(earlier, step, access, progress)
        case requests.Quantise():
            return quantising.quantise(earlier, step, access, progress)
        case requests.TraceSchemes():
            return quantising.trace_schemes(earlier, step, access, progress)
