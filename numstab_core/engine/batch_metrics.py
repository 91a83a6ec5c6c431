"""What scoring keeps of one batch, and how any number of those pool into an `Outcome`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.engine.slices.of_values import MeasuredTensor, worst_value_slices
from numstab_core.numerics.difference import Difference
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summary import SumOfSquares
from numstab_core.results.outputs.outcome import CHANGED_DECISIONS, CHANGED_INTEGERS, Metric, Outcome, SampleCount
from numstab_core.results.outputs.slices import OutputSlice, SliceMeasure
from numstab_core.results.vocabulary import Status
from numstab_core.rules.slices import allowance, unsafe_allowance

_LARGEST_POWER_OF_TEN = 300  # a float overflows soon after


class LogitChoices(NamedTuple):
    """An output read as logits, with one element for each row."""

    kl: NDArray[np.float64]
    reference: NDArray[np.int64]  # the first choice
    candidate: NDArray[np.int64]
    positions: NDArray[np.int64] | None  # within its sequence, from 0, if the rows are tokens


@dataclass(frozen=True)
class BatchMetrics:
    """The figures of one candidate on one batch. A `Scorer` makes them, and a task pools them into an `Outcome`.

    They are small beside the outputs, so that those of thousands of batches can be kept.
    """

    status: Status
    extent: SampleCount
    shapes: tuple[str, str] | None = None  # the candidate's and the reference's, if they differ
    differences: dict[str, Difference] = field(default_factory=dict)  # by the output's name, as are the next two
    choices: dict[str, LogitChoices] = field(default_factory=dict)
    logits: frozenset[str] = frozenset()  # the outputs that KL alone judges
    by_slices_alone: frozenset[str] = frozenset()  # outputs that count in the harm, but not in the SQNR of the whole
    kl_is_harm: bool = True  # whether KL counts towards the harm that ops are blamed for
    seen: tuple[Any, Any] | None = None  # what the task observed of the reference and of the candidate
    own_metric: tuple[float, float] | None = None  # the caller's metric, for the reference and for the candidate
    whole_numbers: tuple[int, int] = (0, 0)  # how many have changed, and how many there are
    decisions: tuple[int, int] = (0, 0)  # how many logits have changed their sign, and how many are positive
    tensors: tuple[MeasuredTensor, ...] = ()  # for the slices of values, which are pooled over the batches
    slices: tuple[OutputSlice, ...] = ()  # the worst of those of logits and integers
    focus: OutputSlice | None = None  # the task's, with its error here, if it lies in this batch


def check_scorable(extent: SampleCount) -> None:
    """Raise NumstabError if the reference's output has no values to compare."""
    if not extent.values:
        raise NumstabError(
            "The model returns no floating-point tensor, or only empty ones, so there is nothing to compare. If it "
            "returns only labels, have it return their scores too. Otherwise check that its inputs are not empty."
        )


def pool_batches(batch_metrics: Sequence[BatchMetrics]) -> Outcome:
    """Pool the batches into one outcome, without a task's metrics. It is unscored if any batch is."""
    extent = sum((batch.extent for batch in batch_metrics), SampleCount())
    failed = [batch for batch in batch_metrics if batch.status is not Status.SCORED]
    if failed:
        return _unscored(failed, extent)

    names = dict.fromkeys(name for batch in batch_metrics for name in batch.differences)
    judged_by_sqnr = [
        name for name in names if any(name in batch.differences and name not in batch.logits for batch in batch_metrics)
    ]
    sqnrs = {
        name: _pooled_sqnr([batch.differences[name] for batch in batch_metrics if name in batch.differences])
        for name in judged_by_sqnr or names
    }
    by_slices_alone = {name for batch in batch_metrics for name in batch.by_slices_alone}
    judged = (sqnr for name, sqnr in sqnrs.items() if name not in by_slices_alone)
    lowest_sqnr = min(judged, key=lambda sqnr: sqnr.value, default=Metric(math.inf))
    noise = None
    if judged_by_sqnr:
        noise = sum(10 ** min(-sqnr.value / 10, _LARGEST_POWER_OF_TEN) for sqnr in sqnrs.values())

    kl = top1 = None
    batch_choices = [choices for choices in worst_choices(batch_metrics) if choices]
    if batch_choices:
        kl = mean_of([choices.kl for choices in batch_choices])
        top1 = mean_of([choices.reference == choices.candidate for choices in batch_choices])
    focus = tuple(batch.focus for batch in batch_metrics if batch.focus)
    figures = {"sqnr_db": lowest_sqnr, "kl": kl, "top1": top1}
    return Outcome(
        status=Status.SCORED,
        sqnr_db=lowest_sqnr.value,
        kl=max(kl.value, 0.0) if kl else None,
        top1=top1.value if top1 else None,
        noise=noise,
        extent=extent,
        metrics=_changed_shares(batch_metrics),
        errors={name: figure.error for name, figure in figures.items() if figure and figure.error is not None},
        kl_is_harm=any(batch.kl_is_harm for batch in batch_metrics),
        slices=focus,
        focus_error=sum(part.error for part in focus),
    )


def _unscored(failed: list[BatchMetrics], extent: SampleCount) -> Outcome:
    """The outcome of a run with these failed batches. A failure of the reference goes before the candidate's."""
    first = next((batch for batch in failed if batch.status is Status.REFERENCE_NOT_FINITE), failed[0])
    unknown = math.nan if extent.rows else None  # None says that there are no logits
    return Outcome(first.status, sqnr_db=math.nan, kl=unknown, top1=unknown, shapes=first.shapes, extent=extent)


def _changed_shares(batch_metrics: Sequence[BatchMetrics]) -> dict[str, Metric]:
    """The shares of the output's integers and of its logits' decisions that changed, as far as it has those."""
    counts = {
        CHANGED_INTEGERS: [batch.whole_numbers for batch in batch_metrics],
        CHANGED_DECISIONS: [batch.decisions for batch in batch_metrics],
    }
    metrics = {}
    for name, of_batches in counts.items():
        changed = [count for count, _ in of_batches]
        totals = [total for _, total in of_batches]
        if any(totals):
            metrics[name] = replace(ratio_of(changed, totals), cases=sum(totals))
    return metrics


def pool_slices(batch_metrics: Sequence[BatchMetrics]) -> tuple[OutputSlice, ...]:
    """The slices of all the batches that are the worst under some thresholds, each with its batch in its name."""
    parts = [replace(part, batch=index) for index, batch in enumerate(batch_metrics) for part in batch.slices]
    tensors = [replace(tensor, batch=index) for index, batch in enumerate(batch_metrics) for tensor in batch.tensors]
    parts += worst_value_slices(tensors)

    worst = []
    for measure in SliceMeasure:
        alike = [part for part in parts if part.measure is measure]
        if alike:
            worst.append(max(alike, key=lambda part: part.error / allowance(part)))
            worst.append(max(alike, key=lambda part: part.error / unsafe_allowance(part)))
    if len(batch_metrics) == 1:
        return tuple(worst)
    return tuple(
        part if part.is_pooled else replace(part, name=f"{part.name} of input {part.batch + 1:,}") for part in worst
    )


def worst_choices(batch_metrics: Sequence[BatchMetrics]) -> list[LogitChoices | None]:
    """Each batch's choices in the one output that has the highest mean KL. None for a batch without that output."""

    def mean_kl(batch_choices: list[LogitChoices | None]) -> float:
        return mean_of([choices.kl for choices in batch_choices if choices]).value

    names = dict.fromkeys(name for batch in batch_metrics for name in batch.choices)
    by_output = ([batch.choices.get(name) for batch in batch_metrics] for name in names)
    return max(by_output, key=mean_kl, default=[None] * len(batch_metrics))


def mean_of(batches: Sequence[ArrayLike]) -> Metric:
    """The mean of all the batches' values, with its standard error.

    The values of one batch are correlated, so with several batches the error is taken between them.
    """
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


def _pooled_sqnr(differences: list[Difference]) -> Metric:
    """The SQNR of one output over all batches, with its standard error in dB."""
    total = sum(differences, Difference())
    decibels = sqnr_db(total.signal, total.noise)
    if not math.isfinite(decibels):
        return Metric(decibels)
    noise_shares = [_share_of_energy(batch.noise, total.noise) for batch in differences]
    signal_shares = [_share_of_energy(batch.signal, total.signal) for batch in differences]
    relative_error = ratio_of(noise_shares, signal_shares).error
    return Metric(decibels, error=relative_error and relative_error * 10 / math.log(10))


def _share_of_energy(part: SumOfSquares, total: SumOfSquares) -> float:
    return 10 ** ((part.decibels - total.decibels) / 10) if part else 0.0
