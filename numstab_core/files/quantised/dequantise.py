"""Joins quantised weights with their scales, so that they read as the values they stand for. See docs/quantised.md."""

import math
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.files.storage.slices import Slices, read_in_slices
from numstab_core.files.tensor import Quantised, Read, Tensor, Verbatim
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled_formats import parse_scaled
from numstab_core.results.run import Skipped

SCALE_SUFFIX = "_scale"
_SCALE_SUFFIXES = ("_scale_inv", SCALE_SUFFIX)  # both multiply, whatever the first is called
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)  # of each byte, low nibble first
_MX_BLOCK = 32
_POWERS_OF_TWO = ("float8_e8m0fnu", "uint8")  # the types in which MX scales are stored
# transformers packs each expert's matrix as the transpose of the one that its other checkpoints hold.
_PACKED_TRANSPOSED = ("experts.gate_up_proj_blocks", "experts.down_proj_blocks")


def dequantised(entries: dict[str, Tensor | Skipped]) -> dict[str, Tensor | Skipped]:
    """The same entries, in which each weight and its scales have become one tensor."""
    joined: dict[str, Tensor] = {}
    scales = set()
    for name, entry in entries.items():
        if isinstance(entry, Tensor) and entry.format.bits == 8:
            scale = next((entries[name + end] for end in _SCALE_SUFFIXES if name + end in entries), None)
            if isinstance(scale, Tensor) or (isinstance(scale, Verbatim) and scale.dtype.name in _POWERS_OF_TWO):
                joined[name] = _scaled_fp8(entry, scale)
                scales.add(scale.name)
        elif isinstance(entry, Verbatim) and name.endswith((".blocks", "_blocks")) and entry.dtype == np.uint8:
            scale = entries.get(name.removesuffix("blocks") + "scales")
            if isinstance(scale, Verbatim) and _is_mxfp4(entry, scale) and name[: -len(".blocks")] not in entries:
                joined[name] = _packed_mxfp4(entry, scale)
                scales.add(scale.name)
    kept = (joined.get(name, entry) for name, entry in entries.items() if name not in scales)
    return {entry.name: entry for entry in kept}


def _block_length(size: int, blocks: int) -> int | None:
    """A power of two if one fits, since edge blocks may be partial; at most one does."""
    if not 0 < blocks <= size:
        return None
    power = 1 << (-(-size // blocks) - 1).bit_length()
    return power if -(-size // power) == blocks else size // blocks if size % blocks == 0 else None


def _scaled_fp8(weight: Tensor, scale: Tensor | Verbatim) -> Tensor:
    rank, count = len(weight.shape), math.prod(scale.shape)
    grid = (1,) * rank if count == 1 else scale.shape + (1,) * (rank - len(scale.shape))
    lengths = tuple(filter(None, map(_block_length, weight.shape, grid)))
    if not len(lengths) == len(grid) == rank:
        raise NumstabError(
            f"{scale.name} has shape {list(scale.shape)}, which does not cut {weight.name} of shape "
            f"{list(weight.shape)} into blocks, so its values cannot be known."
        )
    span = "tensor" if count == 1 else "channel" if grid[-1] == 1 else f"block{lengths[-1]}"
    try:
        like = parse_scaled(f"{weight.format.name}:{span}")
    except NumstabError:  # a block of an unusual length
        like = parse_scaled(f"{weight.format.name}:channel")
    nbytes = weight.nbytes + (scale.nbytes if isinstance(scale, Tensor) else count)
    read = partial(read_in_slices, weight.shape, partial(_read_fp8, weight, scale, grid, lengths))
    identity = weight.identity, getattr(scale, "identity", scale.name)
    quantised = Quantised(f"{weight.format.name}:{span}", like, nbytes)
    return Tensor(weight.name, weight.shape, FP32, read, identity, weight.role, quantised=quantised)


def _read_fp8(
    weight: Tensor, scale: Tensor | Verbatim, grid: tuple[int, ...], lengths: tuple[int, ...], slices: Slices
) -> NDArray[Any]:
    sizes = [axis.stop - axis.start for axis in slices]
    first = int(np.ravel_multi_index([axis.start for axis in slices], weight.shape)) if slices else 0
    table = np.arange(256, dtype=np.uint8).view(weight.format.dtype).astype(np.float32)
    values = table[weight.read(first, first + math.prod(sizes)).view(np.uint8)].reshape(sizes)
    blocks = [np.arange(axis.start, axis.stop) // length for axis, length in zip(slices, lengths, strict=True)]
    blocks = [index[:1] if index[0] == index[-1] else index for index in blocks]  # these broadcast
    factors = scale.read(0, math.prod(grid)).reshape(grid)
    factors = factors.view(ml_dtypes.float8_e8m0fnu) if isinstance(scale, Verbatim) else factors
    for axis, index in enumerate(blocks):
        factors = factors.take(index, axis)
    with np.errstate(all="ignore"):
        return np.asarray(values * factors.astype(np.float32, copy=False))


def _is_mxfp4(blocks: Verbatim, scales: Verbatim) -> bool:
    fits = blocks.shape == (*scales.shape, _MX_BLOCK // 2) and len(scales.shape) > 0 and 0 not in scales.shape
    return fits and scales.dtype.name in _POWERS_OF_TWO


def _packed_mxfp4(blocks: Verbatim, scales: Verbatim) -> Tensor:
    name, shape = blocks.name[: -len(".blocks")], (*scales.shape[:-1], scales.shape[-1] * _MX_BLOCK)
    like = parse_scaled("mxfp4")
    quantised = Quantised(like.name, like, math.prod(blocks.shape) + math.prod(scales.shape))
    read = partial(_read_mxfp4, blocks, scales)
    if len(shape) == 3 and blocks.name.endswith(_PACKED_TRANSPOSED):
        shape = shape[0], shape[2], shape[1]
        read = partial(read_in_slices, shape, partial(_read_transposed, read, shape))
    return Tensor(name, shape, FP32, read, name, quantised=quantised)


def _read_transposed(read: Read, shape: tuple[int, ...], slices: Slices) -> NDArray[Any]:
    size = shape[1] * shape[2]
    return (
        read(slices[0].start * size, slices[0].stop * size).reshape(-1, shape[2], shape[1]).mT[:, slices[1], slices[2]]
    )


def _read_mxfp4(blocks: Verbatim, scales: Verbatim, start: int, stop: int) -> NDArray[Any]:
    first, last = start // _MX_BLOCK, -(-stop // _MX_BLOCK)
    values = _FP4_PAIRS.take(blocks.read(first * _MX_BLOCK // 2, last * _MX_BLOCK // 2), 0).reshape(-1, _MX_BLOCK)
    with np.errstate(all="ignore"):
        values *= scales.read(first, last).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)[:, None]
    return values.ravel()[start - first * _MX_BLOCK : stop - first * _MX_BLOCK]
