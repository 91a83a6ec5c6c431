"""A quantised candidate: which of its weights quantisation accounts for, and what each module costs the output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.weight_comparison import agree, partnered_tensors, pieces_of
from numstab_core.backends.torch.lazy_tensors import extremes, in_memory
from numstab_core.backends.torch.pairing.activation_cache import CallKey
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.module_names import inside, lineage
from numstab_core.engine.op_records import OpKey
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.scaled.grid import rounded_matrix
from numstab_core.numerics.scaled.targets import Scaled

_MOST_ERROR = 10.0  # times the energy of nearest rounding's. Error feedback and clipping move weights further.
_SAMPLED_ROWS, _BF16_STEP = 64, 2.0**-7


@dataclass(frozen=True)
class Accounted:
    weights: frozenset[str] = frozenset()  # by the reference's names
    folded: frozenset[str] = frozenset()  # blocks in which scales were moved from layers into norms, as AWQ does


def accounted_for(
    reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str], formats: Mapping[str, Scaled]
) -> Accounted:
    """`formats` are by stored name. A matrix that has another name by now counts as in the coarsest of them."""
    if not formats:
        return Accounted()
    coarsest, tensors = (
        min(formats.values(), key=lambda each: each.bits),
        list(partnered_tensors(reference, candidate, partners)),
    )
    matrices = {name: (x, y, formats.get(name, coarsest)) for name, x, y in tensors if x.dim() > 1}
    sound = {name for name, (x, y, format) in matrices.items() if _is_near(x, y, format)}
    changed = {name for name, x, y in tensors if x.dim() == 1 and not agree(x, y, _BF16_STEP)}
    blocks, folded = set(map(id, repeated_blocks(reference))), set()
    for block in (name for name, module in reference.named_modules() if id(module) in blocks):
        far, vectors = ({name for name in names if inside(name, block)} for names in (matrices.keys() - sound, changed))
        if far and vectors and all(_is_near_once_rescaled(*matrices[name]) for name in far):
            folded.add(block)
            sound |= far | vectors
    return Accounted(frozenset(sound), frozenset(folded))


def _is_near(expected: Tensor, found: Tensor, format: Scaled) -> bool:
    matrix = expected.detach()[0] if expected.dim() == 3 else expected.detach()
    rows = in_memory(matrix[:: -(-len(matrix) // _SAMPLED_ROWS)]).flatten(1)
    low, high = map(float, extremes(expected))
    usual = float(
        (torch.from_numpy(rounded_matrix(rows.contiguous().numpy(), format, (low, high))) - rows).square().mean()
    )
    error = sum(float((y - x).square().sum()) for x, y in zip(pieces_of(expected), pieces_of(found), strict=True))
    return error / expected.numel() <= _MOST_ERROR * usual + (_BF16_STEP * float(rows.std())) ** 2


def _is_near_once_rescaled(expected: Tensor, found: Tensor, format: Scaled) -> bool:
    """With a factor for each row and each column."""
    x, y = in_memory(expected.detach(), copy=True), in_memory(found.detach())
    for axis in (-2, -1, -2, -1):
        x = x * ((x * y).sum(axis, keepdim=True) / x.square().sum(axis, keepdim=True)).nan_to_num(1, 1, 1).abs()
    return _is_near(x, y, format)


def gradients_of_modules(reference: TorchModel, batch: Batch, task: Task) -> Callable[[CallKey], Tensor | None]:
    """Looks up how much each module's result, which is that of the last op in it, matters to the output."""
    recorded = reference.record([batch], lambda outputs: task.scorer(outputs, [batch]).probe(outputs)).reference
    last_ops: dict[CallKey, OpKey] = {}
    for key in recorded.ops:
        last_ops |= {(name, key.call): key for name in lineage(key.site.module)}
    return lambda call: recorded.gradient(last_ops[call]) if call in last_ops else None
