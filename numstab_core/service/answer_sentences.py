"""What an answer says in one sentence, and what it was asked about."""

from collections import defaultdict

from numstab_core.analyses.gradcheck.gradient_report import GradientReport
from numstab_core.analyses.plan import saved_plan as plans
from numstab_core.base.phrases import listed
from numstab_core.results.showing.kinds import headline
from numstab_core.service import requests
from numstab_core.service.answers import Answer
from numstab_core.service.requests import FollowUp, GradcheckRequest, InputSpec, Request
from numstab_core.service.viewing import view_of

_DOING = {
    requests.OpenRequest: "Opening",
    requests.CompareRequest: "Comparing",
    requests.DiffRequest: "Comparing a run with",
    requests.TraceRequest: "Running",
    requests.PlanRequest: "Finding a fix for",
    requests.OpenPlanRequest: "Opening",
    requests.StabilityRequest: "Testing",
    requests.GradcheckRequest: "Checking",
    requests.ScanMoreFormats: "Scanning more formats of",
    requests.MeasureSensitivity: "Estimating each tensor's harm in",
    requests.MeasureMix: "Measuring a mix of",
    requests.ConvertMix: "Converting",
    requests.ScoreLayers: "Scoring the layers of",
    requests.QuantiseToBudget: "Quantising",
    requests.TraceSchemes: "Trying quantised schemes on",
    requests.WriteOnnxFix: "Writing a fix for",
}


def doing(work: Request | FollowUp, subject: str) -> str:
    return f"{_DOING[type(work)]} {subject}".strip()


def subject_of(request: Request) -> str:
    return request.expression if isinstance(request, GradcheckRequest) else request.subject.label


def sentence(answer: Answer) -> str:
    if answer.plan:
        return plans.headline(answer.plan)
    if answer.stability:
        return answer.stability.headline
    if answer.gradients and isinstance(answer.request, GradcheckRequest):
        return _gradient_sentence(answer.request, answer.gradients)
    return headline(view_of(answer, next(iter(answer.runs))).run)


def whose_gradient(request: GradcheckRequest, name: str) -> str:
    given = request.gradients.get(name)
    return "autograd's" if given is None else "the typed" if isinstance(given, requests.TypedTensor) else "the uploaded"


def _gradient_sentence(request: GradcheckRequest, report: GradientReport) -> str:
    """Of the inputs that have the report's verdict. It always says whose gradient that is."""
    by_source = defaultdict(list)
    for name, found in report.inputs.items():
        if found.verdict == report.verdict:
            by_source[whose_gradient(request, name)].append(name)
    text = listed(f"{whose} gradient of {listed(names)}" for whose, names in by_source.items())
    verb = "is" if len(by_source) == 1 else "are"
    ending = {"pass": f"{verb} right", "inconclusive": "could not be decided", "fail": f"{verb} wrong"}[report.verdict]
    return f"{text[0].upper()}{text[1:]} {ending}."


def inputs_of(request: Request) -> dict[str, str]:
    """What it was run on, by label. It is empty for built-in inputs, which the evidence describes."""
    if isinstance(request, GradcheckRequest):
        given = {f"Input {name}": _tensor_text(value) for name, value in request.inputs.items()}
        given |= {f"Gradient of {name}": _tensor_text(value) for name, value in request.gradients.items()}
        return given | ({"Upstream gradient": request.upstream.label} if request.upstream else {})
    inputs: InputSpec = getattr(request, "inputs", InputSpec())
    fields = {
        "Text": inputs.text,
        "Target": inputs.target,
        "Data": inputs.data.label if inputs.data else "",
        "Output": inputs.output_kind,
        "Axes": ", ".join(f"{axis}={size}" for axis, size in inputs.axes),
    }
    return {label: value for label, value in fields.items() if value}


def _tensor_text(given: requests.TensorInput) -> str:
    match given:
        case requests.RandomTensor():
            return f"{given.distribution}({given.shape}, scale={given.scale:g}, seed={given.seed})"
        case requests.TypedTensor():
            return given.text
    holder = given.upload if isinstance(given, requests.UploadedTensor) else given.subject
    return " of ".join(filter(None, (given.name, holder.label if holder else "")))
