"""Takes what the hooks report during a training step, and passes each event to the parts that measure it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from numstab_core.numerics.formats import Format
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording.failures import fault_notes
from numstab_core.training.recording.failures.first_failure import FirstFailure
from numstab_core.training.recording.failures.replay import ModelCall
from numstab_core.training.recording.measuring.following import UpdateFollower
from numstab_core.training.recording.measuring.rescaling import Rescaler
from numstab_core.training.recording.measuring.step_tensors import StepTensors
from numstab_core.training.recording.measuring.update_sampling import UpdateSampler
from numstab_core.training.recording.observations import MOST_CALLS, StepObservations
from numstab_core.training.recording.stacks import EngineStep
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_MOST_SIDE_CALLS = 2


class StepObserver:
    """The listener of the Hooks. It gathers each step in `now`, from which a StepReporter makes its note and rows."""

    def __init__(
        self, layers: WatchedLayers, formats: tuple[Format, ...], optimizer: Optimizer | None, scaler: Any
    ) -> None:
        self.layers = layers
        self._formats = formats
        self._scaler = scaler
        self.optimizers = [optimizer] if optimizer else []
        self.follower = UpdateFollower(layers)
        self.rescaler = Rescaler()
        self.first_failure = FirstFailure(self.optimizers)
        self.now = self._new_observations(recorded=False)
        self.on_start: Callable[[], None] | None = None  # called once, before training first touches the model

    def _new_observations(self, recorded: bool) -> StepObservations:
        return StepObservations(self.layers, StepTensors(self.layers, self._formats), self._scaler, recorded)

    def begin_step(self, recorded: bool) -> None:
        self.now = self._new_observations(recorded)
        self.rescaler.begin_step()

    def is_failing(self) -> bool:
        """Whether training has begun, and has met its first failure in a step that has not ended."""
        return self.on_start is None and self.first_failure.is_under_way(self.now)

    @property
    def has_optimizer_state(self) -> bool:
        return any(getattr(optimizer, "state", None) for optimizer in self.optimizers)

    def optimizer_settings(self, name: str) -> list[Any]:
        """Return one setting of every group of every optimizer."""
        return [group.get(name) for optimizer in self.optimizers for group in optimizer.param_groups]

    def learning_rate(self) -> float | None:
        return max((float(rate) for rate in self.optimizer_settings("lr") if rate is not None), default=None)

    # The forward pass.

    def before_call(self) -> None:
        """Tell the recorder, the first time, that training has begun."""
        start = self.on_start
        if start:
            self.on_start = None
            start()

    def on_engine(self, engine: Any) -> None:
        if self.now.engine is None:
            self.now.engine = EngineStep(engine)
            self.now.scale = self.now.engine.scale
            self.now.learning_rate = self.now.engine.learning_rate()

    def on_output(self, watched: WatchedTensor, value: Tensor) -> None:
        self.now.output_sums.note(watched, value)
        self.now.has_fp16 |= value.dtype == torch.float16
        if self.now.recorded and watched.included:
            self.now.tensors.add(watched, Role.ACTIVATION, value)

    def on_hooked_output(self, watched: WatchedTensor, value: Tensor) -> None:
        """Check what a module's own hooks have made of its output."""
        self.now.output_sums.note(watched, value)

    def wants_gradient(self, watched: WatchedTensor) -> bool:
        return self.now.recorded and watched.included

    def on_call(self, call: ModelCall, outputs: list[Tensor]) -> None:
        """Take an outermost call that built a graph."""
        self.rescaler.on_call(self.now, outputs)
        self.now.add_call(call, outputs)

    def on_side_call(self, call: ModelCall) -> None:
        """Keep a call that built no graph, unless it was given an object such as a cache, which would stay alive."""
        arguments = (*call.inputs.args, *call.inputs.kwargs.values())
        if all(isinstance(argument, Tensor | float | int | None) for argument in arguments):
            self.now.side_calls = [*self.now.side_calls, call][-_MOST_SIDE_CALLS:]

    # The backward pass.

    def on_scaler(self, scaler: Any) -> None:
        if self.now.scale is None:
            self.now.scale = float(scaler.get_scale())

    def on_engine_backward(self, *args: Any, **kwargs: Any) -> None:
        if self.now.engine:
            self.now.engine.add_loss(*args, **kwargs)

    def before_backward(self, losses: list[Tensor]) -> None:
        self.follower.before_backward(losses)
        self.rescaler.before_backward(self.now, losses)

    def on_loss_gradient(self, gradient: Tensor | None) -> None:
        """Keep the sum of a gradient that the loss sends into one of the model's outputs."""
        if gradient is not None and len(self.now.loss_gradients) < MOST_CALLS:
            self.now.loss_gradients.append(fault_notes.sum_of(gradient))

    def on_output_gradient(self, watched: WatchedTensor, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.now.tensors.add(watched, Role.GRADIENT, gradient, self.now.scale_or_one())

    def after_backward(self) -> None:
        """Take the gradients' norms and summaries, before the loop can unscale or clip them."""
        now = self.now
        if now.engine:
            return
        now.norms = fault_notes.gradient_norms(self.layers)
        self.follower.after_backward(now.norms)
        scale = now.scale_or_one()
        now.gradient_versions = fault_notes.gradient_versions(self.layers)
        if now.recorded:
            now.tensors.add_weight_gradients(scale)
        if not self.optimizers:  # then nothing will tell when the weights change
            self.first_failure.before_weights_change(now)

    def on_loss(self, loss: Tensor) -> None:
        """Take the loss that a backward pass began from, once that pass is over."""
        self.now.add_loss(loss)
        self.rescaler.after_backward(self.now)

    # The update.

    def before_unscaling(self, optimizer: Optimizer, scaler: Any) -> None:
        self.follower.before_unscaling(optimizer, scaler)

    def before_update(self, optimizer: Optimizer) -> None:
        """Sample the weights before an optimizer's step. An optimizer that holds any of them is adopted."""
        now = self.now
        if optimizer not in self.optimizers:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            if {id(weight) for _, weight in self.layers.parameters}.isdisjoint(map(id, parameters)):
                return
            self.optimizers.append(optimizer)
        now.learning_rate = self.learning_rate()  # a scheduler may have moved it by the time of `step`
        self.first_failure.before_weights_change(now)
        self.follower.before_update(optimizer, now.norms or {}, now.scale)
        if now.recorded:
            names = {id(weight): watched.name for watched, weight in self.layers.parameters if watched.included}
            now.updates.append(UpdateSampler(optimizer, names))
