"""Searches for the fewest nodes that must stay in fp32. It takes runs of neighbours, so that few casts are needed."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

from numstab_core.backends.onnx.cast_plan import MOVES
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.engine.tracing.group_search import OpGroup, Parts, halves, split_groups

BudgetUse = Callable[[Collection[Node]], float]  # the share of the budget that is used with just these in the format

_FIRST_RUNS = 56  # for the first aim
_LATER_RUNS = 12  # for each further aim, which starts from the groups that are measured already
_MOST_TIGHTENINGS = 4  # of the aim for the batch that is searched, where the other batches need more room
_STRONGEST_TIGHTENING = 0.1
# Keeping a node in fp32 costs the bytes of its weights, and a base cost in bytes that stands for its time.
_NODES_SHARE = 0.1  # of the weights' bytes: the base costs of all nodes together
_LEAST_COST = 64  # is added to each base cost, for a graph that has no weights
_MOVES_CHEAPER = 100  # times, for a node that only moves values
_HEAVY = 8  # times the base cost, for the weights of a node that is worth two casts


class NodeSearch:
    """Finds which of a graph's `nodes` can take the format within a share of the budget. `used` runs the graph.

    It measures groups of nodes, each rounded alone. Their harms add up, so the runs for one aim serve for the next too.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node], used: BudgetUse) -> None:
        self._graph = graph
        self._allowed = set(nodes)
        self._used = used
        self._most_runs = _FIRST_RUNS
        self._costs: dict[Node, float] = {}
        self._heavy: set[Node] = set()
        base_cost = _LEAST_COST + _NODES_SHARE * graph.bytes / max(len(nodes), 1)
        for node in nodes:
            weight_bytes = sum(graph.weights[name].nbytes for name in graph.weights.keys() & node.inputs)
            self._costs[node] = weight_bytes + (base_cost / _MOVES_CHEAPER if node.op in MOVES else base_cost)
            if weight_bytes > _HEAVY * base_cost:
                self._heavy.add(node)
        self._groups = [OpGroup(nodes, harm=used(self._allowed))]

    def _cost(self, group: OpGroup[Node]) -> float:
        """What it costs to keep the group in fp32."""
        return sum(self._costs[node] for node in group.items)

    def narrow(self, aim: float, checked: BudgetUse) -> set[Node]:
        """The most nodes that can take the format and use no more of the budget than `aim`, as `checked` finds it."""
        own_aim = aim
        for _ in range(_MOST_TIGHTENINGS):
            split = partial(self._split, own_aim)
            self._groups = split_groups(self._groups, split, lambda nodes: self._used(set(nodes)), self._most_runs)
            self._most_runs = _LATER_RUNS
            taken = self._affordable(self._groups, own_aim)
            narrow = {node for group in taken for node in group.items}
            used = checked(narrow)
            if used <= aim:
                return self._with_fewer_casts(narrow)
            own_aim = max(aim / used, _STRONGEST_TIGHTENING) * min(sum(group.harm for group in taken), own_aim)

        narrow = set()  # harmless groups can fail together, so each is tried with those before it
        for group in sorted(taken, key=self._cost, reverse=True):
            with_group = narrow.union(group.items)
            if checked(with_group) <= aim:
                narrow = with_group
        return self._with_fewer_casts(narrow)

    def _affordable(self, groups: Sequence[OpGroup[Node]], aim: float) -> list[OpGroup[Node]]:
        """As many groups as fit the aim together, those with the least harm for each byte first."""
        taken = []
        room = aim
        for group in sorted(groups, key=lambda group: group.harm / max(self._cost(group), 1)):
            if group.harm <= room:
                taken.append(group)
                room -= group.harm
        return taken

    def _split(self, aim: float, groups: list[OpGroup[Node]]) -> tuple[OpGroup[Node], Parts[Node]] | None:
        """Picks the group whose splitting may save the most bytes, and gives its two parts. None if there is none."""
        taken = self._affordable(groups, aim)
        left_wide = [group for group in groups if group not in taken]
        if not left_wide:
            return None
        bytes_for_each_harm = max(self._cost(group) / group.harm for group in left_wide)

        def gain(group: OpGroup[Node]) -> float:
            """A group's own bytes if it is left in fp32, or else some of those that its harm keeps there."""
            if group not in taken:
                return self._cost(group)
            return min(group.harm * bytes_for_each_harm, self._cost(group)) / 2

        best = max((group for group in groups if len(group.items) > 1 and gain(group)), key=gain, default=None)
        if best is None:
            return None
        # Where the harm is everywhere, the few nodes with weights save most of the bytes for little of it.
        is_everywhere = sum(aim < group.harm < math.inf for group in groups) > 1 and best.harm < math.inf
        heavy = [node for node in best.items if node in self._heavy]
        light = [node for node in best.items if node not in self._heavy]
        if is_everywhere and heavy and light:
            return best, (heavy, light)
        return best, halves(best.items, self._costs.__getitem__)

    def _with_fewer_casts(self, narrow: set[Node]) -> set[Node]:
        """Gives each node that only moves values the format of its neighbours. That adds no rounding."""
        graph = self._graph
        moves = [node for node in graph.nodes.values() if node.op in MOVES and node in self._allowed]
        for node in reversed(moves):
            makers = [graph.makers.get(node.inputs[position]) for position in node.narrowable_inputs]
            readers = [reader for name in node.outputs for reader in graph.readers.get(name, ()) if reader.narrowable]
            has_wide_inputs = all(maker is not None and maker not in narrow for maker in makers)
            if has_wide_inputs and narrow.isdisjoint(readers):
                narrow.discard(node)
        for node in moves:
            if all(graph.makers.get(node.inputs[position]) in narrow for position in node.narrowable_inputs):
                narrow.add(node)
        return narrow
