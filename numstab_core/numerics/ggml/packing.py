"""Packs a rounded matrix into the bytes that llama.cpp reads. Each format lays its superblock out in its own way."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.numerics.ggml.grid import GgmlGrid

Bytes = NDArray[Any]  # of uint8, with a row for each superblock


class _Fields(NamedTuple):
    """What the superblocks hold, with a row for each."""

    codes: Bytes  # each level's place among the format's levels
    unit: Bytes  # in fp16, as is the next
    offset_unit: Bytes
    scales: Bytes  # the multiples of the unit, counted from the lowest
    offsets: Bytes


def packed(grid: GgmlGrid, rounded: NDArray[Any]) -> Bytes:
    """The bytes of a matrix that is on the grid, with a row for each of its rows."""
    format = grid.format
    code_of_level = np.zeros(256, np.uint8)
    code_of_level[list(format.levels)] = range(len(format.levels))
    scales, offsets = grid.stored_scales, grid.stored_offsets
    # Q4_K and Q5_K subtract their offsets, where Q4_1 and Q5_1 add theirs.
    offset_units = offsets.units if format.superblock == format.span else -offsets.units
    count = scales.units.size
    fields = _Fields(
        codes=code_of_level[grid.steps_of(rounded)].reshape(count, -1),
        unit=scales.units.reshape(count, 1).view(np.uint8),
        offset_unit=offset_units.reshape(count, 1).view(np.uint8),
        scales=(scales.multiples.astype(np.int16) - format.multiples[0]).astype(np.uint8).reshape(count, -1),
        offsets=offsets.multiples.astype(np.uint8).reshape(count, -1),
    )
    return np.concatenate(_LAYOUTS[format.name](fields), axis=1).reshape(len(rounded), -1)


def _bits(numbers: Bytes, lowest: int, width: int, stride: int) -> Bytes:
    """Pack `width` bits of each number, from its bit `lowest` up. Numbers that are `stride` apart share a byte."""
    fields = ((numbers >> lowest) & (2**width - 1)).reshape(len(numbers), -1, 8 // width, stride)
    shared = fields[:, :, 0].copy()
    for place in range(1, 8 // width):
        shared |= fields[:, :, place] << place * width
    return np.asarray(shared.reshape(len(numbers), -1))


def _scales_and_offsets(fields: _Fields) -> list[Bytes]:
    """The two units of Q4_K and Q5_K, and then their sixteen 6-bit multiples in 12 bytes."""
    scales, offsets = fields.scales, fields.offsets
    return [
        fields.unit,
        fields.offset_unit,
        scales[:, :4] | (scales[:, 4:] >> 4 << 6),
        offsets[:, :4] | (offsets[:, 4:] >> 4 << 6),
        (scales[:, 4:] & 15) | (offsets[:, 4:] << 4),
    ]


def _nibbles(fields: _Fields) -> Bytes:
    return _bits(fields.codes, 0, 4, stride=16)


def _q3_k(fields: _Fields) -> list[Bytes]:
    codes = [_bits(fields.codes, 2, 1, stride=32), _bits(fields.codes, 0, 2, stride=32)]
    return [*codes, _bits(fields.scales, 0, 4, stride=8), _bits(fields.scales, 4, 2, stride=4), fields.unit]


def _q4_k(fields: _Fields) -> list[Bytes]:
    return [*_scales_and_offsets(fields), _bits(fields.codes, 0, 4, stride=32)]


def _q5_k(fields: _Fields) -> list[Bytes]:
    return [*_scales_and_offsets(fields), _bits(fields.codes, 4, 1, stride=32), _bits(fields.codes, 0, 4, stride=32)]


def _q6_k(fields: _Fields) -> list[Bytes]:
    signed_scales = fields.scales - np.uint8(128)
    return [_bits(fields.codes, 0, 4, stride=64), _bits(fields.codes, 4, 2, stride=32), signed_scales, fields.unit]


def _iq4_xs(fields: _Fields) -> list[Bytes]:
    return [fields.unit, _bits(fields.scales, 4, 2, stride=1), _bits(fields.scales, 0, 4, stride=1), _nibbles(fields)]


_LAYOUTS: dict[str, Callable[[_Fields], list[Bytes]]] = {
    "Q4_0": lambda fields: [fields.unit, _nibbles(fields)],
    "IQ4_NL": lambda fields: [fields.unit, _nibbles(fields)],
    "Q4_1": lambda fields: [fields.unit, fields.offset_unit, _nibbles(fields)],
    "Q5_0": lambda fields: [fields.unit, _bits(fields.codes, 4, 1, stride=1), _nibbles(fields)],
    "Q5_1": lambda fields: [fields.unit, fields.offset_unit, _bits(fields.codes, 4, 1, stride=1), _nibbles(fields)],
    "Q8_0": lambda fields: [fields.unit, fields.codes - np.uint8(127)],
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
