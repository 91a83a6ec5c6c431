"""Searches for the least that must stay in fp32. Each round traces the fix so far, and adds to it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.fix_kinds import Fp32BlockList, keep_in_fp32_fix
from numstab_core.analyses.plan.pruning import all_in_fp32, prune
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.structure import ModuleTree
from numstab_core.engine.module_names import inside, lineage, outermost
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import FP32
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import OpType
from numstab_core.rules.task_measures import NEW_TIES, share_of_limits

AIM = 0.4  # of the budget, since other batches will differ
_AIM_OF_A_ROUND = 0.3  # lower, since estimates are rough and each round is a run
_FAR_OVER = 30.0  # times the budget: from here on, culprits are found by experiments, not by gradients
# These ops raise if their operands have different types, where others would promote the narrower.
_ONE_TYPE_OPS = op_names.MATMUL_LIKE | op_names.names("layer_norm batch_norm group_norm prelu lerp setitem index_put")
_FIXED_COST = 1024  # elements that any change counts as, so that the code stays short


@dataclass(frozen=True)
class Move:
    """One step of the search: a module is kept in fp32, or is given its input in fp32."""

    module: str
    keep: bool  # else only its input is widened

    @property
    def keeps_weights(self) -> bool:
        """Whether it takes a module's parts and weights to fp32. Of the model itself, only its own ops can be."""
        return self.keep and self.module != ""


@dataclass(frozen=True)
class SearchContext:
    """What the search needs from `plan`: the model's modules, the budget, and ways to try a Precision."""

    structure: ModuleTree
    budget: ErrorBudget
    trace: Callable[[Precision], TracedRun]
    culprits: Callable[[TracedRun], list[OpRecord]]  # as a trace would name them, which takes several runs
    shortfall: Callable[[TracedRun], tuple[bool, float]]  # whether it fails, and the share of the budget that it uses


class Fp32SearchResult(NamedTuple):
    """The result of the search: the run of the best fix that it found, if any."""

    trial: TracedRun | None
    ending: str = ""  # if keeping everything in fp32 was tried and led to no fix, a clause that says why


class _TriedFix(NamedTuple):
    fix: Fp32BlockList
    trial: TracedRun


def search_fp32_modules(
    context: SearchContext, plain: TracedRun, rounds: int, prunings: int, last_resort: int
) -> Fp32SearchResult:
    """Finds the smallest set of modules in fp32 that makes the model pass, or else the one that comes nearest.

    `plain` is the run of the plain cast. The fix grows for up to `rounds` runs, and is then pruned for up to
    `prunings`. If no round passes, pruning starts from all modules in fp32, and may take `last_resort` runs.
    """

    def fails(trial: TracedRun) -> bool:
        return context.shortfall(trial)[0]

    search = _Search(context.structure, plain)
    attempts = [attempt for attempt in islice(search.rounds(context, plain), rounds) if attempt.trial.outcome.scored]
    nearest = min(attempts, key=lambda attempt: context.shortfall(attempt.trial), default=None)
    nearest_trial = nearest.trial if nearest else None
    if nearest and not fails(nearest.trial):
        start = nearest
        pruning_runs = prunings
    elif last_resort and fails(plain):
        widest = all_in_fp32(context.structure)
        start = _TriedFix(widest, context.trace(search.precision(widest)))
        pruning_runs = last_resort
        if fails(start.trial):
            return Fp32SearchResult(nearest_trial, "the model misses the budget even with all its modules in fp32")
    else:
        return Fp32SearchResult(nearest_trial)

    smallest, is_finished = _pruned(context, search, start, pruning_runs)
    if search.uses_the_format(smallest):
        return Fp32SearchResult(smallest)
    back = f"back to {search.format.name}"
    if is_finished:
        ending = f"but nothing that the search then took {back} stayed within the budget"
    else:
        ending = f"but the search ran out of runs before it had tried taking each one {back}, so a fix may still exist"
    return Fp32SearchResult(nearest_trial, f"the model passes with all its modules in fp32, {ending}")


def _pruned(context: SearchContext, search: "_Search", start: _TriedFix, most_runs: int) -> tuple[TracedRun, bool]:
    """Prunes a fix that works. Returns the run of the smallest one, and whether the runs sufficed to try all."""
    smallest = start.trial
    _, used_at_start = context.shortfall(start.trial)
    aim = max(AIM, used_at_start)
    runs_left = most_runs

    def works(fix: Fp32BlockList) -> bool | None:
        nonlocal smallest, runs_left
        if not fix.modules:
            return False
        if runs_left <= 0:
            return None
        runs_left -= 1
        trial = context.trace(search.precision(fix))
        fails, used = context.shortfall(trial)
        # While all is in fp32 there is no fix yet, so the first step may take the whole budget.
        allowed = aim if search.uses_the_format(smallest) else 1
        if fails or used > allowed:
            return False
        smallest = trial
        return True

    is_finished = prune(context.structure, start.fix, works)
    return smallest, is_finished


class _Search:
    """A fix as it grows. Each `for_` method reads a run, and proposes the moves that would mend one kind of fault."""

    def __init__(self, structure: ModuleTree, plain: TracedRun) -> None:
        self.structure = structure
        self.plain_cast = plain.precision
        self.format = plain.precision.narrow
        self.limit = self.format.largest / 2**HEADROOM_BITS
        self.kept: set[str] = set()  # modules in fp32. For the model itself, that means its own ops.
        self.widened: set[str] = set()  # modules whose input is in fp32
        self.large: set[str] = set()  # modules that give values near the limit
        self.graph = plain.ops  # of the latest run, or of a longer one if that raised

    @property
    def _kept_whole(self) -> set[str]:
        """The kept modules but for the model itself, which cannot be kept whole."""
        return self.kept - {""}

    @property
    def fix(self) -> Fp32BlockList:
        return Fp32BlockList(
            kept=frozenset(self._kept_whole), inputs=frozenset(self.widened), own_ops=frozenset(self.kept & {""})
        )

    def rounds(self, context: SearchContext, trial: TracedRun) -> Iterator[_TriedFix]:
        """Tries ever larger fixes, until one is good enough or nothing is left in the format."""
        has_asked_for_culprits = False
        while True:
            moves = self.for_range(trial) or self.for_failure(trial) or self.for_ties(trial)
            if not moves and not has_asked_for_culprits and _FAR_OVER < context.budget.used(trial.outcome) < math.inf:
                # Gradients misjudge so large an error, and miss one that passes through an index.
                moves = [self._move_for(op, whole=True) for op in context.culprits(trial)]
                has_asked_for_culprits = True
            if not self.make(moves or self.for_precision(trial, context.budget)):
                return
            trial = context.trace(self.precision(self.fix))
            if trial.outcome.scored and not self.uses_the_format(trial):
                return
            yield _TriedFix(self.fix, trial)

    def uses_the_format(self, trial: TracedRun) -> bool:
        """Whether anything is left in the format. A model with no float input and no matrix has nothing to leave."""
        is_bare = not self.structure.matrices("") and trial.precision.modules[""].inputs != FP32.name
        with_own_ops = (
            self.structure.modules[name] for name, formats in trial.precision.modules.items() if formats.own_ops
        )
        stores_matrices = any(
            weight.dim() > 1 for module in with_own_ops for weight in module.parameters(recurse=False)
        )
        return is_bare or stores_matrices or any(map(self.is_narrow, trial.ops))

    def is_narrow(self, op: OpRecord) -> bool:
        return op.format == self.format

    def _narrows(self, name: str) -> bool:
        """Whether the module casts its inputs to the format."""
        return name in self.structure.owners and name not in self.widened and outermost(name, self._kept_whole) is None

    def _crosses_a_cast(self, source: OpRecord, op: OpRecord) -> bool:
        """Whether a value is cast to the format on its way from one op to the other."""
        return any(map(self._narrows, _entered(source, op)))

    def _move_for(self, op: OpRecord, whole: bool = False) -> Move:
        """The least move that takes this op into fp32, or with `whole`, its module."""
        name = op.site.module
        kept_module = outermost(name, self._kept_whole)
        if kept_module is not None:  # then this op is the cast of that module's result
            return Move(self.structure.caller(kept_module), keep=True)
        if whole or (name and self.structure.is_leaf(name)):
            return Move(name, keep=True)
        takes_module_input = (
            not op.inputs
            or any(not inside(source.site.module, name) for source in op.inputs)
            or op.site.op in op_names.SUMS | op_names.CASTS
        )
        can_widen_input = takes_module_input and name not in self.widened and op.site.op not in _ONE_TYPE_OPS
        return Move(name, keep=not can_widen_input)

    def for_range(self, trial: TracedRun) -> list[Move]:
        """The moves that keep in fp32 each tensor that overflows, and each large value until it shrinks."""
        self.graph = max(self.graph, trial.ops, key=len) if trial.raised else trial.ops
        large = {op for op in trial.ops if trial.peak(op) > self.limit}
        self.large |= {op.site.module for op in large}
        moves = [Move(name.rpartition(".")[0], keep=True) for name in trial.infinite_tensors]
        promoted = set()  # the large results that will be in fp32 after those moves
        for op in filter(self.is_narrow, trial.ops):
            wide_sources = [source for source in op.inputs if source in promoted]
            cast_sources = [source for source in wide_sources if self._crosses_a_cast(source, op)]
            if cast_sources:
                casting = filter(self._narrows, _entered(cast_sources[0], op))
                moves += [Move(module, keep=self.structure.is_leaf(module)) for module in casting]
            elif op in large and not wide_sources:  # with a wide operand, torch promotes the op by itself
                moves.append(self._move_for(op))
            if op in large:
                promoted.add(op)
        return moves

    def for_failure(self, trial: TracedRun) -> list[Move]:
        """The move for a run that raised, or that gave NaN or infinity without an overflow."""
        if trial.raised:
            name = trial.raised.site.module
            kept_module = outermost(name, self._kept_whole)
            return [Move(name if kept_module is None else self.structure.caller(kept_module), keep=True)]
        first_broken = next((op for op in trial.ops if op.accumulated.mismatched), None)
        if trial.outcome.scored or first_broken is None:
            return []
        # No overflow, so a value was rounded to one, such as 0, that an op cannot take. Widen the nearest before it.
        pending = [first_broken]
        for op in pending:
            if self.is_narrow(op) and op.own.changed:
                return [self._move_for(op)]
            pending += [source for source in op.inputs if source not in pending]
        return [self._move_for(first_broken)]

    def for_ties(self, trial: TracedRun) -> list[Move]:
        """The move for scores that become equal. They do where they are last rounded, however small that error is."""
        ties = {name: metric for name, metric in trial.outcome.metrics.items() if name == NEW_TIES}
        if share_of_limits(ties, Thresholds()) <= AIM or not trial.ops or not self.is_narrow(trial.ops[-1]):
            return []
        last = next((op for op in reversed(trial.ops) if op.own.changed), trial.ops[-1])
        return [self._move_for(last)]

    def for_precision(self, trial: TracedRun, budget: ErrorBudget) -> list[Move]:
        """The cheapest moves that, by the ops' estimated harms, bring the error within the aim."""
        used = budget.used(trial.outcome)
        if used <= AIM or used == math.inf:
            return []
        all_harms = {op: _harm(op, trial.differentiable) for op in trial.ops}
        harms = {op: harm for op, harm in all_harms.items() if harm}
        mended: defaultdict[Move, set[OpRecord]] = defaultdict(set)
        for op in harms:
            mended[self._move_for(op)].add(op)
        for move, ops in mended.items():
            if move.keeps_weights:
                ops.update(op for op in harms if inside(op.site.module, move.module))

        already_wide: set[Tensor] = set().union(*map(self.structure.tensors, self._kept_whole))
        costs = dict.fromkeys(mended, _FIXED_COST)
        for move in mended:
            if move.keeps_weights:
                costs[move] += sum(map(Tensor.numel, self.structure.tensors(move.module) - already_wide))
        excess = sum(harms.values()) * (1 - _AIM_OF_A_ROUND / used)
        return _cheapest_moves(mended, harms, costs, excess)

    def make(self, moves: list[Move]) -> bool:
        """Adds the moves to the fix, and says whether that changed it."""
        before = set(self.kept), set(self.widened)
        self.kept |= {move.module for move in moves if move.keep}
        self.widened |= {move.module for move in moves if not move.keep}
        return before != (self.kept, self.widened)

    def precision(self, fix: Fp32BlockList) -> Precision:
        """The Precision that carries out a fix, with the tied modules and the casts back that it needs to run."""
        kept = self._with_tied_modules(fix.kept)
        kept = {name for name in kept if outermost(name, kept) == name}
        own_ops = {name for name in fix.own_ops if outermost(name, kept) is None}
        widened = {name for name in fix.inputs - own_ops if outermost(name, kept) is None}

        # These modules cast their results back to the format.
        only_tied = kept - fix.kept
        # An embedding's type is often taken for the model's, and masks are then built in it.
        embeddings = {op.site.module for op in self.graph if op.op_type is OpType.EMBEDDING} - self.large
        narrowed = only_tied | (kept & embeddings) | self._meeting_narrow_operands(kept, own_ops, widened)
        narrowed = {name for name in narrowed if name and self.structure.caller(name) not in own_ops}
        return keep_in_fp32_fix(self.plain_cast, self.structure.modules, kept, narrowed, widened, own_ops)

    def _with_tied_modules(self, modules: frozenset[str]) -> set[str]:
        """These modules, and all that share a tensor with them, directly or through others."""
        closure = set(modules)
        while True:
            tied = {other for name in closure for other in self.structure.tied_to(name)} - closure - {""}
            if not tied:
                return closure
            closure |= tied

    def _meeting_narrow_operands(self, kept: set[str], own_ops: set[str], widened: set[str]) -> set[str]:
        """The modules in fp32 whose result would reach an op that refuses mixed types."""
        casting_modules = self.structure.owners - own_ops - widened
        wide_because_of: dict[OpRecord, set[str]] = {}  # for each op, the modules whose fp32 reaches its result
        meeting = set()
        for op in self.graph:
            name = op.site.module
            wide_module = name if name in own_ops else outermost(name, kept)
            if wide_module is not None:
                wide_because_of[op] = {wide_module}
                continue
            uncast = (source for source in op.inputs if casting_modules.isdisjoint(_entered(source, op)))
            wide_because_of[op] = set().union(*(wide_because_of[source] for source in uncast))
            if op.site.op in _ONE_TYPE_OPS:
                meeting |= wide_because_of[op]
                wide_because_of[op] = set()
        return meeting


def _cheapest_moves(
    mended: Mapping[Move, set[OpRecord]], harms: Mapping[OpRecord, float], costs: Mapping[Move, int], excess: float
) -> list[Move]:
    """Chooses moves that remove `excess` harm. `mended` has the ops whose harm each move removes.

    It takes those that remove the most for their cost, and then drops whichever turned out not to be needed.
    """
    gains = {move: sum(harms[op] for op in ops) for move, ops in mended.items()}
    chosen = []
    times_mended = Counter[OpRecord]()
    for move in sorted(mended, key=lambda move: -gains[move] / costs[move]):
        if excess > 0:
            excess -= sum(harms[op] for op in mended[move] if not times_mended[op])
            chosen.append(move)
            times_mended.update(mended[move])
    for move in sorted(chosen, key=lambda move: (-costs[move], gains[move])):
        loss = sum(harms[op] for op in mended[move] if times_mended[op] == 1)
        if excess + loss <= 0:
            excess += loss
            chosen.remove(move)
            times_mended.subtract(mended[move])
    return chosen


def _entered(source: OpRecord, op: OpRecord) -> Iterator[str]:
    """The modules that a value goes into, on its way from one op to another."""
    return (name for name in lineage(op.site.module) if not inside(source.site.module, name))


def _harm(op: OpRecord, differentiable: bool) -> float:
    """An op's estimated harm. Without gradients, as for the model's inputs, its own relative error stands in."""
    if op.sensitive:
        return op.own.harm
    if differentiable and (op.counterpart or op.inputs):  # no gradient reaches it, so it does not reach the output
        return 0.0
    return op.own.noise / op.own.signal if op.own.signal else 0.0
