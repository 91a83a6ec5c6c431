"""Any function, autograd.Function or module as one flat float64 function of its inputs and parameters."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.backends.torch.float64 import InFloat64
from numstab_core.backends.torch.isolation import copy_of
from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.base.errors import NumstabError
from numstab_core.numerics.arrays import as_array

_SMALL_MOVE = 1e-6


def real_outputs(output: Any) -> Iterator[Tensor]:
    for tensor in tensors_in(output):
        if tensor.is_complex() or tensor.is_floating_point():
            yield torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_tensor(value: Any, dtype: torch.dtype) -> Any:
    """A private copy on the CPU, of `dtype` if it is floating-point. Flags and the like pass as they are."""
    if not isinstance(value, Tensor):
        if not (isinstance(value, float | list) or hasattr(value, "__array__")):
            return value
        array = as_array(value)
        if array.dtype.kind in "OUS":
            return value
        value = torch.tensor(array if array.dtype.kind in "biu" else array.astype("f8"))
    if value.is_complex():
        raise NumstabError("Complex inputs cannot be checked. Pass their real and imaginary parts.")
    wanted = dtype if value.is_floating_point() else value.dtype
    return value.detach().to("cpu", wanted, copy=True, memory_format=torch.contiguous_format)


def _takes_by_name(function: Callable[..., Any], names: list[str]) -> bool:
    try:
        (signature := inspect.signature(function)).bind(**dict.fromkeys(names))
    except (TypeError, ValueError):
        return False
    # A wrapper would pass on the name that a lone input is given.
    is_wrapper = any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values())
    is_unnamed = is_wrapper and names == ["x"] and "x" not in signature.parameters
    return not is_unnamed and not any(name.isdecimal() for name in names)


class Problem:
    """It owns copies of all it is given. `variables` are perturbed in place, and put back."""

    def __init__(self, function: Any, inputs: Mapping[str, Any], dtype: torch.dtype = torch.float64) -> None:
        self.inputs = {name: as_tensor(value, dtype) for name, value in inputs.items()}
        self.variables = {
            n: v for n, v in self.inputs.items() if isinstance(v, Tensor) and v.is_floating_point() and v.numel()
        }
        # The function gets its inputs with their axes laid out as they came, since a backward may ignore strides.
        self._strides = {
            name: torch.empty_like(value, device="meta").stride()
            for name, value in inputs.items()
            if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_contiguous()
        }
        self.parameters: list[str] = []
        self.module: nn.Module | None = None
        if isinstance(function, nn.Module):
            function = self.module = copy_of(function).to("cpu", dtype)
            for table in (each for each in function.modules() if isinstance(each, nn.Embedding)):
                table.padding_idx, table.scale_grad_by_freq = None, False  # these change its gradient alone, on purpose
            for name, parameter in function.named_parameters():
                parameter.data = parameter.data.contiguous()
                if parameter.requires_grad and parameter.numel():
                    self.parameters.append(name if name not in self.inputs else f"self.{name}")
                    self.variables[self.parameters[-1]] = parameter
        elif isinstance(function, type) and issubclass(function, torch.autograd.Function):
            function = lambda *values, custom=function: custom.apply(*values)  # noqa: E731
        elif not callable(function):
            raise NumstabError(
                f"A gradient check needs a function, a module or an expression, not {type(function).__name__}."
            )
        if not self.variables:
            raise NumstabError("There is no floating-point input or parameter to check. Write 2.0, not 2.")
        self._function = function
        self._by_name = _takes_by_name(getattr(function, "forward", function), list(self.inputs))
        self._random_state = torch.Generator().manual_seed(0).get_state()
        self._copy_inputs = True
        self.widening = InFloat64() if dtype == torch.float64 else None

    def call(self) -> list[Tensor]:
        """Dropout gets the same mask each time."""
        torch.set_rng_state(self._random_state)
        given = {n: v.clone() if self._copy_inputs and isinstance(v, Tensor) else v for n, v in self.inputs.items()}
        given |= {n: given[n].new_empty_strided(given[n].shape, s).copy_(given[n]) for n, s in self._strides.items()}
        with self.widening or nullcontext():
            output = self._function(**given) if self._by_name else self._function(*given.values())
        # Two costly precautions are dropped once a call has shown that they are not needed.
        if self._copy_inputs:
            self._copy_inputs = any(version_of(value) for value in given.values() if isinstance(value, Tensor))
        if self.widening and not self.widening.was_needed:
            self.widening = None
        return list(real_outputs(output))

    def values(self) -> Tensor:
        with torch.no_grad():
            return torch.cat([output.reshape(-1) for output in self.call()])

    def slopes_of_outputs(self, random: np.random.Generator) -> list[float]:
        """How far each output moves for a small random move of all variables. NaN if that cannot be told."""
        variables = [variable.detach() for variable in self.variables.values()]
        kept = [variable.clone() for variable in variables]
        moves = [torch.as_tensor(random.normal(0, _SMALL_MOVE, variable.shape)) for variable in variables]
        with torch.no_grad():
            before = [output.clone() for output in self.call()]
            try:
                for variable, move in zip(variables, moves, strict=True):
                    variable += move
                changes = [
                    float((new - old).nan_to_num(0).norm()) for old, new in zip(before, self.call(), strict=True)
                ]
            except Exception:  # outside its domain, a function may raise
                changes = [math.nan] * len(before)
            finally:
                for variable, values in zip(variables, kept, strict=True):
                    variable.copy_(values)
        distance = math.hypot(*(float(move.norm()) for move in moves))
        return [change / distance for change in changes]

    def graph(self) -> Tensor:
        with torch.enable_grad():
            for variable in self.variables.values():
                variable.requires_grad_()
            return torch.cat([output.reshape(-1) for output in self.call()])

    def gradients(self, upstream: Tensor, outputs: Tensor | None = None) -> dict[str, Tensor]:
        """By autograd. What the output is not connected to gets zeros."""
        outputs, variables = self.graph() if outputs is None else outputs, list(self.variables.values())
        found: Any = [None] * len(variables)
        if outputs.requires_grad:
            found = torch.autograd.grad(outputs, variables, upstream.to(outputs.dtype), allow_unused=True)
        return {
            name: torch.zeros_like(variable) if gradient is None else gradient.to_dense().contiguous()
            for (name, variable), gradient in zip(self.variables.items(), found, strict=True)
        }

    def first_bad_op(self, upstream: Tensor) -> str | None:
        """The first step of the backward pass that turns finite gradients into NaN or infinity."""
        outputs, culprits = self.graph(), list[str]()

        def finite(gradients: Any) -> bool:
            return all(bool(gradient.isfinite().all()) for gradient in gradients if gradient is not None)

        def note(name: str, made: Any, given: Any) -> None:
            if finite(given) and not finite(made):
                culprits.append(name)

        seen, pending = set(), [outputs.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                node.register_hook(partial(note, node.name()))
                pending += [earlier for earlier, _ in node.next_functions]
        self.gradients(upstream, outputs)
        return next(iter(culprits), None)
