"""Picks what counts of whatever a model returns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any

from torch import Tensor

from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.execution.runner import Outputs

Picked = list[tuple[Any, Tensor]]  # each tensor with the name of the output that it is part of

_BY_PRODUCT = re.compile("hidden_state|attentions|past_key_values|router_logits|loss")  # as transformers names them


def pick(outputs: Outputs, batches: Sequence[Batch]) -> Picked:
    """The floating-point tensors of each batch's output, without padded tokens."""
    return [
        (name, _unpadded(value, batch))
        for output, batch in zip(outputs, batches, strict=True)
        for name, item in _named(output).items()
        for value in tensors_in(item)
        if is_real(value) and value.numel()
    ]


def field(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if is_real(value) else None


def _unpadded(value: Tensor, batch: Batch) -> Tensor:
    inputs = batch.kwargs
    if "decoder_input_ids" in inputs or "decoder_attention_mask" in inputs:
        mask = inputs.get("decoder_attention_mask")
    else:
        mask = inputs.get("attention_mask")
    if isinstance(labels := inputs.get("labels"), Tensor) and (mask is None or labels.shape != mask.shape):
        mask = labels != -100
    fits = isinstance(mask, Tensor) and mask.dim() == 2 and value.dim() == 3 and value.shape[:2] == mask.shape
    return value[mask.bool()] if isinstance(mask, Tensor) and fits and mask.any() and not mask.all() else value


def _named(output: Any) -> dict[Any, Any]:
    """The separate outputs in what a model returns. The items of a list count as one."""
    if isinstance(output, Mapping):
        named = dict(output)
    elif isinstance(output, tuple):
        named = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        named = vars(output) if is_dataclass(output) else {0: output}
    for main in ("logits", "last_hidden_state"):
        if (value := field(output, main)) is not None:
            return {main: value} | {name: item for name, item in named.items() if not _BY_PRODUCT.search(str(name))}
    return named
