"""Forecasts the size of input at which an op overflows, for ops whose peak grows with that size."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.executable import Executable
from numstab_core.engine.scorer import InputAxis, Scoring
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.sites import Site
from numstab_core.rules.running.ops import LEAST_GROWTH_EXPONENT, UNLIMITED_GROWTH

Peaks = Mapping[Site, float]

_SHORTEST = 4  # an axis has to be this long to tell anything
_QUADRATIC = 2.0  # the growth that an op is suspected of, if the model takes no smaller input
_PAST_THE_LIMIT = 1.1  # times the largest value, which a peak that has overflowed counts as
_MOST_VALUES_TILED = 4  # times those of the largest input, in the run that tests a forecast


@dataclass(frozen=True)
class Growth:
    """An op whose peak grows as a power of the input's size."""

    site: Site
    axis: InputAxis  # of the largest input
    peak: float  # at that size
    exponent: float

    @property
    def peak_at_horizon(self) -> float:
        """The peak at the largest size that has to work."""
        return _grown(self.peak, horizon_of(self.axis) / self.axis.size, self.exponent)

    def size_at(self, peak: float) -> int:
        """The size of input at which the op reaches this peak."""
        return math.ceil(self.axis.size * math.pow(peak / self.peak, 1 / self.exponent))


def has_less_range(format: Format) -> bool:
    """Whether values can outgrow the format long before they outgrow the fp32 reference."""
    return format.largest < FP32.largest / 2


def growing_in(evaluation: Evaluation, known_peaks: Peaks) -> list[Growth]:
    """The candidate's ops that are on course to overflow. `known_peaks` are those of the only ops that matter."""
    candidate, task = evaluation.candidate, evaluation.task
    seen = {id(batch): result.peaks for batch, result in zip(evaluation.batches, evaluation.results, strict=True)}
    ceiling = candidate.precision.narrow.largest
    growths = []
    for batch in largest_of_each_part(task, evaluation.batches):
        growths += _growing_from(batch, ceiling, candidate, task, known_peaks, seen.get(id(batch)))
    return growths


def growing_past(ceiling: float, model: Executable, task: Scoring, batches: Sequence[Any]) -> list[Growth]:
    """The ops that are on course to pass `ceiling` at a size that the model accepts."""
    largest = largest_of_each_part(task, batches)
    return [growth for batch in largest for growth in _growing_from(batch, ceiling, model, task)]


def largest_of_each_part(task: Scoring, batches: Sequence[Any]) -> list[Any]:
    parts = dict.fromkeys(map(task.part_of, batches))
    return [task.largest_of([batch for batch in batches if task.part_of(batch) == part]) for part in parts]


def _growing_from(
    batch: Any,
    ceiling: float,
    model: Executable,
    task: Scoring,
    known_peaks: Peaks | None = None,
    seen_on_batch: Peaks | None = None,
) -> list[Growth]:
    """Cut the batch to half its size. A peak can double by chance, so any suspect is tried on it repeated, too."""
    peaks_on_batch = cache(lambda: seen_on_batch or _peaks(model, batch))
    for axis in task.axes_of(batch):
        if not _SHORTEST <= axis.size < horizon_of(axis):
            continue
        bounds = _upper_bounds(model, axis, peaks_on_batch() if known_peaks is None else known_peaks)
        suspects = [
            bound for bound in bounds if bound.exponent >= 2 * LEAST_GROWTH_EXPONENT and bound.peak_at_horizon > ceiling
        ]
        if not suspects:
            continue
        growths = _confirmed(suspects, model, peaks_on_batch())
        confirmed = [growth for growth in growths if growth.peak_at_horizon > ceiling]
        if confirmed:
            return confirmed
    return []


def _upper_bounds(model: Executable, axis: InputAxis, peaks: Peaks) -> list[Growth]:
    """How fast each op grows at most, to judge by a run on half of the input."""
    half_size = axis.size // 2
    at_half = _peaks(model, axis.resized(half_size)) if half_size >= axis.smallest else {}
    if not at_half:  # the size is fixed, or other inputs point into this one, as a graph's edges do
        return [Growth(site, axis, peak, _QUADRATIC) for site, peak in peaks.items()]
    # Exponential growth has twice the exponent over the next doubling.
    return [
        Growth(site, axis, peak, 2 * _exponent(at_half[site], peak, axis.size / half_size))
        for site, peak in peaks.items()
        if site in at_half
    ]


def _confirmed(suspects: Sequence[Growth], model: Executable, at_size: Peaks) -> list[Growth]:
    """Those that go on growing on a larger input, with the exponent that they have there, if that is lower."""
    axis = suspects[0].axis
    larger_size = min(round(axis.size * _MOST_VALUES_TILED ** (1 / axis.dimensions)), horizon_of(axis))
    at_larger_size = _peaks(model, axis.resized(larger_size))
    if not at_larger_size:  # the model has a limit that it does not declare, which may leave some room
        larger_size = axis.size + axis.size // 2
        at_larger_size = _peaks(model, axis.resized(larger_size))
    growths = []
    for suspect in suspects:
        site = suspect.site
        peak = at_larger_size.get(site, 0.0)
        seen_peak = min(peak, _PAST_THE_LIMIT * model.precision.narrow.largest)
        exponent = _exponent(at_size.get(site, 0.0), seen_peak, larger_size / axis.size)
        if peak == math.inf:  # that only says how fast it grows at least
            exponent = max(exponent, suspect.exponent / 2)
        exponent = min(exponent, suspect.exponent)
        if exponent >= LEAST_GROWTH_EXPONENT:
            growths.append(Growth(site, axis, suspect.peak, exponent))
    return growths


def horizon_of(axis: InputAxis) -> int:
    """The largest size that has to work."""
    return axis.limit or UNLIMITED_GROWTH * axis.size


def _peaks(model: Executable, batch: Any) -> Peaks:
    """Each op's peak on the batch. It is empty if the model does not take that."""
    try:
        (execution,) = model.run([batch])
    except NumstabError:
        return {}
    return {} if execution.raised else execution.peaks


def _exponent(peak_before: float, peak_after: float, size_ratio: float) -> float:
    if not 0 < peak_before < peak_after < math.inf:
        return 0.0
    return math.log(peak_after / peak_before) / math.log(size_ratio)


def _grown(peak: float, size_ratio: float, exponent: float) -> float:
    return peak * math.exp(min(exponent * math.log(size_ratio), 200))
