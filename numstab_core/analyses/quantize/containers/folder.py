"""A folder of compressed-tensors, as `quantize` writes it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.containers.agreement import check_agrees
from numstab_core.analyses.quantize.containers.model_card import write_card
from numstab_core.analyses.quantize.containers.writable_groups import writable_groups
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.quantize_options import QuantizeSettings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from numstab_core.engine.precision import IN_FP32, LayerFormats, Precision, expand_recipe
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, LayerKind, formats_of
from numstab_core.engine.quantising.schemes import is_calibrated
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    CheckpointLayout,
    packed_bytes,
)
from numstab_core.exporters.compressed_tensors.folder_exporter import CompressedTensorsExporter
from numstab_core.exporters.compressed_tensors.folder_writer import weight_bytes
from numstab_core.models.inputs.multimodal.picture_sizes import has_pictures_and_text
from numstab_core.models.inputs.pretrained_inputs import reads_pictures_in_text
from numstab_core.models.sources.hugging_face.stored_weights import main_format
from numstab_core.models.sources.loaded_model import LoadedModel, StoredModel
from numstab_core.numerics.formats import FORMATS, FP32
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe
from numstab_core.tensors.converting.format_patterns import KEEP

_BF16 = FORMATS["bf16"]
_OWN_HARM = 1e-6  # the most that transformers' own rounding adds to what numstab emulates


class FolderContainer:
    """The `Container` for transformers and vLLM. It allows what transformers can load."""

    runtime = "transformers"

    def __init__(self, model: LoadedModel, settings: QuantizeSettings) -> None:
        origin = model.origin or StoredModel(None, main_format(model.module.parameters()))
        dtype = _BF16 if settings.needs_bf16 else origin.dtype
        self._label = model.label
        self._settings = settings
        self._lacks_pictures = reads_pictures_in_text(model.module) and not any(
            map(has_pictures_and_text, model.batches)
        )
        self._layout = CheckpointLayout(model.module, origin, dtype, tuple(settings.schemes.values()))
        self._scale_type = _BF16 if dtype is FP32 else dtype
        self.groups, self._notes = writable_groups(self._layout, settings, model.label)
        self.wide = dtype.name
        self.ties: Mapping[str, str] = {}
        self.arithmetic = IN_FP32 if dtype is FP32 else expand_recipe(Recipe.LOAD, dtype.name)
        self.exporter = CompressedTensorsExporter(self._layout, model.torch_model)

    def sizes(self) -> LayerScores:
        layout = self._layout
        return LayerScores(
            settings=self._settings,
            groups={name: self._sized_group(layers) for name, layers in self.groups.items()},
            other_bytes=layout.other_bytes([layer for layers in self.groups.values() for layer in layers]),
            stored_bytes=replace(layout, dtype=layout.origin.dtype).other_bytes([]),
            dtype=layout.dtype.name,
            stored_dtype=layout.origin.dtype.name,
            notes=tuple(self._notes),
            all_weights=sum(weight.numel() for weight in layout.model.parameters()),
        )

    def _sized_group(self, layers: list[Layer]) -> LayerGroup:
        weights = {layer: self._layout.model.get_parameter(layer.weight) for layer in layers}
        sizes = {KEEP: sum(layer.size * self._layout.type_of(weight).itemsize for layer, weight in weights.items())}
        for name, scheme in self._settings.schemes.items():
            format = self._layout.loadable_format(layers, scheme)
            if format:
                sizes[name] = sum(packed_bytes(layer, format, self._scale_type) for layer in layers)
        return LayerGroup(weights=sum(layer.size for layer in layers), sizes=sizes, harms={})

    def formats_of(self, group: str, layer: Layer, scheme: str, calibration: Calibration) -> LayerFormats:
        wanted = self._settings.schemes[scheme]
        weights = self._layout.loadable_format(self.groups[group], wanted)
        assert weights
        activations = wanted.activations
        lacks_a_scale = is_calibrated(activations) and layer.weight not in calibration.inputs
        if lacks_a_scale or layer.part is LayerKind.EXPERTS:  # transformers would not round an expert's inputs
            activations = None
        return formats_of(
            layer, replace(wanted, weights=weights, activations=activations), calibration, self._scale_type
        )

    def place_in(self, draft: Path, name: str) -> Path:
        return draft

    def bytes_written(self, written: Path) -> int:
        return weight_bytes(written)

    def check_agrees(self, measured: Outcome, searched: Outcome) -> None:
        check_agrees(measured, searched, self.runtime, _OWN_HARM)

    def unchecked(
        self, written: Path, precision: Precision, measured: Outcome, emulated: Outcome, thresholds: Thresholds
    ) -> list[Skipped]:
        reason = "the model was measured on text alone. Give pictures as data"
        return [Skipped("Inputs with pictures", reason, unread=1)] if self._lacks_pictures else []

    def add_card(self, written: Path, result: Quantisation, budget: Budget) -> None:
        write_card(written, self._label, result, self._settings, budget, self.wide)
