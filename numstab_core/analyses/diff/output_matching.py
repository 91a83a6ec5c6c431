"""Lines up the outputs of two models, since a port may return them under other names, or only the main one."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from numstab_core.base.errors import NumstabError
from numstab_core.engine.evaluate import Aligned
from numstab_core.models.tasks.outputs.picking import NamedTensors, integers_in, real_tensors_in, tensors_named

_Pairs = dict[str, tuple[Tensor, Tensor]]  # the reference's tensor and the candidate's, by the output's name
_NEGLIGIBLE_PROBABILITY = 1e-9  # in place of 0, which would make the KL infinite for any missing row


def align_outputs(reference: Any, candidate: Any) -> Aligned:
    """Pair the outputs by name where both sides have that name, and else in their order.

    Each of the reference's tensors is either paired or named as missing, so that none goes unjudged.
    """
    expected, given = real_tensors_in(reference), real_tensors_in(candidate)
    expected_integers, given_integers = integers_in(reference), integers_in(candidate)
    if bool(expected) != bool(given) or not (expected or expected_integers):  # scoring says what is wrong
        return Aligned(reference, () if candidate is None else candidate)
    has_same_names = [name for name, _ in expected] == [name for name, _ in given]
    if has_same_names and expected_integers.keys() <= given_integers.keys():
        return Aligned(reference, candidate)
    numbers = _by_distinct_name(expected)
    integers = {f"integers {number}": value for number, value in enumerate(expected_integers.values(), 1)}
    pairs = _paired_numbers(numbers, _by_distinct_name(given))
    for (name, value), partner in zip(integers.items(), given_integers.values(), strict=False):
        if value.squeeze().shape == partner.squeeze().shape:
            pairs[name] = value, partner.reshape(value.shape)
    return Aligned(
        reference={name: pair[0] for name, pair in pairs.items()},
        candidate={name: pair[1] for name, pair in pairs.items()},
        missing=(numbers | integers).keys() - pairs.keys(),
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


def _by_distinct_name(outputs: NamedTensors) -> dict[str, Tensor]:
    """A tensor without a name gets its position. The items of a list, which share their name, get that too."""
    named = [(name or str(position), value) for position, (name, value) in enumerate(outputs)]
    counts = Counter(name for name, _ in named)
    return {
        name if counts[name] == 1 else f"{name}[{index}]": value
        for name in counts
        for index, value in enumerate(tensors_named(named, name))
    }


def _paired_numbers(expected: dict[str, Tensor], given: dict[str, Tensor]) -> _Pairs:
    """Pair by name, and the rest in order. Once some names match, one that is left must also match in shape."""
    by_name = {name: given[name] for name in expected if name in given}
    other_names = [name for name in expected if name not in by_name]
    in_order = zip(other_names, (value for name, value in given.items() if name not in by_name), strict=False)
    pairs = {}
    for name, partner in (*by_name.items(), *in_order):
        value = expected[name]
        if value.squeeze().shape == partner.squeeze().shape:
            pairs[name] = value, partner.view(value.shape)
        elif name in by_name or not by_name:  # the shapes differ, and scoring says so
            pairs[name] = value, partner
    return pairs
