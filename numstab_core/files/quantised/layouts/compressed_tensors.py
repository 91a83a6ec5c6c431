"""compressed-tensors, as llm-compressor writes it and vLLM reads it: integers, fp8, NVFP4 and MXFP4."""

from functools import partial

import numpy as np

from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig, section, sections
from numstab_core.files.quantised.layouts.scaled_fp8 import block_sides, element_of
from numstab_core.files.quantised.lazy_array import LazyArray, Shape, as_floats, elementwise, unpacked
from numstab_core.files.quantised.scales import (
    MX_BLOCK,
    NV_BLOCK,
    along_rows,
    block_counts,
    fp4_values,
    in_blocks,
    in_named_format,
    minus_offset,
    per_block,
    per_group,
    scale_of,
    scaled,
)
from numstab_core.files.quantised.stored_weight import (
    FP8,
    POWERS_OF_TWO,
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    by_the_scheme_that_fits,
    positive,
    type_name,
)

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized",
)  # fmt: skip
_ZEROS, _GROUPS = "weight_zero_point", "weight_g_idx"


def decode(weight: StoredWeight, config: QuantisationConfig) -> DecodedWeight:
    if section(config.settings, "transform_config"):
        raise UnknownLayoutError("its config rotates the weights, which numstab does not undo")
    schemes = [
        section(group, "weights") | {"format": group.get("format") or config.settings.get("format")}
        for group in sections(config.settings, "config_groups")
        if section(group, "weights")
    ]
    return by_the_scheme_that_fits(schemes, partial(_decode, weight))


def _decode(weight: StoredWeight, scheme: ConfigSection) -> DecodedWeight:
    kind = scheme.get("type", "int")
    bits = positive(scheme.get("num_bits", 8), "num_bits", most=8)
    if scheme["format"] not in _FORMATS:
        raise UnknownLayoutError(f"numstab does not read the format {scheme['format']!s:.40}")
    if (kind, bits) == ("float", 4):
        return _fp4(weight, scheme)
    weight.allow_only(weight.codes, "weight_scale", "weight_shape", _ZEROS, _GROUPS)
    if (kind, bits) == ("float", 8):
        codes = weight.array("weight", FP8)
        element = element_of(weight)
    elif kind == "int":
        is_packed = scheme["format"] == "pack-quantized"
        codes = _packed(weight, bits) if is_packed else weight.array("weight", ["int8"])
        element = f"int{bits}"
    else:
        raise UnknownLayoutError(f"numstab does not read {bits}-bit weights of type {kind!s:.40}")

    lengths = _lengths(codes.shape, scheme)
    grid = block_counts(codes.shape, lengths)
    scales = scale_of(weight, "weight_scale")
    zeros = _zeros(weight, bits, grid) if _ZEROS in weight.parts or not scheme.get("symmetric", True) else None
    groups = _groups(weight, scheme, codes.shape)
    if groups:
        if any(array and array.shape != grid for array in (scales, zeros)) or grid[:-1] != codes.shape[:-1]:
            raise UnknownLayoutError(f"its scales do not have the shape {list(grid)} that its config implies")
        spread = partial(per_group, groups=groups)
    else:
        spread = partial(per_block, shape=codes.shape, lengths=lengths)
    return in_blocks(scaled(codes, spread(scales), zeros and spread(zeros)), element, lengths)


def _lengths(shape: Shape, scheme: ConfigSection) -> Shape:
    """The sides of the block that one scale covers."""
    strategy = scheme.get("strategy")
    if strategy == "tensor":
        return shape
    if strategy == "block":
        return block_sides(shape, scheme.get("block_structure"))
    if strategy == "channel" and shape:
        return along_rows(shape, shape[-1])
    if strategy == "group" and shape:
        return along_rows(shape, positive(scheme.get("group_size"), "group_size"))
    raise UnknownLayoutError(f"numstab does not read the strategy {strategy!s:.40}")


def _packed(weight: StoredWeight, bits: int) -> LazyArray:
    """Unpack integer codes. Each row is a stream of bits, in which the lowest code is stored as 0."""
    rank = max(len(weight.array("weight_packed", ["int32"]).shape), 1)
    *rows, columns = weight.array("weight_shape", ["int64", "int32"], (rank,)).whole().tolist()
    words = weight.array("weight_packed", ["int32"], (*rows, -(-columns * bits // 32)))
    return minus_offset(unpacked(words, 32, bits, columns), 1 << bits - 1)


def _zeros(weight: StoredWeight, bits: int, grid: Shape) -> LazyArray:
    """Read the zero points. Beside packed codes they are packed too, but down each column."""
    if _ZEROS not in weight.parts or type_name(weight.parts[_ZEROS]) != "int32" or len(grid) < 2:
        return as_floats(weight.array(_ZEROS, ("int8", *FP8, *WIDE_FLOATS)))
    words = weight.array(_ZEROS, ["int32"], (*grid[:-2], -(-grid[-2] * bits // 32), grid[-1]))
    return minus_offset(unpacked(words.transposed(), 32, bits, grid[-2]), 1 << bits - 1).transposed()


def _groups(weight: StoredWeight, scheme: ConfigSection, shape: Shape) -> LazyArray | None:
    """The group of each column. Where the columns are in order, it is absent or all -1."""
    if _GROUPS not in weight.parts and scheme.get("actorder") not in ("group", "dynamic", True):
        return None
    groups = weight.array(_GROUPS, ["int32", "int64"], shape[-1:])
    return None if (groups.whole() == -1).all() else groups


def _fp4(weight: StoredWeight, scheme: ConfigSection) -> DecodedWeight:
    codes = fp4_values(weight.array("weight_packed", ["uint8"], rank=2))
    if scheme.get("group_size") == MX_BLOCK:
        weight.allow_only("weight_packed", "weight_scale")
        scales = per_block(scale_of(weight, "weight_scale", POWERS_OF_TWO), codes.shape, (1, MX_BLOCK))
        return in_named_format(scaled(codes, scales), "mxfp4")
    if scheme.get("group_size") != NV_BLOCK:
        raise UnknownLayoutError(f"numstab reads fp4 only in groups of {NV_BLOCK} or {MX_BLOCK}")
    weight.allow_only("weight_packed", "weight_scale", "weight_global_scale")
    inner, outer = scale_of(weight, "weight_scale", FP8[:1]), scale_of(weight, "weight_global_scale", WIDE_FLOATS)
    # This outer scale divides, where ModelOpt's and GGUF's multiply.
    scales = elementwise(np.divide, inner, per_block(outer, inner.shape, inner.shape))
    return in_named_format(scaled(codes, per_block(scales, codes.shape, (1, NV_BLOCK))), "nvfp4")
