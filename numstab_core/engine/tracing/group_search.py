"""Finds where the harm lies without gradients: by rounding groups of ops, and splitting the groups that matter."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, TypeVar

Item = TypeVar("Item")

_NEGLIGIBLE = 0.05  # of a group's harm. If one half has less, the other has the rest, which saves its run.


@dataclass(frozen=True, eq=False)
class OpGroup(Generic[Item]):
    """Ops, sites or nodes that are rounded together in one run, and the harm that this does to the output."""

    items: Sequence[Item]  # in the order in which they run
    harm: float  # with only these rounded


Parts = tuple[Sequence[Item], Sequence[Item]]


def halves(items: Sequence[Item], size_of: Callable[[Item], float]) -> Parts[Item]:
    """Cuts the items into a first and a second part of about the same total size. Neither is empty."""
    sizes = list(accumulate(map(size_of, items)))
    middle = min(max(bisect.bisect(sizes, sizes[-1] / 2), 1), len(sizes) - 1)
    return items[:middle], items[middle:]


def split_groups(
    groups: Sequence[OpGroup[Item]],
    split: Callable[[list[OpGroup[Item]]], tuple[OpGroup[Item], Parts[Item]] | None],
    harm_of: Callable[[Sequence[Item]], float],
    most_runs: int,
) -> list[OpGroup[Item]]:
    """Splits groups and measures their parts, until `split` gives None or the runs are used up.

    `split` picks the next group and gives its two parts. `harm_of` runs the model with only some items rounded.
    Returns the same items in more groups.
    """
    groups = list(groups)
    runs = 0
    while runs < most_runs:
        chosen = split(groups)
        if chosen is None:
            break
        group, (first_items, second_items) = chosen
        first_harm = harm_of(first_items)
        runs += 1
        if len(second_items) > 1 and first_harm < _NEGLIGIBLE * group.harm < math.inf:
            second_harm = group.harm - first_harm
        else:
            second_harm = harm_of(second_items)
            runs += 1
        index = groups.index(group)
        groups[index : index + 1] = [OpGroup(first_items, first_harm), OpGroup(second_items, second_harm)]
    return groups
