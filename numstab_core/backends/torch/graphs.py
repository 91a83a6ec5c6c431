"""Walks autograd's graph."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def nodes_from(roots: Iterable[Any], is_beyond: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Yield each node that the roots depend on, once, the nearest first. The walk ends before one that `is_beyond`."""
    nodes = list(roots)
    seen = {None}
    for node in nodes:  # which grows as it is walked
        if node not in seen:
            seen.add(node)
            if not is_beyond(node):
                yield node
                nodes += (source for source, _ in node.next_functions)
