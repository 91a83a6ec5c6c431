"""Searches for the least that must stay in fp32. Each round traces the fix so far, and adds to it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.fix_kinds import Fp32BlockList, keeping_wide
from numstab_core.analyses.plan.pruning import everything, prune
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.structure import Structure
from numstab_core.engine import op_names
from numstab_core.engine.module_names import inside, lineage, outermost
from numstab_core.engine.op_records import OpRecord
from numstab_core.engine.op_trace import TracedRun
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import FP32
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import OpType
from numstab_core.rules.task_measures import NEW_TIES, share_of_limits

AIM = 0.4  # of the budget, since other batches will differ
_AIM_OF_A_ROUND = 0.3  # lower, since estimates are rough and each round is a run
_FAR_OVER = 30.0  # times the budget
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


@dataclass(frozen=True)
class Searching:
    """What a search may ask."""

    structure: Structure
    budget: ErrorBudget
    trace: Callable[[Precision], TracedRun]
    culprits: Callable[[TracedRun], list[OpRecord]]  # as a trace would name them, which takes several runs
    shortfall: Callable[[TracedRun], tuple[bool, float]]  # whether it fails, and the share of the budget that it uses


class Kept(NamedTuple):
    trial: TracedRun | None
    ending: str = ""  # if keeping everything in fp32 was tried and led to no fix, a clause that says why


def best_keeping(asked: Searching, plain: TracedRun, rounds: int, prunings: int, last_resort: int) -> Kept:
    """The smallest fix that was found to work, or else the nearest. The numbers are of runs, for each stage."""
    search = _Search(asked.structure, plain)
    tried = [(fix, trial) for fix, trial in islice(search.rounds(asked, plain), rounds) if trial.outcome.scored]
    best = min(tried, key=lambda pair: asked.shortfall(pair[1]), default=None)
    if last_resort and asked.shortfall(plain)[0] and (best is None or asked.shortfall(best[1])[0]):
        trial = asked.trace(search.precision(widest := everything(asked.structure)))
        if asked.shortfall(trial)[0]:
            return Kept(best[1] if best else None, "the model misses the budget even with all its modules in fp32")
        best, prunings = (widest, trial), last_resort
    if best is None or asked.shortfall(best[1])[0]:
        return Kept(best[1] if best else None)
    found, aim, runs = best[1], max(AIM, asked.shortfall(best[1])[1]), iter(range(prunings))

    def works(fix: Fp32BlockList) -> bool | None:
        nonlocal found
        if not fix.modules:
            return False
        if next(runs, None) is None:
            return None
        fails, used = asked.shortfall(trial := asked.trace(search.precision(fix)))
        found = found if fails or used > (aim if search.uses_the_format(found) else 1) else trial
        return found is trial

    is_finished = prune(asked.structure, best[0], works)
    if search.uses_the_format(found):
        return Kept(found)
    back = f"back to {search.format.name}"
    ending = (
        f"but nothing that the search then took {back} stayed within the budget"
        if is_finished
        else f"but the search ran out of runs before it had tried taking each one {back}, so a fix may still exist"
    )
    nearest = min((trial for _, trial in tried), key=asked.shortfall, default=None)
    return Kept(nearest, f"the model passes with all its modules in fp32, {ending}")


class _Search:
    def __init__(self, structure: Structure, plain: TracedRun) -> None:
        self.structure, self.format = structure, plain.precision.narrow
        self.limit = self.format.largest / 2**HEADROOM_BITS
        self.kept: set[str] = set()
        self.widened: set[str] = set()
        self.large: set[str] = set()  # modules that give values near the limit
        self.graph = plain.ops

    @property
    def fix(self) -> Fp32BlockList:
        """The model itself cannot be kept whole, but its own ops can."""
        return Fp32BlockList(frozenset(self.kept - {""}), frozenset(self.widened), frozenset(self.kept & {""}))

    def rounds(self, asked: Searching, trial: TracedRun) -> Iterator[tuple[Fp32BlockList, TracedRun]]:
        """Ever larger fixes, until one is good enough or nothing is left in the format."""
        culprits: Callable[[TracedRun], list[OpRecord]] | None = asked.culprits
        while True:
            moves = self.for_range(trial) or self.for_failure(trial) or self.for_ties(trial)
            if not moves and culprits and _FAR_OVER < asked.budget.used(trial.outcome) < math.inf:
                # Gradients misjudge so large an error, and miss one that passes through an index.
                moves, culprits = [self._move_for(op, whole=True) for op in culprits(trial)], None
            if not self.make(moves or self.for_precision(trial, asked.budget)):
                return
            trial = asked.trace(self.precision(self.fix))
            if trial.outcome.scored and not self.uses_the_format(trial):
                return
            yield self.fix, trial

    def uses_the_format(self, trial: TracedRun) -> bool:
        """A model with no float input and no matrix has nothing else to keep in it."""
        is_bare = not self.structure.matrices("") and trial.precision.modules[""].inputs != FP32.name
        return is_bare or any(map(self.is_low, trial.ops))

    def is_low(self, op: OpRecord) -> bool:
        return op.format == self.format

    def _narrows(self, name: str) -> bool:
        """Whether it casts its inputs to the format."""
        return name in self.structure.owners and name not in self.widened and outermost(name, self.kept - {""}) is None

    def _crosses_a_cast(self, source: OpRecord, op: OpRecord) -> bool:
        return any(map(self._narrows, _entered(source, op)))

    def _move_for(self, op: OpRecord, whole: bool = False) -> Move:
        """The least that takes this op into fp32, or with `whole`, its module."""
        name = op.site.module
        if (root := outermost(name, self.kept - {""})) is not None:  # then this is the cast of its result
            return Move(self.structure.caller(root), True)
        if whole or (name and self.structure.is_leaf(name)):
            return Move(name, True)
        from_outside = not op.inputs or any(not inside(s.site.module, name) for s in op.inputs)
        from_outside |= op.site.op in op_names.SUMS | op_names.CASTS
        return Move(name, name in self.widened or op.site.op in _ONE_TYPE_OPS or not from_outside)

    def for_range(self, trial: TracedRun) -> list[Move]:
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

    def for_failure(self, trial: TracedRun) -> list[Move]:
        if trial.raised:
            root = outermost(trial.raised.site.module, self.kept - {""})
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

    def for_ties(self, trial: TracedRun) -> list[Move]:
        """Scores become equal where they are last rounded, however little of the error that makes."""
        ties = {name: metric for name, metric in trial.outcome.metrics.items() if name == NEW_TIES}
        if share_of_limits(ties, Thresholds()) <= AIM or not trial.ops or not self.is_low(trial.ops[-1]):
            return []
        last = next((op for op in reversed(trial.ops) if op.own.changed), trial.ops[-1])
        return [self._move_for(last)]

    def for_precision(self, trial: TracedRun, budget: ErrorBudget) -> list[Move]:
        """The most harm removed for each byte, until the estimate meets the aim; then whatever was not needed goes."""
        if (used := budget.used(trial.outcome)) <= AIM or used == math.inf:
            return []
        harms = {op: harm for op in trial.ops if (harm := _harm(op, trial.differentiable))}
        by_move: defaultdict[Move, set[OpRecord]] = defaultdict(set)
        for op in harms:
            by_move[self._move_for(op)].add(op)
        for move, ops in by_move.items():
            ops.update(op for op in harms if move.keep and move.module and inside(op.site.module, move.module))
        held: set[Tensor] = set().union(*map(self.structure.tensors, self.kept - {""}))
        costs = {
            m: _FIXED_COST + bool(m.keep and m.module) * sum(map(Tensor.numel, self.structure.tensors(m.module) - held))
            for m in by_move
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
        """Whether that changed anything."""
        before = set(self.kept), set(self.widened)
        self.kept |= {move.module for move in moves if move.keep}
        self.widened |= {move.module for move in moves if not move.keep}
        return before != (self.kept, self.widened)

    def precision(self, fix: Fp32BlockList) -> Precision:
        kept = set(fix.kept)
        while tied := {other for name in kept for other in self.structure.tied_to(name)} - kept - {""}:
            kept |= tied
        kept = {name for name in kept if outermost(name, kept) == name}
        own_ops = {name for name in fix.own_ops if outermost(name, kept) is None}
        widened = {name for name in fix.inputs - own_ops if outermost(name, kept) is None}
        # An embedding's type is often taken for the model's, and masks are then built in it.
        lookups = {op.site.module for op in self.graph if op.op_type is OpType.EMBEDDING} - self.large
        narrowed = kept & ((kept - fix.kept) | lookups) | self._meeting_narrow_operands(kept, own_ops, widened)
        narrowed = {name for name in narrowed if name and self.structure.caller(name) not in own_ops}
        return keeping_wide(self.format.name, self.structure.modules, kept, narrowed, widened, own_ops)

    def _meeting_narrow_operands(self, kept: set[str], own_ops: set[str], widened: set[str]) -> set[str]:
        """The modules in fp32 whose result would reach an op that refuses mixed types."""
        origins: dict[OpRecord, set[str]] = {}
        found, narrowing = set(), self.structure.owners - own_ops - widened
        for op in self.graph:
            name = op.site.module
            if (root := name if name in own_ops else outermost(name, kept)) is not None:
                origins[op] = {root}
                continue
            uncast = (source for source in op.inputs if narrowing.isdisjoint(_entered(source, op)))
            origins[op] = set().union(*(origins[source] for source in uncast))
            if op.site.op in _ONE_TYPE_OPS:
                found |= origins[op]
                origins[op] = set()
        return found


def _entered(source: OpRecord, op: OpRecord) -> Iterator[str]:
    """The modules that a value goes into, on its way from one op to another."""
    return (name for name in lineage(op.site.module) if not inside(source.site.module, name))


def _harm(op: OpRecord, differentiable: bool) -> float:
    """Without gradients, as for the model's inputs, an op's own relative error stands in."""
    if op.sensitive or (differentiable and (op.counterpart or op.inputs)):
        return op.own.harm if op.sensitive else 0.0
    return op.own.noise / op.own.signal if op.own.signal else 0.0
