"""Sets the weights of two models beside each other: takes their rounding out, and says where else they differ."""

import math
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.pairing.activation_cache import sample_of
from numstab_core.backends.torch.private import is_dropout
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor, in_memory
from numstab_core.engine.module_names import lineage
from numstab_core.numerics.arrays import as_array
from numstab_core.rules.patterns import MOST_VALUES, how_it_differs

_NARROW = (torch.bfloat16, torch.float16)
_AT_ONCE = 1 << 20  # elements of a weight that are converted and compared
_FEWEST_DISTINCT = 16  # values of a weight. With fewer, as in a norm's ones, all may fit 16 bits by chance.
_FP16_SMALLEST = 2.0**-24
_FINER_THAN_16_BITS = 1e-4  # a relative tolerance. Under it, rounding to fp16 or bf16 counts as a difference.
_SAME_IN_FP32 = 1e-6  # a relative tolerance


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """A module's floating-point parameters and buffers, without those of its parts."""
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return {name: tensor for name, tensor in named if tensor.is_floating_point() and tensor.numel()}


def _rounded_to(model: nn.Module) -> torch.dtype | None:
    """The 16-bit type that some or all of the model's weights have been through, if any."""
    samples = [sample_of(weight) for weight in model.parameters() if weight.is_floating_point() and weight.numel()]
    for dtype in _NARROW:
        exact = [sample for sample in samples if torch.equal(sample.to(dtype).double(), sample)]
        if exact and (len(exact) == len(samples) or any(len(sample.unique()) > _FEWEST_DISTINCT for sample in exact)):
            return dtype
    return None


def pieces_of(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor's values, brought into memory a few rows at a time."""
    if not tensor.dim():
        return iter([in_memory(tensor.detach())])
    rows = max(_AT_ONCE * len(tensor) // tensor.numel(), 1)
    return map(in_memory, tensor.detach().split(rows))


def weights_agree(first: Tensor, second: Tensor, within: float) -> bool:
    """Whether two weights are equal to within a relative tolerance, and fp16's smallest step unless that is 0."""
    if first.shape != second.shape:
        return False
    if isinstance(second, LazyTensor):
        if isinstance(first, LazyTensor) and first.source.is_set_to(second.source) and first.steps == second.steps:
            return True
        if second.steps == [torch.float32]:  # it was only widened, and is quicker to compare as it is stored
            second = second.source
    absolute = _FP16_SMALLEST if within else 0.0
    for x, y in zip(pieces_of(first), pieces_of(second), strict=True):
        if torch.equal(x.to(y.dtype) if within > _FINER_THAN_16_BITS else x, y):
            continue
        if not torch.allclose(y.float(), x, rtol=within, atol=absolute, equal_nan=True):
            return False
    return True


def partnered_tensors(
    reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The tensors of one name and shape in paired modules, each once: the reference's name, its tensor, and the other.

    `partners` has the reference's name for each of the candidate's modules.
    """
    seen = set[Tensor]()
    for candidate_module, reference_module in partners.items():
        expected = _own_tensors(reference.get_submodule(reference_module))
        for name, tensor in _own_tensors(candidate.get_submodule(candidate_module)).items():
            if name in expected and tensor.shape == expected[name].shape and tensor not in seen:
                seen.add(tensor)
                yield f"{reference_module}.{name}".lstrip("."), expected[name], tensor


def remove_weight_rounding(
    reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str], quantised: Collection[str]
) -> float:
    """Changes two fp32 copies so that their weights no longer differ by rounding. Gives the SQNR of what is left.

    A candidate's weight becomes its partner if it is that, rounded, or is among the `quantised`. Weights without such a
    partner are rounded as the other side's were.
    """
    reference_type, candidate_type = _rounded_to(reference), _rounded_to(candidate)
    types = _NARROW if quantised else (reference_type, candidate_type)
    within = max((torch.finfo(dtype).eps for dtype in types if dtype), default=0.0)
    if not within:
        return math.inf
    partnered = set[Tensor]()
    for name, expected, tensor in list(partnered_tensors(reference, candidate, partners)):
        if name in quantised or weights_agree(expected, tensor, within):
            tensor.data = expected.data
            partnered |= {tensor, expected}

    has_lone_weights = False
    for model, other_type in ((reference, candidate_type), (candidate, reference_type)):
        for weight in model.parameters():
            if weight in partnered or not weight.is_floating_point():
                continue
            has_lone_weights = True
            if other_type and not quantised and reference_type != candidate_type:
                weight.data = weight.data.to(other_type).to(torch.float32)
    typical_error = within / 4  # of rounding to nearest, whose worst is half a step
    return -20 * math.log10(typical_error) if has_lone_weights else math.inf


def _tensors_with_unpaired_parts(model: nn.Module, name: str, paired: Collection[str]) -> dict[str, Tensor]:
    """A module's tensors and those of its parts that have no partner, by their names within the module."""
    tensors = {}
    for path, module in model.get_submodule(name).named_modules(prefix=name):
        owner = next(outer for outer in lineage(path) if outer == name or outer in paired)
        if owner == name:
            for tensor_name, tensor in _own_tensors(module).items():
                tensors[f"{path}.{tensor_name}".removeprefix(name).lstrip(".")] = tensor
    return tensors


def _is_changed_by_training(module: nn.Module) -> bool:
    return is_dropout(module) or hasattr(module, "running_mean")


def weights_or_code(
    models: tuple[nn.Module, nn.Module], names: tuple[str, str], paired: Mapping[str, str]
) -> tuple[bool, str]:
    """Says why two paired modules differ: whether their weights or their mode explain it, and a sentence.

    `models` and `names` are the reference's and the candidate's. `paired` has the reference's names as keys.
    """
    reference, candidate = models
    reference_name, candidate_name = names
    module = reference.get_submodule(reference_name)
    if module.training != candidate.get_submodule(candidate_name).training and _is_changed_by_training(module):
        side = "reference" if module.training else "candidate"
        return True, f"The {side} is in training mode there. Call eval() on it."

    expected = _tensors_with_unpaired_parts(reference, reference_name, paired)
    actual = _tensors_with_unpaired_parts(candidate, candidate_name, set(paired.values()))
    has_same_shapes = [tensor.shape for tensor in expected.values()] == [tensor.shape for tensor in actual.values()]
    if expected.keys() != actual.keys() and has_same_shapes:  # they were only renamed
        actual = dict(zip(expected, actual.values(), strict=True))
    if not (expected.keys() <= actual.keys() or actual.keys() <= expected.keys()):
        return False, "Its weights are laid out in another way, so either they or its code may differ."
    missing_bias = min((name for name in expected.keys() ^ actual.keys() if name.endswith("bias")), default=None)
    if missing_bias:
        side = "candidate" if missing_bias in expected else "reference"
        return True, f"The weights differ: the {side} has no {missing_bias}."
    for name in expected:
        if name in actual and not weights_agree(expected[name], actual[name], _SAME_IN_FP32):
            return True, f"The weights differ, in {name}. {_pattern_of(expected[name], actual[name])}".strip()
    return False, "The weights are the same, so the code differs." if expected else "The code differs."


def _pattern_of(expected: Tensor, actual: Tensor) -> str:
    """A sentence on how two weights differ. Empty if there is no pattern, or they are too large to look for one."""
    if expected.numel() > MOST_VALUES:
        return ""
    return how_it_differs(as_array(in_memory(expected.detach())), as_array(in_memory(actual.detach())))
