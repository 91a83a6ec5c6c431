"""Runs a graph again and again with a few nodes changed, to measure what those do to its output."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from numstab_core.backends.onnx.cast_plan import CastPlan
from numstab_core.backends.onnx.graph import Node
from numstab_core.backends.onnx.running.interpreter import Interpreter, RunState, Watch
from numstab_core.backends.onnx.running.kernels import NodeError
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, pool_batches
from numstab_core.engine.executable import Execution
from numstab_core.engine.scorer import Scoring, score_execution
from numstab_core.results.outputs.outcome import Outcome

if TYPE_CHECKING:
    from numstab_core.backends.onnx.onnx_model import OnnxModel


RUINED = 1.0  # the harm that stands for an output which cannot be scored: 0 dB, or a KL of 1


class Experiments:
    """Runs some batches many times, each time with a few nodes changed. What comes before those is not run again.

    That halves the work if the experiments go through the graph in order.
    """

    def __init__(self, model: "OnnxModel", batches: Sequence[Batch]) -> None:
        self._model = model
        self._feeds = [model.feeds_of(batch) for batch in batches]
        self._states: list[RunState | None] = [None] * len(batches)

    def run(self, casts: CastPlan, changed: Iterable[Node], watch: Watch | None = None) -> Execution:
        """Run with these casts, and with a `watch` that may replace results. Both must touch only `changed` nodes."""
        model, graph = self._model, self._model.graph
        needed = [*changed, *(graph.makers[name] for name in model.also_scored)]
        first = 0 if casts.constants else min((graph.main_indices[node] for node in needed), default=0)
        outputs = []
        try:
            for number, feeds in enumerate(self._feeds):
                start = self._state_before(first, number) if first else None
                outputs.append(model.output_of(Interpreter(model.machine, feeds, casts, start=start), watch=watch))
        except NodeError as error:
            return Execution([], error.raised)
        return Execution(outputs)

    def _state_before(self, index: int, batch_number: int) -> RunState:
        state = self._states[batch_number]
        start = state if state and state.index <= index else None
        state = Interpreter(self._model.machine, self._feeds[batch_number], start=start).state_before(index)
        self._states[batch_number] = state
        return state


class ScoredExperiments(Experiments):
    """Experiments whose outputs are scored against those of the graph as it is."""

    def __init__(self, model: "OnnxModel", batches: Sequence[Batch], task: Scoring) -> None:
        super().__init__(model, batches)
        self._scorer = task.scorer([execution.outputs[0] for execution in model.run(batches)], batches)

    def scored(self, casts: CastPlan, changed: Iterable[Node], watch: Watch | None = None) -> list[BatchMetrics]:
        return score_execution(self._scorer, self.run(casts, changed, watch), for_metrics=False)

    def outcome(self, casts: CastPlan, changed: Iterable[Node]) -> Outcome:
        return pool_batches(self.scored(casts, changed))
