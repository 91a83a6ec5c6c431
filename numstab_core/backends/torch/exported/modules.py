"""The modules of an exported model. They have the original's names, classes and weights, and take hooks and casts."""

import inspect
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.exported.calls import ModuleBody
from numstab_core.backends.torch.exported.interpreter import Interpreter
from numstab_core.backends.torch.exported.run_limits import limited
from numstab_core.backends.torch.exported.signature import Signature
from numstab_core.backends.torch.private import unwatched
from numstab_core.backends.torch.tree import tensors_in

# The classes that numstab tells layers by. A module of another class gets only its name.
_KNOWN_CLASSES = {
    f"{known.__module__}.{known.__name__}": known
    for known in (
        *(nn.Sequential, nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d),
        *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    )
}


@dataclass(frozen=True)
class Program:
    """What all copies of an exported model share."""

    label: str
    signature: Signature
    body: ModuleBody
    outputs: list[Any]  # as the arguments of a node
    weight_bytes: int

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class ExportedModule(nn.Module):
    """A module that runs its share of a graph. Its caller says which, since each call may have other nodes."""

    exported_in: tuple["ExportedModel"]  # in a tuple, or torch would take the whole model for a part of this one

    def __init__(self) -> None:
        nn.Module.__init__(self)  # not that of a known class, which would make weights

    def extra_repr(self) -> str:
        return ""

    def forward(self, main: Any, others: list[Any], like: list[Tensor], body: ModuleBody) -> Any:
        inputs = [*(main if isinstance(main, list) else [main]), *others]
        values = self._interpreted(body, dict(zip(body.inputs, inputs, strict=True)), next(iter(like), None)).values
        results = tuple(values[name] for name in body.results)
        return results[0] if len(results) == 1 else results

    def _interpreted(self, body: ModuleBody, inputs: dict[str, Any], like: Tensor | None) -> Interpreter:
        (model,) = self.exported_in
        with unwatched():
            tensors = chain(tensors_in(inputs), model.parameters())
            device = next((tensor.device for tensor in tensors), torch.device("cpu"))
        with limited(model.exported_program.label, model.exported_program.weight_bytes, device) as run:
            interpreter = Interpreter(self, model, inputs, run, like)
            interpreter.run(body)
        return interpreter


class ExportedModel(ExportedModule):
    """The outermost module, which takes and returns what the original does."""

    exported_program: Program

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        program = self.exported_program
        with unwatched():
            inputs = program.signature.bound(args, kwargs)
        interpreter = self._interpreted(program.body, inputs, None)
        return program.signature.returned(interpreter.resolved(program.outputs))


def new_model(class_name: str, program: Program) -> ExportedModel:
    """An empty model, whose `forward` shows the names of the original's arguments."""

    def forward(self: ExportedModel, *args: Any, **kwargs: Any) -> Any:
        return ExportedModel.forward(self, *args, **kwargs)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    arguments = [inspect.Parameter(name, kind) for name in ("self", *program.signature.names)]
    vars(forward)["__signature__"] = inspect.Signature(arguments)
    model: ExportedModel = type(class_name.rpartition(".")[2], (ExportedModel,), {"forward": forward})()
    model.exported_program = program
    model.exported_in = (model,)
    return model


def new_module(class_name: str, model: ExportedModel) -> ExportedModule:
    module = _class_named(class_name)()
    module.exported_in = (model,)
    return module


@lru_cache(maxsize=1024)
def _class_named(class_name: str) -> type[ExportedModule]:
    """A class that stands in for the original's. Nothing is imported by that name."""
    package, _, name = class_name.rpartition(".")
    bases = (ExportedModule, _KNOWN_CLASSES[class_name]) if class_name in _KNOWN_CLASSES else (ExportedModule,)
    return type(name, bases, {"__module__": package if package.startswith("torch.nn.") else __name__})
