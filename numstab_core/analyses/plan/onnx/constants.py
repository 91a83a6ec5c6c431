"""The constants that 16 bits would turn into an infinity or a zero, and what can stand in for them."""

from collections.abc import Callable, Iterator

import numpy as np

from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.engine.ops import op_names
from numstab_core.engine.tracing.bisection import failing_alone
from numstab_core.numerics.formats import Format
from numstab_core.numerics.masks import fill_of

# Low enough for a softmax, and a few such masks can be added to a score without overflow.
_FILLS = {"fp16": -1e4, "bf16": -(2.0**120)}


def clampable_constants(
    graph: Graph, format: Format, does_harm: Callable[[dict[str, float]], bool]
) -> dict[str, float]:
    """The constants that can safely be clamped into the format's range, each with its bound, for `GraphEdits`.

    `does_harm` tries some of them in fp32, since a large number need not be a mask's.
    """
    bounds = dict(_proposed_bounds(graph, format))
    for harmful in failing_alone(list(bounds), lambda names: does_harm({name: bounds[name] for name in names})):
        del bounds[harmful]
    return {} if len(bounds) > 1 and does_harm(bounds) else bounds


def _proposed_bounds(graph: Graph, format: Format) -> Iterator[tuple[str, float]]:
    """A bound for each constant that looks like a mask's fill, a clamp's limit, or an epsilon that would vanish."""
    limit = format.largest / 2**HEADROOM_BITS
    for name, values in graph.weights.items():
        readers = [node for node in graph.readers.get(name, ()) if node.narrowable]
        if not readers or not values.size:
            continue
        functions = set(map(function_of, readers))
        only_clamps = functions <= op_names.CLAMPS
        lowest = float(values.min())
        if -np.inf < lowest < -limit and (values.min() == values.max() or fill_of(values)[values < -limit].all()):
            yield name, -format.largest if only_clamps else _FILLS[format.name]
        elif values.size == 1 and format.largest < lowest < np.inf and only_clamps:
            yield name, format.largest
        elif values.size == 1 and 0 < lowest <= format.smallest / 2 and functions <= op_names.GUARDS:
            yield name, format.smallest
