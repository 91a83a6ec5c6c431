"""Runs a checkpoint's model in each of several formats, for the verdict of its output."""

from collections.abc import Iterator, Sequence

import torch

from numstab_core.backends.torch.isolation import isolated
from numstab_core.base.progress import Progress, part_of
from numstab_core.execution.precision import expand_recipe, rounding_weights
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.loading.subject import Subject, baseline_of
from numstab_core.models.quantising.weight_sensitivity import parameter_names
from numstab_core.models.tracing.trace import trace_precision
from numstab_core.numerics.formats import FP32, MODEL_FORMATS
from numstab_core.numerics.scaled_formats import parse_target
from numstab_core.results.details import OutputScore, TraceDetails
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.outputs import Output
from numstab_core.rules.run_weights import ROUNDED, Harms, Rounded, Tried
from numstab_core.rules.stored_tensors import takes_narrow
from numstab_core.tensors.naming import role_of

_CPU = torch.device("cpu")


def try_formats(
    subject: Subject, checkpoint: Checkpoint, formats: Sequence[str], harms: Harms, progress: Progress
) -> dict[str, Tried]:
    """fp16 and bf16 are traced under `cast`. In any other format, only the weights are rounded."""
    return dict(_tried(subject, checkpoint, formats, harms, progress))


def _tried(
    subject: Subject, checkpoint: Checkpoint, formats: Sequence[str], harms: Harms, progress: Progress
) -> Iterator[tuple[str, Tried]]:
    names, tensors = parameter_names(subject, checkpoint), checkpoint.tensors
    matrices = [name for name in names if takes_narrow(len(tensors[name].shape), role_of(tensors[name]))]
    with isolated(_CPU):
        baseline = baseline_of(subject, _CPU, FP32, progress)
        for index, format in enumerate(formats):
            stage = part_of(progress, index / len(formats), (index + 1) / len(formats))
            if format in MODEL_FORMATS:
                run = trace_precision(subject, baseline, expand_recipe(Recipe.CAST, format), Thresholds(), False, stage)
                yield format, Tried(TraceDetails.of(run).output, run.findings)
                continue
            stage(0, f"Running {subject.label} with its weights in {format}")
            rounded = list(names) if parse_target(format).bits >= 16 else matrices
            outcome = baseline.run(rounding_weights({names[name]: format for name in rounded})).outcome
            case = Rounded(Output(outcome, Thresholds(), format), {n: harms[n] for n in rounded if n in harms})
            score = OutputScore(outcome.sqnr_db, outcome.kl, outcome.top1, baseline.scorer.tokens, outcome.status)
            yield format, Tried(score, tuple(ROUNDED.findings(case)))
