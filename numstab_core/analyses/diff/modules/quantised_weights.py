"""A quantised candidate: which of its weights quantisation accounts for, and what each module costs the output."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.modules.weight_comparison import partnered_tensors, pieces_of, weights_agree
from numstab_core.backends.torch.pairing.activation_cache import CallKey
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.weights.lazy_tensors import extremes, in_memory
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.module_names import inside, lineage
from numstab_core.engine.ops.op_records import OpKey
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.scaled.grid import rounded_matrix
from numstab_core.numerics.scaled.targets import Target

_MOST_ERROR = 10.0  # times the energy of nearest rounding's. Error feedback and clipping move weights further.
_SAMPLED_ROWS = 64  # of a matrix, which are rounded to learn that energy
_BF16_STEP = 2.0**-7  # relative. What is not quantised may still have been through bf16.


@dataclass(frozen=True)
class ExplainedWeights:
    """The differences between two models' weights that quantising one of them explains."""

    weights: frozenset[str] = frozenset()  # by the reference's names
    folded: frozenset[str] = frozenset()  # blocks in which scales were moved from layers into norms, as AWQ does


def explained_by_quantisation(
    reference: nn.Module, candidate: nn.Module, partners: Mapping[str, str], formats: Mapping[str, Target]
) -> ExplainedWeights:
    """Finds the candidate's weights that are no further from the reference's than their format explains.

    `formats` are by stored name. A matrix that has another name by now counts as in the coarsest of them.
    """
    if not formats:
        return ExplainedWeights()
    coarsest = min(formats.values(), key=lambda format: format.bits)
    explained = set()
    far_matrices = {}
    changed_vectors = set()
    for name, expected, actual in partnered_tensors(reference, candidate, partners):
        if expected.dim() > 1 and _is_near(expected, actual, formats.get(name, coarsest)):
            explained.add(name)
        elif expected.dim() > 1:
            far_matrices[name] = expected, actual, formats.get(name, coarsest)
        elif expected.dim() == 1 and not weights_agree(expected, actual, _BF16_STEP):
            changed_vectors.add(name)

    block_ids = set(map(id, repeated_blocks(reference)))
    blocks = [name for name, module in reference.named_modules() if id(module) in block_ids]
    folded = set()
    for block in blocks:
        matrices = {name for name in far_matrices if inside(name, block)} - explained
        vectors = {name for name in changed_vectors if inside(name, block)}
        if matrices and vectors and all(_is_near_once_rescaled(*far_matrices[name]) for name in matrices):
            folded.add(block)
            explained |= matrices | vectors
    return ExplainedWeights(weights=frozenset(explained), folded=frozenset(folded))


def _is_near(expected: Tensor, actual: Tensor, format: Target) -> bool:
    """Whether a matrix's error is one that quantising it to the format could have made."""
    matrix = expected.detach()[0] if expected.dim() == 3 else expected.detach()
    rows = in_memory(matrix[:: math.ceil(len(matrix) / _SAMPLED_ROWS)]).flatten(1)
    low, high = map(float, extremes(expected))
    nearest = torch.from_numpy(rounded_matrix(rows.contiguous().numpy(), format, (low, high)))
    usual_error = float((nearest - rows).square().mean())
    error = sum(float((y - x).square().sum()) for x, y in zip(pieces_of(expected), pieces_of(actual), strict=True))
    return error / expected.numel() <= _MOST_ERROR * usual_error + (_BF16_STEP * float(rows.std())) ** 2


def _is_near_once_rescaled(expected: Tensor, actual: Tensor, format: Target) -> bool:
    """Whether a matrix is near the reference's once each column and row of that has been given its best factor."""
    x = in_memory(expected.detach(), copy=True)
    y = in_memory(actual.detach())
    for axis in (-2, -1, -2, -1):  # by least squares, twice in turn
        factors = (x * y).sum(axis, keepdim=True) / x.square().sum(axis, keepdim=True)
        x = x * factors.nan_to_num(1, 1, 1).abs()
    return _is_near(x, y, format)


def gradients_of_modules(reference: TorchModel, batch: Batch, task: Task) -> Callable[[CallKey], Tensor | None]:
    """Looks up how much each module's result, which is that of the last op in it, matters to the output."""
    recorded = reference.record([batch], lambda outputs: task.scorer(outputs, [batch]).probe(outputs)).reference
    last_ops: dict[CallKey, OpKey] = {}
    for key in recorded.ops:
        last_ops |= {(name, key.call): key for name in lineage(key.site.module)}
    return lambda call: recorded.gradient(last_ops[call]) if call in last_ops else None
