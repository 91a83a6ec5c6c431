"""Finds the part of an output that is too small beside the rest for its ruin to show in the output's SQNR."""

from collections.abc import Iterator

from torch import Tensor

_MOST_COLUMNS, _FEWEST_ROWS = 256, 64  # a table of fields, and no embedding; with enough rows to tell their sizes
_SMALLER = 30  # times than the largest column. An error as large as such a column still leaves a safe SQNR.
_LEAST_PEAK = 0.1  # columns that are all under it, such as unlikely classes, may rightly be lost


def small_columns(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Those of both sides, along either of the last two axes. A detector has scores beside its boxes in pixels."""
    for axis in (-1, -2) if reference.dim() > 1 else ():
        if (count := reference.shape[axis]) <= _MOST_COLUMNS and reference.numel() >= _FEWEST_ROWS * count:
            peaks = reference.movedim(axis, 0).reshape(count, -1).nan_to_num(0, 0, 0).abs().amax(1)
            is_small = peaks < peaks.max() / _SMALLER
            if (peaks[is_small] > _LEAST_PEAK).any():
                yield reference.movedim(axis, 0)[is_small], candidate.movedim(axis, 0)[is_small.to(candidate.device)]
