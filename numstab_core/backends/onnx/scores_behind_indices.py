"""Which of a graph's values are scored."""

from numstab_core.backends.onnx.graph import Graph


def behind_other_outputs(graph: Graph) -> list[str]:
    """For each output that is no float, such as a label, the nearest floats from which it is picked.

    Whole numbers have no SQNR. Without these, a model could change all its labels and pass.
    """
    outputs = [each.name for each in graph.main.outputs]
    pending, found, top = [name for name in outputs if name not in graph.floats], list[str](), set(graph.main.nodes)
    seen = set(outputs)
    for name in pending:
        node = graph.makers.get(name)
        if node not in top or node is None or node.op in ("Shape", "Size") or node.op.startswith("Sequence"):
            continue
        for source in node.inputs:
            if source in graph.makers and source not in seen:
                seen.add(source)
                (found if source in graph.floats else pending).append(source)
    return found
