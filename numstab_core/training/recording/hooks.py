"""Tells a recorder what happens in a training loop, and changes none of it.

The hooks are torch's global ones, so the model carries nothing, and can still be copied and pickled.
"""

import sys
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
    has_forward_hooks,
    is_inside_vmap,
    scaler_is_on,
    uncompiled,
    version_of,
)
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.training.loss_scaler import LossScaler
from numstab_core.training.recording.failures.fault_notes import gradient_versions
from numstab_core.training.recording.failures.replay import CallConditions, ModelCall, main_output, real_outputs
from numstab_core.training.recording.guard import Guard
from numstab_core.training.recording.patches import listening
from numstab_core.training.recording.stacks import is_deepspeed_engine, unwrapped_optimizer
from numstab_core.training.recording.watched_layers import WatchedLayers, WatchedTensor


class TrainingListener(Protocol):
    """What Hooks reports to. StepObserver implements it, and says what each call means."""

    def wants_gradient(self, watched: WatchedTensor) -> bool: ...
    def before_call(self) -> None: ...
    def on_call(self, call: ModelCall, outputs: list[Tensor]) -> None: ...
    def on_side_call(self, call: ModelCall) -> None: ...
    def on_output(self, watched: WatchedTensor, value: Tensor) -> None: ...
    def on_hooked_output(self, watched: WatchedTensor, value: Tensor) -> None: ...
    def on_output_gradient(self, watched: WatchedTensor, gradient: Tensor | None) -> None: ...
    def on_scaler(self, scaler: Any) -> None: ...
    def on_engine(self, engine: Any) -> None: ...
    def on_engine_backward(self, *args: Any, **kwargs: Any) -> None: ...
    def before_backward(self, losses: list[Tensor]) -> None: ...
    def on_loss(self, loss: Tensor) -> None: ...
    def on_loss_gradient(self, gradient: Tensor | None) -> None: ...
    def after_backward(self) -> None: ...
    def before_unscaling(self, optimizer: Optimizer, scaler: Any) -> None: ...
    def before_update(self, optimizer: Optimizer) -> None: ...


class Hooks:
    """Installs the hooks for one recorder, and passes on the events that concern its model."""

    def __init__(self, layers: WatchedLayers, listener: TrainingListener, guard: Guard) -> None:
        self._layers = layers
        self._outputs = layers.outputs
        self._listener = listener
        self._guard = guard
        self._is_muted = False  # while the listener itself sends gradients through the loop's graph
        self._depth = 0  # how many of the model's modules are being called
        self._training = False  # whether the outermost call builds a graph. Validation does not.
        self._conditions: CallConditions | None = None  # at the start of that call
        self._last_output: Callable[[], Tensor | None] = lambda: None  # a weak reference
        self._last_hooked: WatchedTensor | None = None  # the output of a module that has hooks, until the next call
        self._last_version = 0  # of that output
        self._awaited_pass: int | None = None  # the backward pass whose end will be reported
        self._engine: nn.Module | None = None  # DeepSpeed's
        self._scaler_classes: set[type] = set()
        stack = self._stack = ExitStack()
        stack.enter_context(register_module_forward_pre_hook(self._enter))
        stack.enter_context(register_module_forward_hook(self._leave, with_kwargs=True, always_call=True))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_update))
        stack.enter_context(listening(torch.autograd, "backward", self._around_backward))
        if "deepspeed" in sys.modules:
            engine_class = sys.modules["deepspeed"].DeepSpeedEngine
            stack.enter_context(listening(engine_class, "backward", self._around_engine_backward))
        self._listen_to_scalers()

    def remove(self) -> None:
        self._stack.close()

    def _report(self, event: Callable[..., None], *arguments: Any) -> None:
        if not self._is_muted:
            with self._guard:
                event(*arguments)

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._report(self._listener.before_update, optimizer)

    def _listen_to_scalers(self) -> None:
        """Wrap the methods of every scaler class, to learn the scale that the gradients carry, and when they lose it.

        It is repeated before each call of the model, since a subclass may be imported at any time.
        """
        classes: list[type] = [torch.amp.GradScaler, LossScaler]
        for scaler_class in classes:
            classes += scaler_class.__subclasses__()
            if scaler_class not in self._scaler_classes:
                self._scaler_classes.add(scaler_class)
                for method, around in (("scale", self._around_scale), ("unscale_", self._around_unscale)):
                    if method in vars(scaler_class):
                        self._stack.enter_context(listening(scaler_class, method, around))

    def _around_scale(self, scaler: Any, *_: Any, **__: Any) -> AbstractContextManager[None]:
        if scaler_is_on(scaler):
            self._report(self._listener.on_scaler, scaler)
        return nullcontext()

    def _around_unscale(self, scaler: Any, optimizer: Any = None, *_: Any, **__: Any) -> AbstractContextManager[None]:
        if scaler_is_on(scaler):
            self._report(self._listener.before_unscaling, unwrapped_optimizer(optimizer), scaler)
        return nullcontext()

    @contextmanager
    def _around_backward(self, tensors: Any = None, *_: Any, **__: Any) -> Iterator[None]:
        """Report a backward pass's start and its loss, and its end if no output's hook has.

        Inside torch.compile, no output is seen.
        """
        if backward_pass_id() is not None:  # activation checkpointing
            yield
            return
        awaited_before = self._awaited_pass
        versions_before = None
        with self._guard:
            versions_before = gradient_versions(self._layers)
            self._listener.before_call()
            self._is_muted = True
            self._listener.before_backward(list(tensors_in(tensors)))
        self._is_muted = False
        yield
        with self._guard:
            is_unseen = self._awaited_pass == awaited_before
            if is_unseen and gradient_versions(self._layers) == versions_before:
                return  # it was another model's
            if isinstance(tensors, Tensor) and tensors.numel() == 1:
                self._listener.on_loss(tensors)
            if is_unseen:
                self._listener.after_backward()

    def _is_ours(self, module: nn.Module) -> bool:
        return id(module) in self._outputs or id(uncompiled(module)) in self._outputs

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        """Note the conditions of an outermost call. It runs before the forward of every module in the process."""
        if torch.compiler.is_compiling():
            return
        with self._guard:
            if self._is_ours(module):
                self._depth += 1
                if self._depth == 1:
                    self._begin_call()
                self._see_what_hooks_gave(inputs)
            elif is_deepspeed_engine(module) and self._is_ours(module.get_submodule("module")):
                self._listener.on_engine(module)
                self._engine = module

    def _around_engine_backward(self, engine: Any, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        if engine is self._engine:
            self._report(partial(self._listener.on_engine_backward, *args, **kwargs))
        return nullcontext()

    def _see_what_hooks_gave(self, inputs: Any) -> None:
        """A module's own hooks run after ours, so what they make of its output shows only as the next one's input."""
        hooked, self._last_hooked = self._last_hooked, None
        value = main_output(real_outputs(inputs)) if hooked and not is_inside_vmap() else None
        if hooked and value is not None:
            self._listener.on_hooked_output(hooked, value)

    def _begin_call(self) -> None:
        self._last_hooked = None
        self._training = torch.is_grad_enabled()
        self._conditions = None
        if backward_pass_id() is None:
            if self._training:
                self._listen_to_scalers()
                self._listener.before_call()
            self._conditions = CallConditions.now(self._layers.device)

    def _leave(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """Runs after the forward of every module in the process.

        `rest` is the keyword arguments and the output, or after an exception only the latter.
        """
        if torch.compiler.is_compiling():
            return
        with self._guard:
            if self._is_ours(module):
                self._depth = max(self._depth - 1, 0)
                if not is_inside_vmap():
                    self._on_output(module, Batch(args, rest[0]) if len(rest) > 1 else None, rest[-1])

    def _on_output(self, module: nn.Module, inputs: Batch | None, output: Any) -> None:
        """Report a module's output, and the call itself if it is an outermost one. It has no inputs if it raised."""
        inner = uncompiled(module)
        watched = self._outputs[id(module) if id(module) in self._outputs else id(inner)]
        call = None
        if not self._depth and inputs is not None and self._conditions:
            call = ModelCall(name=watched.module, module=inner, inputs=inputs, conditions=self._conditions)
        if not self._training:
            if call:
                self._listener.on_side_call(call)
            return
        values = real_outputs(output)
        self._on_values(watched, values)
        if has_forward_hooks(module):
            self._last_hooked = watched
        if call:
            self._listener.on_call(call, values)

    def _on_values(self, watched: WatchedTensor, values: list[Tensor]) -> None:
        """Report the main tensor of a module's output, and hook the gradients that will come back through it."""
        is_recomputing = backward_pass_id() is not None  # activation checkpointing, inside the backward pass
        if not self._depth and not is_recomputing:
            for value in values:
                if value.grad_fn is not None:
                    value.register_hook(partial(self._report, self._backward_began))
        main = main_output(values)
        if main is None or not main.numel():
            return
        # A container often passes on just what its last child gave.
        if self._last_output() is main and self._last_version == version_of(main):
            return
        self._last_output = weakref.ref(main)
        self._last_version = version_of(main)
        if not is_recomputing:
            self._listener.on_output(watched, main)
        if main.grad_fn is not None and self._listener.wants_gradient(watched):
            main.register_hook(partial(self._report, self._listener.on_output_gradient, watched))

    def _backward_began(self, gradient: Tensor | None) -> None:
        self._listener.on_loss_gradient(gradient)
        running = backward_pass_id()
        if running != self._awaited_pass:
            self._awaited_pass = running
            # Queued twice over, so that it comes after the callback in which DDP averages the gradients.
            after_backward_pass(lambda: after_backward_pass(partial(self._report, self._listener.after_backward)))
