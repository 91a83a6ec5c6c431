"""What a rule is. Each file in this folder holds tables of them, and the case that each table is asked about."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from numstab_core.results.verdicts import Finding, worst_verdict
from numstab_core.results.vocabulary import Severity, Verdict


class Location(NamedTuple):
    """What a finding is about, as in `Finding`."""

    name: str = ""
    module: str = ""
    op: str = ""
    format: str | None = None
    step: int | None = None


class Words(NamedTuple):
    message: str
    advice: str
    location: Location | None = None  # where it is not the case's own


class Located(Protocol):
    @property
    def location(self) -> Location: ...


Case = TypeVar("Case", bound=Located)


@dataclass(frozen=True)
class Rule(Generic[Case]):
    """One way in which something can be wrong. An analysis measures a case, and the rule alone judges it."""

    kind: str  # of its findings
    severity: Severity | Callable[[Case], Severity]
    when: Callable[[Case], Any]  # whether it fires
    words: Callable[[Case], Words]
    basis: str  # why it fires there and not elsewhere: the source of its threshold

    def severity_for(self, case: Case) -> Severity:
        return self.severity if isinstance(self.severity, Severity) else self.severity(case)

    def finding(self, case: Case) -> Finding:
        message, advice, location = self.words(case)
        return Finding(self.kind, self.severity_for(case), message, advice, *(location or case.location))


class RuleTable(Generic[Case]):
    """The rules that answer one question, in the order in which they are written."""

    def __init__(self) -> None:
        self.rules: list[Rule[Case]] = []

    def rule(
        self, kind: str, severity: Severity | Callable[[Case], Severity], *, when: Callable[[Case], Any], basis: str
    ) -> Callable[[Callable[[Case], Words]], Rule[Case]]:
        """Adds a row. It decorates the function that gives the row's words."""

        def add(words: Callable[[Case], Words]) -> Rule[Case]:
            self.rules.append(Rule(kind, severity, when, words, basis))
            return self.rules[-1]

        return add

    def findings(self, *cases: Case) -> Iterator[Finding]:
        """From every rule that fires."""
        return (rule.finding(case) for case in cases for rule in self.rules if rule.when(case))

    def choose(self, case: Case) -> Finding:
        """From the first rule that fires, for a table in which one always does, and rules out those below it."""
        return next(self.findings(case))

    def verdict(self, case: Case) -> Verdict:
        return worst_verdict(rule.severity_for(case).verdict for rule in self.rules if rule.when(case))
