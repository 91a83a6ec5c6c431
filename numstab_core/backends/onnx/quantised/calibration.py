"""Notes the ranges of what a graph's layers take and give, for the scales that are fixed before it runs."""

from collections.abc import Mapping

import torch

from numstab_core.backends.onnx.graph import Graph
from numstab_core.backends.onnx.quantised.layers import GraphLayer, activation_after
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.backends.torch.interception.layers.calibrating import extended
from numstab_core.engine.quantising.quantised_layers import Calibration


class RangeWatcher:
    """Is shown each step of some runs, and fills in `calibration`."""

    def __init__(self, graph: Graph, layers: Mapping[str, GraphLayer]) -> None:
        self.calibration = Calibration()
        products = [(node, layer) for layer in layers.values() if not layer.is_lookup for node in layer.nodes]
        self._takers = {node: layer.name for node, layer in products}
        self._givers = {activation_after(node, graph): layer.name for node, layer in products if node.op == "Conv"}

    def __call__(self, step: NodeStep) -> None:
        for layer_names, ranges, values in (
            (self._takers, self.calibration.inputs, step.operands),
            (self._givers, self.calibration.results, step.results),
        ):
            name = layer_names.get(step.node)
            if name:
                ranges[name] = extended(ranges.get(name), torch.tensor(values[0]))
