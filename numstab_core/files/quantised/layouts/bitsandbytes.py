"""bitsandbytes: NF4 and FP4, whose tensors carry their own settings, and int8 with a peak for each row."""

import json
import math
from functools import partial
from typing import Any

import numpy as np

from numstab_core.files.limits import RANK
from numstab_core.files.quantised.config import ConfigSection, QuantisationConfig
from numstab_core.files.quantised.lazy_array import LazyArray, as_floats, elementwise, looked_up, unpacked
from numstab_core.files.quantised.scales import in_blocks, per_block, scaled
from numstab_core.files.quantised.stored_weight import (
    WIDE_FLOATS,
    DecodedWeight,
    StoredWeight,
    UnknownLayoutError,
    positive,
)

_STATES = {f"weight.quant_state.bitsandbytes__{kind}": kind for kind in ("nf4", "fp4")}
_NESTED = ("weight.nested_absmax", "weight.nested_quant_map")
_STORAGE = ("uint8", "int8", *WIDE_FLOATS)  # FSDP shards only floats, so the bytes may be typed as those
_LONGEST_STATE = 1 << 12


def wrote(weight: StoredWeight) -> bool:
    """Whether bitsandbytes wrote this weight."""
    return "SCB" in weight.parts or any(key in weight.parts for key in _STATES)


def decode(weight: StoredWeight, _config: QuantisationConfig) -> DecodedWeight:
    return _int8(weight) if "SCB" in weight.parts else _four_bits(weight)


def _int8(weight: StoredWeight) -> DecodedWeight:
    weight.allow_only("weight", "SCB", "weight_format")
    if "weight_format" in weight.parts and weight.array("weight_format", ["uint8"], ()).whole():
        raise UnknownLayoutError("its values are tiled for one kind of GPU")
    codes = weight.array("weight", ["int8"], rank=2)
    peaks = as_floats(weight.array("SCB", WIDE_FLOATS))
    lengths = (1, codes.shape[1])
    scales = elementwise(partial(np.multiply, np.float32(1 / 127)), peaks)
    return in_blocks(scaled(codes, per_block(scales, codes.shape, lengths)), "int8", lengths)


def _four_bits(weight: StoredWeight) -> DecodedWeight:
    """Decode NF4 or FP4.

    The whole tensor is one stream, high nibble first, and its blocks run on from one row into the next.
    """
    key = next(key for key in _STATES if key in weight.parts)
    state = _state(weight.array(key, ["uint8"], rank=1))
    is_nested = "nested_blocksize" in state
    nested_parts = _NESTED if is_nested else ()
    weight.allow_only("weight", key, "weight.absmax", "weight.quant_map", *nested_parts)
    shape = tuple(positive(size, "shape") for size in state["shape"])
    length = _length(state, "blocksize")
    size = math.prod(shape)
    words = weight.array("weight", _STORAGE)
    word_bits = 8 * np.dtype(weight.codes_type).itemsize
    if words.size != -(-4 * size // word_bits):
        raise UnknownLayoutError(f"weight does not have the bytes of a tensor of shape {list(shape)}")
    fields = unpacked(words.reshaped((words.size,)), word_bits, 4, size, order=(1, 0))
    codes = looked_up(fields, _table(weight, "weight.quant_map", 16))
    peaks = _nested_peaks(weight, state) if is_nested else as_floats(weight.array("weight.absmax", WIDE_FLOATS))
    flat = in_blocks(scaled(codes, per_block(peaks, (size,), (length,))), _STATES[key], (length,))
    return DecodedWeight(flat.values.reshaped(shape), flat.stored_as, flat.like)


def _state(text: LazyArray) -> ConfigSection:
    try:
        state = json.loads(text.whole().tobytes()) if text.size <= _LONGEST_STATE else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict) or not isinstance(state.get("shape"), list) or len(state["shape"]) > RANK:
        raise UnknownLayoutError("its quant_state is not the JSON that bitsandbytes writes")
    return state


def _length(state: ConfigSection, key: str) -> int:
    return positive(state.get(key), key)


def _table(weight: StoredWeight, key: str, size: int) -> Any:
    return as_floats(weight.array(key, WIDE_FLOATS, (size,))).whole()


def _nested_peaks(weight: StoredWeight, state: ConfigSection) -> LazyArray:
    """Decode the blocks' peaks, which double quantisation keeps in 8 bits, less their mean."""
    mean = state.get("nested_offset")
    if not isinstance(mean, float):
        raise UnknownLayoutError("its quant_state has no nested_offset")
    codes = looked_up(weight.array("weight.absmax", ["uint8"], rank=1), _table(weight, "weight.nested_quant_map", 256))
    scales = as_floats(weight.array("weight.nested_absmax", WIDE_FLOATS))
    centred = scaled(codes, per_block(scales, codes.shape, (_length(state, "nested_blocksize"),)))
    return elementwise(partial(np.add, mean), centred)
