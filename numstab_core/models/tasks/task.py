"""What numstab must know of a kind of model: how to make its inputs, and how to score its outputs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.execution.runner import Outputs
from numstab_core.models.tasks.picking import Picked, field, pick
from numstab_core.models.tasks.scoring import OutputScorer


@dataclass(frozen=True)
class Prompt:
    """The inputs as a user gave them."""

    text: Any = None  # a string, or a list of them for one padded batch; or ready-made inputs
    target: str | None = None
    image: str | os.PathLike[str] | None = None
    with_loss: bool = False
    apart: bool = False  # each text is a batch of its own, and there are several built-in ones
    with_built_in: bool = False  # those follow the texts

    @property
    def texts(self) -> list[str] | None:
        texts: list[str] | None = [self.text] if isinstance(self.text, str) else self.text
        return texts

    @property
    def is_ready_made(self) -> bool:
        texts = self.texts
        return texts is not None and not (isinstance(texts, list) and all(isinstance(text, str) for text in texts))


class Task:
    """The task of any module that comes with its own inputs. Every `Subject` has one, or one of a subclass.

    A trace, a plan, a mix and the stability suite all see a model's output through it.
    """

    writes_text = False

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> Picked:
        """The tensors that count as output."""
        return pick(outputs, batches)

    def scorer(self, outputs: Outputs, batches: Sequence[Batch]) -> OutputScorer:
        """From the reference's outputs."""
        return OutputScorer(outputs, lambda found: self.pick(found, batches))

    def objective(self, outputs: Outputs, batches: Sequence[Batch]) -> Tensor:
        """What a backward pass starts from: the model's own loss, or else a fixed random direction of unit length."""
        losses = [field(output, "loss") for output in outputs]
        if all(loss is not None for loss in losses):
            return torch.stack([loss.float().mean() for loss in losses if loss is not None]).mean()
        values, generator = [value for _, value in self.pick(outputs, batches)], torch.Generator().manual_seed(0)
        if (size := sum(value.numel() for value in values)) == 1:
            return values[0].sum()
        directions = (torch.randn(v.shape, generator=generator).to(v.device) / math.sqrt(size) for v in values)
        return torch.stack([(v * direction).sum() for v, direction in zip(values, directions, strict=True)]).sum()

    def write_text(self, model: Any, batch: Batch) -> str:
        """What the model writes for the batch's first prompt. Only for a task that `writes_text`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Inputs:
    batches: list[dict[str, Any]]  # keyword arguments
    note: str = ""  # where they come from, for the evidence


class PretrainedTask(Task):
    """A task of Hugging Face models, which makes their inputs from a user's text or files."""

    input_name: ClassVar[str]  # the `main_input_name` of the models that it serves

    def __init__(self, model: Any, folder: Path, label: str) -> None:
        self.folder, self.label = folder, label

    @classmethod
    def serves(cls, model: Any) -> bool:
        return bool(model.main_input_name == cls.input_name)

    def inputs(self, model: Any, prompt: Prompt) -> Inputs:
        """Raises NumstabError if the prompt is not of the kind that the model takes."""
        raise NotImplementedError
