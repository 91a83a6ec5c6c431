"""The answers that need a model to be run."""

from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.plan.budget import check_budget
from numstab_core.analyses.plan.plan import effort_of_plan, plan_for
from numstab_core.analyses.quantize.format_evaluation import try_formats
from numstab_core.analyses.quantize.weight_sensitivity import (
    WEIGHING,
    check_is_its_checkpoint,
    estimate_harms,
    measure_mix,
)
from numstab_core.analyses.stability.suite import MOST_BUILT_IN, STABILITY, run_suite
from numstab_core.analyses.trace.candidates import SURVEYED, trace_all_recipes
from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.examples import catalogue, gallery, training_run, transformer, unstable
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.file_versions import stamps_of
from numstab_core.files.sources.grouping import model_files, model_folder
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.open_model import torch_only
from numstab_core.models.sources.subject import GraphSubject, Subject
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, SensitivityResults, SourceFiles
from numstab_core.service.requests import (
    InputSpec,
    MeasureMix,
    MeasureSensitivity,
    OpenRequest,
    PlanRequest,
    SourceSpec,
    StabilityRequest,
    TraceRequest,
)
from numstab_core.service.working.checkpoints import sources_of
from numstab_core.service.working.sources import graph_of, pinned


def trace(request: TraceRequest, access: Access, progress: Progress) -> Answer:
    files = files_of_model(request.subject, access)
    effort = RunOptions(
        parse_device(request.device), candidates=SURVEYED, traces=SURVEYED, whole_copies=2 * request.backward
    )
    manner = InputOptions(with_loss=request.backward)
    subject = any_subject_for(request.subject, request.inputs, manner, effort, access, progress)
    answer = Answer(request, subject.label, model=pinned(request.subject, access), files=files)
    answer = replace(
        answer, runs=trace_all_recipes(subject, effort, progress), is_graph=isinstance(subject, GraphSubject)
    )
    if isinstance(subject, GraphSubject):
        return answer
    return replace(answer, parameter_count=sum(weight.numel() for weight in subject.model.parameters()))


def find_fix(request: PlanRequest, access: Access, progress: Progress) -> Answer:
    check_budget(request.max_kl, request.min_sqnr_db)
    files, subject = files_of_model(request.subject, access), subject_of_fix(request, access, progress)
    plan = plan_for(subject, request.format, "cpu", request.max_kl, request.min_sqnr_db, progress)
    return Answer(request, subject.label, model=pinned(request.subject, access), files=files, plan=plan)


def subject_of_fix(request: PlanRequest, access: Access, progress: Progress) -> Subject | GraphSubject:
    return any_subject_for(
        request.subject, request.inputs, InputOptions(apart=True), effort_of_plan("cpu"), access, progress
    )


def check_stability(request: StabilityRequest, access: Access, progress: Progress) -> Answer:
    files = files_of_model(request.subject, access)
    manner = InputOptions(with_loss=True, most_built_in=MOST_BUILT_IN)
    subject = subject_for(request.subject, request.inputs, manner, STABILITY, access, progress)
    report = run_suite(subject, request.settings, None, progress)
    return Answer(request, subject.label, model=pinned(request.subject, access), files=files, stability=report)


def train_example(request: OpenRequest, access: Access, progress: Progress) -> Answer:
    run = training_run.example_run(progress)
    return Answer(request, run.source, runs={run.source: run})


def weigh(answer: Answer, step: MeasureSensitivity, access: Access, progress: Progress) -> Answer:
    """Many a checkpoint has a config and still cannot be run. That is part of its answer, and no failure."""
    checkpoint = _checkpoint(answer, access)
    try:
        subject = _subject_of(answer, access, part_of(progress, 0, 0.1))
        return replace(answer, sensitivity=_weighed(subject, checkpoint, answer.sensitivity, step, progress))
    except NumstabError as error:
        if answer.sensitivity:
            raise
        return replace(answer, run_error=access.without_paths(str(error)))


def _weighed(
    subject: Subject,
    checkpoint: Checkpoint,
    earlier: SensitivityResults | None,
    step: MeasureSensitivity,
    progress: Progress,
) -> SensitivityResults:
    if earlier and not step.estimated_formats:
        found = earlier.estimates
    else:
        check_is_its_checkpoint(subject, checkpoint)
        found = estimate_harms(subject, checkpoint, step.estimated_formats, part_of(progress, 0.1, 0.5))
        if not found.harms:
            raise NumstabError(f"None of the weights of {subject.label} reaches its output.")
        if earlier:
            found = replace(found, harms={n: own | found.harms[n] for n, own in earlier.estimates.harms.items()})
    tried = (
        try_formats(subject, checkpoint, step.evaluated_formats, found.harms, part_of(progress, 0.5, 1))
        if step.evaluated_formats
        else {}
    )
    return SensitivityResults(found, (earlier.format_results if earlier else {}) | tried)


def measure(answer: Answer, step: MeasureMix, access: Access, progress: Progress) -> Answer:
    found = measure_mix(_subject_of(answer, access, progress), _checkpoint(answer, access), step.mix, progress)
    return replace(answer, measured_mixes=(*answer.measured_mixes, (step.mix, found)))


def files_of_model(given: SourceSpec, access: Access) -> SourceFiles:
    """Before the model is loaded, so that a change while it runs shows too. Uploads and examples never change."""
    place = None if given.upload or given.location in catalogue.EXAMPLES else _place(given, access)
    if not isinstance(place, Path):
        return SourceFiles()
    return SourceFiles(stamps_of([*model_files(place), *filter(None, [graph_of(given, access, silent)])]))


def _checkpoint(answer: Answer, access: Access) -> Checkpoint:
    (source,) = sources_of(answer, access).values()
    return source.checkpoints[-1]


def _subject_of(answer: Answer, access: Access, progress: Progress) -> Subject:
    assert answer.model
    assert isinstance(answer.request, OpenRequest)
    return subject_for(answer.model, answer.request.inputs, InputOptions(apart=True), WEIGHING, access, progress)


def subject_for(
    given: SourceSpec, inputs: InputSpec, manner: InputOptions, effort: RunOptions, access: Access, progress: Progress
) -> Subject:
    return torch_only(any_subject_for(given, inputs, manner, effort, access, progress))


def any_subject_for(
    given: SourceSpec, inputs: InputSpec, manner: InputOptions, effort: RunOptions, access: Access, progress: Progress
) -> Subject | GraphSubject:
    """`manner` says how the inputs are to be batched. If they are `apart`, each line of the text is a batch."""
    lines = inputs.text.splitlines() if manner.apart and not inputs.with_built_in else [inputs.text]
    texts = list(filter(str.strip, lines))
    if given.location == catalogue.TRANSFORMER:
        return transformer.example_subject(manner.apart and (inputs.with_built_in or not texts), texts)
    if given.location == catalogue.UNSTABLE:
        return unstable.unstable_subject(given.label)
    if given.location == catalogue.GRAPH:
        from numstab_core.examples.onnx_example import graph_subject  # it needs the onnx extra

        return graph_subject(given.label, progress)
    if given.location in catalogue.EXHIBITS:
        return gallery.GALLERY[given.location.removeprefix(catalogue.GALLERY)].subject(given.label)
    place = _place(given, access)
    prompt = replace(
        manner,
        text=texts or None,
        target=inputs.target or None,
        data=access.paths(inputs.data) if inputs.data else None,
        with_built_in=inputs.with_built_in,
        axes=inputs.axes,
    )
    subject: Subject | GraphSubject
    if graph := graph_of(given, access, progress):
        from numstab_core.models.sources import onnx_models  # it needs the onnx extra

        subject = onnx_models.load(graph, prompt, progress, None if given.upload else given.label)
    else:
        progress(0, "Loading transformers")
        from numstab_core.models.sources import pretrained  # the examples start seconds sooner without it

        label = given.label if given.upload else None
        where = pretrained.Whereabouts(place, label, lambda base: _place(SourceSpec(base), access))
        subject = pretrained.load(where, prompt, effort, progress)
    return replace(subject, task=OutputOptions(inputs.output_kind).applied_to(subject.task))


def _place(given: SourceSpec, access: Access) -> Path | str:
    if given.upload:
        first = access.paths(given.upload)[0]
        return first if given.upload.is_folder else first.parent
    if not given.location:
        raise NumstabError(
            "Give a Hugging Face id or a folder, or upload a model's config and weights, or an .onnx file."
        )
    if ".py:" in given.location or given.location.endswith(".py"):
        raise NumstabError("The dashboard runs no code of yours. Use `numstab trace` for that, and open its results.")
    if isinstance(place := access.resolve(given.location), str):
        return place
    folder = model_folder(place) or place
    access.check(given.location, folder.rglob("*"))
    return folder
