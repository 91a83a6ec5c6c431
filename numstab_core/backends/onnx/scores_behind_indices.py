"""Finds the floats that are scored in place of a graph's integer outputs."""

from numstab_core.backends.onnx.graph import Graph


def scores_behind_integer_outputs(graph: Graph) -> list[str]:
    """For each output that is no float, such as a label, the nearest floats from which it is picked.

    Whole numbers have no SQNR. Without these, a model could change all its labels and pass.
    """
    outputs = [value.name for value in graph.main.outputs]
    main_nodes = set(graph.main.nodes)
    seen = set(outputs)
    pending = [name for name in outputs if name not in graph.floats]  # it grows as it is walked
    scores = []
    for name in pending:
        node = graph.makers.get(name)
        if node is None or node not in main_nodes or node.op in ("Shape", "Size") or node.op.startswith("Sequence"):
            continue
        for source in node.inputs:
            if source not in graph.makers or source in seen:
                continue
            seen.add(source)
            if source in graph.floats:
                scores.append(source)
            else:
                pending.append(source)
    return scores
