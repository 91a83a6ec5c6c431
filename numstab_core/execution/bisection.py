"""Finds the few ops behind a failure in few runs."""

from collections.abc import Callable, Sequence

from numstab_core.execution.records import OpRecord

Fails = Callable[[Sequence[OpRecord]], bool]  # whether rounding just these steps brings a failure back


def tipping_step(steps: Sequence[OpRecord], fails: Fails) -> OpRecord | None:
    """The step that brings the failure back, when added to all before it. Found by bisection."""
    if not steps or not fails(steps):
        return None
    clean, failing = 0, len(steps)
    while failing - clean > 1:
        middle = (clean + failing) // 2
        clean, failing = (clean, middle) if fails(steps[:middle]) else (middle, failing)
    return steps[failing - 1]


def failing_alone(steps: Sequence[OpRecord], fails: Fails) -> list[OpRecord]:
    """Each step that brings the failure back by itself. If none does, that takes one run."""
    if not steps or not fails(steps):
        return []
    if len(steps) == 1:
        return list(steps)
    return failing_alone(steps[: len(steps) // 2], fails) + failing_alone(steps[len(steps) // 2 :], fails)
