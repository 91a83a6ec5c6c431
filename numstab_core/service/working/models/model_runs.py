"""The answers that need a model to be run."""

from dataclasses import replace

from numstab_core.analyses.plan.budget import BudgetOptions
from numstab_core.analyses.plan.plan import PLAN_INPUTS, plan_for, plan_run_options
from numstab_core.analyses.quantize.checkpoints.format_evaluation import try_formats
from numstab_core.analyses.quantize.checkpoints.parameter_matching import check_is_its_checkpoint
from numstab_core.analyses.quantize.checkpoints.weight_sensitivity import (
    HARM_RUN_OPTIONS,
    estimate_harms,
    measure_mix,
)
from numstab_core.analyses.stability.suite import MOST_BUILT_IN, STABILITY_RUN_OPTIONS, run_suite
from numstab_core.analyses.trace.candidates import MOST_RECIPES_AND_FORMATS, trace_all_recipes, trace_each
from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.precision import expand_recipe
from numstab_core.examples import training_run
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.verdicts import Thresholds
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, SensitivityResults
from numstab_core.service.requests import (
    MeasureMix,
    MeasureSensitivity,
    OpenRequest,
    PlanRequest,
    StabilityRequest,
    TraceRecipe,
    TraceRequest,
)
from numstab_core.service.working.checkpoints import reopen_sources
from numstab_core.service.working.models.opening_models import files_of_model, open_requested_model, reopen_model
from numstab_core.service.working.sources import with_absolute_path


def trace(request: TraceRequest, access: Access, progress: Progress) -> Answer:
    files = files_of_model(request.subject, access)
    run_options = RunOptions(
        device=parse_device(request.device),
        candidates=MOST_RECIPES_AND_FORMATS,
        traces=MOST_RECIPES_AND_FORMATS,
        whole_copies=2 if request.backward else 0,
    )
    batching = InputOptions(with_loss=request.backward)
    model = open_requested_model(request.subject, request.inputs, batching, run_options, access, progress)
    runs = trace_all_recipes(model, run_options, progress)
    answer = Answer(request, model.label, model=with_absolute_path(request.subject, access), files=files, runs=runs)
    if model.executable.is_graph:
        return replace(answer, is_graph=True)
    parameter_count = sum(weight.numel() for weight in model.module.parameters())
    return replace(answer, parameter_count=parameter_count, draws=isinstance(model.executable, DiffusersModel))


def trace_recipe(answer: Answer, step: TraceRecipe, access: Access, progress: Progress) -> Answer:
    assert isinstance(answer.request, TraceRequest)
    precisions = [expand_recipe(step.recipe, format) for format in step.formats]
    run_options = RunOptions(parse_device(answer.request.device), candidates=len(precisions), traces=len(precisions))
    model = reopen_model(answer, InputOptions(), run_options, access, progress)
    return replace(answer, runs=answer.runs | trace_each(model, precisions, run_options, Thresholds(), progress))


def find_fix(request: PlanRequest, access: Access, progress: Progress) -> Answer:
    budget = BudgetOptions(request.max_kl, request.min_sqnr_db)
    files = files_of_model(request.subject, access)
    run_options = plan_run_options(None)
    model = open_requested_model(request.subject, request.inputs, PLAN_INPUTS, run_options, access, progress)
    plan = plan_for(model, request.format, budget, run_options, progress)
    return Answer(request, model.label, model=with_absolute_path(request.subject, access), files=files, plan=plan)


def check_stability(request: StabilityRequest, access: Access, progress: Progress) -> Answer:
    files = files_of_model(request.subject, access)
    batching = InputOptions(with_loss=True, most_built_in=MOST_BUILT_IN)
    model = open_requested_model(request.subject, request.inputs, batching, STABILITY_RUN_OPTIONS, access, progress)
    report = run_suite(model, request.settings, None, progress)
    return Answer(
        request, model.label, model=with_absolute_path(request.subject, access), files=files, stability=report
    )


def train_example(request: OpenRequest, access: Access, progress: Progress) -> Answer:
    run = training_run.example_run(request.subject.location, progress)
    return Answer(request, run.source, runs={run.source: run})


def measure_sensitivity(answer: Answer, step: MeasureSensitivity, access: Access, progress: Progress) -> Answer:
    """Run a scanned checkpoint's model. Many have a config and still cannot be run, which is part of their answer."""
    checkpoint = _checkpoint(answer, access)
    try:
        model = _open_scanned_model(answer, access, stage_progress(progress, 0, 0.1))
        return replace(answer, sensitivity=_sensitivity(model, checkpoint, answer.sensitivity, step, progress))
    except NumstabError as error:
        if answer.sensitivity:
            raise
        return replace(answer, run_error=access.without_paths(str(error)))


def _sensitivity(
    model: LoadedModel,
    checkpoint: Checkpoint,
    earlier: SensitivityResults | None,
    step: MeasureSensitivity,
    progress: Progress,
) -> SensitivityResults:
    """The earlier results, with estimates and verdicts for the step's formats added."""
    if earlier and not step.estimated_formats:
        estimates = earlier.estimates
    else:
        check_is_its_checkpoint(model, checkpoint)
        estimates = estimate_harms(model, checkpoint, step.estimated_formats, stage_progress(progress, 0.1, 0.5))
        if not estimates.harms:
            raise NumstabError(f"None of the weights of {model.label} reaches its output.")
        if earlier:
            merged = {name: harms | estimates.harms[name] for name, harms in earlier.estimates.harms.items()}
            estimates = replace(estimates, harms=merged)
    results = dict(earlier.format_results) if earlier else {}
    if step.evaluated_formats:
        stage = stage_progress(progress, 0.5, 1)
        results = try_formats(model, checkpoint, step.evaluated_formats, estimates.harms, results, stage)
    return SensitivityResults(estimates, results)


def measure(answer: Answer, step: MeasureMix, access: Access, progress: Progress) -> Answer:
    model = _open_scanned_model(answer, access, progress)
    figures = measure_mix(model, _checkpoint(answer, access), step.mix, progress)
    return replace(answer, measured_mixes=(*answer.measured_mixes, (step.mix, figures)))


def _checkpoint(answer: Answer, access: Access) -> Checkpoint:
    (source,) = reopen_sources(answer, access).values()
    return source.checkpoints[-1]


def _open_scanned_model(answer: Answer, access: Access, progress: Progress) -> LoadedModel:
    batching = InputOptions(apart=True, with_small_pictures=True)
    return reopen_model(answer, batching, HARM_RUN_OPTIONS, access, progress)
