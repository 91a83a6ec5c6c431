"""Turns what callers pass, NumPy or torch, into NumPy arrays. It never imports torch."""

import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import FORMATS, FP64

# NumPy and torch spell these types alike.
DTYPES = {format.dtype.name: format.dtype for format in (*FORMATS.values(), FP64)}
# Those that are never measured, but that a conversion carries over.
UNMEASURED_DTYPES = {
    name: np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 float8_e8m0fnu".split()
}

_WIDEST_KERNEL = 16  # of a convolution; a longer last axis is taken for features


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it already
    return torch is not None and isinstance(value, torch.Tensor)


def torch_type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_wrapper(tensor: Any) -> bool:
    """Whether a tensor's class answers torch's ops itself, as quantised, masked and distributed tensors do."""
    plain = sys.modules["torch"].Tensor
    return type(tensor) is not plain and type(tensor).__torch_dispatch__ is not plain.__torch_dispatch__


def unwrapped(tensor: Any) -> Any:
    """A plain tensor of the values that a wrapper stands for, found by asking it to compute them."""
    torch = sys.modules["torch"]
    tensor_class = type(tensor)
    if hasattr(tensor_class, "placements"):  # gathering a DTensor would hang unless every rank asked at once
        values = tensor.to_local().detach()
        if values.shape != tensor.shape or any(placement.is_partial() for placement in tensor.placements):
            raise NumstabError("This DTensor is split over ranks. Call .full_tensor() on every rank, and pass that.")
        return values
    try:
        with torch.no_grad():
            if tensor_class.dequantize is not torch.Tensor.dequantize:
                values = tensor.dequantize().to(tensor.dtype)
            else:
                values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                if values.is_floating_point():
                    values.fill_(math.nan)  # so that a class that ignores the copy cannot pass for healthy
                values.copy_(tensor)
    except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        raise NumstabError(f"This {tensor_class.__name__} does not give up its values. Pass a plain tensor.") from error
    if is_wrapper(values) or values.shape != tensor.shape:
        raise NumstabError(f"This {tensor_class.__name__} does not give up its values. Pass a plain tensor.")
    return values


def as_array(value: Any) -> NDArray[Any]:
    """The value as a NumPy array of the same type, sharing its memory where it can."""
    try:
        if not is_torch_tensor(value):
            return np.asarray(value)
        tensor = unwrapped(value) if is_wrapper(value) else value
        name = torch_type_name(tensor)
        dtype = DTYPES.get(name, UNMEASURED_DTYPES.get(name))
        if dtype is None or dtype.kind == "c" or name in ("float32", "float64"):
            return np.asarray(tensor.numpy(force=True))
        # torch cannot export bf16 or fp8, but it can export their bits.
        integers = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        return np.asarray(tensor.detach().resolve_neg().cpu().view(integers).numpy()).view(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NumstabError(f"This {type(value).__name__} cannot be read as an array: {error}") from error


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns to view a tensor by. A convolution's small kernel axes join its columns."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    is_convolution = len(shape) > 2 and shape[-1] <= _WIDEST_KERNEL and shape[0] > 1
    split = 1 if is_convolution else len(shape) - 1
    return math.prod(shape[:split]), math.prod(shape[split:])
