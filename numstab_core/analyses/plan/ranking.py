"""Turns what was verified into a plan's fixes, best first, whichever back end ran them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numstab_core.analyses.plan.budget import ErrorBudget
from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS, Fix, FixKind, Measured
from numstab_core.analyses.plan.verifying import Verified
from numstab_core.engine.precision import Precision
from numstab_core.models.sources.subject import EvalSet

_MOSTLY_FP32 = 0.5  # of the matmul work; beyond it, a fix has lost the point of the format
_ENOUGH_HELD_OUT = 4  # batches. A fix for Piper kept 43 dB on the few that were held out, and 8 dB on the next.


class Description(NamedTuple):
    """The fields of these names in a `Fix`."""

    kind: FixKind
    summary: str
    modules: tuple[str, ...]
    code: str


class Priced(NamedTuple):
    fix: Fix
    used: float  # the share of the budget
    searched_well: bool  # it passes on the batches that were searched


def priced(
    precision: Precision,
    description: Description,
    searched: Verified,
    held_out: Verified | None,
    budget: ErrorBudget,
    headroom_bits: float,
    flaw: str = "",
) -> Priced:
    """`flaw` says what other inputs could bring out. It fails the fix."""
    cost = (held_out or searched).swept.cost
    assert cost
    used = max(budget.used(each.outcome) for each in filter(None, (searched, held_out)))
    is_sound = headroom_bits >= HEADROOM_BITS and not flaw
    fix = Fix(
        **description._replace(summary=f"{description.summary} {flaw}".strip())._asdict(),
        format=precision.format,
        met=used <= 1 and is_sound,
        bytes=cost.bytes,
        fp32_matmul_share=cost.wide_matmul_share,
        headroom_bits=headroom_bits,
        searched=Measured.of(searched.outcome),
        held_out=Measured.of(held_out.outcome) if held_out else None,
        precision=precision,
    )
    return Priced(fix, used, budget.used(searched.outcome) <= 1 and is_sound)


def ranked(fixes: Iterable[Priced], format: str) -> tuple[Fix, ...]:
    def cost(each: Priced) -> tuple[Any, ...]:
        fix = each.fix
        if not fix.met:
            return True, each.used, fix.format != format
        return False, fix.fp32_matmul_share > _MOSTLY_FP32, fix.format != format, fix.bytes, len(fix.modules)

    return tuple(each.fix for each in sorted(fixes, key=cost))


def evidence_for(subject: EvalSet, searched: Verified, held_out: Verified | None, place: str, how: str) -> str:
    def size(run: Verified) -> str:
        batches = len(run.swept.tallies)
        return f"{batches} batch{'es' * (batches > 1)} ({run.outcome.extent})"

    checked = (
        f"Searched on {size(searched)}, and verified on another {size(held_out)} {how}."
        if held_out
        else f"With just {size(searched)}, nothing was held out, so the fix may fail on other inputs. Give several."
    )
    if held_out and len(held_out.swept.tallies) < _ENOUGH_HELD_OUT:
        checked += " With so few held out, the fix may fail on the next input. Give more before you rely on it."
    return " ".join((checked, f"Run {place}.", *subject.notes, *searched.outcome.extent.notes))


def why_none(format: str, fixes: list[Priced], ending: str = "") -> str:
    """`ending` is the search's own reason, if it has one."""
    own = [each for each in fixes if each.fix.format == format]
    if any(each.fix.met for each in own):
        return ""
    if any(each.searched_well for each in own):
        return f"In {format}, what passed the search failed on the held-out inputs. Put those in the first half."
    return f"In {format}, {ending or 'none of the fixes that were tried passes on all of the searched inputs'}."
