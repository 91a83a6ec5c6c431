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
WHOLE_DTYPES = {
    name: np.dtype(name)
    for name in "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 float8_e8m0fnu".split()
}


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported it already
    return torch is not None and isinstance(value, torch.Tensor)


def torch_type_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(value: Any) -> NDArray[Any]:
    """The value as a NumPy array of the same type, sharing its memory where it can."""
    try:
        if not is_torch_tensor(value):
            return np.asarray(value)
        tensor = value.detach().resolve_neg().cpu()
        dtype = (DTYPES | WHOLE_DTYPES).get(torch_type_name(tensor))
        if dtype is None or dtype.kind == "c":
            return np.asarray(tensor.numpy())
        # torch cannot export bf16 or fp8, but it can export their bits.
        integers = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
        return np.asarray(tensor.view(integers).numpy()).view(dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NumstabError(f"This {type(value).__name__} cannot be read as an array: {error}") from error


def as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """Rows and columns to view a tensor by. A convolution's small kernel axes join its columns."""
    if len(shape) < 2:
        return 1, math.prod(shape)
    split = 1 if len(shape) > 2 and shape[-1] <= 16 and shape[0] > 1 else len(shape) - 1
    return math.prod(shape[:split]), math.prod(shape[split:])
