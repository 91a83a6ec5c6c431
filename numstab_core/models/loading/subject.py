"""A model with its inputs and its task, as an analysis gets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.private import uncompiled
from numstab_core.backends.torch.runner import TorchRunner
from numstab_core.backends.torch.workload import Batch, Workload
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.execution.baseline import Baseline, recorded_baseline
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import Format
from numstab_core.results.run import Skipped


@dataclass(frozen=True)
class Subject(Workload):
    """What a trace, a plan, a mix or the stability suite is asked about. Its model may still be the caller's own."""

    label: str
    task: Task = field(default_factory=Task)
    notes: tuple[str, ...] = ()  # about the inputs, for the evidence
    unread: tuple[Skipped, ...] = ()  # the parts of the user's model that this one lacks

    def check_whole(self) -> None:
        """For an analysis that has no way to say that its answer covers only a part."""
        if self.unread:
            raise NumstabError(f"{self.unread[0].name} cannot be run: {self.unread[0].reason}.")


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
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    batches = tuple(
        Batch((), dict(batch)) if isinstance(batch, Mapping) else Batch(batch if type(batch) is tuple else (batch,), {})
        for batch in (inputs if isinstance(inputs, list) else [inputs])
    )
    model = uncompiled(model)
    return Subject(model, batches, label or type(model).__name__)


def baseline_of(subject: Subject, device: torch.device, format: Format, progress: Progress) -> Baseline[TorchRunner]:
    """Gives the subject to its back end, and records the reference in `format`."""
    progress(0, f"Running {subject.label} in {format.name}")
    return recorded_baseline(TorchRunner.on_copy(subject, subject.label, device, format), subject.task)
