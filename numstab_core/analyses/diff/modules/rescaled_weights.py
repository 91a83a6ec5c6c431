"""Recognises a candidate that is its reference with a `rescale` fix, whose modules are meant to differ."""

import math

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.modules.weight_comparison import weights_agree
from numstab_core.backends.torch.pairing.activation_cache import sample_of

_LEAST_POWER = 2  # of two. A layer that is off by less could be so by mistake, and still do little harm.
_SAMPLED_ROWS = 16


def rescaled_weights(reference: nn.Module, candidate: nn.Module) -> list[str]:
    """The weights that differ by a power of two. It is empty unless the two models are otherwise the same."""
    expected, given = dict(reference.named_parameters()), dict(candidate.named_parameters())
    if _layout(reference) != _layout(candidate):
        return []
    powers = {name: _power_between(weight, given[name]) for name, weight in expected.items()}
    rescaled = [name for name, power in powers.items() if power]
    if not rescaled or any(abs(powers[name]) < _LEAST_POWER for name in rescaled):
        return []
    rounding = torch.finfo(torch.bfloat16).eps
    scaled = ((expected[name].detach() * 2.0**power, given[name]) for name, power in powers.items())
    return rescaled if all(weights_agree(*pair, rounding) for pair in scaled) else []


def _layout(model: nn.Module) -> list[object]:
    classes = [(name, type(module)) for name, module in model.named_modules()]
    return [*classes, *((name, weight.shape) for name, weight in model.named_parameters())]


def _power_between(expected: Tensor, given: Tensor) -> int:
    """The power of two that is nearest to the ratio of their sizes, or 0 if they have none."""
    if not (expected.is_floating_point() and expected.numel()):
        return 0
    ratio = float(_sampled_norm(given) / _sampled_norm(expected))
    return round(math.log2(ratio)) if 0 < ratio < math.inf else 0


def _sampled_norm(weight: Tensor) -> Tensor:
    """Every safe diff asks this of every weight, so only a few rows of a matrix are read."""
    rows = weight.detach()[:: math.ceil(len(weight) / _SAMPLED_ROWS)] if weight.dim() > 1 else weight
    norm: Tensor = sample_of(rows).norm()
    return norm
