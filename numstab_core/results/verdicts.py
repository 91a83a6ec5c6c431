"""Findings, the verdict that they add up to, and the thresholds that a user can set."""

from collections.abc import Iterable
from dataclasses import dataclass

from numstab_core.base.settings import check_types
from numstab_core.results.vocabulary import Severity, Verdict

CLEARED_DB = 35.0  # the least SQNR at which stored values alone clear a format; rules/stored/cast_rules.py says why


@dataclass(frozen=True)
class Thresholds:
    """The limits that a user can set. The rules that use each, in `rules/`, give the reason for its default."""

    max_excess_bits: float = 1.0
    min_headroom_bits: float = 1.0
    # For a model's output: KL if it is logits, else SQNR.
    risky_kl: float = 5e-3
    unsafe_kl: float = 0.1
    risky_sqnr_db: float = 25.0
    unsafe_sqnr_db: float = 10.0
    # For the caller's own metric: how far it may move from what the reference scores against itself.
    risky_metric: float = 0.01
    unsafe_metric: float = 0.1

    def __post_init__(self) -> None:
        check_types(self)


@dataclass(frozen=True)
class Finding:
    """One problem, with its numbers and what to do about it."""

    kind: str
    severity: str  # a Severity
    message: str
    advice: str
    name: str = ""  # of the table row it is about
    module: str = ""
    op: str = ""
    format: str | None = None  # None where it holds in every format
    step: int | None = None

    def __post_init__(self) -> None:
        Severity.store(self, "severity")

    @property
    def is_serious(self) -> bool:
        """Whether it affects the verdict."""
        return self.severity != Severity.INFO


def worst_verdict(verdicts: Iterable[str]) -> Verdict:
    return max(map(Verdict, verdicts), key=lambda verdict: verdict.rank, default=Verdict.SAFE)


def verdict_of(findings: Iterable[Finding], format: str | None = None) -> Verdict:
    """Return the verdict that findings add up to: all of them, or those that hold in one format."""
    relevant = (finding for finding in findings if format is None or finding.format in (None, format))
    return worst_verdict(Severity(finding.severity).verdict for finding in relevant)


def worst_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings by severity, and otherwise leave them in order."""
    return tuple(sorted(findings, key=lambda finding: -Severity(finding.severity).rank))
