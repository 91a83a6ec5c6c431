"""Writes a graph with its layers rounded to nearest in 8 or 4 bits, and runs the written file in onnxruntime."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.convert.verdict_notes import verdict_notes
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.quantised.layers import layers_of, unquantised_nodes
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.judge import judge
from numstab_core.engine.precision import IN_FP32, Precision
from numstab_core.engine.quantising.quantised_layers import quantised_names
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.exporter import evaluate_written
from numstab_core.exporters.onnx.graph_writer import file_bytes
from numstab_core.exporters.onnx.layer_forms import formats_in_onnx, stored_format, unquantised_notes, weight_format
from numstab_core.exporters.onnx.onnx_exporter import OnnxExporter
from numstab_core.exporters.onnx.writable_formats import RUNTIME, nothing_to_quantise, time_sentence
from numstab_core.files.writers.destination import draft_for, scratch_folder_in
from numstab_core.models.inputs.hold_out import hold_out
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FP32
from numstab_core.results.verdicts import Thresholds
from numstab_core.rules.outputs import main_figures


def convert_to_quantised_graph(
    model: LoadedModel, destination: Path, by_pattern: Mapping[str, Scheme | None], progress: Progress
) -> Conversion:
    """Write the graph, run the written file against it, and judge that.

    The first pattern that matches a node gives its scheme. None, or no match, leaves it in fp32.
    """
    original = model.executable
    assert isinstance(original, OnnxModel)
    graph = original.graph
    precision = _precision_for(original, model, by_pattern)
    exporter = OnnxExporter(original)
    with draft_for(destination) as draft, scratch_folder_in(draft.parent) as scratch:
        file = draft / destination.name
        exporter.write(precision, file, stage_progress(progress, 0.2, 0.4))
        stage = stage_progress(progress, 0.4, 0.9)
        evaluation = evaluate_written(exporter, precision, file, original, model.task, model.batches, stage)
        unchecked = exporter.unchecked(precision, model.has_made_up_inputs)
        judgement = judge(evaluation, Thresholds(), unread=(*model.unread, *unchecked))
        outcome = judgement.output.outcome
        notes = verdict_notes(judgement, "The written file", f"{RUNTIME} runs it")
        if outcome.scored:
            notes.append(time_sentence(exporter.time_of(file, model.batches, scratch)))
        size = file_bytes(file)

    layers = layers_of(graph)
    formats = dict.fromkeys(graph.weights, FP32.name)
    formats |= {layers[name].constant: stored_format(layer) for name, layer in precision.layers.items()}
    advice = "It was rounded to nearest. `numstab quantize` does better in the same size."
    return Conversion(
        destination=str(destination),
        bytes_before=graph.stored_bytes,
        bytes_after=size,
        formats=formats,
        overflowed=(),
        notes=(*notes, *unquantised_notes(graph), *model.notes, advice),
        fp32_nodes=unquantised_nodes(graph, precision),
        verdict=judgement.verdict.value,
        checks=judgement.checks,
        output=main_figures(outcome, Thresholds()),
    )


def _precision_for(original: OnnxModel, model: LoadedModel, by_pattern: Mapping[str, Scheme | None]) -> Precision:
    """Fixed scales come from half of the inputs, so that the rest can exceed them."""
    layers = layers_of(original.graph)
    schemes: dict[str, Scheme | None] = {}
    for pattern, scheme in by_pattern.items() if layers else ():
        matches = quantised_names(dict.fromkeys(layers, False), [f"!{pattern}"])
        schemes = dict.fromkeys(matches, scheme) | schemes
    _, calibration = original.calibrate(hold_out(model.batches, every=2).seen, ())
    formats = {}
    for name, layer in layers.items():
        scheme = schemes.get(name)
        if scheme and weight_format(layer, scheme):
            formats[name] = formats_in_onnx(layer, original.graph, scheme, calibration)
    if not formats:
        raise nothing_to_quantise(model.label)
    return replace(IN_FP32, layers=formats)
