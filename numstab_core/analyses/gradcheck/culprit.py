"""Finds the part of a module whose backward pass is wrong, by checking each call alone on the inputs that it had."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from numstab_core.analyses.gradcheck.problem import Problem, real_outputs
from numstab_core.backends.torch.float64 import InFloat64
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import one_line
from numstab_core.base.phrases import first_of, listed

_STEP, _MISMATCH = 1e-6, 1e-3
_SMOOTH = 10  # times the gap between the two sides' slopes, which a kink would open


@dataclass(frozen=True)
class WrongModule:
    module: str  # empty for the model itself, or a plain function
    functions: tuple[str, ...]  # the autograd.Functions in it

    def __str__(self) -> str:
        functions = f"the autograd.Function {listed(self.functions).replace(' and ', ' or ')}" if self.functions else ""
        return " in ".join(filter(None, (functions, self.module)))


@dataclass(frozen=True)
class _RecordedCall:
    """One call of a submodule, with all that is needed to repeat it."""

    name: str
    module: nn.Module
    inputs: Batch
    random_state: Tensor


def culprit_of(problem: Problem, notes: list[str]) -> WrongModule | None:
    """Find the innermost submodule whose backward pass is wrong by itself, or else the autograd.Functions in use.

    A submodule is the user's code, and need not run alone. If some do not, a sentence on that is added to `notes`.
    """
    calls: list[_RecordedCall] = []
    try:
        _record_calls(problem, calls)
    except Exception as error:  # a scripted module takes no hooks
        notes.append(f"Not every submodule could be watched to find the fault ({one_line(error)}).")

    culprit = None
    errors: dict[str, str] = {}
    for call in calls:
        try:
            functions = _if_wrong(call.module, call.inputs, call.random_state)
        except Exception as error:
            errors.setdefault(call.name, one_line(error))
            continue
        if functions is not None:
            culprit = WrongModule(call.name, functions)
            break
    if errors:
        first_error = next(iter(errors.values()))
        notes.append(f"{first_of(list(errors))} could not be checked alone to find the fault ({first_error}).")
    if culprit:
        return culprit
    functions = tuple(dict.fromkeys(_functions_behind(problem.graph())))
    return WrongModule("", functions) if functions else None


def _record_calls(problem: Problem, calls: list[_RecordedCall]) -> None:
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


def _if_wrong(module: nn.Module, inputs: Batch, random_state: Tensor) -> tuple[str, ...] | None:
    """Along one random direction through its inputs and weights."""
    leaves = [*filter(is_real, tensors_in(inputs)), *(each for each in module.parameters() if each.requires_grad)]
    generator = torch.Generator().manual_seed(0)

    def output() -> Tensor:
        torch.set_rng_state(random_state)
        own = inputs.mapped(torch.clone)
        with InFloat64():
            return torch.cat([each.reshape(-1) for each in real_outputs(module(*own.args, **own.kwargs))])

    with torch.enable_grad():
        for leaf in leaves:
            leaf.requires_grad_()
        base = output()
        functions = tuple(dict.fromkeys(_functions_behind(base)))
        upstream, *directions = (torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in (base, *leaves))
        upstream = upstream * base.isfinite()
        found = torch.autograd.grad(base, leaves, upstream, allow_unused=True) if base.requires_grad else ()
    analytical = sum(float((g.to_dense() * d).sum()) for g, d in zip(found, directions, strict=False) if g is not None)
    before, slopes = [leaf.detach().clone() for leaf in leaves], []
    try:
        for step in (_STEP, -_STEP):
            for leaf, start, direction in zip(leaves, before, directions, strict=True):
                leaf.data.copy_(start + step * direction)
            slopes.append(float((output() - base).nan_to_num(0, 0, 0) @ upstream) / step)
    finally:
        for leaf, start in zip(leaves, before, strict=True):
            leaf.data.copy_(start)
    numerical, noise = sum(slopes) / 2, float(base.nan_to_num(0, 0, 0).norm()) * 1e-15 / _STEP
    allowed = _MISMATCH * abs(numerical) + _SMOOTH * (abs(slopes[0] - slopes[1]) + noise)
    return None if abs(analytical - numerical) <= allowed else functions


def _functions_behind(output: Tensor) -> Iterator[str]:
    seen, pending = set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if isinstance(node, BackwardCFunction):
                yield type(node).__name__.removesuffix("Backward")
