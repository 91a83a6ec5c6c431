"""Searches for the fewest nodes that must stay in fp32. It takes runs of neighbours, so that few casts are needed."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.engine.group_search import OpGroup, Parts, halved, halves

Used = Callable[[Collection[Node]], float]  # the share of the budget that it takes to have just these in the format

_FIRST_RUNS, _LATER_RUNS = 56, 8
_NODES_SHARE = 0.1  # of the weights' bytes: what all nodes together count as, for the time that they take in fp32
_LEAST_COST = 64
_HEAVY = 8  # times that cost, for the weights of a node that is worth two casts


class NodeSearch:
    """The harms of groups that are rounded alone add up, so the runs for one aim serve for the next too."""

    def __init__(self, graph: Graph, nodes: Sequence[Node], used: Used) -> None:
        """`nodes` are those that may take the format."""
        self._graph, self._allowed, self._used, self._runs = graph, set(nodes), used, _FIRST_RUNS
        fixed = _LEAST_COST + _NODES_SHARE * graph.bytes / max(len(nodes), 1)
        weights = {node: sum(graph.weights[n].nbytes for n in graph.weights.keys() & node.inputs) for node in nodes}
        self._costs = {node: size + (fixed / 100 if node.op in MOVES else fixed) for node, size in weights.items()}
        self._heavy = {node for node, size in weights.items() if size > _HEAVY * fixed}
        self._groups = [OpGroup(nodes, used(self._allowed))]

    def _cost(self, group: OpGroup[Node]) -> float:
        """Of keeping it in fp32."""
        return sum(map(self._costs.__getitem__, group.items))

    def narrow(self, aim: float, checked: Used) -> set[Node]:
        """The most that stays within this share of the budget, as `checked` finds it."""
        self._groups = halved(self._groups, partial(self._split, aim), lambda some: self._used(set(some)), self._runs)
        taken, self._runs = self._cheapest(self._groups, aim), _LATER_RUNS
        if checked(narrow := _nodes_of(taken)) > aim:  # estimates are rough, and harmless groups can fail together
            narrow = set()
            for group in sorted(taken, key=self._cost, reverse=True):
                narrow = more if checked(more := narrow | set(group.items)) <= aim else narrow
        return self._with_fewer_casts(narrow)

    def _cheapest(self, groups: Sequence[OpGroup[Node]], aim: float) -> list[OpGroup[Node]]:
        """The least harm for each byte first, as many as fit."""
        taken = []
        for group in sorted(groups, key=lambda group: group.harm / max(self._cost(group), 1)):
            if group.harm <= aim:
                taken.append(group)
                aim -= group.harm
        return taken

    def _split(self, aim: float, groups: list[OpGroup[Node]]) -> tuple[OpGroup[Node], Parts[Node]] | None:
        """The group with most to gain: its own bytes if it is left in fp32, or else those that its harm keeps there."""
        taken = self._cheapest(groups, aim)
        if not (left := [group for group in groups if group not in taken]):
            return None
        price = max(self._cost(group) / group.harm for group in left)

        def gain(group: OpGroup[Node]) -> float:
            return min(group.harm * price, self._cost(group)) / 2 if group in taken else self._cost(group)

        if not (group := max((each for each in groups if each.items[1:] and gain(each)), key=gain, default=None)):
            return None
        # Where the harm is everywhere, the few nodes with weights save most of the bytes for little of it.
        heavy, light = ([node for node in group.items if (node in self._heavy) == wanted] for wanted in (True, False))
        is_everywhere = sum(aim < each.harm < math.inf for each in groups) > 1 and group.harm < math.inf
        return group, (heavy, light) if heavy and light and is_everywhere else halves(
            group.items, self._costs.__getitem__
        )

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


def _nodes_of(groups: Sequence[OpGroup[Node]]) -> set[Node]:
    return {node for group in groups for node in group.items}
