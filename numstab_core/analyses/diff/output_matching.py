"""Lines up the outputs of two models, since a port may return them under other names, or only the main one."""

import math
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.tree import tensors_in
from numstab_core.base.errors import NumstabError
from numstab_core.engine.evaluate import Aligned
from numstab_core.models.tasks.picking import NamedTensors, real_tensors_in

_Pairs = dict[str, tuple[Tensor, Tensor]]  # the reference's tensor and the candidate's, by the output's name
_NEGLIGIBLE_PROBABILITY = 1e-9  # in place of 0, which would make the KL infinite for any missing row


def align_outputs(reference: Any, candidate: Any) -> Aligned:
    """Pair the outputs by name where both sides have that name, and else in their order."""
    expected, given = real_tensors_in(reference), real_tensors_in(candidate)
    if not expected or not given:
        return Aligned(reference, () if candidate is None else candidate)
    integers = _paired_integers(reference, candidate)
    has_same_names = [name for name, _ in expected] == [name for name, _ in given]
    if has_same_names and (not integers or type(reference) is type(candidate)):
        return Aligned(reference, candidate)
    pairs = _paired_numbers(expected, given)
    missing = {name for name, _ in expected if name and name not in pairs}
    pairs |= integers
    return Aligned(
        reference={name: pair[0] for name, pair in pairs.items()},
        candidate={name: pair[1] for name, pair in pairs.items()},
        missing=missing,
    )


def align_vocabularies(reference: Any, candidate: Any, size: int) -> Aligned:
    """Pair the logits of a model and of its GGUF file, which has rows for only the first `size` tokens.

    The file gives the other tokens next to no probability, so their loss counts in the KL by what the reference gives
    them. Rows that only pad a vocabulary cost nothing.
    """
    if "logits" not in reference:
        raise NumstabError("A GGUF file gives logits, and the reference gives none. Give the model with its head.")
    expected, logits = reference["logits"], candidate["logits"][..., :size]
    if size < expected.shape[-1]:
        never = logits.logsumexp(-1, keepdim=True) + math.log(_NEGLIGIBLE_PROBABILITY)
        logits = torch.cat([logits, expected[..., size:].minimum(never)], -1)
    return Aligned({"logits": expected}, {"logits": logits})


def _paired_numbers(expected: NamedTensors, given: NamedTensors) -> _Pairs:
    given_by_name = dict(given)
    by_name = {name: (value, given_by_name[name]) for name, value in expected if name and name in given_by_name}
    pairs = dict(by_name)
    other_expected = [(name, value) for name, value in expected if name not in by_name]
    other_given = [value for name, value in given if name not in by_name]
    for index, ((name, value), partner) in enumerate(zip(other_expected, other_given, strict=False)):
        if value.squeeze().shape == partner.squeeze().shape:
            pairs[name or str(index)] = value, partner.view(value.shape)
        elif not by_name:  # the shapes differ, and scoring says so
            pairs[name or str(index)] = value, partner
    return pairs


def _paired_integers(reference: Any, candidate: Any) -> _Pairs:
    """Labels and indices, in their order, where their shapes agree."""
    expected, given = (
        [tensor for tensor in tensors_in(output) if not tensor.is_floating_point() and not tensor.is_complex()]
        for output in (reference, candidate)
    )
    pairs = enumerate(zip(expected, given, strict=False), 1)
    return {f"integers {number}": pair for number, pair in pairs if pair[0].shape == pair[1].shape}
