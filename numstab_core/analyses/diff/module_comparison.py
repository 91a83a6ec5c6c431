"""Measures each pair of modules in as few runs as it takes to tell mathematics from rounding."""

from collections.abc import Mapping
from dataclasses import replace

from numstab_core.analyses.diff.module_faults import Isolation
from numstab_core.analyses.diff.module_rows import ModuleMeasurements, name_of
from numstab_core.analyses.diff.opening_candidates import Candidate
from numstab_core.analyses.diff.quantised_weights import gradients_of_modules
from numstab_core.analyses.diff.sides import Side
from numstab_core.backends.torch.memory import CPU
from numstab_core.backends.torch.pairing.activation_cache import ActivationCache, CallKey
from numstab_core.backends.torch.pairing.activation_patching import Pairing, Partners
from numstab_core.backends.torch.torch_model import TorchRunner
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.models.sources.subject import Subject
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.measures import plain_rounding_db
from numstab_core.results.details import Unmatched
from numstab_core.results.run import Skipped
from numstab_core.rules import ports


def measure_modules(
    subject: Subject,
    reference: Side,
    candidate: Candidate,
    batch: Batch,
    renames: Mapping[str, str],
    tape: ActivationCache | None,
) -> tuple[ModuleMeasurements, tuple[Skipped, ...]]:
    """What could not be told is unknown, and so never fine."""
    side, format, measured = candidate.side, candidate.side.precision.narrow, ModuleMeasurements()
    try:
        isolation = Isolation(reference, side, batch, renames, candidate.formats, tape)
        faults = {fault.pairing.ours.key: fault for fault in isolation.faults()}
        cancelling = {name for name, _ in isolation.unforced}
        theirs, ours = (isolation.outside(cancelling, each) for each in (isolation.partners, isolation.with_itself))
        pairings = {key: own for key, own in isolation.pairings.items() if key[0] in ours.known}
        measured = ModuleMeasurements(pairings | isolation.unforced, faults, unmatched=_unmatched(isolation))
        if candidate.quantised_in:
            gradients = gradients_of_modules(TorchRunner(subject, CPU).with_batches([batch]), subject.task)
            partners = isolation.outside(isolation.accounted.folded, theirs)
            return replace(measured, as_it_is=isolation.forced(side, partners, gradient_of=gradients).pairings), ()
        if format is FP32 and not isolation.has_narrowed:
            return measured, ()
        measured = replace(measured, as_it_is=isolation.forced(side, theirs).pairings)
        limit = min(plain_rounding_db(format), ports.FLOOR_DB) - ports.NOTABLE_DB
        if doubtful := [
            key for key, own in measured.as_it_is.items() if own.worst.sqnr_db < limit and key not in faults
        ]:
            narrow = reference if format is FP32 else reference.in_format(format, side.precision.recipe)
            narrow = replace(narrow, autocast=isolation.autocast)
            floors = _floors(isolation, narrow, ours, {key: measured.as_it_is[key] for key in doubtful})
            measured = replace(measured, reference_as_narrow=floors)
    except NumstabError:
        raise
    except Exception as error:
        return measured, (
            Skipped("Each module by itself", f"running it raised {one_line(error).rstrip('.')}", unread=1),
        )
    return measured, ()


def _floors(
    isolation: Isolation, narrow: Side, partners: Partners, doubtful: dict[CallKey, Pairing]
) -> dict[CallKey, Pairing]:
    """How the reference fares in those modules. The worst of each class stands for the rest, unless it does better."""
    ranked = sorted(doubtful, key=lambda key: -doubtful[key].worst.sqnr_db)
    worst = list({doubtful[key].module_class: key for key in ranked}.values())
    found = isolation.forced(narrow, partners, until=worst).pairings
    if any(found[key].worst.sqnr_db - doubtful[key].worst.sqnr_db > ports.WORSE_DB for key in worst if key in found):
        return isolation.forced(narrow, partners, until=doubtful).pairings
    return {key: found[key] for key in worst if key in found}


def _unmatched(isolation: Isolation) -> list[Unmatched]:
    theirs = {pairing.theirs[0] for pairing in isolation.pairings.values()}
    ours = [key for key, call in isolation.tape.recorded.items() if key not in isolation.pairings and call.results]
    return [
        *(Unmatched(name_of(key), "only in the reference") for key in ours if key[0]),
        *(Unmatched(name, "only in the candidate") for name in isolation.their_calls if name and name not in theirs),
    ]
