"""Defines a rule, and a table of rules.

An analysis measures something and describes it as a *case*, a small dataclass. It puts that before a `RuleTable`, which
gives the findings. Each other file in this folder holds some tables, and the case that each is asked about.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from numstab_core.results.verdicts import Finding, worst_verdict
from numstab_core.results.vocabulary import Severity, Verdict


class Location(NamedTuple):
    """What a finding is about. The fields are those of `Finding`."""

    name: str = ""
    module: str = ""
    op: str = ""
    format: str | None = None
    step: int | None = None


class FindingText(NamedTuple):
    """The text of a finding."""

    message: str
    advice: str
    location: Location | None = None  # where it is not the case's own


class Located(Protocol):
    """Any case: it must say what its findings are about."""

    @property
    def location(self) -> Location: ...


Case = TypeVar("Case", bound=Located)


@dataclass(frozen=True)
class Rule(Generic[Case]):
    """One way in which something can be wrong. An analysis measures a case, and the rule alone judges it."""

    kind: str  # of its findings
    severity: Severity | Callable[[Case], Severity]
    when: Callable[[Case], Any]  # whether it fires
    words: Callable[[Case], FindingText]
    basis: str  # why it fires there and not elsewhere: the source of its threshold

    def severity_for(self, case: Case) -> Severity:
        return self.severity if isinstance(self.severity, Severity) else self.severity(case)

    def finding(self, case: Case) -> Finding:
        """Return the finding for this case, without asking whether the rule fires."""
        message, advice, location = self.words(case)
        location = location or case.location
        return Finding(
            kind=self.kind,
            severity=self.severity_for(case),
            message=message,
            advice=advice,
            name=location.name,
            module=location.module,
            op=location.op,
            format=location.format,
            step=location.step,
        )


class RuleTable(Generic[Case]):
    """The rules that answer one question, in the order in which they are written."""

    def __init__(self) -> None:
        self.rules: list[Rule[Case]] = []

    def rule(
        self, kind: str, severity: Severity | Callable[[Case], Severity], *, when: Callable[[Case], Any], basis: str
    ) -> Callable[[Callable[[Case], FindingText]], Rule[Case]]:
        """Return a decorator that adds a rule. The function that it decorates gives the finding's text."""

        def add(words: Callable[[Case], FindingText]) -> Rule[Case]:
            rule = Rule(kind=kind, severity=severity, when=when, words=words, basis=basis)
            self.rules.append(rule)
            return rule

        return add

    def findings(self, *cases: Case) -> Iterator[Finding]:
        """Yield a finding from every rule that fires, for each case."""
        return (rule.finding(case) for case in cases for rule in self.rules if rule.when(case))

    def choose(self, case: Case) -> Finding:
        """Return the finding of the first rule that fires. Use it on a table in which one always does."""
        return next(self.findings(case))

    def verdict(self, case: Case) -> Verdict:
        """Return the worst verdict of the rules that fire, without making their text."""
        return worst_verdict(rule.severity_for(case).verdict for rule in self.rules if rule.when(case))
