"""What a narrow format does to an optimizer's work. The rules hold for NumPy arrays and torch tensors alike."""

from collections.abc import Callable
from typing import Any

from numstab_core.numerics.formats import Format

SAMPLE = 4096  # elements of each tensor, which puts a share within about a percentage point
MOMENTS = ("exp_avg", "exp_avg_sq")


def rounded_away(weights: Any, updates: Any, round_to_format: Callable[[Any], Any]) -> Any:
    """Where a weight that is kept in the format would be the same after its update."""
    stored = round_to_format(weights)
    return round_to_format(stored + updates) == stored


def flushed_moments(first: Any, second: Any, format: Format) -> Any:
    """Where either of Adam's moments is in use, and would become zero."""
    limit = format.smallest / 2
    return (second != 0) & ((second <= limit) | ((abs(first) <= limit) & (first != 0)))
