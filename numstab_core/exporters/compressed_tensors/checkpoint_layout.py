"""Which of a model's layers can be loaded quantised, under which names, and what all else is stored as."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, in_memory
from numstab_core.engine.precision import WeightLayout
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind, fused_groups
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.models.sources.hugging_face.originals import outside_language_model
from numstab_core.models.sources.hugging_face.stored_weights import as_stored
from numstab_core.models.sources.loaded_model import StoredModel
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, bytes_in, fitted_to_row

# The names of two groups of layers that must share a format. The other groups are named after their layers.
EXPERTS = "*.experts"  # transformers loads all of a model's stacked experts with one scheme
ALL_LAYERS_GROUP = "all layers"  # of a model that is unpacked as it is loaded

_SMALL_TOWERS = 0.5  # of the weights that are usually quantised
_HEADER_BYTES = 100  # at most, for each tensor in a safetensors header, beside its name
_MOST_TENSORS_PER_MATRIX = 5  # once it is packed: its values, its shape, and its scales and zero points
_WORD_BITS = 32  # integers are packed into words of this size


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix as the files have it. A stack of experts is stored as a linear layer for each projection of each."""

    module: str
    index: int  # of the matrix in the layer's stack, which is the expert's number
    rows: slice  # of that matrix, which may hold several projections


@dataclass(frozen=True)
class CheckpointLayout:
    """Says how a Hugging Face model is laid out in a quantised folder, and what transformers can load from one.

    `quantize` and `convert` ask it which layers may get which formats, and the writer asks it for names and types.
    """

    model: Any
    origin: StoredModel
    dtype: Format  # that the folder's model computes in
    schemes: tuple[Scheme, ...] = ()  # that its layers may get

    @cached_property
    def unpacks_as_it_loads(self) -> bool:
        """Whether transformers must unpack the weights while it loads them, for which all layers need one format.

        It otherwise unpacks them at the model's first call. But `generate` runs an encoder before that call, and some
        classes read their layers' weights as they are built. If only a small tower does, that stays unpacked instead.
        """
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            return True
        if not (any(map(_is_packed, self.schemes)) and self._read_as_built):
            return False
        towers = outside_language_model(self.model)
        is_small = self.unquantised_share(layer for layer in self.layers if layer.weight not in towers) < _SMALL_TOWERS
        return not (is_small and self._read_as_built <= towers)

    @cached_property
    def _read_as_built(self) -> set[str]:
        usual = {layer.weight for layer in self.layers if layer.part.is_usually_quantised}
        return _weights_read_as_built(self.model) & usual

    def cannot_pack(self, group: Iterable[Layer], scheme: Scheme) -> bool:
        """Whether transformers would fail to build the model, since this scheme takes a weight away that it reads."""
        is_left_packed = _is_packed(scheme) and not self.unpacks_as_it_loads
        return is_left_packed and any(layer.weight in self._read_as_built for layer in group)

    def loadable_format(self, group: list[Layer], scheme: Scheme) -> ScaledFormat | None:
        """The weights' format with its blocks fitted to the group's rows, or None if the group could not load in it."""
        columns = math.gcd(*(layer.matrices[2] for layer in group))
        fitted = fitted_to_row(scheme.weights, columns)
        assert isinstance(fitted, ScaledFormat)
        if self.cannot_pack(group, scheme) or (needs_bf16(fitted) and columns % int(fitted.span)):
            return None
        if any(layer.part is LayerKind.EXPERTS for layer in group) and not _experts_load_in(fitted):
            return None
        return fitted

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.model)

    @cached_property
    def tied(self) -> set[str]:
        """The names of each weight that several modules share."""
        return {name for pair in self.model.all_tied_weights_keys.items() for name in pair}

    @cached_property
    def stored_matrices(self) -> dict[Layer, list[StoredMatrix]]:
        """Each layer that can be loaded quantised, with the matrices that the files hold for it."""
        excluded = self.tied | self.origin.missing
        by_layer = {layer: self._stored_matrices_of(layer) for layer in self.layers if layer.weight not in excluded}
        return {layer: matrices for layer, matrices in by_layer.items() if matrices}

    def _stored_matrices_of(self, layer: Layer) -> list[StoredMatrix]:
        """The matrices that a layer is stored as, or none if it cannot be loaded quantised.

        A weight that holds its own row numbers is put through transformers' renaming and splitting, to see where each
        row ends up.
        """
        module = self.model.get_submodule(layer.weight.rpartition(".")[0])
        # The class that is left out is MultiheadAttention's projection, whose weight is read without a call.
        is_linear = isinstance(module, nn.Linear) and "NonDynamically" not in layer.module_class
        is_stack_of_experts = layer.form is WeightLayout.STACKED_ROWS and hasattr(module, "is_transposed")
        if not (is_linear or is_stack_of_experts):
            return []

        count, rows, _ = layer.matrices
        row_numbers = torch.arange(count * rows, dtype=torch.float64).view(*layer.shape[:-1], 1)
        try:
            stored = as_stored(self.model, {layer.weight: row_numbers})
        except Exception:  # transformers needs the real shape, or other tensors too. The layer is reported as left out.
            return []

        matrices = []
        for name, stored_numbers in stored.items():
            index, first_row = divmod(int(stored_numbers.flatten()[0]), rows)
            span = slice(first_row, first_row + len(stored_numbers))
            rows_stay_in_order = torch.equal(stored_numbers, row_numbers.view(count, rows, 1)[index, span])
            if not name.endswith(".weight") or not rows_stay_in_order:
                return []
            matrices.append(StoredMatrix(module=name.removesuffix(".weight"), index=index, rows=span))
        if is_linear and len(matrices) != 1:
            return []
        return matrices

    @cached_property
    def stored_module_names(self) -> dict[str, str]:
        """The name in the files of each module that some runtime holds as a linear layer, by its name in the model."""
        names = [name for name, module in self.model.named_modules() if _acts_as_linear(module)]
        stored = {
            layer.name: matrices[0].module
            for layer, matrices in self.stored_matrices.items()
            if layer.part is not LayerKind.EXPERTS
        }
        return {name: stored.get(name) or self._stored_name_of(name) for name in names}

    def _stored_name_of(self, module: str) -> str:
        """A module's name in the files, or its own if they do not hold its weight as one tensor."""
        try:
            (weight,) = as_stored(self.model, {f"{module}.weight": torch.empty(1, 1)})
        except Exception:  # transformers splits the weight, or joins it with others
            return module
        return weight.removesuffix(".weight")

    def groups(self, layers: Iterable[Layer]) -> dict[str, list[Layer]]:
        """Split the layers into named groups, each of which must have one format."""
        layers = list(layers)
        if self.unpacks_as_it_loads:
            return {ALL_LAYERS_GROUP: layers} if layers else {}
        groups = fused_groups(layer for layer in layers if layer.part is not LayerKind.EXPERTS)
        experts = [layer for layer in layers if layer.part is LayerKind.EXPERTS]
        if experts:
            groups[EXPERTS] = experts
        return groups

    def unquantised_share(self, quantised: Iterable[Layer]) -> float:
        """The share of the weights of all linear layers, convolutions and experts that is not in these layers."""
        total = sum(layer.size for layer in self.layers if layer.part.is_usually_quantised)
        return max(1 - sum(layer.size for layer in quantised) / max(total, 1), 0.0)

    def unquantised_experts(self, quantised: Iterable[Layer]) -> list[str]:
        """The names that the original's files have for the experts' matrices that are not in these layers."""
        stacks = {layer for layer in self.stored_matrices if layer.part is LayerKind.EXPERTS} - set(quantised)
        return [matrix.module for layer in stacks for matrix in self.stored_matrices[layer]]

    def other_tensors(self, quantised: Iterable[Layer]) -> Iterator[tuple[str, Tensor, torch.dtype]]:
        """Yield each tensor that is stored beside these layers' weights, with its name and the type to store it in."""
        skipped = {layer.weight for layer in quantised} | self.model.all_tied_weights_keys.keys() | self.origin.missing
        for name, tensor in self.model.state_dict().items():
            if name not in skipped:
                yield name, tensor, self.type_of(tensor)

    def type_of(self, tensor: Tensor) -> torch.dtype:
        """The type to store an unquantised tensor in. What the source kept wider than the rest stays so."""
        dtype = dtype_of(self.dtype)
        if not tensor.is_floating_point():
            return tensor.dtype
        if self.dtype != self.origin.dtype:
            return dtype
        if isinstance(tensor, LazyTensor):
            return torch.promote_types(tensor.source.dtype, dtype) if tensor.source.itemsize > 1 else dtype
        fits_exactly = torch.equal(tensor.to(dtype).to(tensor.dtype), tensor)
        return dtype if fits_exactly else torch.float32

    def under_stored_names(self, tensors: Iterable[tuple[str, Tensor, torch.dtype]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors in their types, under the names that files have.

        Unquantised experts keep their stacks, which a quantised model's loader needs.
        """
        stacks = {layer.weight for layer in self.layers if layer.part is LayerKind.EXPERTS}
        to_rename = {}
        for name, tensor, dtype in tensors:
            if name in stacks:
                yield name, in_memory(tensor.to(dtype))
            else:
                to_rename[name] = tensor.to(dtype)
        for name, tensor in as_stored(self.model, to_rename).items():
            yield name, in_memory(tensor)

    def other_bytes(self, quantised: list[Layer]) -> int:
        """An upper bound on the bytes that the files hold beside these layers' elements and scales."""
        total = 0
        for name, tensor, dtype in self.other_tensors(quantised):
            total += tensor.numel() * dtype.itemsize + _header_bytes(name)
        for layer in quantised:
            for matrix in self.stored_matrices[layer]:
                total += _MOST_TENSORS_PER_MATRIX * _header_bytes(f"{matrix.module}.weight_packed")
        return total


def _acts_as_linear(module: nn.Module) -> bool:
    """Whether the module multiplies by a matrix of its own, as a linear layer, a router or GPT-2's Conv1D does."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and not isinstance(module, nn.Embedding)


def _is_packed(scheme: Scheme) -> bool:
    """Whether a layer in this scheme lacks `weight` until it is unpacked. int8 is packed unless inputs are int8."""
    if scheme.weights.bits < 8:
        return True
    weights = _element_of(scheme.weights)
    inputs = _element_of(scheme.activations) if scheme.activations else None
    return weights.name == "int8" and weights != inputs


def _element_of(format: Target) -> Format:
    return format.element if isinstance(format, ScaledFormat) else format


def _weights_read_as_built(model: Any) -> set[str]:
    """The weights of linear layers that the model's class, or that of one of its parts, reads as it initialises itself.

    An empty copy is initialised without any of them, and gets back each that it misses.
    """
    with transformers_silenced(), torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    removed = {}
    for name, module in empty.named_modules():
        module._is_hf_initialized = False
        if isinstance(module, nn.Linear):
            removed[module] = f"{name}.weight", module.weight
            del module.weight
    read: set[str] = set()
    while True:
        try:
            empty.initialize_weights()  # which skips the modules that it has done
            return read
        except Exception as error:  # the class's own code, which need not work on the meta device
            if not (isinstance(error, AttributeError) and isinstance(error.obj, nn.Linear) and error.obj in removed):
                return read
            name, error.obj.weight = removed.pop(error.obj)
            read.add(name)


def _header_bytes(name: str) -> int:
    return _HEADER_BYTES + len(name)


def _experts_load_in(format: ScaledFormat) -> bool:
    if is_integer(format.element):
        return not format.asymmetric and format.span != "tensor"
    return format.span == "channel"


def packed_bytes(layer: Layer, format: ScaledFormat, scale_type: Format) -> int:
    """The bytes that a layer's elements and scales take in the files. Rows of integers are padded to whole words."""
    count, rows, columns = layer.matrices
    padding = -columns % (_WORD_BITS // format.bits) if is_integer(format.element) else 0
    return count * bytes_in(format, (rows, columns + padding), scale_type.bits // 8)
