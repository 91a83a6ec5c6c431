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

from numstab_core.backends.torch.copying import copy_of
from numstab_core.backends.torch.graphs import gradients_of, nodes_from
from numstab_core.backends.torch.interception.full_precision import HeldWide
from numstab_core.backends.torch.private import version_of
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.base.errors import NumstabError
from numstab_core.numerics.arrays import as_array

_SMALL_MOVE = 1e-6  # the deviation of the random move that measures each output's slope


def real_outputs(output: Any) -> Iterator[Tensor]:
    """Yield the floating-point tensors in an output. A complex one becomes its real and imaginary parts."""
    for tensor in tensors_in(output):
        if tensor.is_complex() or tensor.is_floating_point():
            yield torch.view_as_real(tensor) if tensor.is_complex() else tensor


def as_tensor(value: Any, dtype: torch.dtype) -> Any:
    """Copy a value to a tensor on the CPU, of `dtype` if it is floating-point. Flags and the like pass as they are."""
    if not isinstance(value, Tensor):
        if not (isinstance(value, float | list) or hasattr(value, "__array__")):
            return value
        array = as_array(value)
        if array.dtype.kind in "OUS":  # objects and strings
            return value
        value = torch.tensor(array if array.dtype.kind in "biu" else array.astype("f8"))
    if value.is_complex():
        raise NumstabError("Complex inputs cannot be checked. Pass their real and imaginary parts.")
    wanted = dtype if value.is_floating_point() else value.dtype
    return value.detach().to("cpu", wanted, copy=True, memory_format=torch.contiguous_format)


def _takes_by_name(function: Callable[..., Any], names: list[str]) -> bool:
    """Whether the function should get its inputs as keywords, and not by position."""
    try:
        signature = inspect.signature(function)
        signature.bind(**dict.fromkeys(names))
    except (TypeError, ValueError):
        return False
    # A wrapper would pass on the name that a lone input is given.
    is_wrapper = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values())
    is_unnamed = is_wrapper and names == ["x"] and "x" not in signature.parameters
    return not is_unnamed and not any(name.isdecimal() for name in names)


class GradientProblem:
    """The function under check, with private copies of its inputs and parameters in one dtype.

    `variables` are the tensors that have a gradient. The finite differences move their elements in place, and put them
    back. `parameters` names those that belong to a module.
    """

    def __init__(self, function: Any, inputs: Mapping[str, Any], dtype: torch.dtype = torch.float64) -> None:
        self.inputs = {name: as_tensor(value, dtype) for name, value in inputs.items()}
        self.variables = {
            name: value
            for name, value in self.inputs.items()
            if isinstance(value, Tensor) and value.is_floating_point() and value.numel()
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
            self._adopt_parameters(function)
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
        self.widening = HeldWide() if dtype == torch.float64 else None

    def _adopt_parameters(self, module: nn.Module) -> None:
        for submodule in module.modules():
            if isinstance(submodule, nn.Embedding):  # these two change its gradient alone, on purpose
                submodule.padding_idx = None
                submodule.scale_grad_by_freq = False
        for name, parameter in module.named_parameters():
            parameter.data = parameter.data.contiguous()
            if parameter.requires_grad and parameter.numel():
                unique_name = f"self.{name}" if name in self.inputs else name
                self.parameters.append(unique_name)
                self.variables[unique_name] = parameter

    def call(self) -> list[Tensor]:
        """Run the function, and return its floating-point outputs. Dropout gets the same mask each time."""
        torch.set_rng_state(self._random_state)
        given = dict(self.inputs)
        if self._copy_inputs:  # the function may write to them
            given = {name: value.clone() if isinstance(value, Tensor) else value for name, value in given.items()}
        for name, strides in self._strides.items():
            given[name] = given[name].new_empty_strided(given[name].shape, strides).copy_(given[name])
        with self.widening or nullcontext():
            output = self._function(**given) if self._by_name else self._function(*given.values())
        # Two costly precautions are dropped once a call has shown that they are not needed.
        if self._copy_inputs:
            self._copy_inputs = any(version_of(value) for value in given.values() if isinstance(value, Tensor))
        if self.widening and not self.widening.was_needed:
            self.widening = None
        return list(real_outputs(output))

    def values(self) -> Tensor:
        """Run the function without a graph, and return all its outputs as one flat tensor."""
        with torch.no_grad():
            return torch.cat([output.reshape(-1) for output in self.call()])

    def slopes_of_outputs(self, random: np.random.Generator) -> list[float]:
        """Measure how far each output moves for a small random move of all variables. NaN if that cannot be told."""
        variables = [variable.detach() for variable in self.variables.values()]
        originals = [variable.clone() for variable in variables]
        moves = [torch.as_tensor(random.normal(0, _SMALL_MOVE, variable.shape)) for variable in variables]
        with torch.no_grad():
            before = [output.clone() for output in self.call()]
            try:
                for variable, move in zip(variables, moves, strict=True):
                    variable += move
                changes = [
                    float((new - old).nan_to_num(0).norm()) for old, new in zip(before, self.call(), strict=True)
                ]
            except Exception:  # outside its domain, the user's function may raise
                changes = [math.nan] * len(before)
            finally:
                for variable, values in zip(variables, originals, strict=True):
                    variable.copy_(values)
        distance = math.hypot(*(float(move.norm()) for move in moves))
        return [change / distance for change in changes]

    def graph(self) -> Tensor:
        """Run the function with autograd on, and return all its outputs as one flat tensor."""
        with torch.enable_grad():
            for variable in self.variables.values():
                variable.requires_grad_()
            return torch.cat([output.reshape(-1) for output in self.call()])

    def gradients(self, upstream: Tensor, outputs: Tensor | None = None) -> dict[str, Tensor]:
        """Return autograd's gradient of each variable. One that the output is not connected to gets zeros."""
        if outputs is None:
            outputs = self.graph()
        variables = list(self.variables.values())
        gradients: Any = [None] * len(variables)
        if outputs.requires_grad:
            gradients = gradients_of(outputs, variables, upstream.to(outputs.dtype, copy=True))
        return {
            name: torch.zeros_like(variable) if gradient is None else gradient.to_dense().contiguous()
            for (name, variable), gradient in zip(self.variables.items(), gradients, strict=True)
        }

    def first_bad_op(self, upstream: Tensor) -> str | None:
        """Name the first step of the backward pass that turns finite gradients into NaN or infinity."""
        culprits: list[str] = []

        def all_finite(gradients: Any) -> bool:
            return all(bool(gradient.isfinite().all()) for gradient in gradients if gradient is not None)

        def check_node(name: str, produced: Any, received: Any) -> None:
            if all_finite(received) and not all_finite(produced):
                culprits.append(name)

        outputs = self.graph()
        for node in nodes_from([outputs.grad_fn]):
            node.register_hook(partial(check_node, node.name()))
        self.gradients(upstream, outputs)
        return culprits[0] if culprits else None
