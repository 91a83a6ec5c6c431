"""The sums that slices of values are judged by, and the variance that each one's error is held against."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.rules import slices as limits

Floats = NDArray[np.float64]


class Moments(NamedTuple):
    """The reference's values and the candidate's error in some slices. Each array has an element for each slice."""

    size: Floats  # how many values
    nonzero: Floats
    mean: Floats
    scatter: Floats  # the sum of squares about the mean
    noise: Floats  # the sum of squared errors

    @property
    def mean_noise(self) -> Floats:
        return self.noise / np.maximum(self.size, 1)


def moments_over(axes: tuple[int, ...], values: Floats, noise: Floats, counted: NDArray[np.bool_]) -> Moments:
    """Sum along these axes. `values` and their squared errors, `noise`, are zero where they are not `counted`."""
    count = counted.sum(axes, dtype=np.float64, keepdims=True)
    mean = values.sum(axes, keepdims=True) / np.maximum(count, 1)
    return Moments(
        size=count.squeeze(axes),
        nonzero=(values != 0).sum(axes, dtype=np.float64),
        mean=mean.squeeze(axes),
        scatter=np.square(values - mean).sum(axes, where=counted),
        noise=noise.sum(axes),
    )


def joined(parts: list[Moments]) -> Moments:
    """The slices of all the parts, side by side."""
    return Moments(*map(np.concatenate, zip(*parts, strict=True)))


def merged(pieces: Moments, slice_of_piece: NDArray[np.int64]) -> Moments:
    """The moments of slices that were measured in pieces, as a column is in each batch."""

    def total(of_pieces: Floats) -> Floats:
        return np.bincount(slice_of_piece, of_pieces).astype(np.float64)

    count = total(pieces.size)
    mean = total(pieces.size * pieces.mean) / np.maximum(count, 1)
    between_pieces = pieces.size * np.square(pieces.mean - mean[slice_of_piece])
    return Moments(count, total(pieces.nonzero), mean, total(pieces.scatter + between_pieces), total(pieces.noise))


class Spreads:
    """How much each of some slices varies. The last axis runs over the slices that are of one kind.

    A slice's level is no signal, so its error is held against its variance about its own mean. Where that says too
    little, what is typical of its kind takes its place.
    """

    def __init__(self, moments: Moments, fewest_values: int = 2) -> None:
        """A slice with under `fewest_values` counts as one that never varies."""
        self._moments = moments
        variance = moments.scatter / np.maximum(moments.size, 1)
        self._mean_square = variance + np.square(moments.mean)
        self._varies = (variance > limits.NEGLIGIBLE_SPREAD**2 * self._mean_square) & (moments.size >= fewest_values)
        self._own = np.where(self._varies, variance, self._mean_square)
        self.is_telling = self._varies & (moments.nonzero >= limits.ENOUGH_VALUES)
        # Slices that vary are the measure of their kind, if there are any.
        self._is_peer = np.where(self._varies.any(-1, keepdims=True), self._varies, self._own > 0)
        self._peers = self._is_peer.sum(-1, keepdims=True)
        self._typical = self._own.sum(-1, where=self._is_peer, keepdims=True) / np.maximum(self._peers, 1)

    def of_examples(self) -> Floats:
        """An example stands for itself, as it would if it were run alone."""
        return self._with_floor(0.0)

    def of_parts(self) -> Floats:
        """Among many rows or columns, a flat one such as a picture's sky may count some of its level as signal."""
        if self._own.shape[-1] < limits.MANY_SLICES:
            return self._with_floor(0.0)
        ordered = np.sort(np.where(self._is_peer, self._own, np.inf), -1)
        median = np.take_along_axis(ordered, self._peers // 2, -1)
        return self._with_floor(np.minimum(self._mean_square, median))

    def of_columns(self) -> Floats:
        """As `of_parts`, but a short column that is far smaller than the others has a unit of its own."""
        moments = self._moments
        is_dense = moments.nonzero == moments.size
        is_small = self._mean_square * limits.OTHER_UNIT**2 < self._typical
        has_own_unit = self._varies & ~self.is_telling & is_dense & is_small
        return np.where(has_own_unit, self._mean_square, self.of_parts())

    def _with_floor(self, of_telling: Any) -> Floats:
        return np.asarray(np.maximum(self._own, np.where(self.is_telling, of_telling, self._typical)))


def relative(noise: Floats, variance: Floats) -> Floats:
    """Noise over variance. It is 0 where there is nothing to hold it against, which a larger slice then shows."""
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.where(variance > 0, noise / variance, 0.0), nan=0.0))
