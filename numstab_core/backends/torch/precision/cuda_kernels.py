"""What CUDA's kernels round and a CPU's do not. It is read from torch's source; `make test-gpu` holds it to a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.engine.ops import op_names

_FEWEST_FOR_A_PRODUCT = 26  # points, from which cdist multiplies matrices unless it is told otherwise


def _argument(call: Call, position: int, name: str, default: Any = None) -> Any:
    """One of the call's arguments, whether it was given by position or by name."""
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)


def _cumsum(call: Call, result: Tensor) -> Any:
    """cumsum as CUDA rounds it: in sequence along any axis but the last, and as a tree along that."""
    x = _argument(call, 0, "input").to(result.dtype)
    axis = _argument(call, 1, "dim", call.kwargs.get("axis"))
    if not x.dim() or x.shape[axis] < 2:
        return result
    sums = x.movedim(axis, 0).clone()
    if axis % x.dim() < x.dim() - 1 and x.numel() > x.shape[axis]:
        for index in range(1, len(sums)):
            sums[index] += sums[index - 1]
        return sums.movedim(0, axis)
    indices = torch.arange(len(sums))
    step = 1
    while step < len(sums):
        upper = indices[indices & step > 0]
        sums[upper] += sums[upper // step * step - 1]
        step *= 2
    return sums.movedim(0, axis)


def _added_in_turn(call: Call, result: Tensor) -> Any:
    """A scattered sum as CUDA's atomic additions round it: after each term, as index_put does on a CPU."""
    if call.op == "scatter_reduce":
        is_plain_sum = _argument(call, 4, "reduce") == "sum" and call.kwargs.get("include_self", True)
        if not is_plain_sum:
            return result
    start = _argument(call, 0, "input")
    axis = _argument(call, 1, "dim")
    index = _argument(call, 2, "index")
    terms = _argument(call, 3, "source" if call.op == "index_add" else "src")
    if not start.dim() or not index.numel():
        return result
    if call.op == "index_add":
        terms = (terms * call.kwargs.get("alpha", 1)).movedim(axis, 0)
        return start.movedim(axis, 0).index_put((index.long().reshape(-1),), terms, accumulate=True).movedim(0, axis)
    sources = torch.meshgrid(*map(torch.arange, index.shape), indexing="ij")
    targets = list(sources)
    targets[axis] = index
    return start.index_put(tuple(targets), terms[sources], accumulate=True)


_KERNELS: dict[str, Callable[[Call, Tensor], Tensor]] = {
    "cumsum": _cumsum,
    "index_add": _added_in_turn,
    "scatter_add": _added_in_turn,
    "scatter_reduce": _added_in_turn,
}
ACCUMULATING = frozenset(_KERNELS)  # the ops whose CUDA kernels keep a running total in the op's own type


def accumulated(call: Call) -> Any:
    """Runs one of the ACCUMULATING ops. In 16 bits its values are replaced by CUDA's, and its gradient stays."""
    before = call.detached()
    result = call.run()
    if isinstance(result, Tensor) and result.dtype in (torch.float16, torch.bfloat16) and not result.is_meta:
        with torch.no_grad():
            result.data.copy_(_KERNELS[call.op](before, result))
    return result


def keeps_its_scalar_wide(call: Call) -> bool:
    """Whether the call adds a Python number, which CUDA does in fp32 where a CPU rounds the number first."""
    return call.op in ("add", "sub", "rsub") and any(type(value) in (int, float) for value in call.args)


def uses_tf32(call: Call) -> bool:
    """Whether CUDA would run the call in TF32, under torch's switches as they now stand. A model may change them."""
    backends: Any = torch.backends
    if not call.operands or any(operand.dtype != torch.float32 for operand in call.operands):
        return False
    if call.op in op_names.CONVOLUTIONS | op_names.RECURRENT:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    is_product = call.op in op_names.MATMUL_LIKE - {"dot", "mv", "addmv"} or _is_distance_by_product(call)
    return is_product and backends.cuda.matmul.fp32_precision == "tf32"


def _is_distance_by_product(call: Call) -> bool:
    """Whether the call is a cdist that torch computes as a product of matrices."""
    if call.op != "cdist" or _argument(call, 2, "p", 2) != 2:
        return False
    mode = _argument(call, 3, "compute_mode")
    return bool(mode == 1 or (not mode and max(x.shape[-2] for x in call.operands) >= _FEWEST_FOR_A_PRODUCT))


def _to_tf32(tensor: Tensor) -> Tensor:
    """Rounds to the nearest TF32 value, with the gradient of the identity."""
    exact = tensor.detach().clone()
    rounded = ((exact.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)  # drops 13 bits
    return tensor + torch.where(rounded.isfinite(), rounded - exact, 0)


def in_tf32(call: Call) -> Any:
    """Runs a product as CUDA does in TF32: the factors are rounded, and biases, masks and sums stay in fp32."""
    if call.op == "cdist":
        x, y = call.operands
        x_squared = x.square().sum(-1, keepdim=True)
        y_squared = y.square().sum(-1, keepdim=True)
        left = torch.cat([-2 * x, x_squared, torch.ones_like(x_squared)], -1)
        right = torch.cat([y, torch.ones_like(y_squared), y_squared], -1)
        return (_to_tf32(left) @ _to_tf32(right).mT).clamp_min(0).sqrt()
    terms: list[Tensor] = []
    if call.op in ("addmm", "addbmm", "baddbmm"):
        terms = call.operands[:1]
    elif call.op in op_names.ATTENTION:
        terms = call.operands[3:]

    def rounded_if_factor(operand: Tensor) -> Tensor:
        if operand.dim() < 2 or any(operand is term for term in terms):
            return operand
        return _to_tf32(operand)

    return call.mapped(rounded_if_factor).run()
