"""A model with its inputs and its task, as an analysis gets it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.private import uncompiled
from numstab_core.backends.torch.structure import check_has_shapes
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import silent
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.sources.functions import FunctionModule, is_function
from numstab_core.models.sources.other_frameworks import check_is_of_no_other_framework
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import Format
from numstab_core.results.skipped import Skipped


@dataclass(frozen=True)
class StoredModel:
    """How a Hugging Face model was stored, for writing it again."""

    folder: Path | None  # None for one that was given in memory
    dtype: Format  # of most of its weights
    missing: frozenset[str] = frozenset()  # weights that the files lack


class OnCluster(NamedTuple):
    """The cluster that is to run a model, and how each of its workers opens that."""

    scheduler: str
    reopen: Callable[[], "LoadedModel"]


@dataclass(frozen=True)
class LoadedModel:
    """What `open_model` returns, and what every analysis of a running model starts from."""

    executable: BackendModel
    batches: tuple[Batch, ...]
    label: str
    task: Task = field(default_factory=Task)
    notes: tuple[str, ...] = ()  # about the inputs, for the evidence
    unread: tuple[Skipped, ...] = ()  # the parts of the user's model that this one lacks
    batch_labels: tuple[str, ...] = ()  # if the batches were made from text or files
    has_made_up_inputs: bool = False
    origin: StoredModel | None = None
    cluster: OnCluster | None = None
    # How the batches were made, so that a diff can make them again with its candidate's files:
    input_options: InputOptions | None = None
    input_style: TextStyle = field(default_factory=TextStyle)

    @property
    def torch_model(self) -> TorchModel:
        """The executable, for an analysis that works on torch alone. Raises NumstabError for any other."""
        if not isinstance(self.executable, TorchModel):
            kind = "an ONNX graph" if self.executable.is_graph else "not a torch module"
            raise NumstabError(f"{self.label} is {kind}, but this needs a torch model. Use the one that it came from.")
        return self.executable

    @property
    def module(self) -> nn.Module:
        """The torch module. It may be the caller's own, so it must not be changed."""
        return self.torch_model.module

    @property
    def stored_in(self) -> Format:
        """The format of most of its weights, as it came."""
        return self.origin.dtype if self.origin else self.executable.own_precision().narrow

    def prepared(self, options: RunOptions) -> Self:
        """This model as it is to run. Raises NumstabError if that will not fit, or cannot be done."""
        return replace(self, executable=self.executable.prepared(options, self.batches, silent))

    def label_of(self, batch_index: int) -> str:
        return self.batch_labels[batch_index] if self.batch_labels else f"batch {batch_index + 1:,}"

    def described_by(self, inputs: PreparedInputs) -> Self:
        """This model, with what is known of where its batches come from."""
        notes = (inputs.note,) if inputs.note else ()
        return replace(self, notes=notes, batch_labels=tuple(inputs.labels), has_made_up_inputs=inputs.is_made_up)

    def check_has_no_adapter(self) -> None:
        """Raise NumstabError if it has one, for an analysis that writes its weights."""
        if getattr(self.module, "peft_config", None):
            raise NumstabError(f"{self.label} has an adapter. Merge it into its base, and give the result.")

    def check_whole(self) -> None:
        """Raise NumstabError if a part is missing, for an analysis that cannot say that it covers only the rest."""
        for part in self.unread:
            if part.unread:
                raise NumstabError(f"{part.name} cannot be run: {part.reason}.")


def from_module(module: Any, inputs: Any, label: str | None = None, stored_in: Format | None = None) -> LoadedModel:
    """Pair a module or a function that is in memory with its inputs, which are as `batches_of` takes them."""
    if isinstance(module, BackendModel):
        return LoadedModel(module, batches_of(inputs), label or type(module).__name__)
    check_is_of_no_other_framework(module)
    if is_function(module):
        module = FunctionModule(module)
        return replace(from_module(module, inputs, label or module.label), notes=module.notes)
    _check_is_usable(module)
    module = uncompiled(module)
    label = label or type(module).__name__
    is_transformers = hasattr(module, "config") and hasattr(module, "can_generate")  # a PeftModel passes them on
    task = task_for(module, Processors(module.config)) if is_transformers else Task()
    return LoadedModel(TorchModel(module, label, stored_in=stored_in), batches_of(inputs), label, task)


def _check_is_usable(module: Any) -> None:
    if not isinstance(module, nn.Module):
        kind = type(module).__name__
        hint = " Save it, and give the path of its file." if kind in ("ModelProto", "ExportedProgram") else ""
        raise NumstabError(f"The model must be a torch.nn.Module or a Python function, not {kind}.{hint}")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise NumstabError("TorchScript hides its ops. Pass the module as it was before scripting.")
    check_has_shapes(module)
    if any(tensor.is_meta for tensor in module.parameters()):
        raise NumstabError("The model has parameters on the meta device. Load its weights first.")


def batches_of(inputs: Any) -> tuple[Batch, ...]:
    """`inputs` is a tensor, a tuple of arguments or a dict of keyword arguments. A list holds several of those."""
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    return tuple(_as_batch(batch) for batch in (inputs if isinstance(inputs, list) else [inputs]))


def _as_batch(inputs: Any) -> Batch:
    if isinstance(inputs, Mapping):
        return Batch((), dict(inputs))
    return Batch(inputs if type(inputs) is tuple else (inputs,), {})
