"""Writes a graph in fp16, plainly or by a plan, and runs the written file against the original."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from numstab_core.analyses.plan.onnx.fix_description import flaw_of
from numstab_core.analyses.plan.onnx.ranges import Ranges
from numstab_core.analyses.plan.saved_plan import Fix, is_for_a_graph
from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for, peak_of
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, part_of
from numstab_core.engine import op_names
from numstab_core.engine.baseline import tallies_of
from numstab_core.engine.batch_metrics import check_scorable
from numstab_core.engine.precision import IN_FP32, GraphEdits, Precision, expand_recipe
from numstab_core.exporters.onnx_file import WRITABLE, write_graph
from numstab_core.exporters.safetensors_files import Conversion
from numstab_core.files.writers.destination import drafting
from numstab_core.models.sources.subject import GraphSubject
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.results.details import OutputScore
from numstab_core.results.showing.figures import score_text
from numstab_core.results.verdicts import Thresholds, worst_verdict
from numstab_core.results.vocabulary import Recipe, Verdict
from numstab_core.rules.outputs import OUTPUT, Output
from numstab_core.rules.task_measures import beyond_limits

_FP16 = FORMATS["fp16"]


def check_writable(how: Fix | str) -> None:
    """Before anything is loaded."""
    if isinstance(how, Fix) and not is_for_a_graph(how):
        raise NumstabError("This plan is for a torch model, and its fix is Python code. Make one from the .onnx file.")
    if (format := how.format if isinstance(how, Fix) else how) not in WRITABLE:
        raise NumstabError(f"A graph is written in fp16 or fp32, which onnxruntime loads, not {format}. Use fp16.")


def convert_graph(
    subject: GraphSubject, destination: Path, how: Fix | str, overflow: str, progress: Progress
) -> Conversion:
    """`how` is a plan's fix, or a format for all of it."""
    check_writable(how)
    graph, overflowed = subject.runner.graph, list[str]()
    if isinstance(how, Fix):
        precision = _of_fix(graph, how)
    else:
        overflowed = list(_overflowing(graph)) if how == _FP16.name else []
        precision = _plainly(graph, overflowed, overflow) if how == _FP16.name else IN_FP32
    narrowing = cast_plan_for(graph, precision)
    with drafting(destination) as draft:
        progress(0.1, f"Writing {destination.name}")
        write_graph(graph, narrowing, path := draft / destination.name)
        written = OnnxRunner(read_graph(path, destination.name), subject.batches)
        written.also_scored = subject.runner.also_scored
        verdict, notes = _verified(subject, written, precision, part_of(progress, 0.3, 1))
    formats = {
        name: precision.format if narrowing.is_stored_narrow(graph, name) else FP32.name for name in graph.weights
    }
    before = sum(values.size * graph.typed.get(name, FP32).bits // 8 for name, values in graph.weights.items())
    after = sum(values.size * FORMATS[formats[name]].bits // 8 for name, values in graph.weights.items())
    wide = precision.graph.wide_nodes if precision.graph else ()
    return Conversion(str(destination), before, after, formats, tuple(overflowed), notes, wide, verdict.value)


def _of_fix(graph: Graph, fix: Fix) -> Precision:
    assert fix.precision
    edits = fix.precision.graph or GraphEdits()
    unknown = [name for name in edits.wide_nodes if name not in graph.nodes]
    if unknown := unknown or [name for name in edits.constants if name not in graph.weights]:
        raise NumstabError(f"The plan names {unknown[0]}, which {graph.label} lacks. It was made for another graph.")
    return replace(expand_recipe(Recipe.CAST, fix.format), graph=edits)


def _overflowing(graph: Graph) -> Iterator[str]:
    for name, values in graph.weights.items():
        # A bound that becomes infinite bounds no less than the format does.
        readers = graph.readers.get(name, ())
        is_narrowed = any(node.narrowable_inputs and function_of(node) not in op_names.CLAMPS for node in readers)
        if is_narrowed and not peak_of(values) <= _FP16.largest:
            yield from [name] * bool(np.isinf(cast(values[np.isfinite(values)], _FP16.name)).any())


def _plainly(graph: Graph, overflowed: list[str], overflow: str) -> Precision:
    if overflowed and overflow == "refuse":
        raise NumstabError(
            f"Nothing was written, since {counted(len(overflowed), 'constant')} would overflow: "
            f"{listed(overflowed[:6])}. Convert it by a plan, from `numstab plan -o plan.json`. Or set overflow to "
            "keep, which leaves their nodes in fp32, or to saturate."
        )
    # A constant that is too large on both sides cannot be clamped.
    ends = {name: (graph.weights[name].min(), graph.weights[name].max()) for name in overflowed}
    clamped = {
        name: math.copysign(_FP16.largest, max(own, key=abs))
        for name, own in ends.items()
        if overflow == "saturate" and min(-own[0], own[1]) <= _FP16.largest
    }
    readers = (node.name for name in overflowed if name not in clamped for node in graph.readers[name])
    return replace(expand_recipe(Recipe.CAST, _FP16.name), graph=GraphEdits(tuple(dict.fromkeys(readers)), clamped))


def _verified(
    subject: GraphSubject, written: OnnxRunner, precision: Precision, progress: Progress
) -> tuple[Verdict, tuple[str, ...]]:
    runs = zip(subject.runner.run_reference(), written.run(replace(precision, recipe=Recipe.LOAD)), strict=True)
    tallies, thresholds = [], Thresholds()
    for batch, (expected, found) in zip(subject.batches, runs, strict=True):
        check_scorable((scorer := subject.task.scorer(expected.outputs, [batch])).extent)
        tallies += tallies_of(scorer, found)
        progress(len(tallies) / len(subject.batches), "Running the written file")
    outcome = subject.task.outcome(tallies)
    verdict, notes = OUTPUT.verdict(Output(outcome, thresholds, precision.format)), list(subject.notes)
    ranges = Ranges(subject.runner, precision.narrow, precision.graph.constants if precision.graph else {})
    narrow = cast_plan_for(subject.runner.graph, precision).operands
    tightest = min(narrow, key=lambda node: ranges.headroom_bits([node]), default=None)
    if tightest and ranges.headroom_bits([tightest]) <= thresholds.min_headroom_bits:
        verdict = worst_verdict([verdict, Verdict.RISKY])
        notes.insert(0, f"The values of {tightest.site} are near or past {precision.format}'s largest.")
    if flaw := flaw_of(subject.runner, precision):
        verdict = worst_verdict([verdict, Verdict.RISKY])
        notes.insert(0, flaw)
    if unmeasured := [*subject.unread, *written.unmeasured(CastPlan())]:
        verdict = worst_verdict([verdict, Verdict.RISKY])
        notes.insert(0, f"{unmeasured[0].name} was not measured: {unmeasured[0].reason}.")
    figures = f"{score_text(OutputScore.of(outcome), {})}, on {counted(len(tallies), 'input')}"
    notes[:0] = (each.sentence for each in beyond_limits(outcome.metrics, thresholds))
    return verdict, (f"The written file is {verdict} when it is rounded as on a GPU: {figures}.", *notes)
