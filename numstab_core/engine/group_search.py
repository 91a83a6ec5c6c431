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
    items: Sequence[Item]  # in the order in which they run
    harm: float  # with only these rounded


Parts = tuple[Sequence[Item], Sequence[Item]]


def halves(items: Sequence[Item], size_of: Callable[[Item], float]) -> Parts[Item]:
    """Neighbours stay together."""
    sizes = list(accumulate(map(size_of, items)))
    middle = min(max(bisect.bisect(sizes, sizes[-1] / 2), 1), len(sizes) - 1)
    return items[:middle], items[middle:]


def halved(
    groups: Sequence[OpGroup[Item]],
    split: Callable[[list[OpGroup[Item]]], tuple[OpGroup[Item], Parts[Item]] | None],
    harm_of: Callable[[Sequence[Item]], float],
    most_runs: int,
) -> list[OpGroup[Item]]:
    """The same items in more groups. `split` picks the next group, and gives its two parts."""
    groups, runs = list(groups), 0
    while runs < most_runs and (chosen := split(groups)):
        group, (some, rest) = chosen
        first = OpGroup(some, harm_of(some))
        is_known = len(rest) > 1 and first.harm < _NEGLIGIBLE * group.harm < math.inf
        second = OpGroup(rest, group.harm - first.harm if is_known else harm_of(rest))
        groups[(place := groups.index(group)) : place + 1] = first, second
        runs += 2 - is_known
    return groups
