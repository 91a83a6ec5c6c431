"""What can go wrong in a graph on other inputs than those that were run."""

from collections.abc import Iterator

from numstab_core.backends.onnx.cast_plan import MOVES, CastPlan
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.running.intermediates import has_unknown_intermediates
from numstab_core.backends.onnx.running.interpreter import GraphRuntime
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.engine.ops import op_names


def lost_epsilons(graph: Graph, cast_plan: CastPlan) -> Iterator[tuple[Node, str]]:
    """Each small constant that a node adds or clamps to and that is rounded to zero, by name and with that node."""
    for node, operand_formats in cast_plan.operands.items():
        if function_of(node) not in op_names.EPSILON_USERS:
            continue
        for position, format in operand_formats.items():
            name = node.inputs[position]
            values = cast_plan.constants.get(name, graph.weights.get(name))
            if values is not None and values.size == 1 and 0 < values.item() <= format.smallest / 2:
                yield node, name


def unmeasured_nodes(machine: GraphRuntime, cast_plan: CastPlan) -> dict[Node, str]:
    """The rounded nodes that no run so far has shown to be sound, each with the reason."""
    unknown = (node for node in cast_plan.operands if cast_plan.may_overflow(node) and has_unknown_intermediates(node))
    reasons = dict.fromkeys(unknown, "what its kernel holds in 16 bits is not known")
    return reasons | dict.fromkeys(unreached_nodes(machine, cast_plan), "no input entered its branch or loop")


def unreached_nodes(machine: GraphRuntime, cast_plan: CastPlan) -> list[Node]:
    """The rounded nodes that compute something, in branches and loops that no run has entered."""
    graph = machine.graph
    bodies = (body for node in graph.nodes.values() for body in node.bodies.values() if body not in machine.entered)
    nodes = dict.fromkeys(node for body in bodies for node in body.nodes)
    computing = {node for node in cast_plan.operands if node.op not in MOVES | {"Cast", "Shape", "Size"}}
    return [node for node in nodes if node in computing or node in cast_plan.layers]
