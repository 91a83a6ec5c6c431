"""Takes out of a working fix whatever it does not need, the dearest first."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from numstab_core.analyses.plan.fix_kinds import Fp32BlockList
from numstab_core.backends.torch.structure import Structure


def everything(structure: Structure) -> Fp32BlockList:
    """As wide as can be, for pruning to start from where a search has found nothing."""
    return Fp32BlockList(frozenset(structure.callees("")), own_ops=frozenset([""]))


def prune(structure: Structure, start: Fp32BlockList, works: Callable[[Fp32BlockList], bool | None]) -> bool:
    """Says whether it tried every module.

    `works` runs a fix, or gives None once there are no runs left. The last that worked is the smallest.
    """
    current, settled = start, set[str]()
    while names := sorted(current.modules - settled, key=lambda name: (-_cost(structure, current, name), name)):
        settled.add(names[0])
        for smaller in _smaller(structure, current, names[0]):
            if (verdict := works(smaller)) is None:
                return False
            if verdict:
                current = smaller
                break
    return True


def _cost(structure: Structure, fix: Fp32BlockList, name: str) -> int:
    return sum(map(Tensor.numel, structure.tensors(name))) if name in fix.kept else 0


def _smaller(structure: Structure, fix: Fp32BlockList, name: str) -> Iterator[Fp32BlockList]:
    """Without the module; with its own ops alone; or with its parts listed apart, so that each can then go."""
    rest = Fp32BlockList(fix.kept - {name}, fix.inputs - {name}, fix.own_ops - {name})
    if name not in fix.kept or not structure.tied_to(name) & rest.kept:  # else it would be kept all the same
        yield rest
    if name not in fix.kept or structure.is_torchs_own(name) or not structure.matrices(name):
        return
    yield (own := replace(rest, own_ops=rest.own_ops | {name}))
    if parts := structure.callees(name):
        yield replace(own, kept=own.kept.union(parts))
