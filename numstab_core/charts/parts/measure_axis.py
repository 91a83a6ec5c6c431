"""The axis along which a measure is drawn."""

from typing import Any

from numstab_core.results.showing.shown_measures import Measure


def worse_axis(measure: Measure, title: str) -> dict[str, Any]:
    """Return the settings of an axis on which worse values lie further out."""
    return {
        "title": f"{title}, worse →",
        "type": "log" if measure.logarithmic else "linear",
        "autorange": True if measure.higher_is_worse else "reversed",
        "exponentformat": "power",
        "minorloglabels": "none",
    }
