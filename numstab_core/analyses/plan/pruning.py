"""Takes out of a working fix whatever it does not need, the dearest first."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from numstab_core.analyses.plan.fix_kinds import Fp32BlockList
from numstab_core.backends.torch.structure import ModuleTree


def all_in_fp32(structure: ModuleTree) -> Fp32BlockList:
    """The fix that keeps all in fp32, for pruning to start from where a search has found nothing."""
    return Fp32BlockList(frozenset(structure.callees("")), own_ops=frozenset([""]))


def prune(structure: ModuleTree, start: Fp32BlockList, works: Callable[[Fp32BlockList], bool | None]) -> bool:
    """Tries ever smaller fixes than `start`, a module at a time. Returns whether it got through all the modules.

    `works` runs a fix, or gives None once there are no runs left. The last fix that worked is the smallest.
    """
    current = start
    tried: set[str] = set()
    while not current.modules <= tried:
        dearest = min(current.modules - tried, key=lambda name: (-_cost(structure, current, name), name))
        tried.add(dearest)
        for smaller in _smaller(structure, current, dearest):
            has_worked = works(smaller)
            if has_worked is None:
                return False
            if has_worked:
                current = smaller
                break
    return True


def _cost(structure: ModuleTree, fix: Fp32BlockList, name: str) -> int:
    """How many weights the fix holds in fp32 for this module."""
    return sum(map(Tensor.numel, structure.tensors(name))) if name in fix.kept else 0


def _smaller(structure: ModuleTree, fix: Fp32BlockList, name: str) -> Iterator[Fp32BlockList]:
    """The fixes to try for one module, the smallest first.

    They are: without the module; with its own ops alone; and with its parts listed apart, so that each can then go.
    """
    without = Fp32BlockList(kept=fix.kept - {name}, inputs=fix.inputs - {name}, own_ops=fix.own_ops - {name})
    if name not in fix.kept or not structure.tied_to(name) & without.kept:  # else it would be kept all the same
        yield without
    if name not in fix.kept or structure.is_torchs_own(name) or not structure.matrices(name):
        return
    with_own_ops = replace(without, own_ops=without.own_ops | {name})
    yield with_own_ops
    parts = structure.callees(name)
    if parts:
        yield replace(with_own_ops, kept=with_own_ops.kept.union(parts))
