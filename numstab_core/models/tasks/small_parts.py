"""Finds the part of an output that is too small beside the rest for its ruin to show in the output's SQNR."""

from collections.abc import Iterator

from torch import Tensor

_MOST_COLUMNS = 256  # with more, the output is an embedding, and no table of separate fields
_FEWEST_ROWS = 64  # that it takes to tell the columns' sizes
_SMALLER = 30  # times than the largest column. An error as large as such a column still leaves a safe SQNR.
_LEAST_PEAK = 0.1  # columns that are all under it, such as unlikely classes, may rightly be lost


def small_columns(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The columns that are far smaller than the largest, of both sides, along each of the last two axes.

    A detector's scores are such a column, beside its boxes in pixels.
    """
    if reference.dim() < 2:
        return
    for axis in (-1, -2):
        count = reference.shape[axis]
        if count > _MOST_COLUMNS or reference.numel() < _FEWEST_ROWS * count:
            continue
        columns = reference.movedim(axis, 0)
        peaks = columns.reshape(count, -1).nan_to_num(0, 0, 0).abs().amax(1)
        is_small = peaks < peaks.max() / _SMALLER
        if (peaks[is_small] > _LEAST_PEAK).any():
            yield columns[is_small], candidate.movedim(axis, 0)[is_small.to(candidate.device)]
