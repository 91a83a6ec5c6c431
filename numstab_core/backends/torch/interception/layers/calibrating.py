"""A plain run that notes which weights a model multiplies by, and the ranges of what it multiplies them with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.interception.layers.products import CacheUses, WeightOperand, WeightUses
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import WeightLayout
from numstab_core.numerics.scaled.grid import Range


class Calibrator(Interceptor):
    """Watches a run without changing it, and collects what quantising the model needs to know of its layers."""

    def __init__(self) -> None:
        super().__init__()
        self.forms: dict[str, WeightLayout] = {}  # of the weights that went into a product
        self.computed: dict[str, Tensor] = {}  # weights that are made from parameters, without their values
        self.inputs: dict[str, Range] = {}  # by the weight's name
        self.caches: dict[tuple[str, int], Range] = {}  # by module, and KEYS or VALUES

    @contextmanager
    def watching(self, model: nn.Module, prefix: str = "") -> Iterator[None]:
        matrices = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.dim() > 1}
        owners = (name for name, module in model.named_modules() if any(True for _ in module.parameters()))
        maybe_computed = {f"{name}.weight".lstrip(".") for name in owners} - _vectors(model)
        self._weights = WeightUses(model, matrices | maybe_computed)
        self._caches = CacheUses()
        with super().watching(model, prefix):
            yield

    def handle(self, call: Call) -> Any:
        uses = self._weights.in_call(call)
        for use in uses:
            if use.inputs:
                self.inputs[use.name] = extended(self.inputs.get(use.name), call.operands[use.inputs.place])
            if call.op in op_names.MATMUL_LIKE - op_names.ATTENTION and _is_factor(call, use):
                self.forms.setdefault(use.name, _layout(call, use))
            if use.is_computed:
                self.computed[use.name] = torch.empty(use.weight.shape, device="meta")
        if not uses:
            for side, factor in self._caches.in_call(call).items():
                key = call.key.site.module, side
                self.caches[key] = extended(self.caches.get(key), call.operands[factor.place])
        return call.run()


def _vectors(model: nn.Module) -> set[str]:
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if weight.dim() < 2}


def extended(known: Range | None, values: Tensor) -> Range:
    """The known range, extended to hold 0 and these values."""
    low, high = known or (0.0, 0.0)
    if not values.numel():
        return low, high
    least, most = values.detach().nan_to_num(0, 0, 0).aminmax()
    return min(low, float(least)), max(high, float(most))


def _is_factor(call: Call, use: WeightOperand) -> bool:
    """Whether the op multiplies by the weight as by a matrix. It does not by a bias or a learned query."""
    if call.op in op_names.RECURRENT or call.op in ("einsum", "tensordot"):
        return use.weight.dim() in (2, 3)
    return use.inputs is not None and (call.op in op_names.CONVOLUTIONS or use.weight.dim() in (2, 3))


def _layout(call: Call, use: WeightOperand) -> WeightLayout:
    """How the weight is laid out, as shown by the axis along which the op sums."""
    if call.op in op_names.CONVOLUTIONS:
        return WeightLayout.COLUMNS if "transpose" in call.op else WeightLayout.ROWS
    is_right = use.inputs is not None and use.inputs.place < use.place and call.op != "linear"
    operand = call.operands[use.place]
    summed_axis = -2 if is_right and operand.dim() > 1 else -1
    sums_along_rows = operand.stride(summed_axis) == use.weight.stride(-1)
    if use.weight.dim() == 3:
        return WeightLayout.STACKED_ROWS if sums_along_rows else WeightLayout.STACKED_COLUMNS
    return WeightLayout.ROWS if sums_along_rows else WeightLayout.COLUMNS
