"""Finds the tensors in nested containers, and names each by its path joined with dots."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.tensor import Entry
from numstab_core.results.run import Skipped

Children = Iterable[tuple[str | None, Any]]  # a key of None adds nothing to the name
Leaf = tuple[list[str], Any]

# Stands for the leaves of a container that is referred to more often than the limit lets them be named.
TOO_MANY_NAMES = Skipped("", "further names of tensors that are listed already, and more of them than the limit")


@dataclass(slots=True)
class _Visit:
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
    found: list[Leaf] = []
    keys: list[str] = []
    repeated = 0
    pending: list[tuple[_Visit, Iterator[tuple[str | None, Any]]]] = [(_Visit(None, 0, 0), iter([(None, root)]))]
    while pending:
        parent, siblings = pending[-1]
        if (child := next(siblings, None)) is None:
            parent.end = len(found)
            pending.pop()
            continue
        key, value = child
        keys[parent.depth :] = [] if key is None else [key]
        new: list[Leaf] = []
        if visit := visits.get(id(value)):
            count = 0 if visit.end is None else visit.end - visit.first
            if repeated + count <= limits.NAMES_PER_TENSOR * (len(found) - repeated) + limits.NAMES_ALLOWANCE:
                new = [(keys + path[visit.depth :], leaf) for path, leaf in found[visit.first : visit.first + count]]
            elif count:
                new = [(list(keys), TOO_MANY_NAMES)]
            repeated += len(new)
        elif (inside := children(value)) is None:
            new = [(list(keys), value)]
        elif inside != ():
            visits[id(value)] = _Visit(value, len(keys), len(found))
            pending.append((visits[id(value)], iter(inside)))
        for path, _ in new:
            if len(path) > limits.NESTING:
                raise NumstabError(f"{source} nests a tensor {len(path):,} levels deep; the limit is {limits.NESTING}.")
        found += new
        yield from new


def prefixed(name: str, entries: Iterable[Entry]) -> list[Entry]:
    """The entries of something that itself has a name."""
    return [replace(entry, name=".".join(filter(None, (name, entry.name)))) for entry in entries]
