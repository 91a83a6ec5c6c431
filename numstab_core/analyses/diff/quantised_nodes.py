"""What a diff says of a quantised graph's nodes: their names in the original, and what each does to the output."""

from collections.abc import Mapping

from numstab_core.backends.onnx.cast_plan import CastPlan
from numstab_core.backends.onnx.experiments import RUINED, ScoredExperiments
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.quantised.layers import layers_of
from numstab_core.backends.onnx.quantised.lining_up import nodes_behind, saturated_bias
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import counted
from numstab_core.models.tasks.task import Task


class QuantisedNodes:
    """Answers for one batch. `names` has the reference's name for each of the candidate's values that is compared."""

    def __init__(
        self, reference: OnnxModel, candidate: Graph, names: Mapping[str, str], task: Task, batch: Batch
    ) -> None:
        self._reference = reference.graph
        self._candidate = candidate
        self._names = names
        self._partners = set(names.values())
        self._layer_nodes = {node for layer in layers_of(reference.graph).values() for node in layer.nodes}
        self._experiments = ScoredExperiments(reference, [batch], task)

    def original_node(self, name: str) -> Node:
        """The reference's node behind a value. Where several were folded into one, it is that with the weight."""
        nodes = list(nodes_behind(self._reference, self._names[name], self._partners))
        return next((node for node in nodes if node in self._layer_nodes), nodes[0])

    def harm_of(self, name: str, values: Value) -> float:
        """What it does to the reference's output if just this value is the candidate's."""
        partner = self._names[name]
        maker = self._reference.makers[partner]

        def swap(step: NodeStep) -> None:
            if step.node is maker:
                step.results[maker.outputs.index(partner)] = values

        outcome = self._experiments.outcome(CastPlan(), [maker], swap)
        return outcome.harm if outcome.scored else RUINED

    def cause(self, name: str) -> str:
        """A sentence on a fault in how the value's nodes were quantised, if they have one."""
        for node in nodes_behind(self._candidate, name, self._names):
            saturated = saturated_bias(self._candidate, node)
            if saturated:
                bias, count = saturated
                return (
                    f"Its bias {bias} is clipped at int32's limit in {counted(count, 'channel')}, where the weights' "
                    "scale is too small to count it."
                )
        return ""
