"""Sets the weights of two models beside each other: takes their rounding out, and says where else they differ."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.lazy_tensors import LazyTensor, in_memory
from numstab_core.backends.torch.pairing.activation_cache import sample_of
from numstab_core.backends.torch.private import is_dropout
from numstab_core.engine.module_names import lineage
from numstab_core.numerics.arrays import as_array
from numstab_core.rules.patterns import MOST_VALUES, how_it_differs

_NARROW = (torch.bfloat16, torch.float16)
_AT_ONCE = 1 << 20


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in named if tensor.is_floating_point() and tensor.numel()}


def _held_in(model: nn.Module) -> torch.dtype | None:
    """The 16-bit type that its matrices have been through, if any."""
    samples = [sample_of(weight) for weight in sorted(model.parameters(), key=Tensor.numel)[-3:] if weight.numel()]
    return next((d for d in _NARROW if samples and all(torch.equal(s.to(d).double(), s) for s in samples)), None)


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    parts = (
        tensor.detach().split(max(_AT_ONCE * len(tensor) // tensor.numel(), 1)) if tensor.dim() else [tensor.detach()]
    )
    return map(in_memory, parts)


def agree(first: Tensor, second: Tensor, within: float) -> bool:
    """`within` is relative, and beside it stands fp16's smallest step."""
    if first.shape != second.shape:
        return False
    if (
        isinstance(first, LazyTensor)
        and isinstance(second, LazyTensor)
        and first.source.is_set_to(second.source)
        and first.steps == second.steps
    ):
        return True
    stored = second.source if isinstance(second, LazyTensor) and second.steps == [torch.float32] else second
    pairs = (
        (x, y)
        for x, y in zip(pieces_of(first), pieces_of(stored), strict=True)
        if not torch.equal(x.to(y.dtype) if within > 1e-4 else x, y)
    )
    return all(torch.allclose(y.float(), x, within, 2.0**-24 * bool(within), True) for x, y in pairs)


def partnered_tensors(
    reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Those of one name and shape in paired modules, each once, with the reference's name for it."""
    seen = set[Tensor]()
    for theirs, ours in partners.items():
        expected = _own_tensors(reference.get_submodule(ours))
        for name, tensor in _own_tensors(candidate.get_submodule(theirs)).items():
            if name in expected and tensor.shape == expected[name].shape and tensor not in seen:
                seen.add(tensor)
                yield f"{ours}.{name}".lstrip("."), expected[name], tensor


def level(reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str], quantised: Collection[str]) -> float:
    """Changes two fp32 copies so that their weights no longer differ by rounding. Gives the SQNR of what is left.

    A candidate's weight becomes its partner if it is that, rounded, or is among the `quantised`. Weights without such a
    partner are rounded as the other side's were.
    """
    narrow = _held_in(reference), _held_in(candidate)
    within = max((torch.finfo(dtype).eps for dtype in (*narrow, *_NARROW * bool(quantised)) if dtype), default=0.0)
    if not within:
        return math.inf
    partnered = set[Tensor]()
    for name, expected, tensor in list(partnered_tensors(reference, candidate, partners)):
        if name in quantised or agree(expected, tensor, within):
            tensor.data = expected.data
            partnered |= {tensor, expected}
    models = (reference, candidate)
    lone = [
        [each for each in model.parameters() if each not in partnered and each.is_floating_point()] for model in models
    ]
    for weights, dtype in zip(lone, reversed(narrow), strict=True):
        for weight in weights if dtype and not quantised and narrow[0] != narrow[1] else ():
            weight.data = weight.data.to(dtype).to(torch.float32)
    return -20 * math.log10(within / 4) if any(lone) else math.inf


def _owned(model: nn.Module, name: str, paired: Collection[str]) -> dict[str, Tensor]:
    """Its tensors, with those of its parts that have no partner."""
    found: dict[str, Tensor] = {}
    for path, module in model.get_submodule(name).named_modules(prefix=name):
        if next(outer for outer in lineage(path) if outer == name or outer in paired) == name:
            found |= {
                f"{path}.{own}".removeprefix(name).lstrip("."): each for own, each in _own_tensors(module).items()
            }
    return found


def _is_changed_by_training(module: nn.Module) -> bool:
    return is_dropout(module) or hasattr(module, "running_mean")


def weights_or_code(
    models: tuple[nn.Module, nn.Module], names: tuple[str, str], paired: Mapping[str, str]
) -> tuple[bool, str]:
    """Whether the weights of a pair of modules differ, and a sentence. `paired` has the reference's names as keys."""
    modes = [model.get_submodule(name).training for model, name in zip(models, names, strict=True)]
    if modes[0] != modes[1] and _is_changed_by_training(models[0].get_submodule(names[0])):
        return True, f"The {'reference' if modes[0] else 'candidate'} is in training mode there. Call eval() on it."
    ours, theirs = _owned(models[0], names[0], paired), _owned(models[1], names[1], set(paired.values()))
    if ours.keys() != theirs.keys() and [each.shape for each in ours.values()] == [
        each.shape for each in theirs.values()
    ]:
        theirs = dict(zip(ours, theirs.values(), strict=True))
    if not (ours.keys() <= theirs.keys() or theirs.keys() <= ours.keys()):
        return False, "Its weights are laid out in another way, so either they or its code may differ."
    if lacking := sorted(name for name in ours.keys() ^ theirs.keys() if name.endswith("bias")):
        return (
            True,
            f"The weights differ: the {'candidate' if lacking[0] in ours else 'reference'} has no {lacking[0]}.",
        )
    for name in (name for name in ours if name in theirs and not agree(ours[name], theirs[name], 1e-6)):
        small = ours[name].numel() <= MOST_VALUES
        how = how_it_differs(*(as_array(in_memory(side[name].detach())) for side in (ours, theirs))) if small else ""
        return True, f"The weights differ, in {name}. {how}".strip()
    return False, "The weights are the same, so the code differs." if ours else "The code differs."
