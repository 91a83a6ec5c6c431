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
class Group(Generic[Item]):
    items: Sequence[Item]  # neighbours, in the order in which they run
    size: float
    harm: float  # with only these rounded


def halved(
    items: Sequence[Item],
    harm: float,
    size_of: Callable[[Item], float],
    harm_of: Callable[[Sequence[Item]], float],
    choose: Callable[[list[Group[Item]]], Group[Item] | None],
    most_runs: int,
) -> list[Group[Item]]:
    """The items in groups, in order. `harm` is that of them all, and `choose` picks the next group to split in two."""
    groups, runs = [Group(items, sum(map(size_of, items)), harm)], 0
    while runs < most_runs and (group := choose(groups)):
        sizes = list(accumulate(map(size_of, group.items)))
        middle = min(max(bisect.bisect(sizes, group.size / 2), 1), len(sizes) - 1)
        first = Group(group.items[:middle], sizes[middle - 1], harm_of(group.items[:middle]))
        rest = group.items[middle:]
        is_known = len(rest) > 1 and first.harm < _NEGLIGIBLE * group.harm < math.inf
        second = Group(rest, group.size - first.size, group.harm - first.harm if is_known else harm_of(rest))
        groups[(place := groups.index(group)) : place + 1] = first, second
        runs += 2 - is_known
    return groups
