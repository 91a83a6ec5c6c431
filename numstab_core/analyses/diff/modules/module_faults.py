"""Finds each module of the candidate that does something else than its partner, on one batch. See docs/comparing.md."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.modules.hooked_model import HookedModel
from numstab_core.analyses.diff.modules.quantised_weights import explained_by_quantisation
from numstab_core.analyses.diff.modules.weight_comparison import remove_weight_rounding, weights_or_code
from numstab_core.backends.torch.pairing.activation_cache import ActivationCache, CallKey
from numstab_core.backends.torch.pairing.activation_patching import (
    SURELY_SAME_DB,
    ActivationPatcher,
    ModulePair,
    Partners,
    TensorComparison,
)
from numstab_core.backends.torch.pairing.execution_modes import run_plainly
from numstab_core.backends.torch.pairing.first_op import ForceWide, RecordedOp, first_without_a_twin
from numstab_core.backends.torch.pairing.steps import Step, steps_of
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.base.phrases import listed
from numstab_core.engine.module_names import lineage
from numstab_core.models.tasks.outputs.picking import real_tensors_in, token_mask
from numstab_core.numerics.scaled.targets import Target
from numstab_core.results.wording import module_text
from numstab_core.rules.ports import FLOOR_DB, NOISIEST_FLOOR_DB, OTHER_FUNCTION_MARGIN_DB
from numstab_core.tensors.comparing.matching import check_renames, mapped_names
from numstab_core.tensors.naming import without_wrappers

_NO_ROUNDING_DB = 60.0  # a larger error is never rounding: fp32 would have to lose all but three digits
# Two ops count as the same if they agree far better than their faulty module does, and nearly as well as fp32 allows.
_SAME_OP_MARGIN_DB = 30.0
_SAME_OP_LEAST_DB = 90.0
_MOST_WRAPPERS = 8  # top modules of each model that are tried as the wrapped model
_MOST_FOLLOWED = 4  # kinds of module whose ops are looked into


def partners_by_name(reference: nn.Module, candidate: nn.Module, renames: Mapping[str, str]) -> dict[str, str]:
    """The reference's name for each of the candidate's modules that has a namesake of about its size.

    Either model may wrap the other, so the names are also tried without those of the largest top modules.
    """
    reference_names, candidate_names = _names_without_wrappers(reference), _names_without_wrappers(candidate)
    check_renames(renames, [*reference_names, *candidate_names])
    wrappers = [*_largest_children(reference), *_largest_children(candidate)]
    ways_to_rename = [renames, *({**renames, f"{wrapper}.": ""} for wrapper in wrappers)]
    matches = max((mapped_names(candidate_names, reference_names, way) for way in ways_to_rename), key=len)
    partners = {}
    for candidate_match, reference_match in matches.items():
        if candidate_match and reference_match:
            candidate_name, reference_name = candidate_names[candidate_match], reference_names[reference_match]
            smaller, larger = sorted((_size(candidate, candidate_name), _size(reference, reference_name)))
            if 2 * smaller >= larger:
                partners[candidate_name] = reference_name
    return partners | {"": ""}


def _names_without_wrappers(model: nn.Module) -> dict[str, str]:
    """Each module's real name, under that name without what DDP, torch.compile and the like add to it."""
    outermost_last = reversed([name for name, _ in model.named_modules()])
    return {without_wrappers(f"{name}.").removesuffix("."): name for name in outermost_last}


def _largest_children(model: nn.Module) -> list[str]:
    sizes = {name: len(list(child.modules())) for name, child in model.named_children()}
    return sorted(sizes, key=lambda name: -sizes[name])[:_MOST_WRAPPERS]


def _size(model: nn.Module, name: str) -> int:
    return sum(weight.numel() for weight in model.get_submodule(name).parameters())


@dataclass(eq=False)
class ModuleFault:
    """A module of the candidate that computes something else than its partner, even in fp32."""

    pairing: ModulePair
    check: TensorComparison  # the first of its tensors that is wrong
    floor_db: float  # the SQNR that fp32's own rounding leaves that tensor
    explanation: list[str] = field(default_factory=list)  # sentences for its finding
    op: str = ""  # the first op that differs, if that was looked for


class ModuleIsolation:
    """Compares two models module by module, each module by itself. `compare_modules` makes one for a diff.

    Both sides run in fp32, with their weights' rounding taken out. Each of the candidate's modules is fed the
    reference's input by activation patching, so that a fault shows only where it arises.
    """

    def __init__(
        self,
        reference: HookedModel,
        candidate: HookedModel,
        renames: Mapping[str, str],
        formats: Mapping[str, Target],
    ) -> None:
        """Run both sides and pair their modules. `formats` are those of the candidate's quantised weights."""
        self._mask = token_mask(reference.batch)
        self.reference = reference.widened()
        self.candidate = candidate.widened()
        namesakes = partners_by_name(self.reference.module, self.candidate.module, renames)
        self.accounted = explained_by_quantisation(self.reference.module, self.candidate.module, namesakes, formats)
        self._weights_db = remove_weight_rounding(
            self.reference.module, self.candidate.module, namesakes, self.accounted.weights
        )
        self.activations = ActivationCache(lambda output: [value for _, value in real_tensors_in(output)])
        self.reference.run(self.activations)

        widening = ForceWide(torch.float32)
        partners, patcher = self._paired(namesakes, widening)
        self.pairings = patcher.pairings
        skippable = {key for key, pairing in self.pairings.items() if pairing.stands_in}
        self.partners = replace(partners, found=patcher.found, searches=False, skippable=skippable)
        self.candidate_calls = dict(patcher.calls)
        self.has_narrowed = widening.has_narrowed  # whether the candidate's own code goes to 16 bits
        self.autocast = widening.autocast
        self.right_as_a_whole: dict[CallKey, ModulePair] = {}  # modules whose parts differ, and yet give the same

    def _paired(self, namesakes: Mapping[str, str], widening: ForceWide) -> tuple[Partners, ActivationPatcher]:
        """Run the candidate until its calls are paired, and return the partners with their run."""
        by_name = Partners(namesakes, searches=True)
        patcher = self.run_patched(self.candidate, by_name, widening)
        uneven = self._called_unevenly(patcher, namesakes)
        if not uneven:
            return by_name, patcher

        def run_with(steps: Mapping[CallKey, Step]) -> tuple[Partners, ActivationPatcher]:
            unpaired = uneven - {name for name, _ in steps}
            known = {name: partner for name, partner in namesakes.items() if name not in unpaired}
            partners = Partners(known, searches=True, steps=steps)
            return partners, self.run_patched(self.candidate, partners, ForceWide(torch.float32))

        partners, patcher = run_with(self._steps(patcher, {name: namesakes[name] for name in uneven}))
        if partners.steps and _differs_grossly(patcher):
            # Shapes do not show in which order the steps were taken. If their parent is right, it was another one.
            parents, parents_patcher = run_with({})
            if not _differs_grossly(parents_patcher):
                return parents, parents_patcher
        return partners, patcher

    def _steps(self, patcher: ActivationPatcher, namesakes: Mapping[str, str]) -> dict[CallKey, Step]:
        """The step that each call covers, in those modules whose calls add up to their partner's only call."""
        recorded = self.activations.recorded
        steps = {}
        for name, partner in namesakes.items():
            if (partner, 2) not in recorded and recorded[partner, 1].results:
                whole = recorded[partner, 1].results[0].shape
                for number, step in enumerate(steps_of(whole, patcher.shapes[name]), 1):
                    steps[name, number] = step
        return steps

    def _called_unevenly(self, patcher: ActivationPatcher, namesakes: Mapping[str, str]) -> set[str]:
        """The candidate's modules that both sides call, but not equally often.

        The second call of such a module need not be the other side's second, so its name cannot pair it.
        """
        if self.candidate.mode is not run_plainly:
            return set()
        reference_calls = Counter(name for name, _ in self.activations.recorded)
        return {
            name
            for name, partner in namesakes.items()
            if patcher.calls[name] and reference_calls[partner] and patcher.calls[name] != reference_calls[partner]
        }

    def run_patched(
        self,
        side: HookedModel,
        partners: Partners,
        widening: ForceWide | None = None,
        until: Collection[CallKey] = (),
        gradient_of: Callable[[CallKey], Tensor | None] | None = None,
    ) -> ActivationPatcher:
        """Run a model with the reference's activations patched in. The result has the comparison of each pair."""
        patcher = ActivationPatcher(self.activations, partners, self._mask, until)
        if widening:
            patcher.maker_of = widening.makers.get
        if gradient_of:
            patcher.gradient_of = gradient_of
        side.run(patcher, widening)
        return patcher

    @cached_property
    def with_itself(self) -> Partners:
        """Pairs the reference with itself, in just those modules that have a partner in the candidate."""
        return Partners({name: name for name, _ in self.pairings}, skippable=self.partners.skippable)

    def faults(self) -> list[ModuleFault]:
        """The modules that differ by more than fp32's rounding explains, each with an explanation."""
        suspects = [pairing for pairing in self.pairings.values() if pairing.worst.sqnr_db < SURELY_SAME_DB]
        floors = self._floors([pairing for pairing in suspects if pairing.worst.sqnr_db > _NO_ROUNDING_DB])
        faults = []
        for pairing in suspects:
            for place, check in pairing.checks.items():
                floor_db = floors.get(place, FLOOR_DB)
                if check.sqnr_db < floor_db - OTHER_FUNCTION_MARGIN_DB:
                    faults.append(ModuleFault(pairing, check, floor_db))
                    break
        faults = self._without_what_cancels(self._without_rounding_of_steps(faults))
        self._explain(faults)
        return faults

    def _floors(self, doubtful: list[ModulePair]) -> dict[Any, float]:
        """The SQNR of the reference's tensors against fp64, up to these modules. Empty if it cannot run in fp64."""
        if not doubtful:
            return {}
        until = [pairing.ours.key for pairing in doubtful]
        try:
            pairings = self.run_patched(self.reference.widened(torch.float64), self.with_itself, until=until).pairings
        except (RuntimeError, TypeError):  # what torch raises for an op that has no fp64, or mixes types
            return {}
        checks = (check for pairing in pairings.values() for check in pairing.checks.values())
        return {check.place: min(check.sqnr_db, FLOOR_DB) for check in checks if check.sqnr_db > _NO_ROUNDING_DB}

    def _without_rounding_of_steps(self, faults: list[ModuleFault]) -> list[ModuleFault]:
        """Drop the slight faults of modules that run step by step, if they are gone in fp64.

        A kernel for one token can add up a long sum less exactly than the reference's kernel for many does.
        """
        slight = [fault for fault in faults if fault.pairing.calls > 1 and fault.check.sqnr_db > NOISIEST_FLOOR_DB]
        if not slight:
            return faults
        try:
            in_fp64 = self.run_patched(self.candidate.widened(torch.float64), self.partners, ForceWide(torch.float64))
        except (RuntimeError, TypeError):  # as in `_floors`
            return faults

        def is_gone(fault: ModuleFault) -> bool:
            pairing = in_fp64.pairings.get(fault.pairing.ours.key)
            return pairing is not None and pairing.worst.sqnr_db >= fault.floor_db - OTHER_FUNCTION_MARGIN_DB

        return [fault for fault in faults if not (fault in slight and is_gone(fault))]

    def _without_what_cancels(self, faults: list[ModuleFault]) -> list[ModuleFault]:
        """Drop the faults that cancel each other within a block, and then those that do within the whole model.

        A port may permute one layer's outputs and the next one's inputs. Then the block round them is right.
        """
        block_ids = {id(block) for block in repeated_blocks(self.reference.module)}
        blocks = {name for name, module in self.reference.module.named_modules() if id(module) in block_ids}
        paired_blocks = blocks & {name for name, _ in self.pairings}

        def block_of(fault: ModuleFault) -> str:
            """Empty for a fault that is in no block."""
            return next((name for name in lineage(fault.pairing.ours.key[0]) if name in paired_blocks), "")

        counts = Counter(map(block_of, _gross(faults)))
        blocks_with_several = {block for block, count in counts.items() if block and count > 1}
        if blocks_with_several:
            right_blocks = self._right_without_patching(blocks_with_several)
            faults = [fault for fault in faults if block_of(fault) not in right_blocks or self._is_subtle(fault)]

        remaining = _gross(faults)
        some_are_in_no_block = not all(map(block_of, remaining))
        if len(remaining) > 1 and some_are_in_no_block and self._right_without_patching({""}):
            faults = [fault for fault in faults if self._is_subtle(fault)]
        return faults

    def _is_subtle(self, fault: ModuleFault) -> bool:
        """Whether a fault is too small for a right block to clear it, and no rounding of weights can explain it."""
        return fault.check.sqnr_db >= _NO_ROUNDING_DB and self._weights_db == math.inf

    def outside(self, scopes: Collection[str], partners: Partners) -> Partners:
        """The partners without those that lie inside the modules `scopes`. Those modules themselves stay."""

        def is_outside(name: str) -> bool:
            return not any(outer in scopes for outer in list(lineage(name))[1:])

        modules = {name: partner for name, partner in partners.known.items() if is_outside(partner)}
        calls = {call: partner for call, partner in partners.found.items() if is_outside(partner[0])}
        return replace(partners, known=modules, found=calls)

    def _right_without_patching(self, scopes: Collection[str]) -> set[str]:
        """Those of the modules `scopes` that give the reference's result when nothing inside them is patched."""
        calls = [key for key in self.pairings if key[0] in scopes]
        partners = self.outside(scopes, self.partners)
        pairings = self.run_patched(self.candidate, partners, ForceWide(torch.float32), until=calls).pairings
        least_db = min(SURELY_SAME_DB, self._weights_db) - OTHER_FUNCTION_MARGIN_DB  # rounding builds up inside it
        wrong = {key[0] for key in calls if key not in pairings or pairings[key].worst.sqnr_db < least_db}
        right = set(scopes) - wrong
        self.right_as_a_whole |= {key: pairings[key] for key in calls if key[0] in right}
        return right

    def _explain(self, faults: list[ModuleFault]) -> None:
        """Give each fault its explanation. For a few whose weights are right, that names the op that differs."""
        models = self.reference.module, self.candidate.module
        partner_names = {key[0]: pairing.theirs[0] for key, pairing in self.pairings.items()}
        first_of_each_class: dict[tuple[str, str], ModuleFault] = {}
        for fault in faults:
            pairing = fault.pairing
            names = pairing.ours.key[0], pairing.theirs[0]
            is_in_weights, cause = weights_or_code(models, names, partner_names)
            fault.explanation = [*_symptoms(fault), cause]
            is_one_call = pairing.calls == 1  # the ops of a step have no twins among those of the whole
            if not is_in_weights and is_one_call and len(first_of_each_class) < _MOST_FOLLOWED:
                first_of_each_class.setdefault((pairing.ours.module_class, pairing.module_class), fault)
        if first_of_each_class:
            self._name_ops(first_of_each_class.values())

    def _name_ops(self, faults: Iterable[ModuleFault]) -> None:
        """Run both sides again, recording the ops in these modules, and add the first that differs to each fault."""
        by_call = {fault.pairing.ours.key: fault for fault in faults}
        reference_recorder = ForceWide(torch.float32, followed=[name for name, _ in by_call])
        candidate_recorder = ForceWide(torch.float32, followed=[fault.pairing.theirs[0] for fault in by_call.values()])
        reference_run = self.run_patched(self.reference, self.with_itself, reference_recorder, until=by_call)
        candidate_run = self.run_patched(self.candidate, self.partners, candidate_recorder, until=by_call)
        for fault in by_call.values():
            reference_last = _op_that_made(fault, reference_run)
            candidate_last = _op_that_made(fault, candidate_run)
            same_db = max(fault.check.sqnr_db + _SAME_OP_MARGIN_DB, _SAME_OP_LEAST_DB)
            same_db = min(fault.floor_db - OTHER_FUNCTION_MARGIN_DB, same_db)
            reference_op = first_without_a_twin(reference_last, candidate_recorder.ops, same_db)
            candidate_op = first_without_a_twin(candidate_last, reference_recorder.ops, same_db)
            differing_op = candidate_op or reference_op
            if differing_op:
                fault.op = differing_op.site.op
                fault.explanation.append(_ops_text(reference_op, candidate_op, reference_last, candidate_last))


def _differs_grossly(run: ActivationPatcher) -> bool:
    """Whether any pair of modules differs by more than any rounding can explain."""
    return any(pairing.worst.sqnr_db < _NO_ROUNDING_DB for pairing in run.pairings.values())


def _gross(faults: list[ModuleFault]) -> list[ModuleFault]:
    """The faults that are too large for any rounding to explain."""
    return [fault for fault in faults if fault.check.sqnr_db < _NO_ROUNDING_DB]


def _symptoms(fault: ModuleFault) -> list[str]:
    """Sentences on which of the module's tensors is wrong, and how."""
    call, result_index = fault.check.place
    is_result = result_index is not None
    subject = "Its result" if is_result else f"What it passes to {module_text(call[0])}"
    sentences = []
    if fault.check.how or not is_result:
        sentences.append(f"{subject} is wrong. {fault.check.how}".strip())
    if fault.pairing.other_masks:
        sentences.append(f"Its argument {fault.pairing.other_masks[0]} already differs.")
    return sentences


def _op_that_made(fault: ModuleFault, run: ActivationPatcher) -> RecordedOp | None:
    """The op that made the fault's wrong tensor in this run, if the run got that far."""
    pairing = run.pairings.get(fault.pairing.ours.key)
    check = pairing.checks.get(fault.check.place) if pairing else None
    op: RecordedOp | None = check.maker if check else None
    return op


def _op_text(op: RecordedOp, other: RecordedOp | None = None) -> str:
    """Describe an op with its constants, and with the settings that the same op on the other side does not have."""
    details = [f"{constant:.6g}" for constant in op.constants if constant and math.isfinite(constant)]
    if other and other.site.op == op.site.op:
        details += [setting for setting in op.settings if setting not in other.settings]
    text = f"{op.site.op} with {listed(details)}" if details else op.site.op
    return f"{text} ({op.site.line or 'inside torch'})"


def _counterpart(op: RecordedOp, other: RecordedOp) -> RecordedOp:
    """The op, or one of its inputs, that is the same function as `other` and has constants. Failing that, `op`.

    An op that adds a tiny epsilon passes for the twin of its own input, so the search ends one op too late.
    """
    return next((near for near in (op, *op.inputs) if near.site.op == other.site.op and near.constants), op)


def _ops_text(
    reference_op: RecordedOp | None,
    candidate_op: RecordedOp | None,
    reference_last: RecordedOp | None,
    candidate_last: RecordedOp | None,
) -> str:
    """Say how the two sides' first unmatched ops differ. A side that has none is placed by its last op."""
    if reference_op and candidate_op:
        if reference_op.site.op != candidate_op.site.op:
            reference_op = _counterpart(reference_op, candidate_op)
            candidate_op = _counterpart(candidate_op, reference_op)
        candidate_text = _op_text(candidate_op, reference_op)
        reference_text = _op_text(reference_op, candidate_op)
        if candidate_text == reference_text:
            return f"The first op that differs is {candidate_text}, which gets other values than in the reference."
        return f"The first op that differs is {candidate_text}, where the reference has {reference_text}."
    if candidate_op:
        after = f" after the reference's {_op_text(reference_last)}" if reference_last else ""
        return f"It adds {_op_text(candidate_op)}{after}."
    assert reference_op
    after = f", after {_op_text(candidate_last)}" if candidate_last else ""
    return f"It lacks the reference's {_op_text(reference_op)}{after}."
