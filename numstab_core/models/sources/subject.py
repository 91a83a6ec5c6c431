"""A model with its inputs and its task, as an analysis gets it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from numstab_core.backends.torch.memory import RunOptions, positions_in
from numstab_core.backends.torch.private import uncompiled
from numstab_core.backends.torch.structure import check_has_shapes
from numstab_core.backends.torch.workload import Batch, Workload
from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import PreparedInputs
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.run import Skipped

if TYPE_CHECKING:  # it needs the onnx extra
    from numstab_core.backends.onnx.onnx_model import OnnxRunner


@dataclass(frozen=True)
class StoredModel:
    """How a Hugging Face model was stored, for writing it again."""

    folder: Path | None  # None for one that was given in memory
    dtype: Format  # of most of its weights
    missing: frozenset[str] = frozenset()  # weights that the files lack


@dataclass(frozen=True)
class EvalSet:
    """The inputs and the task by which a model is judged, whichever back end runs it."""

    batches: tuple[Batch, ...]
    label: str
    task: Task = field(default_factory=Task)
    notes: tuple[str, ...] = ()  # about the inputs, for the evidence
    unread: tuple[Skipped, ...] = ()  # the parts of the user's model that this one lacks
    labels: tuple[str, ...] = ()  # of the batches, if they were made from text or files
    is_made_up: bool = field(default=False, kw_only=True)  # said of the inputs

    @cached_property
    def positions(self) -> list[int]:
        return list(map(positions_in, self.batches))

    def label_of(self, batch: int) -> str:
        return self.labels[batch] if self.labels else f"batch {batch + 1:,}"

    def described_by(self, inputs: PreparedInputs) -> Self:
        notes = (inputs.note,) if inputs.note else ()
        return replace(self, notes=notes, labels=tuple(inputs.labels), is_made_up=inputs.is_made_up)

    def check_whole(self) -> None:
        """For an analysis that has no way to say that its answer covers only a part."""
        if lacking := next((part for part in self.unread if part.unread), None):
            raise NumstabError(f"{lacking.name} cannot be run: {lacking.reason}.")


@dataclass(frozen=True)
class Subject(EvalSet, Workload):
    """What a trace, a plan, a mix or the stability suite is asked about. Its model may still be the caller's own."""

    origin: StoredModel | None = None


@dataclass(frozen=True)
class GraphSubject(EvalSet):
    """An ONNX model, for a trace, a plan or a diff."""

    runner: "OnnxRunner" = field(kw_only=True)

    def check_runnable(self, effort: RunOptions) -> None:
        """For an analysis that takes it to 16 bits."""
        if effort.device.type != "cpu" or effort.reference is not FP32 or effort.whole_copies:
            raise NumstabError("An ONNX graph is run on the CPU, against fp32, and without gradients.")
        if not any(node.narrowable for node in self.runner.graph.nodes.values()):
            raise NumstabError(f"{self.label} has no fp32 node that could run in 16 bits, so there is nothing to test.")


def subject_of(model: Any, inputs: Any, label: str | None = None) -> Subject:
    """`inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; a list holds several of those."""
    if not isinstance(model, nn.Module):
        hint = " Give an ONNX model as the path of its file." * (type(model).__name__ == "ModelProto")
        raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.{hint}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NumstabError("TorchScript hides its ops. Pass the module as it was before scripting.")
    check_has_shapes(model)
    if any(tensor.is_meta for tensor in model.parameters()):
        raise NumstabError("The model has parameters on the meta device. Load its weights first.")
    model = uncompiled(model)
    is_transformers = hasattr(model, "config") and hasattr(model, "can_generate")  # a PeftModel passes them on
    task = task_for(model, Processors(model.config)) if is_transformers else Task()
    return Subject(model, batches_of(inputs), label or type(model).__name__, task)


def batches_of(inputs: Any) -> tuple[Batch, ...]:
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    return tuple(
        Batch((), dict(batch)) if isinstance(batch, Mapping) else Batch(batch if type(batch) is tuple else (batch,), {})
        for batch in (inputs if isinstance(inputs, list) else [inputs])
    )
