"""Runs a graph with some of its nodes in 16 bits, and says how much of the budget that takes."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.onnx_model import OnnxRunner, Watch
from numstab_core.backends.onnx.running.interpreter import Position, Step
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.backends.onnx.running.torch_names import function_of
from numstab_core.engine import op_names
from numstab_core.engine.baseline import tallies_of
from numstab_core.engine.batch_metrics import pooled
from numstab_core.engine.precision import IN_FP32, GraphEdits, Precision, expand_recipe
from numstab_core.models.tasks.task import Task
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Recipe, Status

_MOST_STEPS = 8  # each costs a run
_TIPS_IN_A_BUDGET = 0.05  # the chance that an input's output changes its shape


def edited(graph: Graph, format: str, narrow: Collection[Node], constants: Mapping[str, float]) -> Precision:
    wide = tuple(name for name, node in graph.nodes.items() if node.narrowable and node not in narrow)
    return replace(
        IN_FP32 if format == IN_FP32.format else expand_recipe(Recipe.CAST, format),
        graph=GraphEdits(wide, dict(constants)),
    )


class Trials:
    """On one batch.

    Where a Ceil decides the output's length, any rounding before it tips it now and then, and no single run shows how
    often. So such a node is held at the reference's result, and the error that reaches it counts as that chance.
    """

    def __init__(self, runner: OnnxRunner, task: Task, format: str, deciding: Collection[Node] | None = None) -> None:
        self.graph, self._runner, self._format = runner.graph, runner, format
        self._steps: dict[Position, Step] = {}

        def keep(step: Step) -> None:
            if step.node in deciding if deciding is not None else function_of(step.node) in op_names.STEPS:
                self._steps[step.position] = step

        self.scorer = task.scorer(next(runner.run_reference(keep)).outputs, runner.batches)
        if deciding is None:
            nodes = list(dict.fromkeys(step.node for step in self._steps.values()))
            deciding = list(filter(self._decides_the_shape, nodes[-_MOST_STEPS:]))
        self.deciding = deciding

    def _decides_the_shape(self, node: Node) -> bool:
        def nudge(step: Step) -> None:
            if step.node is node:
                step.results[0] = np.asarray(step.results[0] + 1)

        return self._outcome((), {}, nudge).status in (Status.OTHER_SHAPE, Status.RAISED)

    def _outcome(self, narrow: Collection[Node], constants: Mapping[str, float], watch: Watch) -> Outcome:
        run = self._runner.outputs_under(edited(self.graph, self._format, narrow, constants), watch)
        return pooled(tallies_of(self.scorer, run, for_metrics=False))

    def used(self, budget: ErrorBudget, narrow: Collection[Node], constants: Mapping[str, float]) -> float:
        tips = 0.0

        def hold(step: Step) -> None:
            nonlocal tips
            if step.node in self.deciding and (expected := self._steps.get(step.position)):
                tips += _distance(step.operands[0], expected.operands[0])
                step.results[0] = expected.results[0]

        used = budget.used(self._outcome(narrow, constants, hold))
        return used + (tips / _TIPS_IN_A_BUDGET) ** 2  # squared, as independent errors add up in their energy


def _distance(found: Value, expected: Value) -> float:
    if found.shape != expected.shape or not np.isfinite(found).all():
        return math.inf
    return float(abs(found - expected).sum())
