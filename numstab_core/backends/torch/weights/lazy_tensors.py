"""Weights that stay where and as they are stored, and are converted and moved to the device only as ops use them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.private import COPY_OP, empty_wrapper, tree_map, written_arguments
from numstab_core.backends.torch.weights.fast_product import fast_product, multiplier_for
from numstab_core.backends.torch.weights.kept_weights import KeptWeights
from numstab_core.base.errors import NumstabError

FEWEST_LAZY_ELEMENTS = 1 << 16  # a smaller weight is cheaper to copy once
_PIECE = 1 << 19  # elements; in fp32 they stay in the cache, and the allocator reuses their memory
_FEWEST_ROWS = 256  # in a piece; fewer would starve the matmul
_MOST_ROWS_OF_A_SHORT_INPUT = 128  # with more, converting a weight anew is little beside the product

ATEN = torch.ops.aten
# The views that can be taken of the source. torch does not declare the "unsafe" ones to be views, but they are.
_VIEWS = {
    ATEN.alias.default, ATEN.detach.default, ATEN.view.default, ATEN.expand.default, ATEN.t.default,
    ATEN.transpose.int, ATEN.permute.default, ATEN.select.int, ATEN.slice.Tensor, ATEN.unsqueeze.default,
    ATEN.squeeze.dim, ATEN.split.Tensor, ATEN.split_with_sizes.default, ATEN.unbind.int,
    ATEN.squeeze.default, ATEN.squeeze.dims, ATEN.diagonal.default, ATEN.unfold.default, ATEN.unsafe_split.Tensor,
    ATEN.unsafe_split_with_sizes.default,
}  # fmt: skip

PendingConversion = torch.dtype | Callable[[Tensor], Tensor]  # a cast, or a product with a positive number
Converted = TypeVar("Converted")


@dataclass(frozen=True)
class Placement:
    """Where a model's lazy weights are used, and what is kept of them there between uses, if anything."""

    device: torch.device = CPU
    kept: KeptWeights | None = None

    def start_run(self) -> None:
        if self.kept:
            self.kept.start_run()


ON_THE_CPU = Placement()


class LazyTensor(Tensor):
    """A weight that holds no values: they are those of `source`, after `steps`. To a model it is an ordinary one.

    `source` may be mapped from a file or belong to the caller, and is never written to. Casts, moves and views give
    another LazyTensor, so `model.to(dtype)` and a fix's code cost no memory, and autograd saves no widened copy.
    """

    source: Tensor
    steps: list[PendingConversion]  # views share the list
    placement: Placement

    @staticmethod
    def __new__(cls, source: Tensor, steps: list[PendingConversion], placement: Placement) -> "LazyTensor":
        tensor = empty_wrapper(cls, source, _dtype_after(source, steps), placement.device)
        tensor.source, tensor.steps, tensor.placement = source, steps, placement
        return tensor

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        new = value if isinstance(value, LazyTensor) else _read_only(value.detach())
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.source, self.steps, self.placement = new.source, new.steps, new.placement

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.source.dtype}, {self.steps})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = LazyTensor(self.source, list(self.steps), self.placement)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def converted(self, part: Tensor) -> Tensor:
        """Moves some of the source's values to the device, and applies the steps to them."""
        part = part.to(self.placement.device)
        for step in self.steps:
            part = part.to(step) if isinstance(step, torch.dtype) else step(part)
        return part

    def made_once(self, how: Hashable, make: Callable[[], Converted], dtype: torch.dtype | None = None) -> Converted:
        """The result of `make`, which is this weight in another form, and perhaps in another `dtype`.

        It may be kept, so it must not be written to.
        """
        kept, size = self.placement.kept, self.numel() * (dtype or self.dtype).itemsize
        return kept.converted(self.source, (*self.steps, how), size, make) if kept else make()

    def cast(self, dtype: torch.dtype, placement: Placement | None = None) -> "LazyTensor":
        steps = list(self.steps)
        if steps and isinstance(steps[-1], torch.dtype) and _holds(steps[-1], _dtype_after(self.source, steps[:-1])):
            steps.pop()  # widening changed no value
        if dtype != _dtype_after(self.source, steps):
            steps.append(dtype)
        return LazyTensor(self.source, steps, placement or self.placement)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(value, LazyTensor) for value in written_arguments(func, args, kwargs)):
            raise NumstabError(
                "The model modifies its own weights in place during this run, which numstab cannot follow."
            )
        result = _without_a_copy(func, args, kwargs)
        if result is not None:
            return result
        if func.is_view:  # of a copy, in which a write would be lost. A LazyTensor refuses one.
            args, kwargs = tree_map(partial(in_memory, copy=True), (args, kwargs))
            return tree_map(lambda view: _read_only(view.resolve_conj().resolve_neg()), func(*args, **kwargs))
        args, kwargs = tree_map(_for_reading, (args, kwargs))
        return func(*args, **kwargs)


def lazy_tensor(weight: Tensor, dtype: torch.dtype, placement: Placement = ON_THE_CPU) -> Tensor:
    """The weight in `dtype` on the device. A small one, or one that is no plain array, is copied."""
    if not weight.is_floating_point():
        return weight.to(placement.device, copy=True)
    if isinstance(weight, LazyTensor):
        return weight.cast(dtype, placement)
    is_plain = type(weight) is Tensor and weight.layout == torch.strided and _is_dense(weight)
    if is_plain and weight.numel() >= FEWEST_LAZY_ELEMENTS:
        return LazyTensor(weight, [], placement).cast(dtype)
    return weight.to(placement.device, dtype, copy=True)


def in_memory(value: Any, copy: bool = False) -> Any:
    """A LazyTensor's values as a plain tensor, which without `copy` may be its source. All else is left as it is."""
    if not isinstance(value, LazyTensor):
        return value
    return value.converted(value.source.clone() if copy and not value.steps else value.source)


def _read_only(values: Tensor) -> LazyTensor:
    return LazyTensor(values, [], Placement(values.device))


def _for_reading(value: Any) -> Any:
    is_converted = isinstance(value, LazyTensor) and (value.steps or value.device != value.source.device)
    return value.made_once("whole", partial(in_memory, value)) if is_converted else in_memory(value)


def extremes(tensor: Tensor) -> Tensor:
    """The tensor's lowest and highest value. No step changes the order of values, so only those two are converted."""
    if isinstance(tensor, LazyTensor):
        return tensor.converted(extremes(tensor.source))
    return torch.stack(tensor.detach().aminmax())


def storage_of(tensor: Tensor) -> int:
    """An id of the tensor's memory, which is the same for all its views."""
    return id(tensor.steps) if isinstance(tensor, LazyTensor) else tensor.untyped_storage().data_ptr()


def offset_of(tensor: Tensor) -> int:
    """Where the tensor starts in its memory, in elements."""
    return int((tensor.source if isinstance(tensor, LazyTensor) else tensor).storage_offset())


def _dtype_after(source: Tensor, steps: Sequence[PendingConversion]) -> torch.dtype:
    return next((step for step in reversed(steps) if isinstance(step, torch.dtype)), source.dtype)


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is also one of `wide`."""
    return wide.itemsize >= 4 and wide.itemsize >= narrow.itemsize


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or (tensor.dim() > 1 and tensor.mT.is_contiguous())


def _without_a_copy(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an op without converting a whole weight, and gives its result. None if the op cannot be run so."""
    if func in (ATEN.mm.default, ATEN.addmm.default) and not kwargs:
        bias = in_memory(args[0]) if len(args) == 3 else None
        return _product(bias, in_memory(args[-2]), args[-1])
    if func in (ATEN.cat.default, ATEN.stack.default):  # as transformers joins a layer's experts
        parts = args[0]
        if not _convert_alike(parts):
            return None
        joined = func([part.source for part in parts], *args[1:], **kwargs)
        return LazyTensor(joined, list(parts[0].steps), parts[0].placement)
    weight = args[0]
    if not isinstance(weight, LazyTensor):
        return None
    if func in _VIEWS:
        views = func(weight.source, *args[1:], **kwargs)
        return tree_map(lambda view: LazyTensor(view, weight.steps, weight.placement), views)
    if func is ATEN.embedding.default:
        return weight.converted(func(weight.source, args[1].to(weight.source.device), *args[2:], **kwargs))
    if not (weight.is_floating_point() and _is_dense(weight.source)):
        return None
    if func is COPY_OP:
        dtype, device = kwargs.get("dtype", weight.dtype), kwargs.get("device", weight.device)
        placement = weight.placement if device == weight.device else Placement(device)
        return weight.cast(dtype, placement) if dtype.is_floating_point and "memory_format" not in kwargs else None
    if func in (ATEN.mul.Tensor, ATEN.div.Tensor) and isinstance(args[1], int | float) and args[1] > 0:
        return LazyTensor(weight.source, [*weight.steps, lambda part: func(part, args[1])], weight.placement)
    return None


def _convert_alike(tensors: Sequence[Any]) -> bool:
    """Whether all are LazyTensors with the same stored type and the same steps."""
    if not all(isinstance(tensor, LazyTensor) for tensor in tensors):
        return False
    first = tensors[0]
    return all(tensor.source.dtype == first.source.dtype and tensor.steps == first.steps for tensor in tensors)


def _product(bias: Tensor | None, x: Tensor, matrix: Tensor) -> Tensor | None:
    """`x @ matrix + bias` on a CPU. None if it is left to torch's own kernel, as it is in 16 bits and on a GPU."""
    has_one_type = x.dtype == matrix.dtype and (bias is None or bias.dtype == x.dtype)
    if not (isinstance(matrix, LazyTensor) and matrix.is_cpu and has_one_type and x.itemsize >= 4):
        return None
    if len(x) and not matrix.steps and _is_dense(matrix.source):
        result = multiplier_for(matrix.source, may_copy=False)(x)
    elif _is_worth_keeping(x, matrix):
        result = matrix.made_once("as a factor", lambda: multiplier_for(in_memory(matrix)))(x)
    else:
        return _product_in_pieces(bias, x, matrix)
    return result if bias is None else result.add_(bias)


def products_of_parts(x: Tensor, matrix: Tensor, count: int) -> list[Tensor]:
    """The fp32 products that add up to `x @ matrix`, with its sum cut into `count` parts. They have no gradient."""
    columns = x.float().chunk(count, 1)
    if not (isinstance(matrix, LazyTensor) and _is_worth_keeping(x, matrix)):
        multiply = torch.mm if isinstance(matrix, LazyTensor) else fast_product
        return list(map(multiply, columns, matrix.float().chunk(count)))
    by_part = matrix.made_once(("as factors", count), partial(_multipliers_of_parts, matrix, count), torch.float32)
    return [multiply(part) for multiply, part in zip(by_part, columns, strict=True)]


def _multipliers_of_parts(matrix: LazyTensor, count: int) -> list[Callable[[Tensor], Tensor]]:
    return [multiplier_for(rows) for rows in in_memory(matrix).float().chunk(count)]


def _is_worth_keeping(x: Tensor, matrix: LazyTensor) -> bool:
    return matrix.placement.kept is not None and 0 < len(x) <= _MOST_ROWS_OF_A_SHORT_INPUT


def _product_in_pieces(bias: Tensor | None, x: Tensor, matrix: LazyTensor) -> Tensor:
    """`x @ matrix + bias`, with the matrix converted a piece at a time."""
    result = x.new_empty(len(x), matrix.shape[1])
    if matrix.stride(0) == 1:  # its columns lie together
        for columns, piece in _pieces(matrix, matrix.source.T):
            result[:, columns] = fast_product(x, piece.T)
        return result if bias is None else result.add_(bias)
    if bias is None:
        result.zero_()
    else:
        result.copy_(bias)
    for rows, piece in _pieces(matrix, matrix.source):
        result += fast_product(x[:, rows], piece)
    return result


def _pieces(matrix: LazyTensor, rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Converts the rows of the matrix's source a few at a time. Gives each piece with the rows that it covers."""
    count = max(_PIECE // max(rows.shape[1], 1), _FEWEST_ROWS)
    for start in range(0, len(rows), count):
        part = rows[start : start + count]
        yield slice(start, start + count), matrix.converted(part)
