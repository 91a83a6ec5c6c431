"""Finds each module of the candidate that does something else than its partner, on one batch. See docs/comparing.md."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.analyses.diff.hooked_model import HookedModel
from numstab_core.analyses.diff.quantised_weights import explained_by_quantisation
from numstab_core.analyses.diff.weight_comparison import remove_weight_rounding, weights_or_code
from numstab_core.backends.torch.pairing.activation_cache import ActivationCache, CallKey
from numstab_core.backends.torch.pairing.activation_patching import (
    SURELY_SAME_DB,
    ActivationPatcher,
    ModulePair,
    Partners,
    TensorComparison,
)
from numstab_core.backends.torch.pairing.execution_modes import plainly
from numstab_core.backends.torch.pairing.first_op import ForceWide, Op, first_without_a_twin
from numstab_core.backends.torch.structure import repeated_blocks
from numstab_core.base.phrases import listed
from numstab_core.engine.module_names import lineage
from numstab_core.models.tasks.picking import numbers_in, token_mask
from numstab_core.numerics.scaled.targets import ScaledFormat
from numstab_core.results.wording import module_text
from numstab_core.rules.ports import FLOOR_DB, MATHEMATICS_DB
from numstab_core.tensors.comparing.matching import check_renames, mapped_names, without_wrappers

_NO_ROUNDING_DB = 60.0  # fp32 would have to lose all but three digits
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
class Fault:
    pairing: ModulePair
    check: TensorComparison  # the first of its tensors that is wrong
    floor_db: float
    about: list[str] = field(default_factory=list)
    op: str = ""


class Isolation:
    """Both sides in fp32, with their weights' rounding taken out, and each module on the reference's input."""

    def __init__(
        self,
        reference: HookedModel,
        candidate: HookedModel,
        renames: Mapping[str, str],
        formats: Mapping[str, ScaledFormat],
    ) -> None:
        """`formats` are those of the candidate's quantised weights."""
        self._mask = token_mask(reference.batch)
        self.reference = reference.widened()
        self.candidate = candidate.widened()
        known = partners_by_name(self.reference.module, self.candidate.module, renames)
        self.accounted = explained_by_quantisation(self.reference.module, self.candidate.module, known, formats)
        self._weights_db = remove_weight_rounding(
            self.reference.module, self.candidate.module, known, self.accounted.weights
        )
        self.tape = ActivationCache(lambda output: [value for _, value in numbers_in(output)])
        self.reference.run(self.tape)
        widening = ForceWide(torch.float32)
        forcer = self.forced(self.candidate, Partners(known, searches=True), widening)
        if uneven := self._called_unevenly(forcer, known):
            known = {theirs: ours for theirs, ours in known.items() if theirs not in uneven}
            forcer = self.forced(self.candidate, Partners(known, searches=True), ForceWide(torch.float32))
        self.partners, self.pairings, self.has_narrowed = (
            Partners(known, forcer.found, skippable={key for key, own in forcer.pairings.items() if own.stands_in}),
            forcer.pairings,
            widening.has_narrowed,
        )
        self.autocast = widening.autocast
        self.unforced: dict[CallKey, ModulePair] = {}  # of modules whose parts differ, and yet give the same
        self.their_calls = dict(forcer.calls)

    def _called_unevenly(self, forcer: ActivationPatcher, known: Mapping[str, str]) -> set[str]:
        """The second call of a shared module need not be the other side's second, if one side has more."""
        counts = Counter(name for name, _ in self.tape.recorded)
        is_plain = self.candidate.mode is plainly
        return {name for name, ours in known.items() if is_plain and 0 < forcer.calls[name] != counts[ours] > 0}

    def forced(
        self,
        side: HookedModel,
        partners: Partners,
        widening: ForceWide | None = None,
        until: Collection[CallKey] = (),
        gradient_of: Callable[[CallKey], Tensor | None] | None = None,
    ) -> ActivationPatcher:
        forcer = ActivationPatcher(self.tape, partners, self._mask, until)
        forcer.maker_of = widening.makers.get if widening else forcer.maker_of
        forcer.gradient_of = gradient_of or forcer.gradient_of
        side.run(forcer, widening)
        return forcer

    @cached_property
    def with_itself(self) -> Partners:
        """For the reference, with just the modules that have a partner."""
        return Partners({name: name for name, _ in self.pairings}, skippable=self.partners.skippable)

    def faults(self) -> list[Fault]:
        suspects = [each for each in self.pairings.values() if each.worst.sqnr_db < SURELY_SAME_DB]
        floors = self._floors([each for each in suspects if each.worst.sqnr_db > _NO_ROUNDING_DB])
        faults = []
        for pairing in suspects:
            limits = ((check, floors.get(place, FLOOR_DB)) for place, check in pairing.checks.items())
            wrong = (Fault(pairing, check, floor) for check, floor in limits if check.sqnr_db < floor - MATHEMATICS_DB)
            faults += [first] if (first := next(wrong, None)) else []
        faults = self._without_what_cancels(faults)
        self._explain(faults)
        return faults

    def _floors(self, doubtful: list[ModulePair]) -> dict[Any, float]:
        """How far the reference is from itself in fp64. A model that cannot run in that has none."""
        found: dict[CallKey, ModulePair] = {}
        if doubtful:
            with suppress(RuntimeError, TypeError):  # what torch raises for an op that has no fp64, or mixes types
                until = [each.ours.key for each in doubtful]
                found = self.forced(self.reference.widened(torch.float64), self.with_itself, until=until).pairings
        checks = (check for pairing in found.values() for check in pairing.checks.values())
        return {check.place: min(check.sqnr_db, FLOOR_DB) for check in checks if check.sqnr_db > _NO_ROUNDING_DB}

    def _without_what_cancels(self, faults: list[Fault]) -> list[Fault]:
        """A port may permute one layer's outputs and the next one's inputs. Then the block round them is right."""
        blocks = {id(block) for block in repeated_blocks(self.reference.module)}
        names = {name for name, module in self.reference.module.named_modules() if id(module) in blocks}
        paired = {name for name, _ in self.pairings}

        def scope(fault: Fault) -> str:
            return next((name for name in lineage(fault.pairing.ours.key[0]) if name in names & paired), "")

        for widest in (False, True):
            gross = [fault for fault in faults if fault.check.sqnr_db < _NO_ROUNDING_DB]
            counts = Counter("" if widest else scope(fault) for fault in gross)
            scopes = {name for name, count in counts.items() if count > 1 and (name or widest)}
            if scopes and not (widest and all(map(scope, gross))):
                right = self._right_unforced(scopes)
                faults = [f for f in faults if ("" if widest else scope(f)) not in right or self._is_subtle(f)]
        return faults

    def _is_subtle(self, fault: Fault) -> bool:
        """Too small for a right block to clear it, and not explained by weights that were changed, then rounded."""
        return fault.check.sqnr_db >= _NO_ROUNDING_DB and self._weights_db == math.inf

    def outside(self, scopes: Collection[str], partners: Partners) -> Partners:
        """Without the pairs inside those modules."""

        def is_outside(name: str) -> bool:
            return not any(outer in scopes for outer in list(lineage(name))[1:])

        known = {theirs: ours for theirs, ours in partners.known.items() if is_outside(ours)}
        found = {theirs: ours for theirs, ours in partners.found.items() if is_outside(ours[0])}
        return replace(partners, known=known, found=found)

    def _right_unforced(self, scopes: Collection[str]) -> set[str]:
        until = [key for key in self.pairings if key[0] in scopes]
        again = self.forced(
            self.candidate, self.outside(scopes, self.partners), ForceWide(torch.float32), until
        ).pairings
        least = min(SURELY_SAME_DB, self._weights_db) - MATHEMATICS_DB  # rounding builds up inside it
        right = set(scopes) - {key[0] for key in until if key not in again or again[key].worst.sqnr_db < least}
        self.unforced |= {key: again[key] for key in until if key[0] in right}
        return right

    def _explain(self, faults: list[Fault]) -> None:
        models = self.reference.module, self.candidate.module
        paired, kinds = {key[0]: each.theirs[0] for key, each in self.pairings.items()}, dict[object, Fault]()
        for fault in faults:
            pairing, (call, result) = fault.pairing, fault.check.place
            in_weights, sentence = weights_or_code(models, (pairing.ours.key[0], pairing.theirs[0]), paired)
            subject = "Its result" if result is not None else f"What it passes to {module_text(call[0])}"
            how = fault.check.how.replace("It ", f"{subject} ", 1) or f"{subject} is wrong." * (result is None)
            masks = [f"Its argument {name} already differs." for name in pairing.other_masks[:1]]
            fault.about = [*filter(None, [how]), *masks, sentence]
            if not in_weights and len(kinds) < _MOST_FOLLOWED:
                kinds.setdefault((pairing.ours.module_class, pairing.module_class), fault)
        if kinds:
            self._name_ops(kinds.values())

    def _name_ops(self, faults: Iterable[Fault]) -> None:
        by_key = {fault.pairing.ours.key: fault for fault in faults}
        followed = [key[0] for key in by_key], [fault.pairing.theirs[0] for fault in by_key.values()]
        ours, theirs = (ForceWide(torch.float32, names) for names in followed)
        runs = (
            self.forced(self.reference, self.with_itself, ours, by_key),
            self.forced(self.candidate, self.partners, theirs, by_key),
        )
        for key, fault in by_key.items():
            checks = [run.pairings[key].checks.get(fault.check.place) if key in run.pairings else None for run in runs]
            last = [check.maker if check else None for check in checks]
            same_db = min(fault.floor_db - MATHEMATICS_DB, max(fault.check.sqnr_db + 30, 90.0))
            first = first_without_a_twin(last[0], theirs.ops, same_db), first_without_a_twin(last[1], ours.ops, same_db)
            fault.op = next((op.site.op for op in reversed(first) if op), "")
            fault.about += filter(None, [_ops_text(*first, *last)])


def _op_text(op: Op, other: Op | None = None) -> str:
    """With its constants, and the settings that the same op on the other side does not have."""
    own = [f"{each:.6g}" for each in op.constants if each and math.isfinite(each)]
    own += [each for each in op.settings if each not in other.settings] if other and other.site.op == op.site.op else []
    return f"{op.site.op}{f' with {listed(own)}' if own else ''} ({op.site.line or 'inside torch'})"


def _counterpart(op: Op, other: Op) -> Op:
    """An op that adds a tiny epsilon passes for the twin of its own input, so the search ends one op too late."""
    return next((each for each in (op, *op.inputs) if each.site.op == other.site.op and each.constants), op)


def _ops_text(ours: Op | None, theirs: Op | None, our_last: Op | None, their_last: Op | None) -> str:
    if ours and theirs:
        if ours.site.op != theirs.site.op:
            ours = _counterpart(ours, theirs)
            theirs = _counterpart(theirs, ours)
        first, second = _op_text(theirs, ours), _op_text(ours, theirs)
        other = (
            "which gets other values than in the reference" if first == second else f"where the reference has {second}"
        )
        return f"The first op that differs is {first}, {other}."
    if theirs:
        return f"It adds {_op_text(theirs)}" + (f" after the reference's {_op_text(our_last)}." if our_last else ".")
    if ours:
        return f"It lacks the reference's {_op_text(ours)}" + (
            f", after {_op_text(their_last)}." if their_last else "."
        )
    return ""
