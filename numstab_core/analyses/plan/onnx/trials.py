"""Runs a graph with some of its nodes in 16 bits, and says how much of the budget that takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.backends.onnx.cast_plan import cast_plan_for
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.running.interpreter import NodeStep, StepPosition, Watch
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import pool_batches
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import IN_FP32, GraphEdits, Precision, expand_recipe
from numstab_core.engine.scorer import Scoring, score_execution
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.vocabulary import Recipe, Status

_MOST_STEPS = 8  # each costs a run
_TIPS_IN_A_BUDGET = 0.01  # the chance that an input's output changes its shape


def edited(graph: Graph, format: str, narrow: Collection[Node], constants: Mapping[str, float]) -> Precision:
    """The Precision that has these nodes in `format`, all others in fp32, and these constants moved."""
    wide = tuple(name for name, node in graph.nodes.items() if node.narrowable and node not in narrow)
    cast = IN_FP32 if format == IN_FP32.format else expand_recipe(Recipe.CAST, format)
    return replace(cast, graph=GraphEdits(wide, dict(constants)))


class Trial(NamedTuple):
    used: float  # the share of the budget
    sqnr_db: float


class Trials:
    """Tries sets of narrow nodes on one batch, for the search.

    Seeded noise stands in for the rounding of what is computed, so that the search goes the same way on any processor.

    Where a Ceil decides the output's length, any rounding before it tips it now and then, and no single run shows how
    often. So such a node is held at the reference's result, and the error that reaches it counts as that chance.
    """

    def __init__(
        self,
        model: OnnxModel,
        batch: Batch,
        task: Scoring,
        format: str,
        budget: ErrorBudget,
        shape_nodes: Collection[Node] | None = None,
    ) -> None:
        """`shape_nodes` are those that decide the output's shape, if they are known already."""
        self._model = model
        self._batch = batch
        self._task = task
        self._format = format
        self.budget = budget
        self._reference_steps: dict[StepPosition, NodeStep] = {}

        def keep(step: NodeStep) -> None:
            is_wanted = function_of(step.node) in op_names.STEPS if shape_nodes is None else step.node in shape_nodes
            if is_wanted:
                self._reference_steps[step.position] = step

        self._scorer = task.scorer(next(model.run([batch], keep)).outputs, [batch])
        if shape_nodes is None:
            step_functions = list(dict.fromkeys(step.node for step in self._reference_steps.values()))
            shape_nodes = [node for node in step_functions[-_MOST_STEPS:] if self._decides_the_shape(node)]
        self._shape_nodes = shape_nodes

    def on_batch(self, batch: Batch) -> "Trials":
        return Trials(self._model, batch, self._task, self._format, self.budget, self._shape_nodes)

    def run(self, narrow: Collection[Node], constants: Mapping[str, float]) -> Trial:
        """Run the batch with these nodes narrow, and these constants moved."""
        chance_of_tipping = 0.0

        def hold_shapes(step: NodeStep) -> None:
            nonlocal chance_of_tipping
            expected = self._reference_steps.get(step.position)
            if expected and step.node in self._shape_nodes:
                chance_of_tipping += _distance(step.operands[0], expected.operands[0])
                step.results[0] = expected.results[0]

        outcome = self._outcome(narrow, constants, hold_shapes)
        # Squared, as independent errors add up in their energy.
        return Trial(self.budget.used(outcome) + (chance_of_tipping / _TIPS_IN_A_BUDGET) ** 2, outcome.sqnr_db)

    def _decides_the_shape(self, node: Node) -> bool:
        def nudge(step: NodeStep) -> None:
            if step.node is node:
                step.results[0] = np.asarray(step.results[0] + 1)

        return self._outcome((), {}, nudge).status in (Status.OTHER_SHAPE, Status.RAISED)

    def _outcome(self, narrow: Collection[Node], constants: Mapping[str, float], watch: Watch) -> Outcome:
        graph = self._model.graph
        casts = cast_plan_for(graph, edited(graph, self._format, narrow, constants))
        execution = self._model.execute(replace(casts, as_noise=True), [self._batch], watch)
        return pool_batches(score_execution(self._scorer, execution, for_metrics=False))


def _distance(found: Value, expected: Value) -> float:
    if found.shape != expected.shape or not np.isfinite(found).all():
        return math.inf
    return float(abs(found - expected).sum())
