"""The Quantizer for an ONNX graph. It has no gradients, so each layer's harm is measured. See docs/onnx.md."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from numstab_core.analyses.quantize.calibration_data import MOST_CALIBRATED, thinned
from numstab_core.analyses.quantize.containers.onnx_file import OnnxContainer
from numstab_core.analyses.quantize.modules.layer_scoring import round_matrix
from numstab_core.analyses.quantize.onnx.layer_inputs import LayerInputs, StoredRows
from numstab_core.analyses.quantize.onnx.smoothing import smoothing_for
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.quantizer import Job, Quantizer
from numstab_core.analyses.quantize.scores import LayerGroup, harm_of
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.experiments import RUINED, ScoredExperiments
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.quantised.calibration import RangeWatcher
from numstab_core.backends.onnx.quantised.layers import layers_of, unquantised_nodes
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.backends.onnx.running.torch_names import flops_of
from numstab_core.backends.torch.layers.error_feedback import plain_input_moments
from numstab_core.backends.torch.precision.operand_rounding import matrix_of
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent, stage_progress
from numstab_core.engine.evaluate import measure
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import LayerFormats, Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.exporters.onnx.layer_forms import stored_format
from numstab_core.models.inputs.hold_out import hold_out
from numstab_core.models.sources.cluster_workers import ClusterWorkers
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.tensors.converting.format_patterns import KEEP

_SCORED_ONE_IN = 4  # of the calibration inputs. Rounding does not see them, as it would flatter the widest layers.
_MOST_SCORED = 1024  # tokens or patches, each of which is run for every layer and format


class GraphQuantizer(Quantizer):
    """Writes an ONNX file. Each mix is measured and timed as a file, on onnxruntime's own kernels."""

    def __init__(
        self, model: LoadedModel, settings: QuantizeSettings, scratch: Path, workers: ClusterWorkers | None
    ) -> None:
        container = OnnxContainer(model, settings)
        super().__init__(model, settings, container, scratch, MOST_CALIBRATED, workers)
        self._exporter = container.exporter
        assert isinstance(model.executable, OnnxModel)
        self._onnx_model = model.executable
        self._graph = model.executable.graph
        self._graph_layers = layers_of(self._graph)

        split = hold_out(self.data.calibration, _SCORED_ONE_IN)
        self._scored_batches = thinned(split.held_out or split.seen, _MOST_SCORED)
        scored = set(map(id, self._scored_batches))
        self._fitted_batches = [batch for batch in self.data.calibration if id(batch) not in scored] or split.seen
        self._inputs = LayerInputs(scratch, self._graph_layers.values(), len(self._fitted_batches))
        self._ranges = RangeWatcher(self._graph, self._graph_layers)
        self._flops = Counter[Node]()  # of each node that has run
        self._in_trial_file: Precision | None = None

    def sample(self, progress: Progress) -> None:
        if self._flops:
            return
        fitted = set(map(id, self._fitted_batches))
        batches = self.data.calibration
        for index, batch in enumerate(batches):
            progress(index / len(batches), f"Running input {index + 1:,} of {len(batches):,}")
            watch = self._watch_and_keep if id(batch) in fitted else self._watch
            (execution,) = self._onnx_model.run([batch], watch)
            if not self.model.task.scorer(execution.outputs, [batch]).finite:
                raise NumstabError(f"The output of {self.model.label} is not finite, so no layer can be scored.")

    def _watch(self, step: NodeStep) -> None:
        self._flops[step.node] += flops_of(step)
        self._ranges(step)

    def _watch_and_keep(self, step: NodeStep) -> None:
        self._watch(step)
        self._inputs(step)

    def _is_reached(self, layer: Layer) -> bool:
        return any(node in self._flops for node in self._graph_layers[layer.weight].nodes)

    @cached_property
    def _calibration(self) -> Calibration:
        self.sample(silent)
        return self._ranges.calibration

    def _rounding_job(self, layer: Layer, formats: LayerFormats) -> Job[LayerFormats]:
        """Layers that take one input, as a query, a key and a value do, are smoothed alike by the first one's rows."""
        own = self._graph_layers[layer.weight]
        siblings = []
        if own.is_linear and formats.inputs:
            linear = (other for other in self._graph_layers.values() if other.is_linear)
            siblings = [other for other in linear if other.nodes[0].inputs[0] == own.nodes[0].inputs[0]]
        rows = self._inputs.of(next(iter(siblings), own))
        return partial(_round, own.name, [sibling.name for sibling in siblings], rows, formats)

    def _scored(self, group_names: Sequence[str], progress: Progress) -> dict[str, LayerGroup]:
        """Each format is tried in all the groups at once, and then in each alone, which shares that harm out."""
        flops = {name: sum(self._flops[node] for node in self._nodes_of(name)) for name in group_names}
        time_shares = {name: count / max(sum(flops.values()), 1) for name, count in flops.items()}
        harms: dict[str, dict[str, float]] = {name: {} for name in group_names}
        times = {name: {KEEP: share} for name, share in time_shares.items()}
        formats = list(self.settings.schemes)
        for index, format in enumerate(formats):
            stage = stage_progress(progress, index / len(formats), (index + 1) / len(formats), format)
            takers = [name for name in group_names if format in self.sizes.groups[name].sizes]
            mix = dict.fromkeys(self.groups, KEEP) | dict.fromkeys(takers, format)
            precision = self.rounded(mix, stage_progress(stage, 0, 0.4))
            alone = self._harms_alone(takers, precision, stage_progress(stage, 0.4, 1))
            together = measure(self.reference, self._running(precision), self.model.task, self._scored_batches)
            correction = harm_of(together) / sum(alone.values()) if together.scored and any(alone.values()) else 1.0
            time = self.time_of(precision) if together.scored else 1.0
            for name in takers:
                harms[name][format] = correction * alone[name]
                times[name][format] = time * time_shares[name]
        return {name: replace(self.sizes.groups[name], harms=harms[name], times=times[name]) for name in group_names}

    def _nodes_of(self, group_name: str) -> list[Node]:
        return [node for layer in self.groups[group_name] for node in self._graph_layers[layer.weight].nodes]

    def _harms_alone(self, group_names: Sequence[str], precision: Precision, progress: Progress) -> dict[str, float]:
        """The harm of rounding just one group as the Precision does, for each of these."""
        experiments = ScoredExperiments(self._onnx_model, self._scored_batches, self.model.task)
        casts = cast_plan_for(self._graph, precision)
        harms = {}
        for index, name in enumerate(group_names):
            progress(index / len(group_names), f"Scoring {name}")
            nodes = self._nodes_of(name)
            outcome = experiments.outcome(casts.only(nodes), nodes)
            harms[name] = harm_of(outcome) if outcome.scored else RUINED
        return harms

    def _trial_file(self, precision: Precision) -> Path:
        path = self._scratch / "trial.onnx"
        if precision is not self._in_trial_file:
            self._exporter.write(precision, path, silent)
            self._in_trial_file = precision
        return path

    def _running(self, precision: Precision) -> Executable:
        return self._exporter.open(precision, self._trial_file(precision))

    def time_of(self, precision: Precision) -> float:
        return self._exporter.time_of(self._trial_file(precision), self.data.held_out, self._scratch)

    def format_name(self, formats: LayerFormats) -> str:
        return stored_format(formats)

    def wide_nodes(self, precision: Precision) -> tuple[str, ...]:
        return unquantised_nodes(self._graph, precision)


def _round(
    name: str, siblings: Sequence[str], rows: StoredRows | None, formats: LayerFormats, model: LoadedModel
) -> LayerFormats:
    """Smooth and round one layer. `siblings` are the layers that share its smoothing, if it may have any."""
    matrix, inputs = _matrix(model, name), rows.read() if rows else None
    if inputs is not None and siblings:
        divisors = smoothing_for(inputs, torch.cat([_matrix(model, sibling) for sibling in siblings]), formats)
        if divisors is not None:
            matrix, inputs = matrix * divisors, inputs / divisors
            formats = replace(formats, smoothing=tuple(divisors.tolist()))
    round_matrix(matrix, 0, formats, None if inputs is None else plain_input_moments(inputs), outputs=None)
    return formats


def _matrix(model: LoadedModel, name: str) -> Tensor:
    """A layer's weight, with a row for each output."""
    assert isinstance(model.executable, OnnxModel)
    layer = layers_of(model.executable.graph)[name]
    return matrix_of(layer.weight_tensor(), layer.layer.form, 0).contiguous()
