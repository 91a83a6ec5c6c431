"""Numbers and lists as they read in a sentence."""

import math
from collections.abc import Iterable, Sequence


def listed(words: Iterable[str]) -> str:
    """Join one or more words as in "a, b and c"."""
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def counted(number: int, noun: str) -> str:
    """A number with its noun, as in "1 tensor" or "1,200 tensors"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_of(names: Sequence[str]) -> str:
    """The first name, and how many follow, as in "a and 2 more"."""
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")


def size_text(size: float) -> str:
    """A number of bytes in decimal units, as in "1.25 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.2f} TB"


def power_text(scale: float) -> str:
    """Write a loss scale as 2^13 if it is a power of two, as they nearly always are, and else as a number."""
    fraction, exponent = math.frexp(scale)
    return f"2^{exponent - 1}" if fraction == 0.5 and scale != 1 else f"{scale:g}"


def duration_text(seconds: float) -> str:
    """A rough duration for a forecast, as in "15 s" or "3 min"."""
    if seconds < 90:
        return f"{max(round(seconds / 5), 1) * 5} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def printable(text: object) -> str:
    """Spell out the control characters in a text, so that a name from a file cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))
