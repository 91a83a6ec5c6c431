"""A long matrix product as cuBLAS may compute it: in parts, whose sums it holds in 16 bits.

torch allows that by default. Whether cuBLAS splits a product, and where, depends on the GPU and the batch, so one
split stands for all. It is used only where a partial sum overflows or cancels, since elsewhere it costs under a bit.
"""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.weights.lazy_tensors import products_of_parts
from numstab_core.numerics.kernels.partial_sums import has_harmful_partial_sum

_PARTS = 4
_SHORTEST_SPLIT = 512  # terms in a sum. With fewer, a part is too little work for a block of threads.
_MOST_COLUMNS = 16_384  # 128 tiles of 128 columns fill a GPU without a split, even for a single row
_CANCELLING = 4  # a partial sum that is this many times its result takes two bits from it


@dataclass(frozen=True)
class SplitProduct:
    """A product of 16-bit factors, as the fp32 results of its parts."""

    parts: list[Tensor]
    bias: Tensor | None
    dtype: torch.dtype  # of the factors and the result
    rows: torch.Size  # the result's axes before its last, which the parts may have as one

    def rounded(self) -> tuple[Tensor, bool]:
        """The result, and whether its partial sums were rounded too. If not, it was rounded once."""
        first, second, *others = self.parts
        exact = self._with_bias(reduce(Tensor.add_, others, first + second))
        is_split = self._overflows_or_cancels(exact)
        result = self._rounded_in_turn() if is_split else exact
        return result.view(*self.rows, -1).to(self.dtype), is_split

    def _overflows_or_cancels(self, exact: Tensor) -> bool:
        """Whether, in some column, a partial sum does not fit the type or is far larger than the results that do."""
        results, *parts = (part.numpy(force=True).reshape(-1, exact.shape[-1]) for part in (exact, *self.parts))
        return has_harmful_partial_sum(tuple(parts), results, torch.finfo(self.dtype).max, _CANCELLING)

    def _rounded_in_turn(self) -> Tensor:
        """The sum if each part, and the total after each, is rounded to the type."""
        return self._with_bias(reduce(torch.add, (part.to(self.dtype) for part in self.parts)).float())

    def _with_bias(self, product: Tensor) -> Tensor:
        return product if self.bias is None else product.add_(self.bias)


def split_product(call: Call) -> SplitProduct | None:
    """Computes a call on 16-bit operands in parts. None if it is no product that cuBLAS may split."""
    operands = _factors_and_bias(call)
    if operands is None:
        return None
    left, right, bias = operands
    if not _may_be_split(left, right) or (call.op == "linear" and bias is not None and bias.dim() > 1):
        return None
    parts = _parts(left, right)
    rows = (parts[0] if right.dim() > 2 else left).shape[:-1]
    return SplitProduct(parts, None if bias is None else bias.float(), left.dtype, rows)


def _parts(left: Tensor, right: Tensor) -> list[Tensor]:
    if right.dim() > 2:
        return _parts_by_matmul(left, right)
    rows = left.reshape(-1, left.shape[-1])  # as one matrix product, so that a large weight is never expanded
    needs_gradient = torch.is_grad_enabled() and (left.requires_grad or right.requires_grad)
    return _parts_by_matmul(rows, right) if needs_gradient else products_of_parts(rows, right, _PARTS)


def _parts_by_matmul(left: Tensor, right: Tensor) -> list[Tensor]:
    return list(map(torch.matmul, left.float().chunk(_PARTS, -1), right.float().chunk(_PARTS, -2)))


def _factors_and_bias(call: Call) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The call as `left @ right + bias`, if it is a plain product that makes a new tensor."""
    if call.in_place or call.kwargs.keys() - {"bias"} or len(call.operands) < 2:
        return None
    first, second, *others = call.operands
    if call.op == "linear" and second.dim() == 2:
        return first, second.mT, others[0] if others else None
    if call.op in ("matmul", "mm", "bmm") and call.function is not Tensor.__rmatmul__ and len(call.args) == 2:
        return first, second, None
    if call.op in ("addmm", "baddbmm") and len(call.args) == 3:
        return second, others[0], first
    return None


def _may_be_split(left: Tensor, right: Tensor) -> bool:
    """Whether the shapes call for a split, and torch's switch for the type allows it. A model may turn that off."""
    if right.dim() < 2 or not left.dim() or not left.numel() or left.is_meta:
        return False
    terms, columns = right.shape[-2:]
    if left.shape[-1] != terms or terms < _SHORTEST_SPLIT or not right.numel() or columns > _MOST_COLUMNS:
        return False
    switches = torch.backends.cuda.matmul
    if left.dtype == torch.float16:
        return bool(switches.allow_fp16_reduced_precision_reduction)
    return bool(switches.allow_bf16_reduced_precision_reduction)
