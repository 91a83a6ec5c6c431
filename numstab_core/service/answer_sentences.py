"""The words for a job and its answer: a title, a headline, and what the inputs were."""

from collections import defaultdict

from numstab_core.analyses.gradcheck.gradient_report import GradientReport
from numstab_core.analyses.plan import saved_plan as plans
from numstab_core.base.phrases import listed
from numstab_core.results.ranking import Ranking
from numstab_core.results.showing.kinds import headline
from numstab_core.service import requests
from numstab_core.service.answers import Answer
from numstab_core.service.requests import GradcheckRequest, PutInModel, Request, Work
from numstab_core.service.viewing import is_ranking, view_of

_JOB_VERBS = {
    requests.OpenRequest: "Opening",
    requests.PutInModel: "Building a model from",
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
    requests.TraceRecipe: "Tracing the ops of",
    requests.TraceSchemes: "Trying quantised schemes on",
    requests.WriteFix: "Writing a fix for",
}


def job_title(work: Work, subject: str) -> str:
    """The words beside a job's progress bar, such as "Opening model.safetensors"."""
    return f"{_JOB_VERBS[type(work)]} {subject}".strip()


def subject_label(request: Request | PutInModel) -> str:
    return request.expression if isinstance(request, GradcheckRequest) else request.subject.label


def sentence(answer: Answer) -> str:
    """The answer's headline. Of several runs, it is that of the first, which is the worst."""
    if answer.plan:
        return plans.headline(answer.plan)
    if answer.stability:
        return answer.stability.headline
    if answer.gradients and isinstance(answer.request, GradcheckRequest):
        return _gradient_sentence(answer.request, answer.gradients)
    if is_ranking(answer):
        return Ranking(answer.runs).headline
    return headline(view_of(answer, next(iter(answer.runs))).run)


def _whose_gradient(request: GradcheckRequest, name: str) -> str:
    match request.gradients.get(name):
        case None:
            return "autograd's"
        case requests.TypedTensor():
            return "the typed"
    return "the uploaded"


def _gradient_sentence(request: GradcheckRequest, report: GradientReport) -> str:
    """Name the inputs that have the report's verdict, and say for each whose gradient was checked."""
    names_by_source = defaultdict(list)
    for name, input_report in report.inputs.items():
        if input_report.verdict == report.verdict:
            names_by_source[_whose_gradient(request, name)].append(name)
    text = listed(f"{whose} gradient of {listed(names)}" for whose, names in names_by_source.items())
    verb = "is" if len(names_by_source) == 1 else "are"
    ending = {"pass": f"{verb} right", "inconclusive": "could not be decided", "fail": f"{verb} wrong"}[report.verdict]
    return f"{text[0].upper()}{text[1:]} {ending}."


def describe_inputs(request: Request) -> dict[str, str]:
    """The user's own inputs to a request, by label. Built-in inputs are left out, since the evidence describes them."""
    if isinstance(request, GradcheckRequest):
        tensors = {f"Input {name}": _tensor_text(tensor) for name, tensor in request.inputs.items()}
        tensors |= {f"Gradient of {name}": _tensor_text(tensor) for name, tensor in request.gradients.items()}
        if request.upstream:
            tensors["Upstream gradient"] = request.upstream.label
        return tensors
    inputs = requests.inputs_of(request)
    fields = {
        "Text": inputs.text,
        "Target": inputs.target,
        "Data": inputs.data.label if inputs.data else "",
        "Output": inputs.output_kind,
        "Axes": ", ".join(f"{axis}={size}" for axis, size in inputs.axes),
    }
    return {label: value for label, value in fields.items() if value}


def _tensor_text(tensor: requests.TensorInput) -> str:
    match tensor:
        case requests.RandomTensor():
            return f"{tensor.distribution}({tensor.shape}, scale={tensor.scale:g}, seed={tensor.seed})"
        case requests.TypedTensor():
            return tensor.text
    file = tensor.upload if isinstance(tensor, requests.UploadedTensor) else tensor.subject
    file_label = file.label if file else ""
    if tensor.name and file_label:
        return f"{tensor.name} of {file_label}"
    return tensor.name or file_label
