"""Searches for the least that must stay in fp32. Each round traces the fix so far, and adds to it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from numstab_core.backends.torch.structure import Structure
from numstab_core.execution import op_names
from numstab_core.execution.baseline import Trial
from numstab_core.execution.module_names import inside, lineage, outermost
from numstab_core.execution.precision import Precision
from numstab_core.execution.records import OpRecord
from numstab_core.models.fixing.budget import Budget
from numstab_core.models.fixing.plan import HEADROOM_BITS
from numstab_core.models.fixing.precisions import keeping_wide
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import OpType
from numstab_core.rules.task_measures import NEW_TIES, share_of_limits

AIM = 0.4  # of the budget, since other batches will differ
_AIM_OF_A_ROUND = 0.3  # lower, since estimates are rough and each round is a run
_ONE_TYPE_OPS = op_names.MATMUL_LIKE | {
    "layer_norm",
    "batch_norm",
    "group_norm",
    "prelu",
    "lerp",
    "setitem",
    "index_put",
}
_FIXED_COST = 1024  # elements that any change counts as, so that the code stays short


@dataclass(frozen=True)
class Move:
    module: str
    keep: bool  # else only its input is widened


def rounds(structure: Structure, budget: Budget, plain: Trial, trace: Callable[[Precision], Trial]) -> Iterator[Trial]:
    """Ever larger fixes, until one is good enough or nothing is left in the format."""
    search, trial = _Search(structure, plain), plain
    while True:
        moves = search.for_range(trial) or search.for_failure(trial) or search.for_ties(trial)
        moves = moves or search.for_precision(trial, budget)
        if not moves or not search.make(moves):
            return
        trial = trace(search.precision())
        if trial.outcome.scored and not any(search.is_low(s) and s.site.op not in op_names.CASTS for s in trial.ops):
            return
        yield trial


class _Search:
    def __init__(self, structure: Structure, plain: Trial) -> None:
        self.structure, self.format = structure, plain.precision.narrow
        self.limit = self.format.largest / 2**HEADROOM_BITS
        self.kept: set[str] = set()
        self.widened: set[str] = set()
        self.large: set[str] = set()  # modules that give values near the limit
        self.graph = plain.ops

    def is_low(self, op: OpRecord) -> bool:
        return op.format == self.format

    def _narrows(self, name: str) -> bool:
        """Whether it casts its inputs to the format."""
        return name in self.structure.owners and name not in self.widened and outermost(name, self.kept) is None

    def _crosses_a_cast(self, source: OpRecord, op: OpRecord) -> bool:
        entered = (name for name in lineage(op.site.module) if not inside(source.site.module, name))
        return any(map(self._narrows, entered))

    def _move_for(self, op: OpRecord) -> Move:
        """The least that takes this op into fp32."""
        name = op.site.module
        if (root := outermost(name, self.kept)) is not None:  # then this is the cast of its result
            return Move(self.structure.caller(root), True)
        if name and self.structure.is_leaf(name):
            return Move(name, True)
        from_outside = not op.inputs or any(not inside(s.site.module, name) for s in op.inputs)
        from_outside |= op.site.op in op_names.SUMS | op_names.CASTS
        return Move(name, name in self.widened or op.site.op in _ONE_TYPE_OPS or not from_outside)

    def for_range(self, trial: Trial) -> list[Move]:
        """A large value stays in fp32 from where it is made to where it shrinks."""
        self.graph = max(self.graph, trial.ops, key=len) if trial.raised else trial.ops
        large = {op for op in trial.ops if trial.peak(op) > self.limit}
        self.large |= {op.site.module for op in large}
        moves, promoted = [], set()
        for op in filter(self.is_low, trial.ops):
            name, sources = op.site.module, [source for source in op.inputs if source in promoted]
            if entering := [s for s in sources if s in large and self._crosses_a_cast(s, op)]:
                outer = [n for n in lineage(name) if self._narrows(n) and not inside(entering[0].site.module, n)]
                moves += [Move(owner, self.structure.is_leaf(owner)) for owner in outer]
            elif sources and not any(self._crosses_a_cast(source, op) for source in sources):
                pass  # torch will promote it
            elif op in large:
                moves.append(self._move_for(op))
            else:
                continue
            if op in large:
                promoted.add(op)
        return moves

    def for_failure(self, trial: Trial) -> list[Move]:
        if trial.raised:
            root = outermost(trial.raised.site.module, self.kept)
            return [Move(trial.raised.site.module if root is None else self.structure.caller(root), True)]
        if trial.outcome.scored:
            return []
        # No overflow, so a value was rounded to one, such as 0, that an op cannot take. Widen the nearest before it.
        pending = [op for op in trial.ops if op.accumulated.mismatched][:1]
        for op in pending:
            if self.is_low(op) and op.own.changed:
                return [self._move_for(op)]
            pending += [source for source in op.inputs if source not in pending]
        return [self._move_for(op) for op in pending[:1]]

    def for_ties(self, trial: Trial) -> list[Move]:
        """Scores become equal where they are last rounded, however little of the error that makes."""
        ties = {name: metric for name, metric in trial.outcome.metrics.items() if name == NEW_TIES}
        if share_of_limits(ties, Thresholds()) <= AIM or not trial.ops or not self.is_low(trial.ops[-1]):
            return []
        last = next((op for op in reversed(trial.ops) if op.own.changed), trial.ops[-1])
        return [self._move_for(last)]

    def for_precision(self, trial: Trial, budget: Budget) -> list[Move]:
        """The most harm removed for each byte, until the estimate meets the aim; then whatever was not needed goes."""
        if (used := budget.used(trial.outcome)) <= AIM or used == math.inf:
            return []
        harms = {op: harm for op in trial.ops if (harm := _harm(op, trial.differentiable))}
        by_move: defaultdict[Move, set[OpRecord]] = defaultdict(set)
        for op in harms:
            by_move[self._move_for(op)].add(op)
        for move, ops in by_move.items():
            ops.update(op for op in harms if move.keep and inside(op.site.module, move.module))
        by_move.pop(Move("", True), None)
        held: set[Tensor] = set().union(*map(self.structure.tensors, self.kept))
        costs = {
            m: _FIXED_COST + m.keep * sum(map(Tensor.numel, self.structure.tensors(m.module) - held)) for m in by_move
        }
        gains = {move: sum(map(harms.__getitem__, ops)) for move, ops in by_move.items()}

        spare = sum(harms.values()) * (_AIM_OF_A_ROUND / used - 1)  # the harm that is allowed, less what is left
        chosen, covered = [], Counter[OpRecord]()
        for move in sorted(by_move, key=lambda move: -gains[move] / costs[move]):
            if spare < 0:
                spare += sum(harms[op] for op in by_move[move] if not covered[op])
                chosen.append(move)
                covered.update(by_move[move])
        for move in sorted(chosen, key=lambda move: (-costs[move], gains[move])):
            if (loss := sum(harms[op] for op in by_move[move] if covered[op] == 1)) <= spare:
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

    def precision(self) -> Precision:
        wanted, kept = set(self.kept), set(self.kept)
        while tied := {other for name in kept for other in self.structure.tied_to(name)} - kept:
            kept |= tied
        kept = {name for name in kept if outermost(name, kept) == name}
        # An embedding's type is often taken for the model's, and masks are then built in it.
        lookups = {op.site.module for op in self.graph if op.op_type is OpType.EMBEDDING} - self.large
        narrowed = kept & ((kept - wanted) | lookups | self._meeting_narrow_operands(kept))
        widened = {name for name in self.widened if outermost(name, kept) is None}
        return keeping_wide(self.format.name, self.structure.modules, kept, narrowed, widened)

    def _meeting_narrow_operands(self, kept: set[str]) -> set[str]:
        """The kept modules whose result would reach an op that refuses mixed types."""
        origins: dict[OpRecord, set[str]] = {}
        found = set()
        for op in self.graph:
            if (root := outermost(op.site.module, kept)) is not None:
                origins[op] = {root}
                continue
            reaching = (origins[source] for source in op.inputs if not self._crosses_a_cast(source, op))
            origins[op] = set().union(*reaching)
            if op.site.op in _ONE_TYPE_OPS:
                found |= origins[op]
                origins[op] = set()
        return found


def _harm(op: OpRecord, differentiable: bool) -> float:
    """Without gradients, as for the model's inputs, an op's own relative error stands in."""
    if op.sensitive or (differentiable and (op.counterpart or op.inputs)):
        return op.own.harm if op.sensitive else 0.0
    return op.own.noise / op.own.signal if op.own.signal else 0.0
