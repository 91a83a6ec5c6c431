"""Runs a checkpoint's model in each of several formats, for the verdict of its output."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from numstab_core.analyses.quantize.checkpoints.parameter_matching import parameter_names
from numstab_core.analyses.trace.as_served import Serving
from numstab_core.analyses.trace.calibration import SchemeOptions, calibrate_schemes, candidate_of
from numstab_core.analyses.trace.candidates import trace_each
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.precision import Precision
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.scaled.targets import GGML_FORMATS
from numstab_core.results.details import OutputScore, TraceDetails
from numstab_core.results.verdicts import Thresholds, verdict_of
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.running.scan_with_output import ROUNDED, FormatResult, Harms, Rounded


def try_formats(
    model: LoadedModel,
    checkpoint: Checkpoint,
    formats: Sequence[str],
    harms: Harms,
    earlier: Mapping[str, FormatResult],
    progress: Progress,
) -> dict[str, FormatResult]:
    """Judge the model in each format, as `trace` does, and return those results with the `earlier` ones."""
    asked = {format: candidate_of(format, Recipe.CAST) for format in formats}
    casts = {format: options for format, options in asked.items() if isinstance(options, Precision)}
    schemes = {format: options for format, options in asked.items() if isinstance(options, SchemeOptions)}
    share_of_casts = len(casts) / len(formats)
    results = dict(earlier)
    if casts:
        runs = trace_each(
            model, list(casts.values()), RunOptions(), Thresholds(), stage_progress(progress, 0, share_of_casts)
        )
        for format, run in zip(casts, runs.values(), strict=True):
            results[format] = FormatResult(TraceDetails.of(run).output, run.findings)
    if schemes:
        stage = stage_progress(progress, share_of_casts, 1)
        with isolated(CPU):
            results |= _try_schemes(model, checkpoint, schemes, harms, results, stage)
    return results


def _try_schemes(
    model: LoadedModel,
    checkpoint: Checkpoint,
    schemes: dict[str, SchemeOptions],
    harms: Harms,
    earlier: Mapping[str, FormatResult],
    progress: Progress,
) -> dict[str, FormatResult]:
    """These are not traced, since each tensor's harm has been estimated already."""
    reference = model.executable
    names = parameter_names(model.module, checkpoint)
    calibrated = calibrate_schemes(reference, model.batches, list(schemes.values()))
    results = {}
    for index, (format, scheme) in enumerate(zip(schemes, calibrated, strict=True)):
        progress(index / len(schemes), f"Running {model.label} with its weights in {format}")
        precision = replace(scheme.precision, scheme=format)
        (evaluation,) = evaluate(reference, [reference.under(precision)], model.task, model.batches)
        judgement = judge(evaluation, Thresholds(), unread=model.unread)
        serving = Serving.of(model, precision, model.batches, Thresholds())
        unquantised = earlier.get(serving.format)
        may_be_worse = not unquantised or verdict_of(unquantised.findings).rank > judgement.verdict.rank
        is_for_llama_cpp = format in GGML_FORMATS  # which computes the rest in fp32
        if may_be_worse and not is_for_llama_cpp:
            judgement = serving.held_against(judgement)
        left_wide = tuple(stored for stored, name in names.items() if name not in precision.layers)
        rounded_harms = {name: harm for name, harm in harms.items() if name not in left_wide}
        findings = (*ROUNDED.findings(Rounded(judgement.output, rounded_harms)), *judgement.objections)
        results[format] = FormatResult(OutputScore.of(judgement.output.outcome), findings, left_wide)
    return results
