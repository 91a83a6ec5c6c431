"""Runs the nodes of one call of a module, each as a torch function that an interceptor can see."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from numstab_core.backends.torch.exported.baked_types import Epsilon, TypeOf
from numstab_core.backends.torch.exported.calls import ModuleBody
from numstab_core.backends.torch.exported.known_ops import UNINITIALISED, calculate
from numstab_core.backends.torch.exported.nodes import Device, Node, Value
from numstab_core.backends.torch.exported.run_limits import RunLimits
from numstab_core.backends.torch.private import unwatched
from numstab_core.backends.torch.tree import is_real

# The names that these ops have in a trace of the original module.
_NAMES = {
    "slice": "getitem", "select": "getitem", "index": "getitem", "to_copy": "to", "lift_fresh_copy": "tensor",
    "sym_size": "size", "sym_numel": "numel", "local_scalar_dense": "item", "safe_softmax": "softmax",
    "native_layer_norm": "layer_norm", "native_group_norm": "group_norm", "native_dropout": "dropout",
    "native_batch_norm_legit_no_training": "batch_norm",
}  # fmt: skip


class _NodeFunction:
    """A node's op as a torch function, with the name and the source line that the original had."""

    def __init__(self, node: Node) -> None:
        packet = node.target.split(".")[3]
        is_in_place = packet.endswith("_") and not packet.endswith("__") and node.name != "detach"
        self.__name__ = _NAMES.get(node.name, node.name) + ("_" if is_in_place else "")
        if node.name in ("to", "to_copy") and node.function == "float":
            self.__name__ = "float"
        self.source_line = node.line
        self.seconds = 0.0  # of its last run. A tracer may run it several times.
        self._op = _literal if node.name == "lift_fresh_copy" else node.op
        self._is_uninitialised = node.name in UNINITIALISED

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if has_torch_function((self,)):
            return handle_torch_function(self, (), *args, **kwargs)
        start = time.perf_counter()
        result = self._op(*args, **kwargs)
        self.seconds = time.perf_counter() - start
        return result.zero_() if self._is_uninitialised else result  # old memory may hold another user's data


def _literal(values: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of numbers from the source. In another type, float32's limits become that type's."""
    if dtype is None:
        return values.clone()
    is_limit = values.abs() == torch.finfo(torch.float32).max
    return torch.where(is_limit, values.sign().to(dtype) * torch.finfo(dtype).max, values.to(dtype))


class Interpreter:
    """One call of a module. `values` starts with its inputs, and ends with its results."""

    def __init__(
        self, module: nn.Module, model: nn.Module, values: dict[str, Any], run: RunLimits, like: Tensor | None
    ) -> None:
        """`model` is the whole that `module` belongs to, and `like` has the type that its caller runs in."""
        self.values = values
        self._module = module
        self._model = model
        self._run = run
        self._weights: dict[str, str] = {}
        self._dtype = torch.float32
        self._like = like

    def run(self, body: ModuleBody) -> None:
        self._weights = body.weights
        if body.asks_for_its_type:
            with unwatched():
                self._dtype = self._own_dtype()
        self._run.held.append(self.values)
        try:
            for step, spent in zip(body.steps, body.last_uses, strict=True):
                self._store(step.results, self._call(step) if isinstance(step, ModuleBody) else self._compute(step))
                for name in spent:
                    self.values.pop(name, None)
        finally:
            self._run.held.pop()

    def _own_dtype(self) -> torch.dtype:
        """The type that the module runs in. Where its input and its weights differ, the narrower hides no fault."""
        groups = self.values.values(), self._module.parameters()
        dtypes = [tensor.dtype for group in groups for tensor in islice(filter(is_real, group), 1)]
        if not dtypes and self._like is not None:
            return self._like.dtype
        return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)

    def resolved(self, argument: Any) -> Any:
        """What an argument of a node stands for in this call."""
        match argument:
            case Value(name) if name in self._weights:
                return attrgetter(self._weights[name])(self._model)
            case Value(name):
                return self.values[name]
            case list():
                return list(map(self.resolved, argument))
            case TypeOf(widens=Value() as operand) if self.resolved(operand).dtype != torch.float32:
                return torch.float32
            case TypeOf(source, limit):
                dtype = self.resolved(source).dtype if source else self._dtype
                return getattr(torch.finfo(dtype), limit) if limit else dtype
            case Epsilon(attribute, value):
                return getattr(self._module, attribute, value)
            case Device():
                return self._run.device
        return argument

    def _store(self, names: list[str], results: Any) -> None:
        self.values.update(zip(names, results if isinstance(results, tuple | list) else [results], strict=False))

    def _call(self, body: ModuleBody) -> Any:
        """Calls another module, with its hooks. A fix or a diff takes its first argument as its main input."""
        inputs = [self.resolved(Value(name)) for name in body.inputs]
        with unwatched():
            float_count = sum(map(is_real, inputs))
            like = [torch.empty(0, dtype=self._dtype)] if body.asks_for_its_type and not float_count else []
        # The file does not say which input came first. A diff leaves a list alone, and so cannot mix them up.
        main = inputs[0] if float_count == 1 else inputs[:1]
        return self._model.get_submodule(body.path)(main, inputs[1:], like, body)

    def _compute(self, node: Node) -> Any:
        arguments = {name: self.resolved(argument) for name, argument in node.arguments.items()}
        if node.branches:
            branch = node.branches[0 if arguments["condition"] else 1]
            for inner in branch.nodes:
                self._store(inner.results, self._compute(inner))
            return self.resolved(branch.results)
        if node.op is None:
            return calculate(node.target, *arguments.values())
        args = list(arguments.values())[: node.positional]
        kwargs = dict(list(arguments.items())[node.positional :])
        self._run.admit(node, args, {} if node.name == "lift_fresh_copy" else kwargs)
        function = _NodeFunction(node)
        result = _with_switches(node, lambda: function(*args, **kwargs))
        self._run.spend(node, function.seconds)
        return result


def _with_switches(node: Node, work: Callable[[], Any]) -> Any:
    """Does the work inside the regions of no_grad and autocast that the node lies in."""
    with ExitStack() as stack:
        if "grad" in node.switches:
            stack.enter_context(torch.set_grad_enabled(bool(node.switches["grad"][0])))
        if "autocast" in node.switches:
            device_type, dtype, is_enabled, _ = node.switches["autocast"]
            stack.enter_context(torch.autocast("cpu" if device_type == "cpu" else "cuda", dtype, bool(is_enabled)))
        return work()
