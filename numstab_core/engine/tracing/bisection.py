"""Finds the few ops behind a failure in few runs."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Op = TypeVar("Op")
Fails = Callable[[Sequence[Op]], bool]  # whether rounding just these ops brings a failure back


def tipping_op(ops: Sequence[Op], fails: Fails[Op]) -> Op | None:
    """The first op that brings the failure back when it is rounded together with all before it, if any does."""
    if not ops or not fails(ops):
        return None
    clean, failing = 0, len(ops)
    while failing - clean > 1:
        middle = (clean + failing) // 2
        if fails(ops[:middle]):
            failing = middle
        else:
            clean = middle
    return ops[failing - 1]


def failing_alone(ops: Sequence[Op], fails: Fails[Op]) -> list[Op]:
    """Each op that brings the failure back by itself. If none does, that takes one run."""
    if not ops or not fails(ops):
        return []
    if len(ops) == 1:
        return list(ops)
    middle = len(ops) // 2
    return failing_alone(ops[:middle], fails) + failing_alone(ops[middle:], fails)
