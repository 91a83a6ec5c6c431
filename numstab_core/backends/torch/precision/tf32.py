"""Products in TF32, which a CPU lacks. It is read from torch's source; `make test-gpu` holds it to a GPU."""

from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.engine.ops import op_names

_FEWEST_FOR_A_PRODUCT = 26  # points, from which cdist multiplies matrices unless it is told otherwise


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
    if call.op != "cdist" or call.argument(2, "p", 2) != 2:
        return False
    mode = call.argument(3, "compute_mode")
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
