"""What a diff says of a quantised graph's nodes: their names in the original, and what each does to the output."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from numstab_core.backends.onnx.cast_plan import CastPlan
from numstab_core.backends.onnx.experiments import RUINED, ScoredExperiments
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.quantised.layers import layers_of
from numstab_core.backends.onnx.quantised.lining_up import QuantisedPairs, nodes_behind, saturated_bias
from numstab_core.backends.onnx.running.interpreter import NodeStep
from numstab_core.backends.onnx.running.kernels import NodeError, Value
from numstab_core.backends.onnx.running.pairing import patched_values
from numstab_core.backends.torch.memory import first_that_fit
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import counted
from numstab_core.engine.batch_metrics import BatchMetrics, pool_batches
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import FP32
from numstab_core.rules import ports

_MOST_INPUTS, _MOST_POSITIONS = 32, 1024  # on which shares are measured. Each costs half a run for every node.


def inputs_for_shares(batches: Sequence[Batch], worst: Batch) -> list[Batch]:
    """The worst batch, and a few from all over the data, since one input's shares are partly chance."""
    others = [batch for batch in batches if batch is not worst]
    spread = [worst, *others[:: max(len(others) // (_MOST_INPUTS - 1), 1)]][:_MOST_INPUTS]
    return first_that_fit(spread, _MOST_POSITIONS)


class QuantisedNodes:
    """Answers for the candidate's values that are compared, each by its name in the candidate."""

    def __init__(self, reference: OnnxModel, candidate: OnnxModel, pairs: QuantisedPairs) -> None:
        self._reference_model, self._candidate_model = reference, candidate
        self._reference, self._candidate = reference.graph, candidate.graph
        self._names, self._grids = pairs.names, pairs.grids
        self._partners = set(pairs.names.values())
        self._layer_nodes = {node for layer in layers_of(reference.graph).values() for node in layer.nodes}

    def original_node(self, name: str) -> Node:
        """The reference's node behind a value. Where several were folded into one, it is that with the weight."""
        nodes = list(nodes_behind(self._reference, self._names[name], self._partners))
        return next((node for node in nodes if node in self._layer_nodes), nodes[0])

    def shares(self, batches: Sequence[Batch], task: Task) -> dict[str, float]:
        """Each value's share of the output's error, by the reference's name for it."""
        scores: dict[str, list[BatchMetrics]] = defaultdict(list)
        for batch in batches:
            experiments = ScoredExperiments(self._reference_model, [batch], task)
            runs = self._reference_model.interpreter(batch), self._candidate_model.interpreter(batch)
            met = set()  # a quantiser may give each reader a copy of its own
            with suppress(NodeError):  # the output's finding says so
                for name, value, floats in patched_values(*runs, self._names, self._grids):
                    partner = self._names[name]
                    if partner not in met and value.sqnr_db < ports.node_floor_db(FP32):
                        scores[partner] += self._scored_with(partner, floats, experiments)
                    met.add(partner)
        harms = {}
        for partner, scored in scores.items():  # on the other batches it was exact
            outcome = pool_batches(scored)
            harms[partner] = len(scored) * outcome.harm if outcome.scored else len(batches) * RUINED
        total = sum(harms.values()) or 1
        return {partner: harm / total for partner, harm in harms.items()}

    def _scored_with(self, partner: str, values: Value, experiments: ScoredExperiments) -> list[BatchMetrics]:
        """What it does to the reference's output if just this value is the candidate's."""
        maker = self._reference.makers[partner]

        def swap(step: NodeStep) -> None:
            if step.node is maker:
                step.results[maker.outputs.index(partner)] = values

        return experiments.scored(CastPlan(), [maker], swap)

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
