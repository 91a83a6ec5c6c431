"""Adds inputs to a graph's few, so that a fix is verified on enough of them, or says why that cannot be done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

import torch

from numstab_core.backends.onnx.declared import DeclaredInput, declared_inputs
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.engine.ops import op_names
from numstab_core.models.inputs.graphs.graph_inputs import built_in_inputs
from numstab_core.models.inputs.hold_out import distinct
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.results.skipped import Skipped

ENOUGH_INPUTS = 8  # of which half are held out
_JITTER = 0.05  # of each value
_MOST_SETTINGS = 4  # a float input this small, beside others, is a speed or a scale


def with_enough_inputs(model: LoadedModel, graph_model: OnnxModel) -> tuple[LoadedModel, Skipped | None]:
    """The model with built-in inputs added, or else variations of its own. Also gives what is lacking, if any."""
    graph = graph_model.graph
    declared = declared_inputs(graph)
    given = distinct(model.batches)
    if len(given) >= ENOUGH_INPUTS or not declared:
        return model, None

    built_in = built_in_inputs(declared, model.task.processors, model.task.style)
    step = _step_on_data(graph)
    if built_in:
        more, what = [*batches_of(built_in), *_variations(given, declared)], "built-in inputs and variations"
    elif step is None:
        more, what = list(_variations(given, declared)), "variations of them"
    else:
        why = f"{step.site} rounds to whole numbers, so the error differs much from input to input"
        return model, _too_few(len(given), why)

    usable = (batch for batch in distinct([*given, *more])[len(given) :] if _runs(batch, model))
    added = list(islice(usable, ENOUGH_INPUTS - len(given)))
    if len(given) + len(added) < ENOUGH_INPUTS:
        return model, _too_few(len(given), "numstab cannot make enough others like them")
    note = f"To the {counted(len(given), 'input')} that it had, numstab added {len(added)} more: {what}."
    return replace(model, batches=(*given, *added), batch_labels=(), notes=(*model.notes, note)), None


def _too_few(count: int, why: str) -> Skipped:
    reason = f"{why}. It takes at least {ENOUGH_INPUTS} real inputs, and there {'is' if count == 1 else 'are'} {count}"
    return Skipped("Whether it holds on other inputs", reason, unread=1)


def _step_on_data(graph: Graph) -> Node | None:
    """A node that rounds to whole numbers what depends on the inputs' values, and not only on their shapes."""
    on_data = {value.name for value in graph.main.inputs}
    on_data.update(
        value.name for node in graph.nodes.values() for body in node.bodies.values() for value in body.inputs
    )
    for node in graph.nodes.values():
        if node.op not in ("Shape", "Size") and not on_data.isdisjoint(node.reads):
            if function_of(node) in op_names.STEPS:
                return node
            on_data.update(node.outputs)
    return None


def _variations(batches: Sequence[Batch], declared: Sequence[DeclaredInput]) -> Iterator[Batch]:
    """Copies with a little noise on their measurements, and their tokens shuffled. Masks and settings stay."""
    generator = torch.Generator().manual_seed(0)
    tokens = {spec.name for spec in declared if spec.rows}

    def varied(name: str, values: Any) -> Any:
        if not isinstance(values, torch.Tensor) or (values.numel() <= _MOST_SETTINGS and len(declared) > 1):
            return values
        if name in tokens and values.dim():
            return values[..., torch.randperm(values.shape[-1], generator=generator)]
        if values.is_floating_point() and not torch.equal(values, values.round()):
            return values * (1 + _JITTER * torch.randn(values.shape, generator=generator, dtype=values.dtype))
        return values

    for batch in islice(cycle(batches), ENOUGH_INPUTS):
        yield Batch((), {name: varied(name, values) for name, values in batch.kwargs.items()})


def _runs(batch: Batch, model: LoadedModel) -> bool:
    """Whether the graph takes a batch that numstab made, and gives a finite output for it."""
    try:
        (execution,) = model.executable.run([batch])
    except NumstabError:
        return False
    return model.task.scorer(execution.outputs, [batch]).finite
