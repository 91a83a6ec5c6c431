"""A fix for a graph, in a sentence."""

from numstab_core.analyses.plan.fix_search import Description
from numstab_core.analyses.plan.saved_plan import FixKind
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.graph import Graph
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.precision import GraphEdits, Precision
from numstab_core.exporters.onnx.graph_writer import count_casts


def describe(graph: Graph, precision: Precision) -> Description:
    edits = precision.graph or GraphEdits()
    format = precision.format
    steps = _changes_to_constants(edits.constants)
    if edits.wide_nodes:
        kind = FixKind.KEEP
        casts = counted(count_casts(graph, cast_plan_for(graph, precision)), "cast")
        steps.append(f"run it in {format} with {_nodes_text(edits.wide_nodes)} in fp32, which adds {casts}")
    elif edits.constants:
        kind = FixKind.CLAMP
        steps.append(f"run it all in {format}")
    else:
        kind = FixKind.CAST
        steps.append(f"cast it to {format} as it is")
    summary = listed(steps)
    return Description(kind, f"{summary[0].upper()}{summary[1:]}.", edits.wide_nodes)


def _changes_to_constants(constants: dict[str, float]) -> list[str]:
    clamped = [name for name, value in constants.items() if abs(value) >= 1]
    raised = [name for name, value in constants.items() if abs(value) < 1]
    steps = []
    if len(clamped) == 1:
        steps.append(f"clamp {clamped[0]} to {constants[clamped[0]]:g}")
    elif clamped:
        steps.append(f"clamp {counted(len(clamped), 'large constant')}")
    if raised:
        which = raised[0] if len(raised) == 1 else counted(len(raised), "epsilon")
        steps.append(f"raise {which} to {constants[raised[0]]:.2g}")
    return steps


def _nodes_text(names: tuple[str, ...]) -> str:
    if len(names) > 2:
        return counted(len(names), "node")
    return f"the {'node' if len(names) == 1 else 'nodes'} {listed(names)}"
