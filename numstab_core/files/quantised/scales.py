"""Applies scales and zero points, each of which covers a block of a weight."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.quantised.lazy_array import (
    LazyArray,
    Shape,
    as_floats,
    elementwise,
    gathered,
    looked_up,
    repeat_over_blocks,
    unpacked,
)
from numstab_core.files.quantised.stored_weight import (
    POWERS_OF_TWO,
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    type_name,
)
from numstab_core.numerics.scaled.targets import parse_scaled

E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
MX_BLOCK, NV_BLOCK = 32, 16


def scale_of(weight: StoredWeight, key: str, types: tuple[str, ...] = WIDE_FLOATS + POWERS_OF_TWO) -> LazyArray:
    """Read a weight's scales as floats. An MX scale is stored as its exponent."""
    stored = weight.array(key, types)
    is_exponent = type_name(weight.parts[key]) in POWERS_OF_TWO
    return as_floats(elementwise(_as_e8m0, stored) if is_exponent else stored)


def _as_e8m0(exponents: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(exponents.view(ml_dtypes.float8_e8m0fnu))


def along_rows(shape: Shape, length: int) -> Shape:
    """The sides of blocks that run along the last axis."""
    return (*(1 for _ in shape[1:]), length)


def block_counts(shape: Shape, lengths: Shape) -> Shape:
    """How many blocks with sides of `lengths` a weight has along each axis."""
    return tuple(-(-size // length) for size, length in zip(shape, lengths, strict=True))


def per_block(grid: LazyArray, shape: Shape, lengths: Shape) -> LazyArray:
    """Repeat each block's scale or zero point over the block's elements.

    Writers differ in which axes of length 1 they keep.
    """
    wanted = block_counts(shape, lengths)
    if [size for size in grid.shape if size != 1] != [size for size in wanted if size != 1]:
        raise UnknownLayoutError(
            f"a weight of shape {list(shape)} in blocks of {list(lengths)} needs {list(wanted)} scales or zero points, "
            f"and has {list(grid.shape)}"
        )
    return repeat_over_blocks(grid.reshaped(wanted), shape, lengths)


def per_group(grid: LazyArray, groups: LazyArray) -> LazyArray:
    """Give each column the scale or zero point of the group that `groups` names. Groups may be out of order."""
    indices = groups.whole()
    if indices.min() < 0 or indices.max() >= grid.shape[-1]:
        raise UnknownLayoutError("g_idx names a group that has no scale")
    return gathered(grid, groups)


def scaled(codes: LazyArray, scales: LazyArray, zeros: LazyArray | None = None) -> LazyArray:
    """(codes - zeros) * scales, in fp32."""
    values = as_floats(codes)
    return elementwise(np.multiply, elementwise(np.subtract, values, zeros) if zeros else values, scales)


def minus_offset(codes: LazyArray, offset: int) -> LazyArray:
    """Subtract `offset` from the codes, in fp32."""
    return elementwise(partial(np.add, np.float32(-offset)), codes)


def signed(fields: LazyArray, bits: int) -> LazyArray:
    """Read fields of `bits` bits as two's complement."""
    half = 1 << bits - 1
    return looked_up(fields, np.r_[0:half, -half:0].astype(np.float32))


def fp4_values(packed: LazyArray) -> LazyArray:
    """Unpack fp4 values, which lie two to a byte along each row, low nibble first."""
    return looked_up(unpacked(packed, 8, 4, 2 * packed.shape[-1]), E2M1)


def in_named_format(values: LazyArray, name: str) -> DecodedWeight:
    return DecodedWeight(values, name, parse_scaled(name))


def in_blocks(values: LazyArray, element: str, lengths: Shape, assumption: str = "") -> DecodedWeight:
    """Describe values that were stored in blocks, named as numstab names its own formats, such as int4:group128."""
    cut = [length for length, size in zip(lengths, values.shape, strict=True) if 1 < length < size]
    is_whole = all(length >= size for length, size in zip(lengths, values.shape, strict=True))
    span = "tensor" if is_whole else "channel"
    if cut:
        span = f"group{cut[-1]}" if "int" in element else f"block{cut[-1]}"
    nearest = element if element.startswith("fp8") else f"int{min(max(_bits_in(element), 2), 8)}"
    try:
        like = parse_scaled(f"{nearest}:{span}")
    except NumstabError:  # a block of an unusual length
        like = parse_scaled(f"{nearest}:channel")
    return DecodedWeight(values, f"{element}:{span}", like, assumption)


def _bits_in(element: str) -> int:
    return int("".join(filter(str.isdigit, element)))
