"""The truth about a case, from really running it in plain torch. Nothing here imports numstab."""

import copy
import math
from collections.abc import Mapping

import torch

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
RUINED_DB = 10  # an error of a third of the signal
RUINED_KL = 0.1
ENOUGH_VALUES = 16  # to tell a part's own spread. A smaller part is held against that of its columns.


def cast_batch(batch, dtype):
    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return {name: cast(value) for name, value in batch.items()} if isinstance(batch, dict) else tuple(map(cast, batch))


@torch.no_grad()
def outputs_of(model, batches):
    """Each floating-point tensor that the model gives, with the examples of all the batches along its first axis."""
    outputs = [model(**batch).logits if isinstance(batch, dict) else model(*batch) for batch in batches]
    return [torch.cat(parts).double() for parts in zip(*map(_tensors_in, outputs), strict=True)]


def _tensors_in(output):
    if torch.is_tensor(output):
        return [output] if output.is_floating_point() else []
    return [
        tensor for item in (output.values() if isinstance(output, Mapping) else output) for tensor in _tensors_in(item)
    ]


def outputs_in(format, model, batches):
    dtype = DTYPES[format]
    return outputs_of(copy.deepcopy(model).to(dtype), [cast_batch(batch, dtype) for batch in batches])


def is_ruined(expected, found, by_softmax):
    """Whether some part of the outputs is plainly wrong."""
    if not all(tensor.isfinite().all() for tensor in found):
        return True
    if by_softmax:
        return any(_worst_example_kl(*pair) > RUINED_KL for pair in zip(expected, found, strict=True))
    return any(worst_sqnr(*pair) < RUINED_DB for pair in zip(expected, found, strict=True))


def _worst_example_kl(expected, found):
    log_p, log_q = expected.log_softmax(-1), found.log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).reshape(len(expected), -1).mean(1).max())


def worst_sqnr(expected, found):
    """The lowest SQNR of any example, row, column or other index of an axis, each about its own mean."""
    if expected.dim() == 1:
        expected, found = expected[:, None], found[:, None]
    error = found - expected
    layouts = [lambda x, axis=axis: x.movedim(axis, 0).flatten(1) for axis in range(expected.dim())]
    layouts.append(lambda x: x.flatten(0, -2))
    in_column_spreads = error / expected.flatten(0, -2).std(0)
    worst = 0.0
    for parts_of in layouts:
        if parts_of(error).shape[1] >= ENOUGH_VALUES:
            noise = parts_of(error).square().mean(1) / parts_of(expected).var(1, correction=0)
        else:
            noise = parts_of(in_column_spreads).square().mean(1)
        worst = max(worst, float(noise.max()))
    return -10 * math.log10(worst) if worst else math.inf
