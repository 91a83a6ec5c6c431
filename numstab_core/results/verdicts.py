"""Verdicts, findings and the thresholds between them."""

from collections.abc import Iterable
from dataclasses import dataclass

from numstab_core.base.settings import check_types

VERDICTS = ("safe", "risky", "unsafe")
SEVERITIES = ("info", "risky", "unsafe")  # `info` leaves the verdict alone


@dataclass(frozen=True)
class Thresholds:
    max_excess_bits: float = 1.0
    min_headroom_bits: float = 1.0
    # For a model's output: KL if it is logits, else SQNR.
    risky_kl: float = 5e-3
    unsafe_kl: float = 0.1
    risky_sqnr_db: float = 25.0
    unsafe_sqnr_db: float = 10.0

    def __post_init__(self) -> None:
        check_types(self)

    def output_verdict(self, sqnr_db: float, kl: float | None) -> str:
        """NaN passes no comparison, and so is unsafe."""
        if kl is None:
            return (
                "unsafe" if not sqnr_db >= self.unsafe_sqnr_db else "risky" if sqnr_db < self.risky_sqnr_db else "safe"
            )
        return "unsafe" if not kl <= self.unsafe_kl else "risky" if kl > self.risky_kl else "safe"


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
