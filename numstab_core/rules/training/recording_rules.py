"""Which findings count in a recording's verdict."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity


def matters_in_training(finding: Finding, first_failure: int | None, weights: Collection[str]) -> bool:
    """Whether a finding about a stored tensor says anything about a training run."""
    if finding.kind == "all_zero":  # as any fresh bias is
        return False
    if finding.kind == "underflow" and finding.name in weights:  # one that starts at zero has to pass small values
        return False
    if first_failure is None or finding.step is None or finding.step < first_failure:
        return True
    # From the first NaN on, every other NaN is its consequence. An overflow may be its cause.
    return finding.kind == "overflow"


def as_forecasts(findings: Iterable[Finding], unused_formats: Collection[str]) -> list[Finding]:
    """Make the findings in formats that the run does not use into information, which leaves its verdict alone."""
    return [_as_a_forecast(finding) if finding.format in unused_formats else finding for finding in findings]


def _as_a_forecast(finding: Finding) -> Finding:
    advice = f"This run does not use {finding.format}. This matters only if you switch to it."
    return replace(finding, severity=Severity.INFO, advice=advice)
