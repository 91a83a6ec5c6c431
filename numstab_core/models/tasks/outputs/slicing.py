"""Hands the tensors of one batch's output to engine/slices, which measures their parts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.slices.of_pictures import Images
from numstab_core.engine.slices.of_sequences import worst_changed_slices, worst_kl_slices
from numstab_core.engine.slices.of_values import MeasuredTensor, TensorPlace, measure_tensor
from numstab_core.models.tasks.outputs.picking import NamedTensors, example_lengths
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import fill_of, shared_fill
from numstab_core.numerics.rounding import widen
from numstab_core.results.outputs.slices import OutputSlice, tensor_name
from numstab_core.rules.slices import NEAR_TIE

TensorPairs = list[tuple[Tensor, Tensor]]  # the reference's and the candidate's, for each tensor of one output


def comparable_arrays(
    reference: Tensor, candidate: Tensor, are_logits: bool
) -> tuple[NDArray[Any], NDArray[Any], NDArray[np.bool_] | None]:
    """Both tensors as arrays of the reference's type, and the elements that both fill with a mask's value, if any."""
    expected = widen(as_array(reference))
    actual = as_array(candidate.to(reference.dtype))
    masked = shared_fill(expected, actual, (FP32, format_of_dtype(candidate.dtype)))
    if are_logits and masked is not None:  # KL says how much a choice matters that only the reference masks
        masked = masked | fill_of(expected)
    return expected, actual, masked


class Slicer:
    """Gathers what a batch's `BatchMetrics` keeps of its slices, as the scorer goes through its outputs."""

    def __init__(self, batch: Batch) -> None:
        self.tensors: list[MeasuredTensor] = []
        self.slices: list[OutputSlice] = []
        self.decisions = (0, 0)  # how many have flipped, and how many are yes on either side
        self._batch = batch

    def add_values(self, output: str, pairs: TensorPairs, are_logits: bool) -> None:
        for place, (reference, candidate) in zip(_places(output, pairs), pairs, strict=True):
            self.tensors.append(measure_tensor(place, *comparable_arrays(reference, candidate, are_logits)))

    def add_images(
        self, output: str, pairs: TensorPairs, slices_of: Callable[[TensorPlace, Images, Images], Iterator[OutputSlice]]
    ) -> None:
        for place, (reference, candidate) in zip(_places(output, pairs), pairs, strict=True):
            self.slices += slices_of(place, as_array(reference.float()), as_array(candidate.float()))

    def add_logits(
        self, output: str, pairs: TensorPairs, kl: NDArray[np.float64], softmax: bool, guessed: bool
    ) -> None:
        """`kl` has an element for each row of all the pairs. The last two arguments are as in a `LogitsSpec`."""
        start = 0
        for place, (reference, candidate) in zip(_places(output, pairs), pairs, strict=True):
            lengths = example_lengths(reference, self._batch)
            stop = start + int(lengths.sum())
            self.slices += worst_kl_slices(place, kl[start:stop], lengths, are_surely_logits=not guessed)
            start = stop
            if not softmax and not guessed:
                flipped = ((reference > 0) != (candidate > 0)) & (reference.abs() > NEAR_TIE)
                positive = (reference > 0) | flipped
                self.decisions = (self.decisions[0] + int(flipped.sum()), self.decisions[1] + int(positive.sum()))

    def add_integers(self, reference: NamedTensors, candidate: NamedTensors) -> None:
        for (path, expected), (_, actual) in zip(reference, candidate, strict=True):
            output = path.removeprefix(".")
            place = TensorPlace(output, 0, tensor_name(output, None), expected.dim())
            self.slices += worst_changed_slices(place, as_array(expected != actual))


def _places(output: str, pairs: TensorPairs) -> Iterator[TensorPlace]:
    for item, (reference, _) in enumerate(pairs):
        yield TensorPlace(output, item, tensor_name(output, item if len(pairs) > 1 else None), reference.dim())
