"""Finds the tensors in nested containers, and names each by its path joined with dots."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits

Children = Iterable[tuple[str | None, Any]]  # a key of None adds nothing to the name


def leaves(root: Any, children: Callable[[Any], Children | None], source: str) -> Iterator[tuple[list[str], Any]]:
    """Each leaf, for which `children` gives None, in order and with its keys.

    A container is entered once, however often it is referred to, so cycles and repeats cost nothing.
    """
    entered: dict[int, Any] = {}  # holding each container keeps its id its own
    keys: list[str] = []
    pending: list[tuple[int, Iterator[tuple[str | None, Any]]]] = [(0, iter([(None, root)]))]
    while pending:
        depth, siblings = pending[-1]
        if (child := next(siblings, None)) is None:
            pending.pop()
            continue
        key, value = child
        keys[depth:] = [] if key is None else [key]
        if id(value) in entered:
            continue
        if (inside := children(value)) is None:
            if len(keys) > limits.NESTING:
                raise NumstabError(f"{source} nests a tensor {len(keys):,} levels deep; the limit is {limits.NESTING}.")
            yield list(keys), value
        elif inside != ():
            entered[id(value)] = value
            pending.append((len(keys), iter(inside)))
