"""Marks a fix's Python file with a checksum, so that one which its user has edited is never written over."""

import zlib
from pathlib import Path

CHECKSUM_COMMENT = "# numstab replaces this file only if it is unchanged. Checksum: "
_LARGEST_BYTES = 100_000_000  # anything larger is no fix, and is not read


def with_checksum(code: str) -> str:
    return f"{code}\n\n{CHECKSUM_COMMENT}{zlib.crc32(code.encode(errors='backslashreplace')):08x}\n"


def objection_to_replacing(path: Path) -> str | None:
    if path.stat().st_size <= _LARGEST_BYTES:
        content = path.read_text("utf-8", errors="replace")
        code = content.rpartition(f"\n\n{CHECKSUM_COMMENT}")[0]
        if content == with_checksum(code):
            return None
    return "has been edited, or is not a fix from this version of numstab"
