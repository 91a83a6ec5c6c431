"""A fix for a graph, in a sentence and as code."""

from numstab_core.analyses.plan.ranking import Description
from numstab_core.analyses.plan.saved_plan import FixKind
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.onnx_model import OnnxRunner
from numstab_core.backends.onnx.running.latent import lost_epsilons, unreached
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.code_checksum import with_checksum
from numstab_core.engine.precision import CODE_OPENING, GraphEdits, Precision
from numstab_core.exporters.onnx_file import casts_in


def describe(graph: Graph, precision: Precision) -> Description:
    edits, format = precision.graph or GraphEdits(), precision.format
    clamped, raised = ([name for name, to in edits.constants.items() if (abs(to) < 1) == small] for small in (0, 1))
    steps = []
    if clamped:
        one = f"{clamped[0]} to {edits.constants[clamped[0]]:g}"
        steps.append(f"clamp {counted(len(clamped), 'large constant') if clamped[1:] else one}")
    if raised:
        steps.append(
            f"raise {counted(len(raised), 'epsilon') if raised[1:] else raised[0]} to {edits.constants[raised[0]]:.2g}"
        )
    if wide := edits.wide_nodes:
        casts = counted(casts_in(graph, cast_plan_for(graph, precision)), "cast")
        which = counted(len(wide), "node") if wide[2:] else f"the node{'s' * (len(wide) > 1)} {listed(wide)}"
        steps.append(f"run it in {format} with {which} in fp32, which adds {casts}")
    else:
        steps.append(f"run it all in {format}" if steps else f"cast it to {format} as it is")
    summary, kind = listed(steps), FixKind.KEEP if wide else FixKind.CLAMP if edits.constants else FixKind.CAST
    return Description(kind, f"{summary[0].upper()}{summary[1:]}.", wide, with_checksum(_code(edits, format)))


def flaw_of(runner: OnnxRunner, precision: Precision) -> str:
    """What no run has shown to be harmless, as a sentence; or empty."""
    narrowing = cast_plan_for(runner.graph, precision)
    for node, name in lost_epsilons(runner.graph, narrowing):
        return f"The epsilon {name} of {node.name} becomes zero."
    for node in unreached(runner.machine, narrowing):
        return f"No input reaches {node.name}, which is in {precision.format}."
    return ""


def _code(edits: GraphEdits, format: str) -> str:
    nodes = "".join(f"    {name!r},\n" for name in edits.wide_nodes)
    constants = "".join(f"    {name!r}: {to!r},\n" for name, to in edits.constants.items())
    return f'''{CODE_OPENING} What takes an ONNX graph to {format}, for TensorRT and other converters."""

# These nodes stay in fp32, with their weights, inputs and results.
FP32_NODES = [{nodes and chr(10) + nodes}]

# A large number clamps the constant on its side of zero. A small one is the new value of an epsilon.
CONSTANTS = {{{constants and chr(10) + constants}}}
'''
