"""The ways to run a model on a batch that should all give the same: plainly, and padded among others.

cached_decoding.py has a third.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.workload import Batch

# From a tensor of the plain run and one of this run, to the parts of each that stand for the same, if any do.
AlignTensors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]
# Calls the model, once or several times. Before each call, it says how that call's tensors line up.
ExecutionMode = Callable[[nn.Module, Batch, Callable[[AlignTensors], None]], Any]

_MOST_PADDING = 7  # tokens that `run_batched` adds to an input
_RESERVED_POSITIONS = 2  # RoBERTa's config counts two positions that no token gets
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def align_whole(reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor] | None:
    """The window that lines up two whole tensors. Axes of size one may differ, and tokens may be flattened."""
    reference_axes = [size for size in reference.shape if size > 1]
    candidate_axes = [size for size in candidate.shape if size > 1]
    is_flattened = min(reference.dim(), candidate.dim()) == 2 and reference_axes[-1:] == candidate_axes[-1:]
    if reference.numel() == candidate.numel() and (reference_axes == candidate_axes or is_flattened):
        return reference.reshape(candidate.shape), candidate
    return None


def run_plainly(model: nn.Module, batch: Batch, line_up: Callable[[AlignTensors], None]) -> Any:
    """Call the model once, on the batch as it is."""
    line_up(align_whole)
    return model(*batch.args, **batch.kwargs)


@dataclass(frozen=True)
class _PaddedBatch:
    """Where a batch lies in one with twice the rows, whose added rows are `padding` tokens longer."""

    rows: int
    length: int  # in tokens; 0 if the model takes none
    padding: int
    on_the_left: bool
    pad_token_id: int

    def enlarged(self, name: str, value: Any) -> Any:
        """An input with the added rows, which are made from its own values."""
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if not self.padding or name not in _TOKEN_INPUTS:
            return torch.cat([value, value.flip(-1) if value.is_floating_point() else value])
        left_and_right = (self.padding, 0) if self.on_the_left else (0, self.padding)
        padded = nn.functional.pad(value, left_and_right, value=self.pad_token_id if name == "input_ids" else 0)
        repeats = 1 + math.ceil(self.padding / self.length)
        longer = value.repeat(1, repeats)[:, : self.length + self.padding]
        return torch.cat([padded, longer])

    def original_rows(self, tensor: Tensor) -> Tensor:
        return tensor[: self.rows] if tensor.dim() and len(tensor) == 2 * self.rows else tensor

    def without_padding(self, tensor: Tensor) -> Tensor:
        if self.padding and tensor.dim() > 1 and tensor.shape[1] == self.length + self.padding:
            return tensor.narrow(1, self.padding if self.on_the_left else 0, self.length)
        return tensor

    def window(self, reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor] | None:
        part = self.original_rows(candidate)
        if part.shape != reference.shape:
            part = self.without_padding(part)
        return (reference, part) if part.shape == reference.shape else None


def _padded_batch(model: Any, batch: Batch) -> _PaddedBatch:
    first_input = next(iter((*batch.args, *batch.kwargs.values())))
    length = batch.kwargs["input_ids"].shape[1] if "input_ids" in batch.kwargs else 0
    config = getattr(model, "config", None)
    padding = _MOST_PADDING if length and config else 0
    positions = getattr(config, "max_position_embeddings", None)
    if padding and positions:
        padding = max(min(padding, positions - length - _RESERVED_POSITIONS), 0)
    return _PaddedBatch(
        rows=len(first_input),
        length=length,
        padding=padding,
        on_the_left=bool(padding) and model.can_generate() and not model.config.is_encoder_decoder,
        pad_token_id=getattr(config, "pad_token_id", None) or 0,
    )


def run_batched(model: Any, batch: Batch, line_up: Callable[[AlignTensors], None]) -> Any:
    """Call the model on the batch padded beside longer inputs, and return the batch's own part of the output.

    A model that continues text is padded on the left, as it is for `generate`.
    """
    layout = _padded_batch(model, batch)
    inputs = dict(batch.kwargs)
    if layout.padding and "attention_mask" not in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    args = [layout.enlarged("", value) for value in batch.args]
    kwargs = {name: layout.enlarged(name, value) for name, value in inputs.items()}
    if layout.on_the_left and "position_ids" in inspect.signature(model.forward).parameters:
        kwargs["position_ids"] = (kwargs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    line_up(layout.window)
    output = model(*args, **kwargs)

    def original_part(tensor: Tensor) -> Tensor:
        rows = layout.original_rows(tensor)
        return rows if "labels" in inputs else layout.without_padding(rows)  # labels are not padded

    return Batch((output,), {}).mapped(original_part).args[0]
