"""The slices of an output that has one error at each position: a KL for logits, or whether an integer changed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.engine.slices.of_values import TensorPlace
from numstab_core.results.outputs.slices import OutputSlice, SliceMeasure, index_text
from numstab_core.rules import slices as limits


def worst_kl_slices(
    place: TensorPlace, kl: NDArray[np.float64], lengths: NDArray[np.int64], are_surely_logits: bool
) -> Iterator[OutputSlice]:
    """The worst example, and the worst run of each length. `lengths` has each example's number of rows."""
    yield replace(_worst_example(place, SliceMeasure.KL, kl, lengths), is_strict=are_surely_logits)
    for run_length in limits.RUN_LENGTHS:
        if run_length < lengths.max():
            yield _worst_run(place, SliceMeasure.KL, kl, lengths, run_length)


def worst_changed_slices(place: TensorPlace, changed: NDArray[np.bool_]) -> Iterator[OutputSlice]:
    """The run of integers in which most have changed, and the example, if it has as many."""
    if changed.size < limits.ENOUGH_VALUES or not changed.any():
        return
    examples = len(changed) if changed[0].size >= limits.ENOUGH_VALUES else 1
    lengths = np.full(examples, changed.size // examples)
    yield _worst_run(place, SliceMeasure.CHANGED, changed.ravel(), lengths, limits.ENOUGH_VALUES)
    yield _worst_example(place, SliceMeasure.CHANGED, changed.ravel(), lengths)


def _worst_example(
    place: TensorPlace, measure: SliceMeasure, errors: NDArray[Any], lengths: NDArray[np.int64]
) -> OutputSlice:
    starts = np.cumsum(lengths) - lengths
    means = np.add.reduceat(errors, starts, dtype=np.float64) / lengths
    example = int(means.argmax())
    start, length = int(starts[example]), int(lengths[example])
    return OutputSlice(
        name=f"example {place.name}[{example}]" if place.dimensions > 1 else f"whole of {place.name}",
        measure=measure,
        error=float(means[example]),
        size=length,
        output=place.output,
        item=place.item,
        region=(slice(start, start + length),),
        is_example=True,
    )


def _worst_run(
    place: TensorPlace, measure: SliceMeasure, errors: NDArray[Any], lengths: NDArray[np.int64], run_length: int
) -> OutputSlice:
    """The run of this length with the highest mean error. It lies within one example."""
    example_of_row = np.repeat(np.arange(len(lengths)), lengths)
    means = np.lib.stride_tricks.sliding_window_view(errors, run_length).mean(1)
    is_in_one_example = example_of_row[: len(means)] == example_of_row[run_length - 1 :]
    start = int(np.where(is_in_one_example, means, -1).argmax())
    example = int(example_of_row[start])
    position = start - int(lengths[:example].sum())
    if run_length == 1:
        name = f"position {place.name}{index_text((example, position))}"
    else:
        name = f"run of positions {place.name}{index_text((example, slice(position, position + run_length)))}"
    return OutputSlice(
        name=name,
        measure=measure,
        error=float(means[start]),
        size=run_length,
        output=place.output,
        item=place.item,
        region=(slice(start, start + run_length),),
    )
