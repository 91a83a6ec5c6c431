"""Figures and names as messages have them. No sentence says "inf dB", "1 are" or "keep 0 in fp32"."""

import math


def figure_text(value: float, spec: str, unit: str = "", infinite: str = "infinite") -> str:
    """Format a figure that may not be finite. `infinite` is what plus infinity means for it."""
    if math.isfinite(value):
        return f"{value:{spec}} {unit}".rstrip()
    return infinite if value > 0 else "undefined"


def decibels_text(sqnr_db: float) -> str:
    """Format an SQNR whose label is elsewhere, as in a table's column."""
    return figure_text(sqnr_db, ".1f", "dB", "exact")


def sqnr_text(sqnr_db: float, label: str = "an SQNR of") -> str:
    """Describe an SQNR in words that follow "has" or "gives"."""
    if math.isfinite(sqnr_db):
        return f"{label} {decibels_text(sqnr_db)}"
    return "an exact match" if sqnr_db > 0 else "no finite SQNR"


def verb_for_count(number: float, singular: str, plural: str) -> str:
    """Pick the form of a verb for a subject of this many."""
    return singular if number == 1 else plural


def module_text(name: str, unnamed: str = "the model itself") -> str:
    """Name a module in a sentence. A Sequential's are called 0, 1 and so on, which alone would read as numbers."""
    if name.replace(".", "").isdecimal():
        return f"module {name}"
    return name or unnamed
