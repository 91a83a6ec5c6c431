"""Converts a Hugging Face language model to a GGUF file, with its weights rounded to nearest, and runs that file."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.convert.cast_survey import survey_casts
from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.quantize.containers.agreement import check_agrees, doubts_about_generating, further_doubts
from numstab_core.analyses.quantize.quantisation import how_it_ran
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.operand_rounding import rounded_with_grid, store_rounded
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.evaluate import evaluate
from numstab_core.engine.judge import judge
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.engine.quantising.quantised_layers import Layer, with_tied_names
from numstab_core.exporters.gguf.gguf_exporter import OWN_KL, GgufExporter
from numstab_core.exporters.gguf.gguf_layout import PLAIN_TYPES, GgufLayout
from numstab_core.exporters.gguf.gguf_writer import tensor_formats
from numstab_core.exporters.gguf.named_mixes import MIX_NAMES, mix_name
from numstab_core.exporters.gguf.planning import layout_for
from numstab_core.files.writers.destination import draft_for, scratch_folder_in
from numstab_core.files.writers.notes import note_sentences
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.hugging_face.originals import originals_of
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.targets import GGML_FORMATS, GgmlFormat, Target, bytes_in
from numstab_core.results.outputs.output_error import error_text
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.outputs import main_figures
from numstab_core.tensors.converting.chunk_cast import TensorCast
from numstab_core.tensors.converting.format_patterns import KEEP, matching_patterns, parse_choice


def parse_gguf_formats(format: str | Mapping[str, str]) -> dict[str, str]:
    """The standard name of the format or the mix for each pattern. Raises NumstabError unless a GGUF can hold it."""

    def standard(word: str) -> str:
        mix = mix_name(word)
        if mix and word.strip().upper() not in GGML_FORMATS:
            return mix
        with suppress(NumstabError):
            target = parse_choice(word)
            if target is None or target in PLAIN_TYPES or isinstance(target, GgmlFormat):
                return target.name if target else KEEP
        names = dict.fromkeys([*(plain.name for plain in PLAIN_TYPES), *GGML_FORMATS, *MIX_NAMES])
        raise NumstabError(f"numstab cannot write a GGUF file in {word}. Choose from {', '.join(names)}.")

    given = format if isinstance(format, Mapping) else {"*": format}
    return {str(pattern): standard(str(word)) for pattern, word in given.items()}


def convert_to_gguf(
    model: LoadedModel,
    destination: Path,
    by_pattern: Mapping[str, str],
    overflow: str,
    template: DataPath | None,
    progress: Progress,
) -> Conversion:
    """Write the file, and judge it on the model's inputs. Raises NumstabError if it computes something else."""
    model.check_whole()
    layout = layout_for(model, template)
    exporter = GgufExporter(layout, model)
    originals = originals_of(layout.model)
    casts = [TensorCast(originals[layer.weight], format) for layer, format in _formats(layout, by_pattern).items()]
    survey = survey_casts(casts, overflow, stage_progress(progress, 0, 0.1))
    if survey.with_nan:
        raise NumstabError(f"Nothing was written, since there is NaN in {first_of(survey.with_nan)}.")

    with isolated(CPU), draft_for(destination) as draft, scratch_folder_in(draft.parent) as scratch:
        written = draft / destination.name
        formats = {layer: survey.casts[layer.weight].format or layout.wide for layer in layout.layers}
        precision = _rounded(layout, formats, scratch, stage_progress(progress, 0.1, 0.5))
        exporter.write(precision, written, stage_progress(progress, 0.5, 0.6))
        progress(0.6, f"Running the file in {exporter.runtime}")
        candidates = [exporter.open(precision, written), model.executable.under(precision)]
        evaluation, emulated = evaluate(model.executable, candidates, model.task, model.batches, generate=False)
        if emulated.outcome().scored:
            check_agrees(evaluation.outcome(), emulated.outcome(), exporter.runtime, OWN_KL)
        unchecked = exporter.unchecked(written)
        unchecked += doubts_about_generating(evaluation.outcome(), emulated.outcome(), Thresholds())
        judgement = judge(evaluation, Thresholds(), unread=(*model.unread, *unchecked))
        size = written.stat().st_size

    figures = main_figures(judgement.output.outcome, Thresholds())
    error = error_text(figures, with_top1=True)
    measured = f"numstab {how_it_ran(exporter.runtime)}. It is {judgement.verdict}, and has {error}."
    written_in = zip(layout.tensors, tensor_formats(layout, precision.layers), strict=True)
    return Conversion(
        destination=str(destination),
        bytes_before=sum(bytes_in(layout.wide, tensor.shape) for tensor in layout.tensors),
        bytes_after=size,
        formats={tensor.weight: format.name for tensor, format in written_in},
        overflowed=tuple(survey.overflowed),
        notes=(measured, *further_doubts(unchecked), *model.notes, *layout.notes, *note_sentences(survey.notes)),
        verdict=judgement.verdict.value,
        checks=judgement.checks,
        output=figures,
    )


def _formats(layout: GgufLayout, by_pattern: Mapping[str, str]) -> dict[Layer, Target]:
    """Each layer's format. Under the pattern *, the head gets at least 6 bits, as it does from llama-quantize."""
    weights = {tensor.name: tensor.weight for tensor in layout.tensors}  # the file's names do as well as the model's
    pattern_of = matching_patterns([*layout.model.state_dict(), *weights], by_pattern)
    for other_name, weight in [*weights.items(), *layout.ties.items()]:
        if pattern_of.get(weight, "*") == "*" and other_name in pattern_of:
            pattern_of[weight] = pattern_of[other_name]
    formats: dict[Layer, Target] = {}
    for layer in layout.layers:
        pattern = pattern_of.get(layer.weight)
        name = by_pattern[pattern] if pattern else KEEP
        if layout.is_positions(layer) and pattern == "*":
            formats[layer] = FP32
        elif name in GGML_FORMATS and pattern != "*":
            formats[layer] = layout.format_for(layer, GGML_FORMATS[name]) or layout.wide
        elif mix_name(name):
            formats[layer] = layout.format_in_mix(layer, name, is_uniform=name in GGML_FORMATS)
        else:
            formats[layer] = parse_choice(name) or layout.wide
    return formats


def _rounded(layout: GgufLayout, formats: Mapping[Layer, Target], scratch: Path, progress: Progress) -> Precision:
    """Round each quantised layer once, into `scratch`, for both the file and the run that it is held to."""
    layers = {}
    for number, (layer, format) in enumerate(formats.items()):
        progress(number / len(formats), f"Rounding {layer.name}")
        nearest = layers[layer.weight] = layout.formats_of(layer, format)
        if isinstance(format, GgmlFormat):
            place = str(scratch / str(number))
            for index in range(layer.matrices[0]):
                store_rounded(
                    place, index, *rounded_with_grid(layout.model.get_parameter(layer.weight), nearest, index)
                )
            layers[layer.weight] = replace(nearest, rounded_in=place)
    return replace(IN_FP32, layers=with_tied_names(layers, layout.ties))
