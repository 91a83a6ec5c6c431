"""Writes a graph in fp16, plainly or by a plan, and runs the written file against the original."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.convert.verdict_notes import verdict_notes
from numstab_core.analyses.plan.saved_plan import Fix, is_for_a_graph
from numstab_core.backends.onnx.cast_plan import cast_plan_for, peak_of
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.judge import judge
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import IN_FP32, GraphEdits, Precision, expand_recipe
from numstab_core.exporters.exporter import evaluate_written
from numstab_core.exporters.onnx.onnx_exporter import OnnxExporter
from numstab_core.exporters.onnx.writable_formats import FLOAT_FORMATS
from numstab_core.files.writers.destination import draft_for
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.outputs import main_figures

_FP16 = FORMATS["fp16"]


def check_writable(how: Fix | str) -> None:
    """Raise NumstabError unless a graph can be written by this fix, or in this format. It loads nothing."""
    if isinstance(how, Fix) and not is_for_a_graph(how):
        raise NumstabError("This plan is for a torch model, and its fix is Python code. Make one from the .onnx file.")
    format = how.format if isinstance(how, Fix) else how
    if format not in FLOAT_FORMATS:
        raise NumstabError(f"A graph is written in fp16, fp32, int8 or int4, not {format}. Use fp16.")


def convert_graph(
    model: LoadedModel, destination: Path, how: Fix | str, overflow: str, progress: Progress
) -> Conversion:
    """Write the graph, run the written file against it, and judge that. `how` is a plan's fix, or a format."""
    check_writable(how)
    original = model.executable
    assert isinstance(original, OnnxModel)
    graph = original.graph
    overflowed: list[str] = []
    if isinstance(how, Fix):
        precision = _precision_of_fix(graph, how)
    elif how == _FP16.name:
        overflowed = _overflowing_constants(graph)
        precision = _plain_cast(graph, overflowed, overflow)
    else:
        precision = IN_FP32

    exporter = OnnxExporter(original)
    with draft_for(destination) as draft:
        file = draft / destination.name
        exporter.write(precision, file, stage_progress(progress, 0.1, 0.3))
        stage = stage_progress(progress, 0.3, 0.7)
        evaluation = evaluate_written(exporter, precision, file, original, model.task, model.batches, stage)
        judgement = judge(evaluation, Thresholds(), unread=model.unread, progress=stage_progress(progress, 0.7, 1))

    casts = cast_plan_for(graph, precision)
    formats = {name: precision.format if casts.is_stored_narrow(graph, name) else FP32.name for name in graph.weights}
    sizes = {name: values.size for name, values in graph.weights.items()}
    return Conversion(
        destination=str(destination),
        bytes_before=sum(size * graph.typed.get(name, FP32).bits // 8 for name, size in sizes.items()),
        bytes_after=sum(size * FORMATS[formats[name]].bits // 8 for name, size in sizes.items()),
        formats=formats,
        overflowed=tuple(overflowed),
        notes=(*verdict_notes(judgement, "The written file", "it is rounded as on a GPU"), *model.notes),
        fp32_nodes=precision.graph.wide_nodes if precision.graph else (),
        verdict=judgement.verdict.value,
        checks=judgement.checks,
        output=main_figures(judgement.output.outcome, Thresholds()),
    )


def _precision_of_fix(graph: Graph, fix: Fix) -> Precision:
    assert fix.precision
    edits = fix.precision.graph or GraphEdits()
    unknown = [name for name in edits.wide_nodes if name not in graph.nodes]
    unknown += [name for name in edits.constants if name not in graph.weights]
    if unknown:
        raise NumstabError(f"The plan names {unknown[0]}, which {graph.label} lacks. It was made for another graph.")
    return replace(expand_recipe(Recipe.CAST, fix.format), graph=edits)


def _overflowing_constants(graph: Graph) -> list[str]:
    """The constants that fp16 makes infinite. A clamp's bound is left out, as it then bounds no less than fp16 does."""
    overflowing = []
    for name, values in graph.weights.items():
        readers = graph.readers.get(name, ())
        is_cast = any(node.narrowable_inputs and function_of(node) not in op_names.CLAMPS for node in readers)
        may_overflow = is_cast and not peak_of(values) <= _FP16.largest
        if may_overflow and np.isinf(cast(values[np.isfinite(values)], _FP16.name)).any():
            overflowing.append(name)
    return overflowing


def _plain_cast(graph: Graph, overflowed: list[str], overflow: str) -> Precision:
    """All of the graph in fp16, with the constants that overflow refused, clamped or kept with their nodes in fp32."""
    if overflowed and overflow == "refuse":
        raise NumstabError(
            f"Nothing was written, since {counted(len(overflowed), 'constant')} would overflow: "
            f"{listed(overflowed[:6])}. Convert it by a plan, from `numstab plan -o plan.json`. Or set overflow to "
            "keep, which leaves their nodes in fp32, or to saturate."
        )
    clamped: dict[str, float] = {}
    wide_nodes: list[str] = []
    for name in overflowed:
        lowest, highest = graph.weights[name].min(), graph.weights[name].max()
        overflows_both_ways = min(-lowest, highest) > _FP16.largest  # which one bound cannot mend
        if overflow == "saturate" and not overflows_both_ways:
            clamped[name] = math.copysign(_FP16.largest, max(lowest, highest, key=abs))
        else:
            wide_nodes += [node.name for node in graph.readers[name]]
    return replace(expand_recipe(Recipe.CAST, _FP16.name), graph=GraphEdits(tuple(dict.fromkeys(wide_nodes)), clamped))
