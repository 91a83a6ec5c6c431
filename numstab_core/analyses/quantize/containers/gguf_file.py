"""A GGUF file, as `quantize` writes it."""

from collections.abc import Mapping
from itertools import starmap
from pathlib import Path

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.containers.agreement import check_agrees, doubts_about_generating
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from numstab_core.base.errors import NumstabError
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, quantised_names
from numstab_core.exporters.gguf.gguf_exporter import OWN_KL, GgufExporter
from numstab_core.exporters.gguf.gguf_writer import bytes_beside_layers
from numstab_core.exporters.gguf.named_mixes import MIX_NAMES
from numstab_core.exporters.gguf.planning import layout_for
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.numerics.formats import FP32
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Thresholds
from numstab_core.tensors.converting.format_patterns import KEEP


class GgufContainer:
    """The `Container` for llama.cpp. Each layer has a format of its own, and so do the embedding and the head."""

    def __init__(self, model: LoadedModel, settings: QuantizeSettings, template: DataPath | None) -> None:
        self._settings = settings
        layout = self._layout = layout_for(model, template)
        usually = dict.fromkeys([*(layer.weight for layer in layout.layers), *layout.ties], True)
        chosen = quantised_names(usually, settings.keep)
        chosen -= {embedding for head, embedding in layout.ties.items() if head not in chosen}
        any_format = next(iter(settings.schemes.values())).weights
        self.groups = {
            layer.name: [layer]
            for layer in layout.layers
            if layer.weight in chosen and layout.format_for(layer, any_format)
        }
        if not self.groups:
            raise NumstabError(f"No layer of {model.label} is left to quantise. llama.cpp needs rows that 32 divides.")
        self.wide = layout.wide.name
        self.ties: Mapping[str, str] = layout.ties
        self.arithmetic = IN_FP32
        self.exporter = GgufExporter(layout, model)
        self.runtime = self.exporter.runtime

    def sizes(self) -> LayerScores:
        layout = self._layout
        beside = bytes_beside_layers(layout)
        wide = {layer.name: layout.bytes_of(layer, layout.wide) for layer in layout.layers}
        mixes = {mix: {layer: layout.format_in_mix(layer, mix) for layer in layout.layers} for mix in MIX_NAMES}
        named_sizes = {mix: beside + sum(starmap(layout.bytes_of, formats.items())) for mix, formats in mixes.items()}
        named_times = {
            mix: sum(layout.time_of(layer, formats[layer]) for (layer,) in self.groups.values())
            for mix, formats in mixes.items()
        }
        return LayerScores(
            settings=self._settings,
            groups={name: self._sized_group(layer) for name, (layer,) in self.groups.items()},
            other_bytes=beside + sum(size for name, size in wide.items() if name not in self.groups),
            stored_bytes=beside + sum(wide.values()),
            dtype=FP32.name,
            stored_dtype=layout.wide.name,
            notes=layout.notes,
            all_weights=sum(tensor.size for tensor in layout.tensors),
            named_sizes=named_sizes,
            named_times=named_times,
        )

    def _sized_group(self, layer: Layer) -> LayerGroup:
        formats = {name: layer.format_in(scheme.weights) for name, scheme in self._settings.schemes.items()}
        with_wide = {KEEP: self._layout.wide, **formats}
        return LayerGroup(
            weights=layer.size,
            sizes={name: self._layout.bytes_of(layer, format) for name, format in with_wide.items()},
            harms={},
            written_as={name: format.name for name, format in formats.items() if format.name != name},
            times={name: self._layout.time_of(layer, format) for name, format in with_wide.items()},
        )

    def formats_of(self, group: str, layer: Layer, scheme: str, calibration: Calibration) -> LayerFormats:
        return self._layout.formats_of(layer, layer.format_in(self._settings.schemes[scheme].weights))

    def place_in(self, draft: Path, name: str) -> Path:
        return draft / name

    def bytes_written(self, written: Path) -> int:
        return written.stat().st_size

    def check_agrees(self, measured: Outcome, searched: Outcome) -> None:
        check_agrees(measured, searched, self.runtime, OWN_KL)

    def unchecked(
        self, written: Path, precision: Precision, measured: Outcome, emulated: Outcome, thresholds: Thresholds
    ) -> list[Skipped]:
        return [*self.exporter.unchecked(written), *doubts_about_generating(measured, emulated, thresholds)]

    def add_card(self, written: Path, result: Quantisation, budget: Budget) -> None:
        """A GGUF file has no place for one."""
