"""What each module of a quantised model costs the output."""

from collections.abc import Callable

from torch import Tensor

from numstab_core.backends.torch.pairing.forcing import Pairing
from numstab_core.backends.torch.pairing.tape import CallKey
from numstab_core.backends.torch.runner import TorchRunner
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.execution.baseline import recorded_baseline
from numstab_core.execution.module_names import lineage
from numstab_core.execution.records import OpKey
from numstab_core.models.diffing.isolating import Isolation
from numstab_core.models.diffing.sides import Side
from numstab_core.models.diffing.weights import weights_or_code
from numstab_core.models.tasks.task import Task


def with_costs(isolation: Isolation, candidate: Side, runner: TorchRunner, task: Task) -> dict[CallKey, Pairing]:
    """`runner` has the reference, with the isolation's batch."""
    partners = isolation.outside(_blocks_with_folded_scales(isolation, candidate), isolation.partners)
    return isolation.forced(candidate, partners, gradient_of=_gradients(runner, task)).pairings


def _blocks_with_folded_scales(isolation: Isolation, candidate: Side) -> list[str]:
    """AWQ and SmoothQuant move factors from a layer into the norm before it, so neither can be judged by itself."""
    reference, known = isolation.reference.model, isolation.partners.known
    models, paired = (reference, candidate.widened().model), {ours: theirs for theirs, ours in known.items()}
    norms = (name for name in paired if "Norm" in type(reference.get_submodule(name)).__name__)
    changed = [name for name in norms if weights_or_code(models, (name, paired[name]), paired, within=0.02)[0]]
    blocks = set(map(id, repeated_blocks(reference)))
    return list({outer for name in changed for outer in lineage(name) if id(reference.get_submodule(outer)) in blocks})


def _gradients(runner: TorchRunner, task: Task) -> Callable[[CallKey], Tensor | None]:
    """A module's result is that of the last op in it."""
    recorded_baseline(runner, task)
    recorded, last = runner.recorded, dict[CallKey, OpKey]()
    assert recorded
    for key in recorded.ops:
        last |= {(name, key.call): key for name in lineage(key.site.module)}
    return lambda call: recorded.gradient(last[call]) if call in last else None
