"""What CUDA's kernels round and a CPU's do not. It is read from torch's source; `make test-gpu` holds it to a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.engine import op_names

_FEWEST_FOR_A_PRODUCT = 26  # points, from which cdist multiplies matrices unless it is told otherwise


def _argument(call: Call, place: int, name: str, default: Any = None) -> Any:
    return call.args[place] if place < len(call.args) else call.kwargs.get(name, default)


def _cumsum(call: Call, result: Tensor) -> Any:
    """In sequence along any axis but the last, and as a tree along that."""
    x, axis = _argument(call, 0, "input").to(result.dtype), _argument(call, 1, "dim", call.kwargs.get("axis"))
    if not x.dim() or x.shape[axis] < 2:
        return result
    sums, step = x.movedim(axis, 0).clone(), 1
    if axis % x.dim() < x.dim() - 1 and x.numel() > x.shape[axis]:
        for place in range(1, len(sums)):
            sums[place] += sums[place - 1]
        return sums.movedim(0, axis)
    places = torch.arange(len(sums))
    while step < len(sums):
        upper = places[places & step > 0]
        sums[upper] += sums[upper // step * step - 1]
        step *= 2
    return sums.movedim(0, axis)


def _added_in_turn(call: Call, result: Tensor) -> Any:
    """Atomic additions round after each term, as index_put does on a CPU."""
    if call.op == "scatter_reduce" and (
        _argument(call, 4, "reduce") != "sum" or not call.kwargs.get("include_self", 1)
    ):
        return result
    start, axis, index = (_argument(call, *each) for each in enumerate(("input", "dim", "index")))
    terms = _argument(call, 3, "source" if call.op == "index_add" else "src")
    if not start.dim() or not index.numel():
        return result
    if call.op == "index_add":
        terms = (terms * call.kwargs.get("alpha", 1)).movedim(axis, 0)
        return start.movedim(axis, 0).index_put((index.long().reshape(-1),), terms, accumulate=True).movedim(0, axis)
    places = list(torch.meshgrid(*map(torch.arange, index.shape), indexing="ij"))
    chosen, places[axis] = terms[tuple(places)], index
    return start.index_put(tuple(places), chosen, accumulate=True)


_KERNELS: dict[str, Callable[[Call, Tensor], Tensor]] = {
    "cumsum": _cumsum,
    **dict.fromkeys(["index_add", "scatter_add", "scatter_reduce"], _added_in_turn),
}
ACCUMULATING = frozenset(_KERNELS)


def accumulated(call: Call) -> Any:
    """Runs one of those ops. In 16 bits, its values are then replaced, which leaves its gradient as it is."""
    before = call.detached()
    result = call.run()
    if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16) and not result.is_meta:
        with torch.no_grad():
            result.data.copy_(_KERNELS[call.op](before, result))
    return result


def keeps_its_scalar_wide(call: Call) -> bool:
    """CUDA adds a Python number in fp32, where a CPU rounds it first."""
    return call.op in ("add", "sub", "rsub") and any(type(value) in (int, float) for value in call.args)


def uses_tf32(call: Call) -> bool:
    """Under torch's switches as they now stand, which a model may turn off for a region."""
    backends: Any = torch.backends
    if not call.operands or any(operand.dtype != torch.float32 for operand in call.operands):
        return False
    if call.op in op_names.CONVOLUTIONS | op_names.RECURRENT:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    is_product = call.op in op_names.MATMUL_LIKE - {"dot", "mv", "addmv"} or _is_distance_by_product(call)
    return is_product and backends.cuda.matmul.fp32_precision == "tf32"


def _is_distance_by_product(call: Call) -> bool:
    if call.op != "cdist" or _argument(call, 2, "p", 2) != 2:
        return False
    mode = _argument(call, 3, "compute_mode")
    return bool(mode == 1 or (not mode and max(x.shape[-2] for x in call.operands) >= _FEWEST_FOR_A_PRODUCT))


def _to_tf32(tensor: Tensor) -> Tensor:
    """To nearest, with the gradient of the identity."""
    exact = tensor.detach().clone()
    rounded = ((exact.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
    return tensor + torch.where(rounded.isfinite(), rounded - exact, 0)


def in_tf32(call: Call) -> Any:
    """The factors are rounded. Biases, masks and sums stay in fp32."""
    if call.op == "cdist":
        x, y = call.operands
        x_squared, y_squared = (each.square().sum(-1, keepdim=True) for each in (x, y))
        left = torch.cat([-2 * x, x_squared, torch.ones_like(x_squared)], -1)
        right = torch.cat([y, torch.ones_like(y_squared), y_squared], -1)
        return (_to_tf32(left) @ _to_tf32(right).mT).clamp_min(0).sqrt()
    added = (
        call.operands[:1]
        if call.op in ("addmm", "addbmm", "baddbmm")
        else call.operands[3:] * (call.op in op_names.ATTENTION)
    )
    return call.mapped(lambda x: x if x.dim() < 2 or any(x is each for each in added) else _to_tf32(x)).run()
