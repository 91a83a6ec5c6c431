"""The checks of a training run: its range, its loss, and the links from a gradient to the next forward pass."""

from collections.abc import Collection, Iterable

from numstab_core.results.checks import Check, CheckName, CheckStatus, held_against
from numstab_core.results.verdicts import Finding

_IF_PASSED = {
    CheckName.READ: "Every step in the file was read.",
    CheckName.RANGE: "Nothing is NaN or infinite, or on course to overflow.",
    CheckName.GRADIENTS: "They are not zero, and neither vanish nor explode.",
    CheckName.TRUE_SIZE: "They are cleared once a step, and unscaled before they are clipped.",
    CheckName.MOVED: "The weights that get gradients change, and rounding keeps most of each update.",
    CheckName.SEEN: "No forward pass reuses a copy of older weights.",
    CheckName.LOSS: "It neither freezes, nor diverges, nor stays high after a spike.",
}
# The kinds of finding that fail each link. Any other kind is about the range of a value.
_KINDS = {
    CheckName.GRADIENTS: ("no_gradient", "underflow", "vanishing_gradient", "exploding_gradient"),
    CheckName.TRUE_SIZE: ("gradient_size",),
    CheckName.MOVED: ("not_updated", "lost_updates", "lost_moments", "eps_underflow", "skipped_steps"),
    CheckName.SEEN: ("stale_weights",),
    CheckName.LOSS: ("dead_loss", "loss_spike", "diverging_loss"),
}
_CHECK_OF_KIND = {kind: (name, CheckStatus.FAILED) for name, kinds in _KINDS.items() for kind in kinds} | {
    "unread": (CheckName.READ, CheckStatus.OPEN),
    "last_step": (CheckName.RANGE, CheckStatus.OPEN),
}


def checks_of_training(findings: Iterable[Finding], followed: Collection[str], has_norms: bool) -> tuple[Check, ...]:
    """The checks that a run's file can answer. A log has only curves, and a recording has `followed` further links."""
    measured = {CheckName.READ, CheckName.RANGE, CheckName.LOSS, *followed}
    if has_norms:
        measured.add(CheckName.GRADIENTS)
    passed = [Check(name, CheckStatus.PASSED, text) for name, text in _IF_PASSED.items() if name in measured]
    checks = held_against(passed, findings, _CHECK_OF_KIND, otherwise=CheckName.RANGE)
    return tuple(sorted(checks, key=lambda check: CheckName(check.name).rank))
