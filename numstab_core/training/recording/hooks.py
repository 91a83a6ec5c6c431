"""Tells a recorder what happens in a training loop, and changes none of it.

The hooks are torch's global ones, so the model carries nothing, and can still be copied and pickled.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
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
    version_of,
)
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.training.loss_scaler import LossScaler
from numstab_core.training.recording.layers import Layers, Place


class Listener(Protocol):
    def wants_gradient(self, place: Place) -> bool: ...
    def on_output(self, place: Place, value: Tensor) -> None: ...
    def on_output_gradient(self, place: Place, gradient: Tensor | None) -> None: ...
    def on_scaler(self, scaler: Any) -> None: ...
    def after_backward(self) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...


class Hooks:
    def __init__(self, layers: Layers, listener: Listener) -> None:
        self._outputs, self._listener = layers.outputs, listener
        self._depth = 0
        self._training = False  # whether the outermost call builds a graph. Validation does not.
        self._last: tuple[Callable[[], Tensor | None], int] = (lambda: None, 0)
        self._ending: int | None = None  # the backward pass whose end is awaited
        self._stack = ExitStack()
        self._stack.enter_context(register_module_forward_pre_hook(self._enter))
        self._stack.enter_context(register_module_forward_hook(self._leave, always_call=True))
        self._stack.enter_context(
            register_optimizer_step_pre_hook(lambda optimizer, *_: listener.before_update(optimizer))
        )
        for kind in (torch.amp.GradScaler, LossScaler):
            self._listen_to(kind)

    def remove(self) -> None:
        self._stack.close()

    def _listen_to(self, kind: Any) -> None:
        """Scalers have no hooks, and without the scale every gradient's figures would be wrong."""
        original = kind.scale

        @wraps(original)
        def scale(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if scaler_is_on(scaler):
                self._listener.on_scaler(scaler)
            return original(scaler, *args, **kwargs)

        kind.scale = scale
        self._stack.callback(setattr, kind, "scale", original)

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in self._outputs:
            self._training = self._training if self._depth else torch.is_grad_enabled()
            self._depth += 1

    def _leave(self, module: nn.Module, _inputs: Any, output: Any) -> None:
        if torch.compiler.is_compiling() or (place := self._outputs.get(id(module))) is None:
            return
        self._depth = max(self._depth - 1, 0)
        if not self._training or is_inside_vmap():
            return
        values = [tensor for tensor in tensors_in(output) if is_real(tensor) and not tensor.is_nested]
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

    def _backward_began(self, _gradient: Tensor) -> None:
        if (running := backward_pass_id()) != self._ending:
            self._ending = running
            # Queued twice over, so that it comes after the callback in which DDP averages the gradients.
            after_backward_pass(lambda: after_backward_pass(self._listener.after_backward))
