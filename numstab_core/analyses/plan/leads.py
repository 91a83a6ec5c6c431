"""What a search for a fix starts from: where the model has failed so far, and where its values will grow."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.backend import BackendModel
from numstab_core.engine.evaluate import Evaluation
from numstab_core.engine.judging.growth import growing_past, has_less_range
from numstab_core.engine.precision import expand_recipe, other_16_bit_format
from numstab_core.engine.scorer import Scoring
from numstab_core.engine.tracing.worst_batches import worst_batches
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Recipe

_ROOM_AT_THE_LARGEST_SIZE = 2  # times a forecast peak. It is a guess at the worst case already, so one bit will do.


@dataclass(frozen=True)
class Leads:
    """The failures that a search has to mend, all on the batches that are not held out."""

    plain_cast: Evaluation
    near_miss: Evaluation | None  # a fix that an earlier search found, and that failed where that search had not looked
    budget: ErrorBudget
    forecast_peaks: dict[Site, float]  # that a fix must hold with its usual headroom, so that larger inputs fit

    @cached_property
    def focus(self) -> OutputSlice | None:
        """The slice to mend, if the whole output would hide it."""
        return self.budget.hidden_slice((self.near_miss or self.plain_cast).outcome())

    @property
    def task(self) -> Scoring:
        """The model's task, in which that slice's error counts as harm."""
        focus = self.focus
        task = self.plain_cast.task
        return task.focused_on(focus, self.plain_cast.batches[focus.batch]) if focus else task

    def worst_batches(self) -> list[int]:
        """The indices of the few batches to search on."""
        indices = worst_batches(self.near_miss or self.plain_cast, HEADROOM_BITS, self.focus)
        if self.near_miss:
            indices += worst_batches(self.plain_cast, HEADROOM_BITS)
        return list(dict.fromkeys(indices))


def forecast_peaks(model: BackendModel, format: str, task: Scoring, batches: Sequence[Any]) -> dict[Site, float]:
    """For each op that would outgrow the format on a larger input, the peak that stands for that in a search.

    The growth is measured in the other 16-bit format, in which nothing overflows.
    """
    if not has_less_range(FORMATS[format]):
        return {}
    wider = model.under(expand_recipe(Recipe.CAST, other_16_bit_format(format)))
    growths = growing_past(FORMATS[format].largest / _ROOM_AT_THE_LARGEST_SIZE, wider, task, batches)
    share = _ROOM_AT_THE_LARGEST_SIZE / 2**HEADROOM_BITS
    return {growth.site: share * growth.peak_at_horizon for growth in growths}
