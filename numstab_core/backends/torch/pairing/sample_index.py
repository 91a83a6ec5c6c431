"""Looks up, among many samples of tensors, the few that can be alike with a given one."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_SKETCH_VALUES = 16  # enough to tell unrelated samples apart, and so few that thousands are checked in microseconds
_SLACK = 1.001  # on the noise that is allowed, so that the order of a sum cannot lose a match


class SampleIndex:
    """Numbered samples. ActivationPatcher asks it which of the reference's calls are worth comparing with a call.

    The noise in a few of a sample's values is at most that in all of them. So a sketch of those few rules out nearly
    all the samples in one array operation, and never one whose SQNR is above `least_db`.
    """

    def __init__(self, samples: Mapping[int, Tensor], least_db: float) -> None:
        numbers_by_length: defaultdict[int, list[int]] = defaultdict(list)
        for number, sample in samples.items():
            numbers_by_length[len(sample)].append(number)
        noise_share = _SLACK * 10 ** (-least_db / 10)
        self._numbers: dict[int, NDArray[np.int64]] = {}
        self._sketches: dict[int, NDArray[np.float64]] = {}
        self._allowed_noise: dict[int, NDArray[np.float64]] = {}
        for length, numbers in numbers_by_length.items():
            energies = np.array([float(samples[number].square().sum()) for number in numbers])
            self._numbers[length] = np.array(numbers)
            self._sketches[length] = np.stack([_sketch(samples[number]) for number in numbers])
            self._allowed_noise[length] = noise_share * energies

    def near(self, sample: Tensor) -> set[int]:
        """The numbers of all the samples that are alike with this one, and perhaps of a few that are not."""
        length = len(sample)
        if length not in self._numbers:
            return set()
        least_noise = np.square(self._sketches[length] - _sketch(sample)).sum(1)
        return set(self._numbers[length][least_noise <= self._allowed_noise[length]].tolist())


def _sketch(sample: Tensor) -> NDArray[np.float64]:
    """A few of the sample's values, evenly spaced."""
    values: NDArray[np.float64] = sample.cpu().numpy()
    count = min(len(values), _SKETCH_VALUES)
    return values[np.arange(count) * len(values) // count]
