"""An ONNX file, as `quantize` writes it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.quantised.layers import GraphLayer, layers_of
from numstab_core.backends.onnx.quantised.rounding import RoundedLayer
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, quantised_names, refitted_notes
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.onnx.graph_writer import file_bytes
from numstab_core.exporters.onnx.layer_forms import formats_in_onnx, stored_format, unquantised_notes, weight_format
from numstab_core.exporters.onnx.onnx_exporter import OnnxExporter
from numstab_core.exporters.onnx.quantised_graph import layer_bytes
from numstab_core.exporters.onnx.writable_formats import RUNTIME, nothing_to_quantise
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FP32
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Thresholds
from numstab_core.tensors.converting.format_patterns import KEEP


class OnnxContainer:
    """The `Container` for onnxruntime. Layers that share a weight, as a tied head does, share a format."""

    runtime = RUNTIME
    wide = FP32.name
    arithmetic = IN_FP32

    def __init__(self, model: LoadedModel, settings: QuantizeSettings) -> None:
        assert isinstance(model.executable, OnnxModel)
        self._model = model
        self._graph = model.executable.graph
        self._settings = settings
        self._layers = layers_of(self._graph)
        self.ties: Mapping[str, str] = {}
        self.exporter = OnnxExporter(model.executable)

        chosen = quantised_names(dict.fromkeys(self._layers, True), settings.keep) if self._layers else set()
        by_constant: dict[str, list[GraphLayer]] = defaultdict(list)
        for layer in self._layers.values():
            by_constant[layer.constant].append(layer)
        self.groups = {
            layers[0].name: [layer.layer for layer in layers]
            for layers in by_constant.values()
            if all(layer.name in chosen for layer in layers) and self._schemes_for(layers)
        }
        if not self.groups:
            raise nothing_to_quantise(model.label)

    def _schemes_for(self, layers: list[GraphLayer]) -> dict[str, Scheme]:
        schemes = self._settings.schemes.items()
        return {name: scheme for name, scheme in schemes if all(weight_format(layer, scheme) for layer in layers)}

    def sizes(self) -> LayerScores:
        graph = self._graph
        groups = {name: self._sized_group(layers) for name, layers in self.groups.items()}
        layers = [layer for group in self.groups.values() for layer in group]
        schemes = self._settings.schemes.values()
        notes = refitted_notes((layer, scheme.weights) for layer in layers for scheme in schemes)
        return LayerScores(
            settings=self._settings,
            groups=groups,
            other_bytes=self.exporter.bytes_in_fp32 - sum(group.sizes[KEEP] for group in groups.values()),
            stored_bytes=self.exporter.bytes_in_fp32 - graph.bytes + graph.stored_bytes,
            dtype=FP32.name,
            stored_dtype=(graph.own_format or FP32).name,
            notes=(*unquantised_notes(graph), *notes),
            all_weights=sum(values.size for values in graph.weights.values()),
        )

    def _sized_group(self, group: list[Layer]) -> LayerGroup:
        """A weight that other nodes read too stays in the file, whatever its layers get."""
        layers = [self._layers[layer.weight] for layer in group]
        weight = layers[0].weight
        nodes = {node for layer in layers for node in layer.nodes}
        is_freed = self._graph.readers_of_copies(layers[0].constant) <= nodes
        sizes = {KEEP: weight.nbytes if is_freed else 0}
        written_as = {}
        for name, scheme in self._schemes_for(layers).items():
            rounded = [self._at_its_largest(layer, scheme) for layer in layers]
            sizes[name] = sum(layer_bytes(self._graph, layer) for layer in rounded)
            written_as[name] = stored_format(rounded[0].formats)
        return LayerGroup(weights=weight.size, sizes=sizes, harms={}, written_as=written_as)

    def _at_its_largest(self, layer: GraphLayer, scheme: Scheme) -> RoundedLayer:
        """The layer with all the scales that calibration may give it."""
        any_range = {layer.name: (0.0, 1.0)}
        calibration = Calibration(inputs=any_range, results=any_range if layer.op == "Conv" else {})
        formats = formats_in_onnx(layer, self._graph, scheme, calibration)
        if layer.is_linear and formats.inputs and self._settings.rounding == "gptq":
            formats = replace(formats, smoothing=(1.0,) * layer.layer.matrices[2])
        return RoundedLayer(layer, formats)

    def formats_of(self, group: str, layer: Layer, scheme: str, calibration: Calibration) -> LayerFormats:
        return formats_in_onnx(self._layers[layer.weight], self._graph, self._settings.schemes[scheme], calibration)

    def place_in(self, draft: Path, name: str) -> Path:
        return draft / name

    def bytes_written(self, written: Path) -> int:
        return file_bytes(written)

    def check_agrees(self, measured: Outcome, searched: Outcome) -> None:
        """The search has run this same file."""

    def unchecked(
        self, written: Path, precision: Precision, measured: Outcome, emulated: Outcome, thresholds: Thresholds
    ) -> list[Skipped]:
        return self.exporter.unchecked(precision, self._model.has_made_up_inputs)

    def add_card(self, written: Path, result: Quantisation, budget: Budget) -> None:
        """An ONNX file has no place for one."""
