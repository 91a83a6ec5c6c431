"""Traces a model under every recipe and format that applies to it, with the text that each would write."""

from dataclasses import replace
from itertools import product

from msgspec.structs import replace as with_fields

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.runner import TorchRunner
from numstab_core.base.errors import one_line
from numstab_core.base.progress import Progress, part_of
from numstab_core.execution.precision import Precision, expand_recipe
from numstab_core.models.loading.subject import Subject, baseline_of
from numstab_core.models.tasks.task import Task
from numstab_core.models.tracing.trace import trace_precision
from numstab_core.numerics.formats import FP32, MODEL_FORMATS
from numstab_core.results.details import Generated, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe, Verdict


def survey(subject: Subject, device: str, backward: bool, progress: Progress) -> dict[str, Run]:
    """Runs by names such as "cast fp16", the worst first. They share one reference run."""
    recipes = [recipe for recipe in Recipe if recipe is not Recipe.LOAD or is_pretrained(subject.model)]
    precisions = [expand_recipe(recipe, format) for format, recipe in product(MODEL_FORMATS, recipes)]
    runs = {}
    with isolated(place := parse_device(device)):
        baseline = baseline_of(subject, place, FP32, progress)
        expected = _written(baseline.runner, subject.task, None) if subject.task.writes_text else None
        for index, precision in enumerate(precisions):
            stage = part_of(progress, index / len(precisions), (index + 1) / len(precisions))
            run = trace_precision(subject, baseline, precision, Thresholds(), backward, stage)
            if expected is not None:
                # One token at a time, the device's own kernels are faster than widening every weight again.
                native = replace(precision, model=replace(precision.model, sums=None))
                generated = Generated(expected, _written(baseline.runner, subject.task, native))
                run = replace(run, details=with_fields(TraceDetails.of(run), generated=generated).as_dict())
            runs[f"{precision.recipe} {precision.format}"] = run
    return dict(sorted(runs.items(), key=lambda item: -Verdict(item[1].verdict).rank))


def _written(runner: TorchRunner, task: Task, precision: Precision | None) -> str:
    try:
        with runner.model_under(precision) as model:
            return task.write_text(model, runner.batches[0])
    except Exception as error:
        return f"({one_line(error)})"
