"""Was all of it measured? A verdict covers everything that the user gave, so what is unknown counts against it."""

from dataclasses import dataclass, replace

from numstab_core.base.phrases import counted
from numstab_core.results.run import Coverage, Run, Skipped
from numstab_core.results.table import values_in
from numstab_core.results.verdicts import worst_first, worst_verdict
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable


@dataclass(frozen=True)
class Unread:
    entries: list[Skipped]
    location = Location()


UNREAD: RuleTable[Unread] = RuleTable()


@UNREAD.rule("unread", Severity.RISKY, when=lambda case: case.entries, basis="Unknown is never fine.")
def unread(case: Unread) -> FindingText:
    largest, others = max(case.entries, key=lambda entry: entry.unread), len(case.entries) - 1
    more = f" Nor {'was' if others == 1 else 'were'} {counted(others, 'other item')}." if others else ""
    return FindingText(
        f"{largest.name} was not measured: {largest.reason}.{more}",
        "The verdict says nothing of what was not measured. Open that by itself, in a form that numstab reads, or "
        "give only the files that you mean.",
    )


def is_mostly_unknown(coverage: Coverage) -> bool:
    """Then a run has checked too little to let a job through, whatever it found in the rest."""
    return coverage.measured < coverage.values / 2


def with_coverage(run: Run, unmatched: int = 0) -> Run:
    """The last step of every analysis. `unmatched` counts values that it has a finding of its own for."""
    case = Unread([entry for entry in run.skipped if entry.unread])
    measured, found = values_in(run.table), list(UNREAD.findings(case))
    return replace(
        run,
        coverage=Coverage(measured + unmatched + sum(entry.unread for entry in case.entries), measured),
        findings=worst_first([*found, *(finding for finding in run.findings if finding.kind != unread.kind)]),
        verdicts={format: worst_verdict([verdict, UNREAD.verdict(case)]) for format, verdict in run.verdicts.items()},
    )
