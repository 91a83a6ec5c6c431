"""Was all of it measured? A verdict covers everything that the user gave, so what is unknown counts against it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from numstab_core.base.phrases import counted
from numstab_core.results.run import Coverage, Run
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import values_in
from numstab_core.results.verdicts import Finding, worst_first, worst_verdict
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass(frozen=True)
class Unread:
    """The files, tensors, ops or outputs that the user gave and that were not measured."""

    entries: list[Skipped]
    location = Location()


UNREAD: RuleTable[Unread] = RuleTable()


@UNREAD.rule("unread", Severity.RISKY, when=lambda case: case.entries, basis="Unknown is never fine.")
def unread(case: Unread) -> FindingText:
    largest = max(case.entries, key=lambda entry: entry.unread)
    message = f"{largest.name} was not measured: {largest.reason}."
    others = len(case.entries) - 1
    if others:
        verb = "was" if others == 1 else "were"
        message += f" Nor {verb} {counted(others, 'other item')}."
    return FindingText(
        message,
        "The verdict cannot be safe without it. Mend that, or leave out what you do not ship.",
    )


def unknown_findings(skipped: Iterable[Skipped]) -> list[Finding]:
    """The finding for those of the skipped items that leave something unknown, if any do."""
    return list(UNREAD.findings(Unread([entry for entry in skipped if entry.unread])))


def is_mostly_unknown(coverage: Coverage) -> bool:
    """Whether under half of the values were measured. Such a run lets no job through, whatever it found in them."""
    return coverage.measured < coverage.values / 2


def with_coverage(run: Run, unmatched: int = 0) -> Run:
    """Add the run's coverage, and hold what was not measured against its verdicts. Every analysis ends with this.

    `unmatched` counts further unmeasured values, for which the analysis has a finding of its own.
    """
    case = Unread([entry for entry in run.skipped if entry.unread])
    measured = values_in(run.table)
    unmeasured = unmatched + sum(entry.unread for entry in case.entries)
    other_findings = [finding for finding in run.findings if finding.kind != unread.kind]
    return replace(
        run,
        coverage=Coverage(values=measured + unmeasured, measured=measured),
        findings=worst_first([*UNREAD.findings(case), *other_findings]),
        verdicts={format: worst_verdict([verdict, UNREAD.verdict(case)]) for format, verdict in run.verdicts.items()},
    )
