"""Restores the zero points of GPTQ's first version, which stores each of them less one.

Some writers subtract the one from each field. Others subtract a constant from each packed word, so that a zero point of
0 borrows from its neighbour. No reader can restore what a writer has lost: AutoRound stores a zero point of 0 as 1 from
0.16 on, and AutoGPTQ overwrites the zero points that follow a 0 in the same word.
"""

import re
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.quantised.config import ConfigSection, section
from numstab_core.files.quantised.lazy_array import LazyArray, looked_up, unpacked
from numstab_core.files.quantised.stored_weight import UnknownLayoutError
from numstab_core.files.storage.slices import Slices

Version = tuple[int, ...]

# What is subtracted from the words of a row in turn, by bits. Those for 3 bits take 4, 1 or 2 from a field.
_WORD_OFFSETS = {2: (0x55555555,), 3: (0x24924924, 0x92492492, 0x49249249), 4: (0x11111111,), 8: (0x01010101,)}

_GPTQMODEL_3_BITS_BY_FIELD = (7, 0)  # from this version on. All other widths go by word in every version.
_GPTQMODEL_OWN_BITS = (7, 3, 2)  # before this version, a layer of other bits gets the offset for the model's bits
_AUTOROUND_BY_WORD = (0, 13)  # from this version on, but for 3 bits. Earlier ones have packers of both kinds.
_AUTOROUND_BY_FIELD = (0, 16)

_ASSUMPTION = (
    "Tools store GPTQ's zero points in two ways, which give different weights here, and the config does not say "
    "which was used. They were read as AutoGPTQ reads them, with 1 added to each."
)


def restored_zero_points(words: LazyArray, bits: int, outputs: int, settings: ConfigSection) -> tuple[LazyArray, str]:
    """The zero point of each group and output, and what had to be assumed to read them, if anything.

    `words` is qzeros, `bits` are the layer's, and `settings` is the checkpoint's quantisation config.
    """
    plus_one = np.roll(np.arange(1 << bits, dtype=np.uint8), -1)
    by_field = looked_up(unpacked(words, 32, bits, outputs), plus_one)
    offset_bits = _offset_bits(settings, bits)
    if offset_bits not in _WORD_OFFSETS:
        return by_field, ""
    restored_words = LazyArray(words.shape, partial(_with_offsets, words, _WORD_OFFSETS[offset_bits]))
    by_word = unpacked(restored_words, 32, bits, outputs)

    # Symmetric zero points are all the middle code, which shows the way even if another tool has saved them again.
    if settings.get("sym") is not False:
        for reading in (by_field, by_word):
            if (reading.read(0, outputs) == 1 << (bits - 1)).all():
                return reading, ""

    is_by_word = _is_by_word(settings, offset_bits)
    if is_by_word is None:
        return by_field, "" if np.array_equal(by_field.whole(), by_word.whole()) else _ASSUMPTION
    if not is_by_word and offset_bits != bits:
        raise UnknownLayoutError(f"GPTQModel shifted its zero points as if they had {offset_bits} bits")
    return by_word if is_by_word else by_field, ""


def _with_offsets(words: LazyArray, offsets: tuple[int, ...], slices: Slices) -> NDArray[Any]:
    columns = np.arange(slices[-1].start, slices[-1].stop)
    return np.asarray(words.block(slices).astype(np.uint32) + np.array(offsets, np.uint32)[columns % len(offsets)])


def _offset_bits(settings: ConfigSection, bits: int) -> int:
    """The bits for which the writer chose what to subtract from a layer of these bits."""
    gptqmodel = _gptqmodel_version(settings)
    model_bits = settings.get("bits")
    if gptqmodel and gptqmodel < _GPTQMODEL_OWN_BITS and isinstance(model_bits, int):
        return model_bits
    return bits


def _is_by_word(settings: ConfigSection, bits: int) -> bool | None:
    """Whether the writer subtracted from whole words, or None if the config does not settle it."""
    gptqmodel = _gptqmodel_version(settings)
    if gptqmodel:
        return bits != 3 or gptqmodel < _GPTQMODEL_3_BITS_BY_FIELD
    autoround = _version_in(str(settings.get("autoround_version")))
    if autoround >= _AUTOROUND_BY_FIELD:
        return False
    if autoround >= _AUTOROUND_BY_WORD and bits != 3:
        return True
    return None


def _gptqmodel_version(settings: ConfigSection) -> Version:
    """The version in `meta.quantizer`, which is a text such as "gptqmodel:1.9.0" or a list of them. Empty if none."""
    _, _, after_name = str(section(settings, "meta").get("quantizer")).lower().partition("gptqmodel:")
    return _version_in(after_name)


def _version_in(text: str) -> Version:
    """The numbers of the version that the text starts with. Empty if there is none."""
    match = re.match(r"\d{1,9}(\.\d{1,9})*", text)
    return tuple(map(int, match[0].split("."))) if match else ()
