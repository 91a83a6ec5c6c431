"""What each group of layers costs in each format, and the best mix for a budget. Nothing here loads torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from numstab_core.analyses.quantize.quantize_options import Budget, Settings
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts, frontier_of

REST = "everything else"


@dataclass(frozen=True)
class LayerGroup:
    """Layers that must share a format."""

    weights: int
    sizes: dict[str, int]  # in bytes, in each format that they can be written in, and under KEEP as they are
    harms: dict[str, float]  # estimated, in each of those formats; empty before they are scored


@dataclass(frozen=True)
class LayerScores:
    settings: Settings
    groups: dict[str, LayerGroup]
    other_bytes: int  # of all else in the files of weights
    stored_bytes: int  # of the model as it is
    dtype: str  # that all else is stored and computed in
    stored_dtype: str
    floor: float = 0.0  # the harm of computing in `dtype`, measured
    logits: bool = True  # whether harm is KL, or else the error's energy over the output's
    notes: tuple[str, ...] = ()

    @property
    def weights(self) -> int:
        return sum(group.weights for group in self.groups.values())

    def bits_of(self, size: float) -> float:
        return 8 * (size - self.other_bytes) / self.weights

    def covers(self, wanted: Settings) -> bool:
        """Whether a search among these formats needs no other scores."""
        same_type = self.stored_dtype == "bf16" or wanted.needs_bf16 == self.settings.needs_bf16
        scored = wanted.schemes.keys() <= self.settings.schemes.keys()
        return scored and same_type and replace(wanted, formats=()) == replace(self.settings, formats=())

    def correction(self, estimated: float, measured: float) -> float:
        """What all estimates must be multiplied by, for one of them to be right."""
        return (measured - self.floor) / (estimated - self.floor) if min(estimated, measured) > self.floor else 1.0

    def search(self, formats: Sequence[str], correction: float = 1.0) -> MixSearch:
        names, groups = [KEEP, *(name for name in formats if name != KEEP)], list(self.groups.values())
        sizes = np.array([[group.sizes.get(name, 0) for name in names] for group in groups])
        errors = correction * np.array([[group.harms.get(name, 0.0) for name in names] for group in groups])
        offered = np.array([[name in group.sizes for name in names] for group in groups])
        errors[~offered] = math.inf
        offered[:, 0] = (KEEP in formats) | ~offered[:, 1:].any(1)
        rest = np.arange(len(names)) == 0
        costs = FormatCosts(
            [*self.groups, REST],
            names,
            np.vstack([sizes, rest * self.other_bytes]),
            np.vstack([errors, rest * self.floor]),
            np.vstack([offered, rest]),
            np.full(len(groups) + 1, -1),
            self.stored_bytes,
            self.weights,
            "kl" if self.logits else "output",
        )
        # A format that some layers cannot take leaves them wide, which is no mix of these unless that is allowed.
        whole = [name for name, fits in zip(names[1:], offered.T[1:], strict=True) if (fits | offered[:, 0]).all()]
        return MixSearch(costs, frontier_of(costs, names[1:]), whole, [])

    def within(self, search: MixSearch, budget: Budget) -> Mix:
        if budget.max_kl is not None:
            return search.within_error(budget.max_kl)
        if budget.bits is None:
            return search.within_size(budget.size or 0)  # without a budget, there is one format
        mix = search.within_size(self.other_bytes + budget.bits * self.weights / 8)
        return replace(mix, met=round(self.bits_of(mix.bytes), 2) <= budget.bits)  # NVFP4's 4.5 bits are a hair more

    def check_reachable(self, formats: Sequence[str], budget: Budget) -> None:
        """It needs no harms, so it comes before the work."""
        smallest = self.within(self.search(formats), budget)
        if (budget.bits or budget.size) and not smallest.met:
            raise NumstabError(
                f"No mix of these formats fits {budget}. The smallest has {self.bits_of(smallest.bytes):.2f} bits per "
                f"weight, and takes {size_text(smallest.bytes)}, of which {size_text(self.other_bytes)} is not "
                "quantised."
            )
