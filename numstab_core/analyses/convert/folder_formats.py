"""Turns the formats that were asked for a folder's stored tensors into formats that transformers can load."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from numstab_core.analyses.quantize.containers.writable_groups import EXPERT_FORMATS_NOTE, ONE_FORMAT_NOTE
from numstab_core.backends.torch.layers.calibration import fused_ranges
from numstab_core.base.phrases import listed
from numstab_core.engine.precision import LayerFormats
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer, LayerKind, formats_of
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.compressed_tensors.checkpoint_layout import (
    ALL_LAYERS_GROUP,
    EXPERTS,
    CheckpointLayout,
)
from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError
from numstab_core.exporters.compressed_tensors.vllm_limits import vllm_needs_unquantised, vllm_notes
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.files.writers.notes import note_sentences
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format
from numstab_core.numerics.scaled.targets import ScaledFormat, Target
from numstab_core.tensors.converting.chunk_cast import TensorCast


class FolderFormats:
    """What each layer and each other tensor of a converted model is written in. `convert_model` writes by it.

    The user asks for formats by the names in the files, but transformers loads layers, some of which must share a
    format. Making one reads no weight, and raises NotLoadableError if most of the weights that were to be quantised
    could not be loaded so.
    """

    def __init__(
        self,
        layout: CheckpointLayout,
        casts: Iterable[TensorCast],
        named: Collection[str],
        with_nan: Collection[str] = (),
    ) -> None:
        """`named` has the tensors that the user named in full, and `with_nan` those that hold a NaN."""
        self._prefix = f"{layout.model.base_model_prefix}."
        self._asked_by_name: dict[str, Target | None] = {}
        for cast in casts:  # a NaN would ruin the scale of the values around it
            is_ruined = cast.name in with_nan and isinstance(cast.format, ScaledFormat)
            self._asked_by_name[self.canonical_name(cast.name)] = None if is_ruined else cast.format

        self.left_for_vllm: list[str] = []  # the weights that only a pattern asked to quantise
        for layer in filter(vllm_needs_unquantised, layout.layers):
            name = self.canonical_name(layer.weight)
            if self._is_asked_quantised(layout, layer) and name not in map(self.canonical_name, named):
                self._asked_by_name[name] = None
                self.left_for_vllm.append(layer.weight)

        self.asked: dict[Layer, Target] = {}  # for each quantised layer, before its blocks were fitted to its rows
        self._mixed_groups: list[str] = []  # layers that vLLM fuses, and that were given different formats
        fitted: dict[Layer, ScaledFormat] = {}
        candidates = [layer for layer in layout.stored_matrices if layer.part.is_usually_quantised]
        for name, group in layout.groups(candidates).items():
            fitted |= self._fit_group(layout, name, group)
        self._check_most_is_loadable(layout, fitted)

        self.has_fp4 = any(map(needs_bf16, fitted.values()))
        dtype = FORMATS["bf16"] if self.has_fp4 else self._dtype_of_other_tensors(layout)
        self.layout = replace(layout, dtype=dtype)
        self._fitted = fitted

    @cached_property
    def quantised(self) -> dict[Layer, LayerFormats]:
        """Each quantised layer's formats. Those with one scale for a whole tensor need a pass over the weights."""
        calibration = Calibration(weights=fused_ranges(self.layout.model, list(self._fitted), self._fitted.values()))
        return {
            layer: formats_of(layer, Scheme(format.name, format), calibration, self.layout.dtype)
            for layer, format in self._fitted.items()
        }

    @property
    def vllm_notes(self) -> list[str]:
        """A sentence for each reason for which vLLM would refuse the folder, or run it in another way."""
        schemes = [(layer, Scheme(format.name, format)) for layer, format in self.asked.items()]
        return [
            *note_sentences({"vLLM needs one format for each of": self._mixed_groups}),
            *vllm_notes(schemes, self.layout.unquantised_experts(self.asked)),
        ]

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
            self._mixed_groups.append(name)

        fitted: dict[Layer, ScaledFormat] = {}
        for layers in _sharing_a_format(name, group, asked):
            format, *other_formats = set().union(*(asked[layer] for layer in layers))
            if other_formats or not isinstance(format, ScaledFormat):
                continue
            loadable_format = layout.loadable_format(layers, Scheme(format.name, format))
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
