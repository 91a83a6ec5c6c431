"""Measures what fp16 flushes from a step's gradients, by running the step again at the highest loss scale that fits.

The loop's own graph is used only between the model's outputs and the loss. The rest runs on a copy of the model.
"""

import math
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
from numstab_core.training.recording.stacks import rank_and_world_size
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor

_BACKOFF = 16.0  # from one scale that overflows to the next that is tried
_MOST_TRIES = 8


@dataclass(frozen=True)
class PendingRescale:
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


def prepare_rescale(call: ModelCall, outputs: list[Tensor], loss: Tensor) -> PendingRescale | None:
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
            return PendingRescale(call, {index: sent.float() / 2.0**power for index, sent in pairs if sent is not None})
    return None


def _are_finite(gradients: tuple[Tensor | None, ...]) -> bool:
    return all(gradient is None or bool(local_values(gradient).isfinite().all()) for gradient in gradients)
