"""Sees every torch function that a model calls, inside modules or between them, and says where it was called."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from numstab_core.backends.torch.interception.function_names import PASSIVE, op_name_of
from numstab_core.backends.torch.private import around_each_module, is_inside_vmap, run_body, tree_map
from numstab_core.backends.torch.tree import is_complex, is_real, tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import storage_of
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpKey
from numstab_core.results.sites import Site

# Code in these places is never the model's own: torch, this folder, and the copies of torch's functions.
_NOT_THE_MODELS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    inspect.getfile(run_body),
)
# Functions written in Python out of other ops, such as F.normalize, are looked into.
_COMPOSITE_MODULES = ("torch.nn.functional", "torch.functional")


class RunningModule(NamedTuple):
    """A call of a module that has begun and not yet ended."""

    name: str
    module_class: str
    call: int  # its number, from 1


@dataclass(frozen=True)
class Position:
    """How far a run has come, which is all that the keys of its further ops depend on."""

    modules: tuple[RunningModule, ...]  # the outermost first
    calls: Counter[str]  # how often each module has been called

    @property
    def module(self) -> str:
        """The innermost module that is running."""
        return self.modules[-1].name

    @property
    def batch(self) -> int:
        """The number of the batch that is running, from 1."""
        return self.calls[""]


@dataclass(slots=True, eq=False)
class Call:
    """One call of a torch function, which an interceptor may run as it is or changed."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: OpKey
    module_class: str
    in_place: bool
    op: str = field(init=False)
    operands: list[Tensor] = field(init=False)  # its floating-point tensors, in the order in which `mapped` visits them
    sources: list[Tensor] = field(init=False)  # those, and then its complex ones

    def __post_init__(self) -> None:
        self.op = self.key.site.op
        tensors = list(tensors_in((*self.args, *self.kwargs.values())))
        self.operands = self.sources = list(filter(is_real, tensors))
        if len(self.operands) < len(tensors):
            self.sources = [*self.operands, *filter(is_complex, tensors)]

    @property
    def constants(self) -> tuple[float, ...]:
        """The Python floats among the arguments."""
        return tuple(value for value in (*self.args, *self.kwargs.values()) if isinstance(value, float))

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """One of the arguments, whether it was given by position or by name."""
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def detached(self) -> "Call":
        """The same call outside any autograd graph, with a copy of the operand that it will overwrite."""
        return self.mapped(lambda x: x.detach().clone() if x is self.target else x.detach())

    def with_constants(self, swaps: Mapping[float, float]) -> "Call":
        """The call with each of these Python floats replaced."""
        if not swaps:
            return self
        args, kwargs = tree_map(lambda x: swaps.get(x, x) if isinstance(x, float) else x, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    @property
    def written(self) -> Tensor | None:
        """The tensor that is written to, if the op works in place."""
        written = self.kwargs.get("out", self.args[0] if self.args else None) if self.in_place else None
        return written if isinstance(written, Tensor) else None

    @property
    def target(self) -> Tensor | None:
        """The tensor that is written to, if the op works in place on floating-point values."""
        return self.written if is_real(self.written) else None

    @property
    def rounds_inside(self) -> bool:
        """Whether it is a chain of kernels, each of which rounds what it hands to the next."""
        return self.op in op_names.CHAINED_PRODUCTS or (self.op == "einsum" and len(self.operands) > 2)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def mapped(
        self, change: Callable[[Tensor], Tensor], dtypes: Mapping[torch.dtype, torch.dtype] | None = None
    ) -> "Call":
        """The call with each operand changed, and each of these dtypes, where it names them, replaced."""

        def changed(value: Any) -> Any:
            if isinstance(value, torch.dtype) and dtypes:
                return dtypes.get(value, value)
            return change(value) if is_real(value) else value

        args, kwargs = tree_map(changed, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def value(self, result: Any) -> Tensor | None:
        """The floating-point values that the op gave, if any."""
        if self.in_place:
            return _if_it_has_values(self.target)
        return _if_it_has_values(result if is_real(result) else next(filter(is_real, tensors_in(result)), None))

    def real_or_complex_value(self, result: Any) -> Tensor | None:
        """The floating-point values that the op gave, or else its complex ones, if any."""
        value = self.value(result)
        if value is not None:
            return value
        given = self.written if self.in_place else result
        return _if_it_has_values(next(filter(is_complex, tensors_in(given)), None))

    def is_view(self, value: Tensor) -> bool:
        """Whether the op's result shares its memory with an operand, so that nothing was computed."""
        return not self.in_place and storage_of(value) in map(storage_of, self.sources)

    def with_value(self, result: Any, change: Callable[[Tensor], Tensor]) -> Any:
        """The result with its values changed."""
        target = self.target
        if target is not None:
            target.copy_(change(target))
            return result
        return tree_map(lambda item: change(item) if is_real(item) else item, result)


def _if_it_has_values(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is not None and tensor.numel() and not tensor.is_meta else None


class Interceptor(TorchFunctionMode):
    """The base of everything that watches or changes a model's ops: tracers, emulation, experiments.

    Run the model inside `watching`. Each torch function that it calls then goes to `handle` as a `Call`, and the
    subclass decides how that is run. Torch functions that `handle` itself calls are not intercepted.
    """

    def __init__(self) -> None:
        super().__init__()
        self._modules = [RunningModule("", "", 0)]
        self._calls: Counter[str] = Counter()
        self._occurrences: dict[tuple[Site, int], int] = {}
        self.failed: tuple[Call, Exception] | None = None  # the last op that raised
        self.failed_module: str | None = None  # the innermost module that an exception left
        self._paused = False

    def handle(self, call: Call) -> Any:
        """Runs one op, and returns the result that the model is to get."""
        return call.run()

    def missed(self, site: Site, result: Any) -> None:
        """Is called in place of `handle` after an op has run inside vmap, where its values cannot be read."""

    @property
    def position(self) -> Position:
        return Position(tuple(self._modules), self._calls.copy())

    @position.setter
    def position(self, position: Position) -> None:
        self._modules = list(position.modules)
        self._calls = position.calls.copy()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stops intercepting for a while, for numstab's own work between a model's ops."""
        was_paused = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = was_paused

    @contextmanager
    def watching(self, model: nn.Module, prefix: str = "") -> Iterator[None]:
        """Intercepts the model's ops for a while. `prefix` is the name of `model`, if that is a part of the whole."""
        names = {id(module): name for name, module in model.named_modules(prefix=prefix)}

        def enter(module: nn.Module, _inputs: Any) -> None:
            name = names.get(id(module), self._modules[-1].name)  # a model may copy a module as it runs
            self._calls[name] += 1
            self._modules.append(RunningModule(name, type(module).__name__, self._calls[name]))

        def leave(_module: nn.Module, _inputs: Any, _output: Any) -> None:
            ended = self._modules.pop()
            if self.failed_module is None and sys.exception() is not None:
                self.failed_module = ended.name

        with around_each_module(model, enter, leave), self:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        op, in_place = op_name_of(func)
        if op in PASSIVE or self._paused:
            return func(*args, **kwargs)
        if is_inside_vmap():
            result = func(*args, **kwargs)
            self.missed(Site(self._modules[-1].name, op), result)
            return result
        if inspect.isfunction(func) and func.__module__ in _COMPOSITE_MODULES and "pool" not in op:
            with self:
                return run_body(func, types, args, kwargs)
        module = self._modules[-1]
        recorded_line = getattr(func, "source_line", None)  # which a node of an exported graph has
        site = Site(module.name, op, _calling_line(sys._getframe(1)) if recorded_line is None else recorded_line)
        occurrence = self._occurrences[site, module.call] = self._occurrences.get((site, module.call), 0) + 1
        in_place = in_place or kwargs.get("out") is not None
        call = Call(func, args, kwargs, OpKey(site, module.call, occurrence), module.module_class, in_place)
        try:
            return self.handle(call)
        except Exception as error:
            self.failed = call, error
            raise


def _calling_line(frame: FrameType | None) -> str:
    """The nearest line outside torch, looking no further than the current module's `forward`."""
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_MODELS):
        if frame.f_code.co_name == "forward":
            return ""
        frame = frame.f_back
    return _line_text(frame.f_code.co_filename, frame.f_lineno) if frame else ""


@lru_cache(maxsize=4096)
def _line_text(file: str, number: int) -> str:
    # torch.fx numbers the code that it generates anew for each copy of a module, and the line must not depend on that.
    return f"{'graph' if file.startswith('<eval_with_key>') else os.path.basename(file)}:{number}"
