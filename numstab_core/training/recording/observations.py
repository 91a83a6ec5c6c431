"""What has been seen of one training step so far."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from numstab_core.backends.torch.private import next_node_number, scaler_is_on
from numstab_core.training.recording.failures.diagnosis import Diagnosis, ops_of_loss
from numstab_core.training.recording.failures.fault_notes import Norms, OutputSums, gradient_norms
from numstab_core.training.recording.failures.replay import ModelCall
from numstab_core.training.recording.measuring.step_tensors import StepTensors
from numstab_core.training.recording.measuring.update_sampling import UpdateSampler
from numstab_core.training.recording.stacks import EngineStep
from numstab_core.training.recording.watched_layers import WatchedLayers

# In a step. They bound the memory if a loop stops calling `step`.
MOST_CALLS = 256
_MOST_LOSSES = 100_000


@dataclass
class StepObservations:
    """What has been seen since the last call of `step`. The StepObserver fills it in, and makes a new one each step."""

    layers: WatchedLayers
    tensors: StepTensors
    scaler: Any  # the one that was passed to `record`, if any
    recorded: bool  # whether this step's tensors are measured

    # The forward passes.
    calls: list[ModelCall] = field(default_factory=list)
    call_results: list[list[Tensor]] = field(default_factory=list)  # each call's losses, and its output's sum
    side_calls: list[ModelCall] = field(default_factory=list)  # the last few without a graph
    last_node: int = 0  # autograd's number, at the end of the last call
    output_sums: OutputSums = field(default_factory=OutputSums)
    has_fp16: bool = False  # among the modules' outputs

    # The backward passes.
    scale: float | None = None  # the loss scale; None without a scaler
    losses: list[Tensor] = field(default_factory=list)  # that backward passes began from, and so scaled
    loss_ops: dict[str, None] = field(default_factory=dict)  # those that can fail, in all losses but the last
    loss_gradients: list[Tensor] = field(default_factory=list)  # one sum for each of the model's outputs
    norms: Norms | None = None  # at the end of the last backward pass: still scaled, and not yet clipped
    gradient_versions: list[tuple[int, int]] = field(default_factory=list)  # of the gradients then

    # The update.
    learning_rate: float | None = None
    updates: list[UpdateSampler] = field(default_factory=list)
    engine: EngineStep | None = None  # DeepSpeed's

    diagnosis: Diagnosis | None = None  # if the step was not finite, and has been run again

    def add_call(self, call: ModelCall, outputs: list[Tensor]) -> None:
        """Keep an outermost call that built a graph, in case it must be run again."""
        own_losses = [output.detach() for output in outputs if not output.dim()]
        if self.losses:  # its graph is let go, and then the next call's cannot be told from it
            self.loss_ops |= dict.fromkeys(ops_of_loss(self.losses[-1], self.last_node))
            self.losses[-1] = self.losses[-1].detach()
        self.calls = [*self.calls[1 - MOST_CALLS :], call]
        self.call_results = [*self.call_results[1 - MOST_CALLS :], [*own_losses, *self.output_sums.latest()]]
        self.last_node = next_node_number()

    def add_loss(self, loss: Tensor) -> None:
        """Keep the loss that a backward pass began from. Only the latest keeps its graph."""
        self.losses = [*(earlier.detach() for earlier in self.losses[-_MOST_LOSSES:]), loss]

    def non_finite_calls(self) -> list[ModelCall]:
        pairs = zip(self.calls, self.call_results, strict=True)
        return [call for call, results in pairs if not all(float(result) < math.inf for result in results)]

    def scale_or_one(self) -> float:
        """Return the loss scale, or 1 without a scaler. A scaler that no hook reports is asked for it now."""
        if self.scale is None and self.scaler is not None and scaler_is_on(self.scaler):
            self.scale = float(self.scaler.get_scale())
        return 1.0 if self.scale is None else self.scale

    def scaled_loss(self) -> float:
        """Return the sum of the losses that the backward passes began from, or NaN if none did."""
        return sum(float(loss.detach()) for loss in self.losses) if self.losses else math.nan

    def unscaled_loss(self) -> float:
        if self.engine and self.engine.losses:
            return sum(self.engine.losses)
        return self.scaled_loss() / (self.scale_or_one() or math.nan)

    def known_norms(self) -> Norms:
        """Return the gradients' norms at the end of the backward pass, or as they are now if that was not seen."""
        if self.engine:  # which has moved the gradients off the weights
            return {}
        return self.norms or gradient_norms(self.layers)
