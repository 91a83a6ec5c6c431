"""Walks autograd's graph, and sends gradients through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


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


def gradients_of(output: Tensor, leaves: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor | None]:
    """Do what `torch.autograd.grad` does, also through a reentrant checkpoint, which needs a plain `backward`."""
    nodes = list(nodes_from([output.grad_fn]))
    if not any(isinstance(node, BackwardCFunction) for node in nodes):
        return torch.autograd.grad(output, leaves, upstream, allow_unused=True)
    earlier = {leaf: leaf.grad for leaf in (*leaves, *(node.variable for node in nodes if hasattr(node, "variable")))}
    try:
        for leaf in earlier:
            leaf.grad = None
        output.backward(upstream)
        return [leaf.grad for leaf in leaves]
    finally:
        for leaf, gradient in earlier.items():
            leaf.grad = gradient
