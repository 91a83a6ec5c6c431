"""Finds the tensors in nested containers, and names each by its path joined with dots."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.tensor import Entry
from numstab_core.results.skipped import Skipped

Children = Iterable[tuple[str | None, Any]]  # a key of None adds nothing to the name
Leaf = tuple[list[str], Any]

# Stands for the leaves of a container that is referred to more often than the limit lets them be named.
TOO_MANY_NAMES = Skipped("", "further names of tensors that are listed already, and more of them than the limit")


@dataclass(slots=True)
class _Visit:
    """A container that has been entered, and where its leaves lie among all that were found."""

    container: Any  # holding it keeps its id its own
    depth: int  # how many keys lead to it
    first: int  # its leaves are those from here to `end`
    end: int | None = None  # None while it is being walked


def leaves(root: Any, children: Callable[[Any], Children | None], source: str) -> Iterator[Leaf]:
    """Each leaf, for which `children` gives None, in order and under each of its paths.

    A container is walked once. Where it is referred to again, the leaves found then are given again with new keys, or
    `TOO_MANY_NAMES` is. A reference back to a container from inside it gives nothing.
    """
    visits: dict[int, _Visit] = {}
    all_leaves: list[Leaf] = []
    keys: list[str] = []
    repeated = 0
    pending: list[tuple[_Visit, Iterator[tuple[str | None, Any]]]] = [(_Visit(None, 0, 0), iter([(None, root)]))]
    while pending:
        parent, siblings = pending[-1]
        child = next(siblings, None)
        if child is None:
            parent.end = len(all_leaves)
            pending.pop()
            continue
        key, value = child
        keys[parent.depth :] = [] if key is None else [key]
        new_leaves: list[Leaf] = []
        visit = visits.get(id(value))
        if visit:
            count = 0 if visit.end is None else visit.end - visit.first
            if repeated + count <= limits.NAMES_PER_TENSOR * (len(all_leaves) - repeated) + limits.NAMES_ALLOWANCE:
                new_leaves = [
                    (keys + path[visit.depth :], leaf) for path, leaf in all_leaves[visit.first : visit.first + count]
                ]
            elif count:
                new_leaves = [(list(keys), TOO_MANY_NAMES)]
            repeated += len(new_leaves)
        else:
            inside = children(value)
            if inside is None:
                new_leaves = [(list(keys), value)]
            elif inside != ():
                visits[id(value)] = _Visit(value, depth=len(keys), first=len(all_leaves))
                pending.append((visits[id(value)], iter(inside)))
        for path, _ in new_leaves:
            if len(path) > limits.NESTING:
                raise NumstabError(f"{source} nests a tensor {len(path):,} levels deep; the limit is {limits.NESTING}.")
        all_leaves += new_leaves
        yield from new_leaves


def prefixed(name: str, entries: Iterable[Entry]) -> list[Entry]:
    """Put `name` in front of the name of each entry."""
    return [replace(entry, name=".".join(filter(None, (name, entry.name)))) for entry in entries]
