"""Recognises the ops that use a layer's weight, or attention's keys and values, however the model wrote them."""

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.lazy_tensors import offset_of, storage_of
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.engine import op_names

_PRODUCTS = op_names.CONVOLUTIONS | op_names.names("linear matmul mm bmm addmm baddbmm grouped_mm")
_MAY_BE_VIEWS = op_names.CASTS | op_names.names(
    "t T mT transpose permute movedim view view_as reshape flatten unflatten getitem select narrow split chunk unbind "
    "split_with_sizes expand expand_as unsqueeze squeeze detach data contiguous"
)


@dataclass(frozen=True)
class Factor:
    """One of a call's operands, in a product."""

    place: int  # among the operands
    axis: int  # that has its channels


@dataclass(frozen=True)
class WeightUse:
    name: str
    weight: Tensor  # all of it, of which the operand may be a view
    place: int
    inputs: Factor | None  # None unless the op is a plain product
    output_axis: int
    is_computed: bool = False  # anew for each call


class WeightUses:
    """Knows a weight by its memory. One that several modules share counts only in the module that is asked about."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        holders = defaultdict(list)
        for module_name, module in model.named_modules():
            for name, weight in module.named_parameters(module_name, recurse=False):
                if is_real(weight) and weight.numel():
                    holders[storage_of(weight)].append((module_name, name, weight))
        self._holders = {key: own for key, own in holders.items() if any(name in names for _, name, _ in own)}
        self._names = names
        self._computed = set(names) - {name for own in holders.values() for _, name, _ in own}

    def in_call(self, call: Call) -> list[WeightUse]:
        """Empty for an op that only takes a view of a weight."""
        if not self._names or call.in_place:
            return []
        found = []
        for place, operand in enumerate(call.operands):
            holders = self._holders.get(storage_of(operand), [])
            own = [each for each in holders if each[0] == call.key.site.module]
            if not own and all(name in self._names for _, name, _ in holders):
                own = holders
            if wanted := [(name, weight) for _, name, weight in own if name in self._names]:
                found.append(WeightUse(*wanted[0], place, *_other_factor(call, place)))
        if not found and (name := computed_weight(call)) in self._computed:
            return [WeightUse(name, call.operands[1], 1, *_other_factor(call, 1), is_computed=True)]
        return [] if found and _only_views(call, [use.place for use in found]) else found


def computed_weight(call: Call) -> str:
    """What to call the weight of a linear layer or a convolution, if it is no parameter. Empty for other ops."""
    is_layer = (call.op == "linear" or call.op in op_names.CONVOLUTIONS) and len(call.operands) > 1
    return f"{call.key.site.module}.weight".lstrip(".") if is_layer else ""


def _only_views(call: Call, places: list[int]) -> bool:
    if call.op not in _MAY_BE_VIEWS:
        return call.op.endswith("_like") or call.op.startswith("new_")
    takes_its_type = call.op in op_names.CASTS and len(call.operands) > 1 and places == [1]
    return takes_its_type or all(map(call.is_view, filter(is_real, tensors_in(call.run()))))


def _factors(call: Call) -> tuple[int, int] | None:
    first = int(call.op in ("addmm", "baddbmm"))
    return (first, first + 1) if call.op in _PRODUCTS and len(call.operands) > first + 1 else None


def _other_factor(call: Call, place: int) -> tuple[Factor | None, int]:
    """With the axis of the result that has the layer's outputs."""
    if not (factors := _factors(call)) or place not in factors:
        return None, -1
    if call.op in op_names.CONVOLUTIONS:
        axis = 1 - call.operands[1].dim()
        return Factor(0, axis) if place == 1 else None, axis
    if place == factors[1]:
        return Factor(factors[0], -1), -1
    axis = -min(call.operands[factors[1]].dim(), 2)
    return None if call.op == "linear" else Factor(factors[1], axis), axis


class CacheUses:
    """Attention is fused, or else two products in a module of such a name: with the keys, and then the values."""

    def __init__(self) -> None:
        self._products: Counter[tuple[str, int]] = Counter()

    def in_call(self, call: Call) -> dict[int, Factor]:
        """Under 0 the keys, and under 1 the values. It must be shown every call."""
        if call.op in op_names.ATTENTION:
            return {0: Factor(1, -1), 1: Factor(2, -1)}
        factors = _factors(call) if call.op in ("matmul", "bmm", "baddbmm") else None
        if not factors or "attention" not in call.module_class.lower() or call.operands[factors[1]].dim() < 3:
            return {}
        self._products[key := (call.key.site.module, call.key.call)] += 1
        return {0: Factor(factors[1], -2)} if self._products[key] % 2 else {1: Factor(factors[1], -1)}


def experts_of(call: Call, use: WeightUse, rows: int) -> Tensor:
    """For each row of a product's inputs, which of the weight's matrices it meets."""
    if call.op == "grouped_mm":
        ends = next(tensor for tensor in tensors_in((call.args, call.kwargs)) if not tensor.is_floating_point())
        return torch.bucketize(torch.arange(rows), ends.cpu(), right=True)
    offset = offset_of(call.operands[use.place]) - offset_of(use.weight)
    return torch.full((rows,), offset // use.weight.stride(0) if use.weight.dim() == 3 else 0)
