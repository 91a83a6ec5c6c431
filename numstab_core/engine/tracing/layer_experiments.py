"""Measures the harm of each quantised layer by rounding it alone, for a model that has no gradients to estimate it."""

from dataclasses import replace

from numstab_core.base.progress import Progress
from numstab_core.engine.ops.op_records import OpRecord, RoundedSide, by_site
from numstab_core.engine.precision import IN_FP32, LayerFormats
from numstab_core.engine.tracing.op_trace import Baseline, TracedRun


def measure_layer_harms(run: TracedRun, baseline: Baseline, progress: Progress) -> None:
    """Fill in the harms of the run's `LayerRecord`s, from one run for each layer's weights and one for its inputs."""

    def measured(side: RoundedSide | None, name: str, formats: LayerFormats, ops: list[OpRecord]) -> RoundedSide | None:
        if side is None or side.format is None:
            return side
        harm = baseline.round_only(replace(IN_FP32, layers={name: formats}), ops).harm
        # A part does more harm than the whole only by chance, as by tipping a decision.
        return replace(side, harm=min(harm, run.outcome.harm) / len(ops))

    sites = by_site(op for op in run.ops if op.layer)
    for index, executions in enumerate(sites.values()):
        layer = executions[0].layer
        assert layer
        progress(index / len(sites), f"rounding {layer.name} alone")
        formats = run.precision.layers[layer.name]
        weights = measured(layer.weights, layer.name, replace(formats, inputs=None), executions)
        inputs = measured(layer.inputs, layer.name, replace(formats, weights=None), executions)
        for op in executions:
            assert op.layer
            op.layer = replace(op.layer, weights=weights, inputs=_with_harm_of(op.layer.inputs, inputs))


def _with_harm_of(side: RoundedSide | None, measured: RoundedSide | None) -> RoundedSide | None:
    """Each execution keeps the spread of its own inputs."""
    return replace(side, harm=measured.harm) if side and measured else side
