"""Finds the best mix for a budget, writes it, and holds the result to what was measured. See docs/quantising.md."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from numstab_core.analyses.quantize.budget import Budget, parse_budget
from numstab_core.analyses.quantize.containers.agreement import further_doubts
from numstab_core.analyses.quantize.measured_search import MeasuredMix, MeasuredSearch
from numstab_core.analyses.quantize.modules.module_quantizer import ModuleQuantizer
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import FileKind, QuantizeSettings, parse_quantize_settings
from numstab_core.analyses.quantize.quantizer import Quantizer
from numstab_core.analyses.quantize.scores import LayerScores, harm_of
from numstab_core.analyses.trace.as_served import Serving
from numstab_core.analyses.trace.calibration import patterns_in
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.base.saving import writing
from numstab_core.base.settings import with_changes
from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.judge import judge
from numstab_core.engine.judging.judgement import Judgement
from numstab_core.exporters.exporter import evaluate_written
from numstab_core.exporters.gguf import planning
from numstab_core.exporters.libraries import check_libraries
from numstab_core.files.sources.onnx_files import graph_in, is_graph
from numstab_core.files.writers import destination as output
from numstab_core.files.writers.carrying import Notes
from numstab_core.files.writers.notes import note_sentences
from numstab_core.models.inputs.prompt import DataPath, InputOptions
from numstab_core.models.sources.cluster_workers import Sides, workers_for
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.sources.text_only import GGUF_HAS_NO_VISION, text_only
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import FP32
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.outputs import main_figures, shortfalls, too_little_data

QUANTIZE_RUN_OPTIONS = RunOptions(candidates=0)
# The long built-in text repeats the others, so holding it out would prove nothing. Drawings would crowd out the text.
QUANTIZE_INPUTS = InputOptions(apart=True, with_long_text=False, with_built_in_pictures=False, made_up_batches=32)
# Shares of an error's budget. The next is taken if the written model misses what the mix met.
_AIMS = (0.98, 0.85, 0.6)


def quantize(
    model: Any,
    destination: str | os.PathLike[str],
    formats: str | Sequence[str] | None = None,
    *,
    bits: float | None = None,
    size: float | str | None = None,
    max_kl: float | None = None,
    min_sqnr_db: float | None = None,
    max_time: float | None = None,
    activations: str | None = None,
    rounding: str = "gptq",
    keep: str | Sequence[str] = (),
    template: DataPath | None = None,
    inputs: Any = None,
    data: DataPath | Sequence[DataPath] | None = None,
    input_size: int | None = None,
    output_kind: str | None = None,
    device: str | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda note: None,
    **thresholds: float,
) -> Quantisation:
    """Write the best mix of `formats` for one budget: as a folder for from_pretrained, a .gguf file or an .onnx file.

    `model` is a Hugging Face id, folder or model. `inputs` are texts or batches, and `data` a file or a folder of them.
    The budget is `bits` for each quantised weight, a `size` such as "4GB", or `max_kl` or `min_sqnr_db` on held-out
    inputs. One format needs none. `activations`, `keep`, `device` and the `thresholds` are as for `trace`.

    A GGUF's `size` may be a name such as "Q4_K_M". For a kind of model that numstab cannot lay out itself, `template`
    is any GGUF of the same model. An .onnx file is made from another, and `max_time` limits its time, as a share of
    the original's. With a Dask `scheduler`, its workers score and round the layers. `announce` is told, before the
    work, what must stay unquantised.

        result = quantize("my-model", "my-model-4bit", "int4:group64,int8:channel", bits=5, data="prompts.txt")
        print(result.held_out.kl, result.met)

    Raises NumstabError, and writes nothing, if no mix fits the size, or the written model computes something else.
    """
    settings = parse_quantize_settings(
        formats, activations, rounding, patterns_in(keep), FileKind.of(Path(destination))
    )
    budget = parse_budget(settings, max_time, bits=bits, size=size, max_kl=max_kl, min_sqnr_db=min_sqnr_db)
    limits = with_changes(Thresholds(), thresholds)
    batching = replace(QUANTIZE_INPUTS, text=inputs, data=data, input_size=input_size)
    source, outputs = ModelSource.of(model), OutputOptions(output_kind)
    loaded, path = open_for_quantizing(source, destination, batching, outputs, progress, template, device, scheduler)
    return quantize_loaded(loaded, settings, budget, limits, path, progress, announce=announce, template=template)


def open_for_quantizing(
    source: ModelSource,
    destination: str | os.PathLike[str],
    inputs: InputOptions,
    outputs: OutputOptions,
    progress: Progress,
    template: DataPath | None = None,
    device: str | None = None,
    scheduler: str | None = None,
) -> tuple[LoadedModel, Path]:
    """Check that the model can be written at the destination, and only then load it."""
    path = output.absolute_destination(destination)
    if output.is_one_file(path):
        raise NumstabError(f"A quantised model is a folder, a .gguf or an .onnx file, and {path.name} is none of them.")
    output.check_free(path)
    if template and not output.is_gguf(path):
        raise NumstabError("A template is for writing GGUF. End the destination's name in .gguf.")
    if FileKind.of(path) is FileKind.FOLDER:
        check_libraries(for_gguf=False)
    if is_graph(path) != bool(graph_in(source.places, progress)):
        raise NumstabError("An ONNX model is written as an .onnx file, and no other model is. Export yours first.")
    if output.is_gguf(path):
        planning.check_before_loading(source, template, progress)
    options = replace(QUANTIZE_RUN_OPTIONS, scheduler=scheduler).for_device(device)
    return open_model(source, inputs, outputs, options, progress).prepared(options), path


def score_layers(model: LoadedModel, settings: QuantizeSettings, scratch: Path, progress: Progress) -> LayerScores:
    """Only the first half of the work, for a page that shows the trade-off before anything is written."""
    with writing(scratch), _quantizer_for(model, settings, scratch) as quantizer:
        return quantizer.scores(progress)


def quantize_loaded(
    model: LoadedModel,
    settings: QuantizeSettings,
    budget: Budget,
    thresholds: Thresholds,
    destination: Path,
    progress: Progress,
    scores: LayerScores | None = None,
    announce: Callable[[str], None] = lambda note: None,
    template: DataPath | None = None,
) -> Quantisation:
    """`quantize` for a model that is open.

    `scores` are from `score_layers` on the same inputs, if that was run.
    """
    with output.draft_for(destination) as draft, _quantizer_for(model, settings, draft.parent, template) as quantizer:
        written = quantizer.container.place_in(draft, destination.name)
        (scores or quantizer.sizes).check_reachable(settings.formats, budget)
        for note in quantizer.sizes.notes:
            announce(note)
        has_estimates = scores is not None or len(settings.formats) > 1  # with one format, there is nothing to choose
        if scores is None:
            scores = quantizer.scores(stage_progress(progress, 0, 0.5), has_estimates)
        elif settings.rounding == "gptq":
            quantizer.sample(stage_progress(progress, 0, 0.5))
        if budget.max_kl and not scores.logits:
            raise NumstabError(
                f"The output of {model.label} is not known to be logits, so KL is no budget for it. Give another, or "
                "say that the kind of output is logits."
            )

        search = MeasuredSearch(quantizer, scores, stage_progress(progress, 0.5, 0.8))
        for aim in _AIMS:
            chosen = search.for_budget(budget, aim)
            evaluation, stayed_behind = _write_and_evaluate(
                written, quantizer, chosen, stage_progress(progress, 0.8, 0.95)
            )
            if not _only_the_written_model_misses(budget, aim, chosen.outcome, evaluation.outcome()):
                break
        unchecked = quantizer.container.unchecked(
            written, chosen.precision, evaluation.outcome(), chosen.outcome, thresholds
        )
        judgement = judge(
            evaluation,
            thresholds,
            unread=(*model.unread, *unchecked),
            progress=stage_progress(progress, 0.95, 1, "Checking the range of its values"),
        )
        if settings.file_kind is FileKind.FOLDER and chosen.precision.narrow is FP32:  # no server computes in that
            judgement = Serving.of(model, chosen.precision, quantizer.data.held_out, thresholds).held_against(judgement)
        result = _result(written, destination, quantizer, scores, chosen, judgement, scores.in_bytes(budget))
        if not has_estimates:
            result = replace(result, estimate=harm_of(chosen.outcome))
        quantizer.container.add_card(written, result, budget)
    # The card gets published, so only the result names the files that stayed behind.
    return replace(result, notes=(*result.notes, *further_doubts(unchecked), *note_sentences(stayed_behind)))


@contextmanager
def _quantizer_for(
    model: LoadedModel, settings: QuantizeSettings, scratch_parent: Path, template: DataPath | None = None
) -> Iterator[Quantizer]:
    if settings.file_kind is FileKind.GGUF:
        model = text_only(model, GGUF_HAS_NO_VISION)
    with (
        isolated(torch.device(model.executable.device_name)),
        output.scratch_folder_in(scratch_parent) as scratch,
        workers_for(model, partial(_sides_on_a_worker, scratch)) as workers,
    ):
        if settings.file_kind is FileKind.ONNX:
            from numstab_core.analyses.quantize.onnx.graph_quantizer import GraphQuantizer  # it needs the onnx extra

            yield GraphQuantizer(model, settings, scratch, workers)
        else:
            yield ModuleQuantizer(model, settings, scratch, workers, template)


def _sides_on_a_worker(scratch: Path, model: LoadedModel) -> Sides:
    if not scratch.is_dir():
        raise NumstabError(f"It cannot see {scratch.parent}, where the layers' samples are kept.")
    return Sides(model, model.executable.under)


def _only_the_written_model_misses(budget: Budget, aim: float, searched: Outcome, written: Outcome) -> bool:
    """Whether a mix met its aim in the search, and is past the budget once written. A lower aim may then meet that."""
    limit = budget.max_error
    if not limit:
        return False
    return budget.error_in(searched) <= aim * limit and budget.error_in(written) > limit


def _write_and_evaluate(
    written: Path, quantizer: Quantizer, chosen: MeasuredMix, progress: Progress
) -> tuple[Evaluation, Notes]:
    """Write a mix, and load and run the result. Also returns the notes on the files that stayed behind."""
    if not chosen.precision.layers:
        raise NumstabError(
            "Nothing was written, since the best mix for this budget leaves every layer as it is. Loosen the budget, "
            "or offer formats with more bits."
        )
    if not chosen.outcome.scored:
        raise NumstabError(f"Nothing was written, since this mix gives {chosen.outcome.status.summary}.")
    if written.is_dir():  # it may hold an earlier try
        shutil.rmtree(written)
        written.mkdir()
    container = quantizer.container
    stayed_behind = container.exporter.write(chosen.precision, written, stage_progress(progress, 0, 0.4))
    try:
        evaluation = evaluate_written(
            container.exporter,
            chosen.precision,
            written,
            quantizer.reference,
            quantizer.model.task,
            quantizer.data.held_out,
            stage_progress(progress, 0.4, 1),
        )
    except NumstabError as error:
        raise NumstabError(f"Nothing was written, as {error}") from error
    container.check_agrees(evaluation.outcome(), chosen.outcome)
    return evaluation, stayed_behind


def _result(
    written: Path,
    destination: Path,
    quantizer: Quantizer,
    scores: LayerScores,
    chosen: MeasuredMix,
    judgement: Judgement,
    budget: Budget,
) -> Quantisation:
    outcome = judgement.output.outcome
    size = quantizer.container.bytes_written(written)
    if budget.max_error:
        met = budget.error_in(outcome) <= budget.max_error
    elif budget.size:
        met = size <= budget.size
    else:
        met = chosen.mix.met or not budget.bits
    is_too_slow = bool(budget.max_time and chosen.time and chosen.time > budget.max_time)

    formats = {}
    for layer in quantizer.layers:
        quantised = chosen.precision.layers.get(layer.weight)
        formats[layer.name] = quantizer.format_name(quantised) if quantised else quantizer.container.wide
    all_weights = quantizer.sizes.all_weights
    in_fewer_bits = [layer for layer in quantizer.layers if layer.weight in chosen.precision.layers]

    notes = shortfalls(judgement.output)
    notes += [finding.message for finding in judgement.objections]
    notes += [finding.advice for finding in judgement.objections[:1]]
    notes += scores.notes
    notes += [f"More data could change the verdict: {reason}." for reason in too_little_data(judgement.output)]
    if is_too_slow:
        notes.append(f"No mix that was tried{' and met the rest of the budget' if met else ''} was fast enough.")
    if not met and budget.max_kl and scores.floor > budget.max_kl / 2:
        notes.append(f"Computing in {scores.dtype}, with nothing quantised, already costs a KL of {scores.floor:.2g}.")
    return Quantisation(
        destination=str(destination),
        bytes=size,
        bits=scores.bits_of(chosen.mix.bytes),
        formats=formats,
        held_out=main_figures(outcome, judgement.output.thresholds),
        met=bool(met) and not is_too_slow,
        verdict=judgement.verdict.value,
        estimate=chosen.mix.error,
        notes=tuple(notes),
        checks=judgement.checks,
        stored_bytes=scores.stored_bytes,
        overall_bits=8 * size / all_weights,
        quantised_share=min(sum(layer.size for layer in in_fewer_bits) / all_weights, 1),
        runtime=quantizer.container.runtime,
        made_up=quantizer.model.has_made_up_inputs,
        time=chosen.time,
        fp32_nodes=quantizer.wide_nodes(chosen.precision),
    )
