"""Searches for the least that must stay in fp32. Each round traces the fix so far, and adds to it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from numstab_core.backends.torch.precision.python_code import Keep
from numstab_core.backends.torch.structure import Structure
from numstab_core.execution import op_names
from numstab_core.execution.module_names import inside, lineage, outermost
from numstab_core.execution.records import OpRecord
from numstab_core.models.fixing.budget import MATMUL_LIKE, Budget, Traced
from numstab_core.models.fixing.plan import HEADROOM_BITS
from numstab_core.numerics.formats import Format

AIM = 0.4  # of the budget, since other batches will differ
_AIM_OF_A_ROUND = 0.3  # lower, since estimates are rough and each round is a run
_ONE_TYPE_OPS = MATMUL_LIKE | {"layer_norm", "batch_norm", "group_norm", "prelu", "lerp", "setitem", "index_put"}
_FIXED_COST = 1024  # elements that any change counts as, so that the code stays short


@dataclass(frozen=True)
class Move:
    module: str
    keep: bool  # else only its input is widened


def rounds(
    structure: Structure, format: Format, budget: Budget, plain: Traced, trace: Callable[[Keep], Traced]
) -> Iterator[tuple[Keep, Traced]]:
    """Ever larger fixes, until one is good enough or nothing is left in the format."""
    search, traced = _Search(structure, format, plain), plain
    while True:
        moves = search.for_range(traced) or search.for_failure(traced) or search.for_precision(traced, budget)
        if not moves or not search.make(moves):
            return
        keep = search.fix()
        traced = trace(keep)
        if traced.outcome.finite and not any(
            search.is_low(s) and s.key.site.op not in op_names.CASTS for s in traced.steps
        ):
            return
        yield keep, traced


class _Search:
    def __init__(self, structure: Structure, format: Format, plain: Traced) -> None:
        self.structure, self.format, self.limit = structure, format, format.largest / 2**HEADROOM_BITS
        self.kept: set[str] = set()
        self.widened: set[str] = set()
        self.large: set[str] = set()  # modules that give values near the limit
        self.graph = plain.steps

    def is_low(self, step: OpRecord) -> bool:
        return step.format == self.format

    def _narrows(self, name: str) -> bool:
        """Whether it casts its inputs to the format."""
        return name in self.structure.owners and name not in self.widened and outermost(name, self.kept) is None

    def _crosses_a_cast(self, source: OpRecord, step: OpRecord) -> bool:
        entered = (name for name in lineage(step.key.site.module) if not inside(source.key.site.module, name))
        return any(map(self._narrows, entered))

    def _move_for(self, step: OpRecord) -> Move:
        """The least that takes this step into fp32."""
        name = step.key.site.module
        if (root := outermost(name, self.kept)) is not None:  # then this is the cast of its result
            return Move(self.structure.caller(root), True)
        if name and self.structure.is_leaf(name):
            return Move(name, True)
        from_outside = not step.inputs or any(not inside(s.key.site.module, name) for s in step.inputs)
        from_outside |= step.key.site.op in op_names.SUMS | op_names.CASTS
        return Move(name, name in self.widened or step.key.site.op in _ONE_TYPE_OPS or not from_outside)

    def for_range(self, traced: Traced) -> list[Move]:
        """A large value stays in fp32 from where it is made to where it shrinks."""
        self.graph = max(self.graph, traced.steps, key=len) if traced.failed_module is not None else traced.steps
        large = {step for step in traced.steps if traced.peak(step) > self.limit}
        self.large |= {step.key.site.module for step in large}
        moves, promoted = [], set()
        for step in filter(self.is_low, traced.steps):
            name, sources = step.key.site.module, [source for source in step.inputs if source in promoted]
            if entering := [s for s in sources if s in large and self._crosses_a_cast(s, step)]:
                outer = [n for n in lineage(name) if self._narrows(n) and not inside(entering[0].key.site.module, n)]
                moves += [Move(owner, self.structure.is_leaf(owner)) for owner in outer]
            elif sources and not any(self._crosses_a_cast(source, step) for source in sources):
                pass  # torch will promote it
            elif step in large:
                moves.append(self._move_for(step))
            else:
                continue
            if step in large:
                promoted.add(step)
        return moves

    def for_failure(self, traced: Traced) -> list[Move]:
        if traced.failed_module is not None:
            root = outermost(traced.failed_module, self.kept)
            return [Move(traced.failed_module if root is None else self.structure.caller(root), True)]
        if traced.outcome.finite:
            return []
        # No overflow, so a value was rounded onto a pole: the nearest step before it that is still narrow.
        pending = [step for step in traced.steps if step.accumulated.mismatched][:1]
        for step in pending:
            if self.is_low(step) and step.own.changed:
                return [self._move_for(step)]
            pending += [source for source in step.inputs if source not in pending]
        return [self._move_for(step) for step in pending[:1]]

    def for_precision(self, traced: Traced, budget: Budget) -> list[Move]:
        """The most harm removed for each byte, until the estimate meets the aim; then whatever was not needed goes."""
        if (used := budget.used(traced.outcome)) <= AIM or used == math.inf:
            return []
        harms = {step: harm for step in traced.steps if (harm := _harm(step, traced.differentiable))}
        by_move: defaultdict[Move, set[OpRecord]] = defaultdict(set)
        for step in harms:
            by_move[self._move_for(step)].add(step)
        for move, steps in by_move.items():
            steps.update(step for step in harms if move.keep and inside(step.key.site.module, move.module))
        by_move.pop(Move("", True), None)
        held: set[Tensor] = set().union(*map(self.structure.tensors, self.kept))
        costs = {
            m: _FIXED_COST + m.keep * sum(map(Tensor.numel, self.structure.tensors(m.module) - held)) for m in by_move
        }
        gains = {move: sum(map(harms.__getitem__, steps)) for move, steps in by_move.items()}

        spare = sum(harms.values()) * (_AIM_OF_A_ROUND / used - 1)  # the harm that is allowed, less what is left
        chosen, covered = [], Counter[OpRecord]()
        for move in sorted(by_move, key=lambda move: -gains[move] / costs[move]):
            if spare < 0:
                spare += sum(harms[step] for step in by_move[move] if not covered[step])
                chosen.append(move)
                covered.update(by_move[move])
        for move in sorted(chosen, key=lambda move: (-costs[move], gains[move])):
            if (loss := sum(harms[step] for step in by_move[move] if covered[step] == 1)) <= spare:
                spare -= loss
                chosen.remove(move)
                covered.subtract(by_move[move])
        return chosen

    def make(self, moves: list[Move]) -> bool:
        """Whether that changed anything, short of keeping the whole model."""
        before = set(self.kept), set(self.widened)
        self.kept |= {move.module for move in moves if move.keep}
        self.widened |= {move.module for move in moves if not move.keep}
        return "" not in self.kept and before != (self.kept, self.widened)

    def fix(self) -> Keep:
        wanted, kept = set(self.kept), set(self.kept)
        while tied := {other for name in kept for other in self.structure.tied_to(name)} - kept:
            kept |= tied
        kept = {name for name in kept if outermost(name, kept) == name}
        # An embedding's type is often taken for the model's, and masks are then built in it.
        lookups = {step.key.site.module for step in self.graph if step.op_type == "embedding"} - self.large
        narrowed = kept & ((kept - wanted) | lookups | self._meeting_narrow_operands(kept))
        widened = {name for name in self.widened if outermost(name, kept) is None}
        return Keep(frozenset(kept), frozenset(narrowed), frozenset(widened))

    def _meeting_narrow_operands(self, kept: set[str]) -> set[str]:
        """The kept modules whose result would reach an op that refuses mixed types."""
        origins: dict[OpRecord, set[str]] = {}
        found = set()
        for step in self.graph:
            if (root := outermost(step.key.site.module, kept)) is not None:
                origins[step] = {root}
                continue
            reaching = (origins[source] for source in step.inputs if not self._crosses_a_cast(source, step))
            origins[step] = set().union(*reaching)
            if step.key.site.op in _ONE_TYPE_OPS:
                found |= origins[step]
                origins[step] = set()
        return found


def _harm(step: OpRecord, differentiable: bool) -> float:
    """Without gradients, as for the model's inputs, a step's own relative error stands in."""
    if step.sensitive or (differentiable and (step.counterpart or step.inputs)):
        return step.own.harm if step.sensitive else 0.0
    return step.own.noise / step.own.signal if step.own.signal else 0.0
