"""A model with its inputs and its task, as an analysis gets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.memory import positions_in
from numstab_core.backends.torch.private import uncompiled
from numstab_core.backends.torch.workload import Batch, Workload
from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.companions import Companions
from numstab_core.models.inputs.prompt import Inputs
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import Format
from numstab_core.results.run import Skipped


@dataclass(frozen=True)
class Origin:
    """How a Hugging Face model was stored, for writing it again."""

    folder: Path | None  # None for one that was given in memory
    dtype: Format  # of most of its weights
    missing: frozenset[str] = frozenset()  # weights that the files lack


@dataclass(frozen=True)
class Subject(Workload):
    """What a trace, a plan, a mix or the stability suite is asked about. Its model may still be the caller's own."""

    label: str
    task: Task = field(default_factory=Task)
    notes: tuple[str, ...] = ()  # about the inputs, for the evidence
    unread: tuple[Skipped, ...] = ()  # the parts of the user's model that this one lacks
    labels: tuple[str, ...] = ()  # of the batches, if they were made from text or files
    origin: Origin | None = None

    @cached_property
    def positions(self) -> list[int]:
        return list(map(positions_in, self.batches))

    def label_of(self, batch: int) -> str:
        return self.labels[batch] if self.labels else f"batch {batch + 1:,}"

    def described_by(self, inputs: Inputs) -> "Subject":
        return replace(self, notes=(inputs.note,) if inputs.note else (), labels=tuple(inputs.labels))

    def check_whole(self) -> None:
        """For an analysis that has no way to say that its answer covers only a part."""
        if lacking := next((part for part in self.unread if part.unread), None):
            raise NumstabError(f"{lacking.name} cannot be run: {lacking.reason}.")


def subject_of(model: Any, inputs: Any, label: str | None = None) -> Subject:
    """`inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; a list holds several of those."""
    if not isinstance(model, nn.Module):
        raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NumstabError("TorchScript hides its ops. Pass the module as it was before scripting.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise NumstabError("The model has lazy parameters. Run it once first, to give them their shapes.")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise NumstabError("The model has parameters on the meta device. Load its weights first.")
    model = uncompiled(model)
    is_transformers = hasattr(model, "config") and hasattr(model, "can_generate")  # a PeftModel passes them on
    task = task_for(model, Companions(model.config)) if is_transformers else Task()
    return Subject(model, batches_of(inputs), label or type(model).__name__, task)


def batches_of(inputs: Any) -> tuple[Batch, ...]:
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    return tuple(
        Batch((), dict(batch)) if isinstance(batch, Mapping) else Batch(batch if type(batch) is tuple else (batch,), {})
        for batch in (inputs if isinstance(inputs, list) else [inputs])
    )
