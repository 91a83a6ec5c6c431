"""Measures what fp16 flushes from a step's gradients, by running the step again at the highest loss scale that fits.

The loop's own graph is used only between the model's outputs and the loss. The rest runs on a copy of the model.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from numstab_core.backends.torch.graphs import nodes_from
from numstab_core.backends.torch.private import has_forward_hooks
from numstab_core.numerics.formats import FP16
from numstab_core.results.vocabulary import Role
from numstab_core.training.recording.failures.replay import ModelCall, main_output, real_outputs, replaying
from numstab_core.training.recording.measuring.on_device import local_values
from numstab_core.training.recording.measuring.step_tensors import StepTensors
from numstab_core.training.recording.observations import StepObservations
from numstab_core.training.recording.stacks import rank_and_world_size
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_INTERVAL = 20  # steps at least. Running one again costs as much as the step itself.
_BACKOFF = 16.0  # from one scale that overflows to the next that is tried
_MOST_TRIES = 8


class Rescaler:
    """Decides which steps are run again, and holds the result. The StepObserver tells it what happens in each."""

    def __init__(self) -> None:
        self._may_underflow = False  # whether the last recorded step had an fp16 gradient that was all subnormal
        self._steps_since_last = _INTERVAL
        self._outputs: list[Tensor] = []  # of the last call, while it is due to be run again
        self._pending: _PendingRescale | None = None
        self.gradients: StepTensors | None = None  # this step's, with nothing flushed, if it was run again

    def begin_step(self) -> None:
        self._steps_since_last += 1
        self._outputs = []
        self._pending = None
        self.gradients = None

    def on_call(self, now: StepObservations, outputs: list[Tensor]) -> None:
        is_due = now.recorded and now.has_fp16 and self._steps_since_last >= _INTERVAL and not now.engine
        self._outputs = outputs if is_due else []

    def before_backward(self, now: StepObservations, losses: list[Tensor]) -> None:
        outputs, self._outputs = self._outputs, []
        has_one_loss = len(losses) == 1 and losses[0].numel() == 1
        if outputs and has_one_loss and (now.scale_or_one() == 1 or self._may_underflow):
            self._pending = _prepare(now.calls[-1], outputs, losses[0])

    def after_backward(self, now: StepObservations) -> None:
        """Run the step again at a higher loss scale, if its gradients may have been flushed."""
        pending, self._pending = self._pending, None
        if pending and now.tensors.has_subnormal_gradient(now.scale_or_one()):
            self._steps_since_last = 0
            with suppress(Exception):  # the user's model can raise anything, and the advice then says what is unknown
                self.gradients = pending.gradients(now.layers, now.tensors, now.scale_or_one())

    def end_recorded_step(self, now: StepObservations) -> None:
        """Note whether the step's own gradients underflow, and then put those of a second run in their place."""
        self._may_underflow = now.has_fp16 and now.tensors.has_subnormal_gradient(now.scale_or_one())
        if self.gradients:
            now.tensors.replace_from(self.gradients)


@dataclass(frozen=True)
class _PendingRescale:
    """A call of the whole model, with the gradients that the loss sends into its outputs."""

    call: ModelCall
    upstream: dict[int, Tensor]  # in fp32, by the output's index

    def gradients(self, layers: WatchedLayers, real: StepTensors, loss_scale: float) -> StepTensors | None:
        """Run the call again, and measure its gradients. `real` has the step's own, from which the scale is guessed."""
        peak = max(real.largest_gradient() * loss_scale, FP16.smallest / 2)
        lift = 2.0 ** math.floor(math.log2(FP16.largest / 2 / peak))
        measured = real.empty_copy()

        def add(watched: WatchedTensor, gradient: Tensor | None) -> None:
            if gradient is not None and watched.included:
                measured.add(watched, Role.GRADIENT, gradient, loss_scale * lift)

        def watch(watched: WatchedTensor, _module: nn.Module, _inputs: Any, output: Any) -> None:
            value = main_output(real_outputs(output))
            if value is not None and value.grad_fn is not None:
                value.register_hook(partial(add, watched))

        with replaying():
            model = self.call.copy_of_module()
            for original, copy in zip(self.call.module.modules(), model.modules(), strict=True):
                if id(original) in layers.outputs:
                    copy.register_forward_hook(partial(watch, layers.outputs[id(original)]))
            copies = dict(zip(map(id, self.call.module.parameters()), model.parameters(), strict=True))
            weights = {watched: copies[id(weight)] for watched, weight in layers.parameters if weight.requires_grad}
            outputs = real_outputs(self.call.run(model))
            roots = [outputs[index] for index in self.upstream]
            for _ in range(_MOST_TRIES):
                lifted = [
                    (sent * lift).to(root.dtype) for sent, root in zip(self.upstream.values(), roots, strict=True)
                ]
                results = torch.autograd.grad(roots, [*weights.values()], lifted, retain_graph=True, allow_unused=True)
                if _are_finite(results):
                    for watched, gradient in zip(weights, results, strict=True):
                        add(watched, gradient)
                    return measured
                measured = real.empty_copy()
                lift /= _BACKOFF
        return None


def _prepare(call: ModelCall, outputs: list[Tensor], loss: Tensor) -> _PendingRescale | None:
    """Take the loss's gradients at a scale that keeps them. Call it before the backward pass frees their graph.

    Returns None wherever running something twice could change the training: a hook or a hand-written backward may
    have side effects, and a model may wait for other ranks.
    """
    if call.name or rank_and_world_size()[1] > 1 or any(map(has_forward_hooks, call.module.modules())):
        return None
    output_nodes = {output.grad_fn for output in outputs} - {None}
    of_the_loss = list(nodes_from([loss.grad_fn], output_nodes.__contains__))
    reached = output_nodes & {loss.grad_fn, *(source for node in of_the_loss for source, _ in node.next_functions)}
    below = nodes_from(source for node in reached if node for source, _ in node.next_functions)
    one_feeds_another = not reached.isdisjoint(below)
    if not reached or one_feeds_another or any(isinstance(node, BackwardCFunction) for node in of_the_loss):
        return None
    used = {index: output for index, output in enumerate(outputs) if output.grad_fn in reached}
    for power in range(48, -1, -8):
        lifted = torch.full_like(loss, 2.0**power, dtype=torch.float32).to(loss.dtype)
        results = torch.autograd.grad(loss, [*used.values()], lifted, retain_graph=True, allow_unused=True)
        if _are_finite(results):
            pairs = zip(used, results, strict=True)
            return _PendingRescale(
                call, {index: sent.float() / 2.0**power for index, sent in pairs if sent is not None}
            )
    return None


def _are_finite(gradients: tuple[Tensor | None, ...]) -> bool:
    return all(gradient is None or bool(local_values(gradient).isfinite().all()) for gradient in gradients)
