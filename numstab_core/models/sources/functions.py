"""Makes a module of a plain function, so that the tensors and modules that it refers to are copied and cast too."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.copying import variables_of, with_variables
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed

_OWNER = "self"  # the name under which a method's module is held


def is_function(model: Any) -> bool:
    """Whether it is a function written in Python, a method of a module, or one of torch's own."""
    if inspect.ismethod(model):
        return isinstance(model.__self__, nn.Module)
    return inspect.isfunction(model) or (inspect.isbuiltin(model) and str(model.__module__).startswith("torch"))


class FunctionModule(nn.Module):
    """A function as a module. It holds each module and tensor that the function names, under that name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        held = {_OWNER: function.__self__} if inspect.ismethod(function) else variables_of(function)
        self.label: str = function.__name__
        self._function = function.__func__ if inspect.ismethod(function) else function
        self._is_method = inspect.ismethod(function)
        self._attributes: dict[str, str] = {}  # by the variable's name, which a module may have a method of
        for name, value in held.items():
            attribute = f"{name}_" if hasattr(self, name) else name
            if isinstance(value, nn.Module | nn.Parameter):
                setattr(self, attribute, value)
            elif isinstance(value, Tensor):
                self.register_buffer(attribute, value)
            else:
                continue
            self._attributes[name] = attribute
        if not inspect.isbuiltin(function):  # arrays and a DataLoader's items are matched with its arguments
            forward = vars(self)["forward"] = partial(FunctionModule.forward, self)
            vars(forward)["__signature__"] = inspect.signature(function)

    @property
    def notes(self) -> tuple[str, ...]:
        holding = f", and holds {listed(self._attributes.values())}" if self._attributes else ""
        return (f"The function ran as a module that calls it{holding}.",)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        held = {name: getattr(self, attribute) for name, attribute in self._attributes.items()}
        if self._is_method:
            return self._function(held[_OWNER], *args, **kwargs)
        function = with_variables(self._function, held) if held else self._function
        return function(*args, **kwargs)


def check_holds_its_tensors(model: BackendModel, batches: Sequence[Batch]) -> None:
    """Raise NumstabError if the model is a function that reaches floats in a way that no cast would follow."""
    if isinstance(model, TorchModel) and isinstance(model.module, FunctionModule):
        for batch in batches:
            list(model.run([batch], _StrangerFinder(model.label)))


class _StrangerFinder(Interceptor):
    """Raises at the first op on a tensor that is no input, no weight, and not the result of an earlier op."""

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label = label
        self._known = WeakIdKeyDictionary()

    def watching(self, model: nn.Module, prefix: str = "") -> Any:
        self._know([list(vars(module).values()) for module in model.modules()])
        model.register_forward_pre_hook(lambda _, args, kwargs: self._know((args, kwargs)), with_kwargs=True)
        return super().watching(model, prefix)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        self._know(result)
        return result

    def handle(self, call: Call) -> Any:
        for operand in call.operands:
            if operand not in self._known:
                raise NumstabError(
                    f"{self._label} gives {call.op} a tensor of shape {list(operand.shape)} that it does not name "
                    "itself, such as one in a list, an object or another function. numstab cannot cast that. Give a "
                    "torch.nn.Module that holds it, or pass it as an input."
                )
        return call.run()

    def _know(self, tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            self._known[tensor] = True
