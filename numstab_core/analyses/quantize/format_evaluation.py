"""Runs a checkpoint's model in each of several formats, for the verdict of its output."""

from collections.abc import Sequence

from numstab_core.analyses.quantize.weight_sensitivity import parameter_names, with_ties
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, RunOptions
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.base.progress import Progress, part_of
from numstab_core.engine.evaluate import outcome_of
from numstab_core.engine.precision import expand_recipe, rounding_weights
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.sources.subject import Subject
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.details import OutputScore, TraceDetails
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.outputs import Output
from numstab_core.rules.running.scan_with_output import ROUNDED, FormatResult, Harms, Rounded
from numstab_core.rules.stored_tensors import takes_narrow
from numstab_core.tensors.naming import role_of


def try_formats(
    subject: Subject, checkpoint: Checkpoint, formats: Sequence[str], harms: Harms, progress: Progress
) -> dict[str, FormatResult]:
    """fp16 and bf16 are traced under `cast`. In any other format, only the weights are rounded."""
    traced, tried = [format for format in formats if format in MODEL_FORMATS], {}
    if traced:
        precisions = [expand_recipe(Recipe.CAST, format) for format in traced]
        runs = trace_each(
            subject, precisions, RunOptions(), Thresholds(), part_of(progress, 0, len(traced) / len(formats))
        )
        tried = {
            f: FormatResult(TraceDetails.of(run).output, run.findings)
            for f, run in zip(traced, runs.values(), strict=True)
        }
    names, tensors = parameter_names(subject, checkpoint), checkpoint.tensors
    matrices = [name for name in names if takes_narrow(len(tensors[name].shape), role_of(tensors[name]))]
    for format in (format for format in formats if format not in traced):
        progress(len(tried) / len(formats), f"Running {subject.label} with its weights in {format}")
        rounded = list(names) if parse_target(format).bits >= 16 else matrices
        with isolated(CPU):
            precision = rounding_weights(with_ties(subject.model, {names[name]: format for name in rounded}))
            outcome = outcome_of(TorchRunner(subject, CPU), subject.task, precision)
        case = Rounded(Output(outcome, Thresholds(), format), {n: harms[n] for n in rounded if n in harms})
        tried[format] = FormatResult(OutputScore.of(outcome), tuple(ROUNDED.findings(case)))
    return {format: tried[format] for format in formats}
