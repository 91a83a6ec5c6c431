"""The nodes whose GPU kernels keep a running total in the node's own type, and so round after each term."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.numerics.formats import Format


def accumulates(node: Node) -> bool:
    is_scatter = node.op in ("ScatterElements", "ScatterND")
    return node.op == "CumSum" or (is_scatter and node.attribute("reduction") == b"add")


def added_in_turn(node: Node, operands: Sequence[Value], format: Format) -> NDArray[np.float32]:
    """The result of a node that `accumulates`, with its total rounded to the format after each term."""
    with np.errstate(all="ignore"):
        totals = operands[0].astype(format.dtype)
        if node.op == "CumSum":
            _cumulate(node, np.moveaxis(totals, operands[1].item(), 0))
        else:
            np.add.at(totals, _targets(node, operands[1]), operands[2].astype(format.dtype))
    return np.asarray(totals, np.float32)


def _cumulate(node: Node, terms: NDArray[Any]) -> None:
    """Replaces the terms by their running sums along the first axis."""
    terms = terms[::-1] if node.attribute("reverse") else terms
    sums = np.cumsum(terms, 0, terms.dtype)
    if node.attribute("exclusive"):
        terms[:1] = 0
        terms[1:] = sums[:-1]
    else:
        terms[...] = sums


def _targets(node: Node, indices: NDArray[Any]) -> tuple[NDArray[Any], ...]:
    """A scatter's indices as NumPy takes them, with an array for each axis."""
    if node.op == "ScatterND":
        return tuple(np.moveaxis(indices, -1, 0))
    by_axis: list[NDArray[Any]] = list(np.indices(indices.shape, sparse=True))
    by_axis[node.attribute("axis", 0)] = indices
    return tuple(by_axis)
