"""Verdicts, findings and the thresholds between them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from numstab_core.numerics.errors import NumstabError

VERDICTS = ("safe", "risky", "unsafe")
SEVERITIES = ("info", "risky", "unsafe")  # `info` leaves the verdict alone


@dataclass(frozen=True)
class Thresholds:
    max_excess_bits: float = 1.0
    min_headroom_bits: float = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise NumstabError(f"{field.name} must be a finite number, 0 or more, not {value!r}.")


@dataclass(frozen=True)
class Finding:
    """One problem, with its numbers and what to do about it."""

    kind: str
    severity: str
    message: str
    advice: str
    name: str = ""  # of the table row it is about
    module: str = ""
    op: str = ""
    format: str | None = None  # None where it holds in every format
    step: int | None = None


def worst_verdict(verdicts: Iterable[str]) -> str:
    return max(verdicts, key=VERDICTS.index, default="safe")


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sorted by severity, and otherwise left in order."""
    return tuple(sorted(findings, key=lambda finding: -SEVERITIES.index(finding.severity)))
