"""Searches for the fewest nodes that must stay in fp32. It takes runs of neighbours, so that few casts are needed."""

import math
from collections.abc import Callable, Collection, Sequence

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.narrowing import MOVES
from numstab_core.execution.bisection import tipping_op
from numstab_core.execution.halving import Group, halved

Used = Callable[[Collection[Node]], float]  # the share of the budget that it takes to have just these in the format

_MOST_RUNS, _MOST_CHECKS = 56, 4
_NODES_SHARE = 0.1  # of the weights' bytes: what all nodes together count as, for the time that they take in fp32
_LEAST_COST = 64


class NodeSearch:
    """The harms of groups that are rounded alone add up, so one set of runs serves for any aim."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], used: Used, aim: float) -> None:
        self._graph, self._allowed = graph, set(nodes)
        fixed = _LEAST_COST + _NODES_SHARE * graph.bytes / max(len(nodes), 1)

        def cost(node: Node) -> float:
            weights = [graph.weights[name].nbytes for name in set(node.inputs) if name in graph.weights]
            return sum(weights) + fixed * (node.op not in MOVES or 0.01)

        def harm_of(chosen: Sequence[Node]) -> float:
            return used(set(chosen))

        self._groups = halved(nodes, harm_of(nodes), cost, harm_of, lambda all_: _to_split(all_, aim), _MOST_RUNS)

    def narrow(self, aim: float, used: Used | None = None) -> set[Node]:
        """The most that stays within this share of the budget: by estimate, or if `used` is given, by running it."""
        taken = _cheapest(self._groups, aim)
        for _ in range(_MOST_CHECKS if used else 0):
            assert used
            if not taken or (found := used(_nodes_of(taken))) <= aim:
                break
            if found == math.inf:  # groups that are harmless apart can fail together
                taken.remove(tipping_op(taken, lambda some: used(_nodes_of(some)) == math.inf) or taken[-1])
            else:
                taken = _cheapest(taken[:-1], sum(group.harm for group in taken) * aim / found)
        return self._with_fewer_casts(_nodes_of(taken))

    def _with_fewer_casts(self, narrow: set[Node]) -> set[Node]:
        """A node that only moves values takes the format of its neighbours. Neither step adds any rounding."""
        graph = self._graph
        moves = [node for node in graph.nodes.values() if node.op in MOVES and node in self._allowed]
        for node in reversed(moves):
            sources = (node.inputs[place] for place in node.narrowable_inputs)
            readers = [each for name in node.outputs for each in graph.readers.get(name, ()) if each.narrowable]
            if not narrow.intersection(readers) and all(
                name in graph.makers and graph.makers[name] not in narrow for name in sources
            ):
                narrow.discard(node)
        for node in moves:
            if all(graph.makers.get(node.inputs[place]) in narrow for place in node.narrowable_inputs):
                narrow.add(node)
        return narrow


def _nodes_of(groups: Sequence[Group[Node]]) -> set[Node]:
    return {node for group in groups for node in group.items}


def _cheapest(groups: Sequence[Group[Node]], aim: float) -> list[Group[Node]]:
    """The least harm for each byte first, as many as fit."""
    taken = []
    for group in sorted(groups, key=lambda group: group.harm / group.size if group.size else 0):
        if group.harm <= aim:
            taken.append(group)
            aim -= group.harm
    return taken


def _to_split(groups: list[Group[Node]], aim: float) -> Group[Node] | None:
    """The one with most to gain: its own bytes if it is left in fp32, or else those that its harm keeps there."""
    taken = _cheapest(groups, aim)
    if not (left := [group for group in groups if group not in taken]):
        return None
    price = max(group.size / group.harm for group in left if group.harm) if any(g.harm <= aim for g in left) else 0

    def gain(group: Group[Node]) -> float:
        return min(group.harm * price, group.size) / 2 if group in taken else group.size

    return max((group for group in groups if len(group.items) > 1 and gain(group)), key=gain, default=None)
