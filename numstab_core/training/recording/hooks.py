"""Tells a recorder what happens in a training loop, and changes none of it.

The hooks are torch's global ones, so the model carries nothing, and can still be copied and pickled.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from numstab_core.backends.torch.private import (
    after_backward_pass,
    backward_pass_id,
    is_inside_vmap,
    scaler_is_on,
    uncompiled,
    version_of,
)
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.training.loss_scaler import LossScaler
from numstab_core.training.recording.fault_notes import gradients_mark
from numstab_core.training.recording.patches import listening
from numstab_core.training.recording.replay import Conditions, ModelCall
from numstab_core.training.recording.watched_layers import Layers, Place


class Listener(Protocol):
    def wants_gradient(self, place: Place) -> bool: ...
    def before_call(self) -> None: ...
    def on_call(self, call: ModelCall, losses: list[Tensor]) -> None: ...
    def on_side_call(self, call: ModelCall) -> None: ...
    def on_output(self, place: Place, value: Tensor) -> None: ...
    def on_output_gradient(self, place: Place, gradient: Tensor | None) -> None: ...
    def on_scaler(self, scaler: Any) -> None: ...
    def on_loss(self, loss: Tensor) -> None: ...
    def on_loss_gradient(self, gradient: Tensor | None) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...


class Hooks:
    def __init__(self, layers: Layers, listener: Listener) -> None:
        self._layers, self._outputs, self._listener = layers, layers.outputs, listener
        self._depth = 0
        self._training = False  # whether the outermost call builds a graph. Validation does not.
        self._conditions: Conditions | None = None  # at the start of that call
        self._last: tuple[Callable[[], Tensor | None], int] = (lambda: None, 0)
        self._ending: int | None = None  # the backward pass whose end is awaited
        self._scalers: set[type] = set()
        stack = self._stack = ExitStack()
        stack.enter_context(register_module_forward_pre_hook(self._enter))
        stack.enter_context(register_module_forward_hook(self._leave, with_kwargs=True, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: listener.before_update(optimizer)))
        stack.enter_context(listening(torch.autograd, "backward", self._around_backward))
        self._listen_to_scalers()

    def remove(self) -> None:
        self._stack.close()

    def _listen_to_scalers(self) -> None:
        """Without the scale, every gradient's figures would be wrong. A subclass may be imported at any time."""
        kinds: list[type] = [torch.amp.GradScaler, LossScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
            if kind not in self._scalers and "scale" in vars(kind):
                self._scalers.add(kind)
                self._stack.enter_context(listening(kind, "scale", self._around_scale))

    def _around_scale(self, scaler: Any, *_: Any, **__: Any) -> AbstractContextManager[None]:
        if scaler_is_on(scaler):
            self._listener.on_scaler(scaler)
        return nullcontext()

    @contextmanager
    def _around_backward(self, tensors: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        """Inside torch.compile no output is seen, and so nothing else tells that the pass has ended."""
        if backward_pass_id() is not None:  # activation checkpointing
            yield
            return
        self._listener.before_call()
        ending, before = self._ending, gradients_mark(self._layers)
        yield
        if (is_unseen := self._ending == ending) and gradients_mark(self._layers) == before:
            return  # it was another model's
        if isinstance(tensors, Tensor) and tensors.numel() == 1:
            self._listener.on_loss(tensors)
        if is_unseen:
            self._listener.after_backward()

    def _is_ours(self, module: nn.Module) -> bool:
        return id(module) in self._outputs or id(uncompiled(module)) in self._outputs

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if torch.compiler.is_compiling() or not self._is_ours(module):
            return
        if not self._depth:
            self._training, self._conditions = torch.is_grad_enabled(), None
            if backward_pass_id() is None:
                if self._training:
                    self._listen_to_scalers()
                    self._listener.before_call()
                self._conditions = Conditions.now(self._layers.device)
        self._depth += 1

    def _leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """`rest` is the keyword arguments and the output, or after an exception only the latter."""
        if torch.compiler.is_compiling() or not self._is_ours(module):
            return
        self._depth, output, inner = max(self._depth - 1, 0), rest[-1], uncompiled(module)
        if is_inside_vmap():
            return
        place = self._outputs[id(module) if id(module) in self._outputs else id(inner)]
        conditions = self._conditions if not self._depth and rest[1:] else None
        call = conditions and ModelCall(place.module, inner, Batch(args, rest[0]), conditions)
        if not self._training:
            if call:
                self._listener.on_side_call(call)
            return
        values = [tensor for tensor in tensors_in(output) if is_real(tensor) and not tensor.is_nested]
        self._on_values(place, values)
        if call:
            self._listener.on_call(call, [value.detach() for value in values if not value.dim()])

    def _on_values(self, place: Place, values: list[Tensor]) -> None:
        again = backward_pass_id() is not None  # activation checkpointing, inside the backward pass
        if not self._depth and not again:
            for value in values:
                if value.grad_fn is not None:
                    value.register_hook(self._backward_began)
        # The first that is more than a loss. A container often passes on just what its last child gave.
        main = next((value for value in values if value.dim()), values[0] if values else None)
        if main is None or not main.numel() or (self._last[0]() is main and self._last[1] == version_of(main)):
            return
        self._last = weakref.ref(main), version_of(main)
        if not again:
            self._listener.on_output(place, main)
        if main.grad_fn is not None and self._listener.wants_gradient(place):
            main.register_hook(partial(self._listener.on_output_gradient, place))

    def _backward_began(self, gradient: Tensor | None) -> None:
        self._listener.on_loss_gradient(gradient)
        if (running := backward_pass_id()) != self._ending:
            self._ending = running
            # Queued twice over, so that it comes after the callback in which DDP averages the gradients.
            after_backward_pass(lambda: after_backward_pass(self._listener.after_backward))
