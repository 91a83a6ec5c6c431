"""Recognises the ops that use a layer's weight, or attention's keys and values, however the model wrote them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import offset_of, storage_of
from numstab_core.engine import name_guesses
from numstab_core.engine.ops import op_names

_PRODUCTS = op_names.CONVOLUTIONS | op_names.names("linear matmul mm bmm addmm baddbmm grouped_mm")
_MAY_BE_VIEWS = op_names.CASTS | op_names.names(
    "t T mT transpose permute movedim view view_as reshape flatten unflatten getitem select narrow split chunk unbind "
    "split_with_sizes expand expand_as unsqueeze squeeze detach data contiguous"
)

KEYS, VALUES = 0, 1  # their positions in a pair of formats or ranges for a KV cache


@dataclass(frozen=True)
class Factor:
    """One of a call's operands, in a product."""

    place: int  # among the operands
    axis: int  # that has its channels


@dataclass(frozen=True)
class WeightOperand:
    """A layer's weight as one op uses it."""

    name: str
    weight: Tensor  # all of it, of which the operand may be a view
    place: int  # of the weight among the operands
    inputs: Factor | None  # None unless the op is a plain product
    output_axis: int  # of the result, that has the layer's outputs
    is_computed: bool = False  # it is no parameter, and is made anew for each call


class _Parameter(NamedTuple):
    module: str
    name: str
    weight: Tensor


class WeightUses:
    """Finds the uses of the weights with these names in each call.

    It knows a weight by its memory. One that several modules share counts only in the module that is asked about.
    """

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self._names = names
        self._computed = set(names)  # those that are no parameters
        by_storage = defaultdict(list)
        for module_name, module in model.named_modules():
            for name, weight in module.named_parameters(module_name, recurse=False):
                if is_real(weight) and weight.numel():
                    by_storage[storage_of(weight)].append(_Parameter(module_name, name, weight))
                    self._computed.discard(name)
        self._by_storage = {
            storage: sharers for storage, sharers in by_storage.items() if any(p.name in names for p in sharers)
        }

    def in_call(self, call: Call) -> list[WeightOperand]:
        """The call's uses of the weights. Taking a view of a weight is no use."""
        if not self._names or call.in_place:
            return []
        uses = []
        for position, operand in enumerate(call.operands):
            parameter = self._parameter_behind(operand, call.key.site.module)
            if parameter:
                uses.append(_use(call, parameter.name, parameter.weight, position))
        if uses:
            return [] if _only_views(call, [use.place for use in uses]) else uses
        name = computed_weight(call)
        return [_use(call, name, call.operands[1], 1, is_computed=True)] if name in self._computed else []

    def _parameter_behind(self, operand: Tensor, module: str) -> _Parameter | None:
        """The wanted parameter that an operand in this module is a view of, if any."""
        sharers = self._by_storage.get(storage_of(operand), [])
        candidates = [parameter for parameter in sharers if parameter.module == module]
        if not candidates and all(parameter.name in self._names for parameter in sharers):
            candidates = sharers
        return next((parameter for parameter in candidates if parameter.name in self._names), None)


def _use(call: Call, name: str, weight: Tensor, position: int, is_computed: bool = False) -> WeightOperand:
    inputs, output_axis = _other_factor(call, position)
    return WeightOperand(name, weight, place=position, inputs=inputs, output_axis=output_axis, is_computed=is_computed)


def computed_weight(call: Call) -> str:
    """What to call the weight of a linear layer or a convolution, if it is no parameter. Empty for other ops."""
    is_layer = (call.op == "linear" or call.op in op_names.CONVOLUTIONS) and len(call.operands) > 1
    return f"{call.key.site.module}.weight".lstrip(".") if is_layer else ""


def _only_views(call: Call, weight_positions: list[int]) -> bool:
    """Whether the op computes nothing from the weights at these positions: it takes a view, a shape or a type."""
    if call.op not in _MAY_BE_VIEWS:
        return call.op.endswith("_like") or call.op.startswith("new_")
    takes_its_type = call.op in op_names.CASTS and len(call.operands) > 1 and weight_positions == [1]
    return takes_its_type or all(map(call.is_view, filter(is_real, tensors_in(call.run()))))


def _factors(call: Call) -> tuple[int, int] | None:
    """The positions of the left and the right factor among the operands. None unless the op is a plain product."""
    left = 1 if call.op in ("addmm", "baddbmm") else 0
    return (left, left + 1) if call.op in _PRODUCTS and len(call.operands) > left + 1 else None


def _other_factor(call: Call, weight_position: int) -> tuple[Factor | None, int]:
    """What the weight is multiplied with, if anything, and the axis of the result that has the layer's outputs."""
    factors = _factors(call)
    if not factors or weight_position not in factors:
        return None, -1
    left, right = factors
    if call.op in op_names.CONVOLUTIONS:
        axis = 1 - call.operands[right].dim()
        return (Factor(left, axis) if weight_position == right else None), axis
    if weight_position == right:
        return Factor(left, -1), -1
    axis = -min(call.operands[right].dim(), 2)
    return (None if call.op == "linear" else Factor(right, axis)), axis


class CacheUses:
    """Finds attention's keys and values among the operands of each call. It must be shown every call.

    Attention is fused, or else two products in an attention module: the first with the keys, the next with the values.
    """

    def __init__(self) -> None:
        self._products: Counter[tuple[str, int]] = Counter()  # so far, in each call of a module

    def in_call(self, call: Call) -> dict[int, Factor]:
        """The operands that a KV cache would hold, under KEYS and VALUES."""
        if call.op in op_names.ATTENTION:
            return {KEYS: Factor(1, -1), VALUES: Factor(2, -1)}
        factors = _factors(call) if call.op in ("matmul", "bmm", "baddbmm") else None
        if not factors or not name_guesses.is_attention_class(call.module_class):
            return {}
        _, right = factors
        if call.operands[right].dim() < 3:
            return {}
        module_call = call.key.site.module, call.key.call
        self._products[module_call] += 1
        return {KEYS: Factor(right, -2)} if self._products[module_call] % 2 else {VALUES: Factor(right, -1)}


def experts_of(call: Call, use: WeightOperand, rows: int) -> Tensor:
    """For each row of a product's inputs, which of the weight's matrices it meets."""
    if call.op == "grouped_mm":
        ends = next(tensor for tensor in tensors_in((call.args, call.kwargs)) if not tensor.is_floating_point())
        return torch.bucketize(torch.arange(rows), ends.cpu(), right=True)
    offset = offset_of(call.operands[use.place]) - offset_of(use.weight)
    return torch.full((rows,), offset // use.weight.stride(0) if use.weight.dim() == 3 else 0)
