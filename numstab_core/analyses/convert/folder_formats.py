"""Turns the formats that were asked for a folder's stored tensors into formats that transformers can load."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from numstab_core.analyses.convert.cast_survey import CastSurvey
from numstab_core.analyses.quantize.writable_groups import EXPERT_FORMATS_NOTE, ONE_FORMAT_NOTE
from numstab_core.analyses.trace.calibration import fused_ranges
from numstab_core.base.phrases import listed
from numstab_core.engine.precision import LayerFormats
from numstab_core.engine.quantised_layers import Calibration, Layer, LayerKind, formats_of
from numstab_core.engine.schemes import Scheme
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    ALL_LAYERS_GROUP,
    EXPERTS,
    CheckpointLayout,
    loadable_format_for,
)
from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format
from numstab_core.numerics.scaled.targets import ScaledFormat, Target


class FolderFormats:
    """What each layer and each other tensor of a converted model is written in. `convert_model` writes by it.

    The user asks for formats by the names in the files, but transformers loads layers, some of which must share a
    format. Making one raises NotLoadableError if most of the weights that were to be quantised could not be loaded so.
    """

    def __init__(self, layout: CheckpointLayout, survey: CastSurvey) -> None:
        self._prefix = f"{layout.model.base_model_prefix}."
        self._asked_by_name = {self.canonical_name(name): cast.format for name, cast in survey.casts.items()}
        for name in survey.with_nan:  # a NaN would ruin the scale of the values around it
            if isinstance(survey.casts[name].format, ScaledFormat):
                self._asked_by_name[self.canonical_name(name)] = None

        self.asked: dict[Layer, Target] = {}  # for each quantised layer, before its blocks were fitted to its rows
        self.mixed_groups: list[str] = []  # layers that vLLM fuses, and that were given different formats
        fitted: dict[Layer, ScaledFormat] = {}
        candidates = [layer for layer in layout.stored_matrices if layer.part.is_usually_quantised]
        for name, group in layout.groups(candidates).items():
            fitted |= self._fit_group(layout, name, group)
        self._check_most_is_loadable(layout, fitted)

        self.has_fp4 = any(map(needs_bf16, fitted.values()))
        dtype = FORMATS["bf16"] if self.has_fp4 else self._dtype_of_other_tensors(layout)
        self.layout = replace(layout, dtype=dtype)
        calibration = Calibration(weights=fused_ranges(layout.model, list(fitted), fitted.values()))
        self.quantised: dict[Layer, LayerFormats] = {
            layer: formats_of(layer, Scheme(format.name, format), calibration, dtype)
            for layer, format in fitted.items()
        }

    def canonical_name(self, name: str) -> str:
        """A tensor's name in a form that is the same in the files and in the model.

        Files may lack the base model's prefix, or have old names for a norm's weights.
        """
        return name.removeprefix(self._prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def other_tensors(self, quantised: Collection[Layer]) -> Iterator[tuple[str, Tensor, torch.dtype]]:
        """Yield each tensor that is not quantised, with its name and the type to store it in.

        What would overflow saturates, since the survey has dealt with what was to be refused or kept.
        """
        for name, tensor, dtype in self.layout.other_tensors(quantised):
            format = self._asked_for(name)
            if isinstance(format, Format) and tensor.is_floating_point():
                if format.largest < FORMATS["bf16"].largest:
                    tensor = tensor.clamp(-format.largest, format.largest).where(tensor.isfinite(), tensor)
                dtype = getattr(torch, format.dtype.name)
            yield name, tensor, dtype

    def _asked_for(self, name: str) -> Target | None:
        return self._asked_by_name.get(self.canonical_name(name))

    def _fit_group(self, layout: CheckpointLayout, name: str, group: list[Layer]) -> dict[Layer, ScaledFormat]:
        """Return the format of each layer of a group that can be loaded quantised, and record what was asked."""
        asked = {
            layer: {self._asked_for(f"{matrix.module}.weight") for matrix in layout.stored_matrices[layer]}
            for layer in group
        }
        if len(set().union(*asked.values())) > 1 and name not in (ALL_LAYERS_GROUP, EXPERTS):
            self.mixed_groups.append(name)

        fitted: dict[Layer, ScaledFormat] = {}
        for layers in _sharing_a_format(name, group, asked):
            format, *other_formats = set().union(*(asked[layer] for layer in layers))
            if other_formats or not isinstance(format, ScaledFormat):
                continue
            loadable_format = loadable_format_for(layers, format)
            if loadable_format:
                fitted |= dict.fromkeys(layers, loadable_format)
                self.asked |= dict.fromkeys(layers, format)
        return fitted

    def _is_asked_quantised(self, layout: CheckpointLayout, layer: Layer) -> bool:
        names = [layer.name, *(matrix.module for matrix in layout.stored_matrices.get(layer, ()))]
        formats = (self._asked_for(f"{name}.weight") or self._asked_for(name) for name in names)
        return any(isinstance(format, ScaledFormat) for format in formats)

    def _check_most_is_loadable(self, layout: CheckpointLayout, fitted: Mapping[Layer, ScaledFormat]) -> None:
        unloadable = [
            layer
            for layer in layout.layers
            if layer.part.is_usually_quantised and layer not in fitted and self._is_asked_quantised(layout, layer)
        ]
        if sum(layer.size for layer in unloadable) < sum(layer.size for layer in fitted):
            return
        loadable_in_another_format = [layer for layer in unloadable if layer in layout.stored_matrices]
        if any(layer.part is LayerKind.EXPERTS for layer in loadable_in_another_format):
            raise NotLoadableError(EXPERT_FORMATS_NOTE)
        if layout.unpacks_as_it_loads and loadable_in_another_format:
            raise NotLoadableError(ONE_FORMAT_NOTE)
        classes = sorted({layer.module_class for layer in unloadable})
        examples = f", such as its {listed(classes)}" if classes else ""
        raise NotLoadableError(f"transformers cannot load most of these layers quantised{examples}.")

    def _dtype_of_other_tensors(self, layout: CheckpointLayout) -> Format:
        """The one format that was asked for all that is not quantised, or else the source's."""
        unscaled = {format for format in self._asked_by_name.values() if not isinstance(format, ScaledFormat)}
        if len(unscaled) == 1:
            (format,) = unscaled
            if isinstance(format, Format) and format.name in (FP32.name, *MODEL_FORMATS):
                return format
        return layout.dtype


def _sharing_a_format(name: str, group: list[Layer], asked: Mapping[Layer, set[Target | None]]) -> list[list[Layer]]:
    """Split a group into the sets of layers that transformers itself needs in one format."""
    if name == ALL_LAYERS_GROUP:
        quantised = [layer for layer in group if any(isinstance(format, ScaledFormat) for format in asked[layer])]
        return [quantised] if quantised else []
    if name == EXPERTS:
        return [group]
    return [[layer] for layer in group]
