"""Finds the part of a module whose backward pass is wrong, by checking each call on the inputs that it had."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from numstab_core.analyses.gradcheck.in_context import harmful_write, is_recomputed_differently
from numstab_core.analyses.gradcheck.problem import GradientProblem, real_outputs
from numstab_core.backends.torch.graphs import gradients_of, nodes_from
from numstab_core.backends.torch.interception.full_precision import HeldWide
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import one_line
from numstab_core.base.phrases import first_of
from numstab_core.rules.gradient_check import Slopes, module_agrees

_STEP = 1e-6  # along the random direction
_OUTPUT_ROUNDING = 1e-15  # relative, of a submodule's float64 output
_RECOMPUTED = (
    "Its forward pass is run again during the backward pass, as under activation checkpointing, and gives other values "
    "the second time. Restore the random state and any other state before it is recomputed."
)


@dataclass(frozen=True)
class WrongModule:
    """The part of a model whose backward pass is wrong."""

    module: str  # empty for the model itself, or a plain function
    functions: tuple[str, ...]  # the autograd.Functions in it
    cause: str = ""  # a sentence, if it is something else than a wrong formula

    def __str__(self) -> str:
        if not self.functions:
            return self.module or "the model"
        *others, last = self.functions
        names = f"{', '.join(others)} or {last}" if others else last
        functions = f"the autograd.Function {names}"
        return f"{functions} in {self.module}" if self.module else functions


@dataclass(frozen=True)
class _RecordedCall:
    """One call of a submodule, with all that is needed to repeat it."""

    name: str
    module: nn.Module
    inputs: Batch
    random_state: Tensor


def culprit_of(problem: GradientProblem, notes: list[str]) -> WrongModule | None:
    """Find the innermost submodule whose backward pass is wrong, or else the autograd.Functions in use.

    Writing in place is blamed first, and only where the whole model's gradient changes without it.

    A submodule is the user's code, and need not run alone. If some do not, a sentence on that is added to `notes`.
    """
    calls: list[_RecordedCall] = []
    try:
        write = harmful_write(problem)
        if write:
            return WrongModule(write.module, (write.function,), write.sentence)
        _record_calls(problem, calls)
    except Exception as error:  # a scripted module takes no hooks
        notes.append(f"Not every submodule could be watched to find the fault ({one_line(error)}).")

    culprit = None
    errors: dict[str, str] = {}
    for call in calls:
        try:
            culprit = _check_alone(call)
        except Exception as error:
            errors.setdefault(call.name, one_line(error))
        if culprit:
            break
    if errors:
        first_error = next(iter(errors.values()))
        notes.append(f"{first_of(list(errors))} could not be checked alone to find the fault ({first_error}).")
    if culprit:
        return culprit
    functions = _functions_behind(problem.graph())
    cause = _RECOMPUTED if is_recomputed_differently(problem.graph) else ""
    return WrongModule("", functions, cause) if functions or cause else None


def _record_calls(problem: GradientProblem, calls: list[_RecordedCall]) -> None:
    """Run the problem, and add each submodule's call to `calls` as it ends, so that inner ones come first."""
    if problem.module is None:
        return
    unfinished: list[tuple[Batch, Tensor]] = []

    def enter(_module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = Batch(args, kwargs).mapped(lambda tensor: tensor.detach().clone())
        unfinished.append((inputs, torch.get_rng_state()))

    def leave(name: str, module: nn.Module, *_: Any) -> None:
        inputs, random_state = unfinished.pop()
        calls.append(_RecordedCall(name, module, inputs, random_state))

    with ExitStack() as stack:
        for name, module in problem.module.named_modules():
            if module is not problem.module:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(partial(leave, name)))
        problem.values()


def _check_alone(call: _RecordedCall) -> WrongModule | None:
    """Check one call along a random direction through its inputs and weights. Returns None if its gradient is right."""
    leaves = [tensor for tensor in tensors_in(call.inputs) if is_real(tensor)]
    leaves += [parameter for parameter in call.module.parameters() if parameter.requires_grad]
    generator = torch.Generator().manual_seed(0)

    def random_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype)

    def flat_output() -> Tensor:
        torch.set_rng_state(call.random_state)
        inputs = call.inputs.mapped(torch.clone)
        with HeldWide():
            outputs = real_outputs(call.module(*inputs.args, **inputs.kwargs))
            return torch.cat([output.reshape(-1) for output in outputs])

    with torch.enable_grad():
        for leaf in leaves:
            leaf.requires_grad_()
        base = flat_output()
        functions = _functions_behind(base)
        upstream = random_like(base) * base.isfinite()
        directions = [random_like(leaf) for leaf in leaves]
        gradients = gradients_of(base, leaves, upstream.clone()) if base.requires_grad else ()
    analytical = 0.0
    for gradient, direction in zip(gradients, directions, strict=False):
        if gradient is not None:
            analytical += float((gradient.to_dense() * direction).sum())

    originals = [leaf.detach().clone() for leaf in leaves]

    def slope(step: float) -> float:
        for leaf, original, direction in zip(leaves, originals, directions, strict=True):
            leaf.data.copy_(original + step * direction)
        return float((flat_output() - base).nan_to_num(0, 0, 0) @ upstream) / step

    noise = float(base.nan_to_num(0, 0, 0).norm()) * _OUTPUT_ROUNDING / _STEP
    try:
        slopes = Slopes(_STEP, forward=slope(_STEP), backward=slope(-_STEP), noise=noise)
    finally:
        for leaf, original in zip(leaves, originals, strict=True):
            leaf.data.copy_(original)
    if module_agrees(analytical, slopes):
        return None
    return WrongModule(call.name, functions, _RECOMPUTED if is_recomputed_differently(flat_output) else "")


def _functions_behind(output: Tensor) -> tuple[str, ...]:
    """Name the custom autograd.Functions in the graph of `output`, each once."""
    nodes = (node for node in nodes_from([output.grad_fn]) if isinstance(node, BackwardCFunction))
    return tuple(dict.fromkeys(type(node).__name__.removesuffix("Backward") for node in nodes))
