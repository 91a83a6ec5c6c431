"""What scoring keeps of one batch, and how any number of those pool into an `Outcome`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.difference import Difference
from numstab_core.numerics.measures import sqnr_db
from numstab_core.results.outcome import CHANGED_WHOLE, Metric, Outcome, SampleCount
from numstab_core.results.vocabulary import Status

FEWEST_VALUES = 8  # in a batch's outputs, or in a part of them, for its SQNR to mean something by itself


class Choices(NamedTuple):
    """An output read as logits, with one element for each row."""

    kl: NDArray[np.float64]
    reference: NDArray[np.int64]  # the first choice
    candidate: NDArray[np.int64]
    positions: NDArray[np.int64] | None  # within its sequence, from 0, if the rows are tokens


@dataclass(frozen=True)
class BatchMetrics:
    """It is small beside the outputs, so that there can be one for each of thousands of batches."""

    status: Status
    extent: SampleCount
    shapes: tuple[str, str] | None = None
    differences: dict[str, Difference] = field(default_factory=dict)  # by the output's name, as are the next two
    choices: dict[str, Choices] = field(default_factory=dict)
    logits: frozenset[str] = frozenset()  # those that KL alone judges
    kl_is_harm: bool = True
    seen: tuple[Any, Any] | None = None  # what the task observed of the reference and of the candidate
    own_metric: tuple[float, float] | None = None  # the caller's, for the reference itself and for the candidate
    whole_numbers: tuple[int, int] = (0, 0)  # how many have changed, and how many there are
    worst_part_db: float | None = None  # the lowest SQNR of a list's items, or of an output's small columns


def check_scorable(extent: SampleCount) -> None:
    if not extent.values:
        raise NumstabError(
            "The model returns no floating-point tensor, or only empty ones, so there is nothing to compare. If it "
            "returns only labels, have it return their scores too. Otherwise check that its inputs are not empty."
        )


def pooled(batch_metrics: Sequence[BatchMetrics]) -> Outcome:
    """Without a task's metrics. One batch that cannot be scored leaves the whole unscored."""
    extent = sum((batch.extent for batch in batch_metrics), SampleCount())
    if failed := [batch for batch in batch_metrics if batch.status is not Status.SCORED]:
        first = min(failed, key=lambda batch: batch.status is not Status.REFERENCE_NOT_FINITE)
        of_logits = math.nan if extent.rows else None
        return Outcome(first.status, math.nan, of_logits, of_logits, shapes=first.shapes, extent=extent)
    names = dict.fromkeys(name for batch in batch_metrics for name in batch.differences)
    others = [name for name in names if any(name in t.differences and name not in t.logits for t in batch_metrics)]
    sqnrs = [_sqnr([t.differences[name] for t in batch_metrics if name in t.differences]) for name in others or names]
    lowest = min(sqnrs, key=lambda found: found.value, default=Metric(math.inf))
    noise = sum(10 ** min(-found.value / 10, 300) for found in sqnrs) if others else None
    kl = top1 = None
    if choices := [own for own in worst_choices(batch_metrics) if own]:
        kl, top1 = mean_of([c.kl for c in choices]), mean_of([c.reference == c.candidate for c in choices])
    changed, whole = ([batch.whole_numbers[side] for batch in batch_metrics] for side in (0, 1))
    figures = {"sqnr_db": lowest, "kl": kl, "top1": top1}
    return Outcome(
        Status.SCORED,
        lowest.value,
        max(kl.value, 0.0) if kl else None,
        top1.value if top1 else None,
        noise,
        extent=extent,
        metrics={CHANGED_WHOLE: replace(ratio_of(changed, whole), cases=sum(whole))} if any(whole) else {},
        errors={name: found.error for name, found in figures.items() if found and found.error is not None},
        kl_is_harm=any(batch.kl_is_harm for batch in batch_metrics),
    )


def worst_error(batch_metrics: Sequence[BatchMetrics]) -> float | None:
    """A pooled SQNR lets large batches, or large parts of one, hide the ruin of small ones. None if there are none.

    An output of a few values can be near zero by chance, so among those the median batch stands for the worst.
    """
    wide, narrow = list[float](), list[float]()
    for batch in batch_metrics:
        parts = (part for name, part in batch.differences.items() if name not in batch.logits and part.signal)
        if sqnrs := [sqnr_db(part.signal, part.noise) for part in parts]:
            (wide if batch.extent.values >= FEWEST_VALUES else narrow).append(_as_share(min(sqnrs)))
    batches = wide + ([float(np.median(narrow))] if narrow else []) if len(batch_metrics) > 1 else []
    small = [_as_share(batch.worst_part_db) for batch in batch_metrics if batch.worst_part_db is not None]
    return max(batches + small, default=None)


def _as_share(decibels: float) -> float:
    return 10 ** min(-decibels / 20, 300)


def worst_choices(batch_metrics: Sequence[BatchMetrics]) -> list[Choices | None]:
    """Each batch's, for the one output that has the highest KL."""
    names = dict.fromkeys(name for batch in batch_metrics for name in batch.choices)
    by_name = ([batch.choices.get(name) for batch in batch_metrics] for name in names)
    return max(by_name, key=lambda own: mean_of([c.kl for c in own if c]).value, default=[None] * len(batch_metrics))


def mean_of(batches: Sequence[ArrayLike]) -> Metric:
    """Over all their values. Those of one batch are alike, so with several the error is taken between them."""
    parts = [np.asarray(batch, np.float64).ravel() for batch in batches]
    if len(parts) == 1:
        return ratio_of(parts[0], np.ones(parts[0].size))
    return ratio_of([part.sum() for part in parts], [part.size for part in parts])


def share_of(batches: Sequence[ArrayLike]) -> Metric:
    """The share of the cases that are true."""
    return replace(mean_of(batches), cases=sum(np.size(batch) for batch in batches))


def ratio_of(above: ArrayLike, below: ArrayLike) -> Metric:
    """One sum over another, with the standard error that their terms give if each pair is an independent draw."""
    x, y = np.asarray(above, np.float64), np.asarray(below, np.float64)
    with np.errstate(all="ignore"):
        ratio = x.sum() / y.sum()
        error = np.sqrt(np.square(x - ratio * y).sum() * np.divide(x.size, x.size - 1)) / y.sum()
    return Metric(float(ratio), float(error) if np.isfinite(error) else None)


def _sqnr(parts: list[Difference]) -> Metric:
    total = sum(parts, Difference())
    value = sqnr_db(total.signal, total.noise)
    if not math.isfinite(value):
        return Metric(value)
    noises = [10 ** ((part.noise.decibels - total.noise.decibels) / 10) if part.noise else 0 for part in parts]
    signals = [10 ** ((part.signal.decibels - total.signal.decibels) / 10) if part.signal else 0 for part in parts]
    relative = ratio_of(noises, signals).error
    return Metric(value, relative and relative * 10 / math.log(10))
