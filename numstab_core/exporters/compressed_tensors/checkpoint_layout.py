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
from numstab_core.backends.torch.layer_discovery import layers_of
from numstab_core.backends.torch.lazy_tensors import LazyTensor, in_memory
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.engine.precision import WeightLayout
from numstab_core.engine.quantised_layers import Layer, LayerKind, fused_groups
from numstab_core.engine.schemes import Scheme
from numstab_core.exporters.compressed_tensors.writable_formats import needs_bf16
from numstab_core.models.sources.loaded_model import StoredModel
from numstab_core.models.sources.stored_weights import as_stored
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled.scale_rules import is_integer
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, bytes_in, fitted_to_row

EXPERTS = "*.experts"  # transformers loads all of a model's stacked experts with one scheme
ALL = "all layers"
_HEADER_BYTES = 100  # for each tensor, beside its name


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix as the files have it. A stack of experts is stored as a linear layer for each projection of each."""

    module: str
    matrix: int
    rows: slice


@dataclass(frozen=True)
class CheckpointLayout:
    model: Any
    origin: StoredModel
    dtype: Format  # that the folder's model computes in
    schemes: tuple[Scheme, ...] = ()  # that its layers may get

    @cached_property
    def unpacks_as_it_loads(self) -> bool:
        """transformers otherwise unpacks weights at the model's first call. Then all layers need one format.

        `generate` runs an encoder before that call, and some classes read their layers' weights as they are built.
        """
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            return True
        return any(map(_is_packed, self.schemes)) and not _can_be_built_packed(self.model)

    @cached_property
    def layers(self) -> list[Layer]:
        return layers_of(self.model)

    @cached_property
    def tied(self) -> set[str]:
        """The names of each weight that several modules share."""
        return {name for pair in self.model.all_tied_weights_keys.items() for name in pair}

    @cached_property
    def pieces(self) -> dict[Layer, list[StoredMatrix]]:
        """Of each layer that can be loaded quantised."""
        own = (layer for layer in self.layers if layer.weight not in self.tied | self.origin.missing)
        return {layer: pieces for layer in own if (pieces := self._pieces(layer))}

    def _pieces(self, layer: Layer) -> list[StoredMatrix]:
        """Row numbers are put through transformers' own renaming and splitting, to see where they end up."""
        count, rows, _ = layer.matrices
        module = self.model.get_submodule(layer.weight.rpartition(".")[0])
        is_linear = isinstance(module, nn.Linear) and "NonDynamically" not in layer.module_class
        if not (is_linear or (layer.form is WeightLayout.STACKED_ROWS and hasattr(module, "is_transposed"))):
            return []
        numbers = torch.arange(count * rows, dtype=torch.float64).view(*layer.shape[:-1], 1)
        try:
            stored = as_stored(self.model, {layer.weight: numbers})
        except Exception:  # it needs the real shape, or other tensors too
            return []
        pieces = []
        for name, own in stored.items():
            matrix, first = divmod(int(own.flatten()[0]), rows)
            if not name.endswith(".weight") or not torch.equal(
                own, numbers.view(count, rows, 1)[matrix, first:][: len(own)]
            ):
                return []
            pieces.append(StoredMatrix(name.removesuffix(".weight"), matrix, slice(first, first + len(own))))
        return pieces if len(pieces) == 1 or not is_linear else []

    def groups(self, layers: Iterable[Layer]) -> dict[str, list[Layer]]:
        """Those that must share a format."""
        layers = list(layers)
        if self.unpacks_as_it_loads:
            return {ALL: layers} if layers else {}
        stacks = [layer for layer in layers if layer.part is LayerKind.EXPERTS]
        return fused_groups(layer for layer in layers if layer not in stacks) | ({EXPERTS: stacks} if stacks else {})

    def wide_share(self, quantised: Iterable[Layer]) -> float:
        """Of the weights of all linear layers, convolutions and experts."""
        whole = sum(layer.size for layer in self.layers if layer.part.is_usually_quantised)
        return max(1 - sum(layer.size for layer in quantised) / max(whole, 1), 0.0)

    def others(self, quantised: Iterable[Layer]) -> Iterator[tuple[str, Tensor, torch.dtype]]:
        """All other tensors, with the type that each is stored in."""
        skipped = {layer.weight for layer in quantised} | self.model.all_tied_weights_keys.keys() | self.origin.missing
        for name, tensor in self.model.state_dict().items():
            if name not in skipped:
                yield name, tensor, self.type_of(tensor)

    def type_of(self, tensor: Tensor) -> torch.dtype:
        """What the source kept wider than the rest stays so."""
        dtype = dtype_of(self.dtype)
        if not tensor.is_floating_point():
            return tensor.dtype
        if self.dtype != self.origin.dtype:
            return dtype
        if isinstance(tensor, LazyTensor):
            return torch.promote_types(tensor.source.dtype, dtype) if tensor.source.itemsize > 1 else dtype
        return dtype if torch.equal(tensor.to(dtype).to(tensor.dtype), tensor) else torch.float32

    def stored(self, tensors: Iterable[tuple[str, Tensor, torch.dtype]]) -> Iterator[tuple[str, Tensor]]:
        """Under the names that files have. Wide experts keep their stacks, which a quantised model's loader needs."""
        stacks, named = {layer.weight for layer in self.layers if layer.part is LayerKind.EXPERTS}, {}
        for name, tensor, dtype in tensors:
            if name in stacks:
                yield name, in_memory(tensor.to(dtype))
            else:
                named[name] = tensor.to(dtype)
        for name, tensor in as_stored(self.model, named).items():
            yield name, in_memory(tensor)

    def other_bytes(self, quantised: list[Layer]) -> int:
        """At most this is in the files beside those layers' elements and scales."""
        others = sum(tensor.numel() * dtype.itemsize + _entry(name) for name, tensor, dtype in self.others(quantised))
        return others + sum(5 * _entry(f"{p.module}.weight_packed") for layer in quantised for p in self.pieces[layer])


def _is_packed(scheme: Scheme) -> bool:
    """Whether a layer in it has no `weight` until it is unpacked."""
    kinds: list[Any] = [getattr(format, "element", format) for format in (scheme.weights, scheme.activations)]
    return scheme.weights.bits < 8 or (kinds[0].name == "int8" and kinds[0] != kinds[1])


def _can_be_built_packed(model: Any) -> bool:
    with transformers_silenced(), torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    for layer in layers_of(empty):
        module = empty.get_submodule(layer.weight.rpartition(".")[0])
        if layer.part is LayerKind.LINEAR and isinstance(module, nn.Linear):
            del module.weight
    try:
        for module in empty.modules():
            if type(module) is not nn.Linear:
                empty._init_weights(module)
    except Exception as error:  # any other comes of the meta device
        return not isinstance(error, AttributeError)
    return True


def _entry(name: str) -> int:
    return _HEADER_BYTES + len(name)


def format_for(group: list[Layer], format: Target) -> ScaledFormat | None:
    """What the group is written in if it is given this format. None if it could not be loaded in it."""
    columns = math.gcd(*(layer.matrices[2] for layer in group))
    found = fitted_to_row(format, columns)
    assert isinstance(found, ScaledFormat)
    if needs_bf16(found) and columns % int(found.span):
        return None
    if any(layer.part is LayerKind.EXPERTS for layer in group):
        loads = (
            not found.asymmetric and found.span != "tensor" if is_integer(found.element) else found.span == "channel"
        )
        return found if loads else None
    return found


def bytes_of(layer: Layer, format: ScaledFormat, scale_type: Format) -> int:
    """Integers are packed into words of 32 bits."""
    count, rows, columns = layer.matrices
    padding = -columns % (32 // format.bits) if is_integer(format.element) else 0
    return count * bytes_in(format, (rows, columns + padding), scale_type.bits // 8)
