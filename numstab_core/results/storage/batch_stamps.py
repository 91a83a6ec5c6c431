"""The stamp on each batch of a .numstab file, by which a reader knows that the batch is whole and in its place.

It is the sign § and three numbers of 8 hexadecimal digits each: the batch's number, its length in bytes, and the CRC-32
of all its other bytes. That checksum starts from the CRC-32 of the schema.
"""

import re
import zlib
from dataclasses import dataclass

KEY = b"numstab.stamp"
_MARK = "\N{SECTION SIGN}".encode()  # the JSON beside it is ASCII, so the first in a batch is the stamp's
_STAMP = re.compile(_MARK + rb"([0-9a-f]{8})" * 3)
BLANK = _MARK + b"0" * 24


@dataclass(frozen=True)
class Stamp:
    """What a batch's stamp says, and whether its checksum matches the batch."""

    number: int  # of the batch in its file
    length: int  # of the batch, in bytes
    is_right: bool


def _checksum(message: bytes | memoryview, end: int, seed: int) -> int:
    """Checksum a message, less the checksum's own 8 digits, which stop at `end`."""
    return zlib.crc32(message[end:], zlib.crc32(message[: end - 8], seed))


def stamped(message: bytes, number: int, seed: int) -> bytes:
    """Fill in the blank stamp of an encoded batch. `seed` is the schema's checksum."""
    end = message.index(BLANK) + len(BLANK)
    filled = message.replace(BLANK, _MARK + b"%08x%08x%08x" % (number, len(message), 0), 1)
    return filled[: end - 8] + b"%08x" % _checksum(filled, end, seed) + filled[end:]


def stamp_on(message: memoryview, seed: int) -> Stamp | None:
    """Read the stamp of an encoded batch. Returns None if it has none."""
    match = _STAMP.search(message)
    if not match:
        return None
    number, length, checksum = (int(digits, 16) for digits in match.groups())
    return Stamp(number, length, is_right=checksum == _checksum(message, match.end(), seed))
