"""The stability suite's settings and results."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.base.phrases import listed
from numstab_core.results.showing.export import strict_json
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.stability_tests import PASSING_SCORE

TESTS = ("parameters", "forward", "activations", "precision", "loss", "gradients")
MODES: dict[str, dict[str, Any]] = {
    "given": {},
    "quick": {"random_inputs": 5, "input_range": 1.0},
    "comprehensive": {"random_inputs": 10, "input_range": 5.0, "pathological": True},
}


@dataclass(frozen=True)
class LayerFinding(Finding):
    value: float = float("nan")  # the figure that is out of bounds


@dataclass(frozen=True)
class CheckResult:
    """One test on one input."""

    score: float
    metrics: dict[str, float]
    findings: list[LayerFinding] = field(default_factory=list)
    ran: bool = True

    @property
    def passed(self) -> bool:
        return self.ran and not self.findings


@dataclass(frozen=True)
class TestResult:
    passed: bool
    score: float
    message: str
    metrics: dict[str, float]


@dataclass(frozen=True, eq=False)
class StabilityReport:
    source: str
    tests: dict[str, TestResult]
    findings: tuple[LayerFinding, ...]  # worst first
    grid: pd.DataFrame = field(repr=False)  # test, input, passed, score
    layers: pd.DataFrame = field(repr=False)  # input, layer, measure, value
    settings: StabilitySettings = field(repr=False)

    @property
    def score(self) -> float:
        return sum(test.score for test in self.tests.values()) / len(self.tests)

    @property
    def passed(self) -> bool:
        unsafe = any(finding.severity == Severity.UNSAFE for finding in self.findings)
        return self.score >= PASSING_SCORE and all(test.passed for test in self.tests.values()) and not unsafe

    @property
    def advice(self) -> list[str]:
        return list(dict.fromkeys(finding.advice for finding in self.findings))

    @property
    def headline(self) -> str:
        failed = [name for name, test in self.tests.items() if not test.passed]
        outcome = "passes" if self.passed else f"fails on {listed(failed)}" if failed else "fails"
        return f"The model {outcome}, with a score of {self.score:.2f}."

    def to_json(self) -> str:
        return strict_json(
            {
                "source": self.source,
                "passed": self.passed,
                "score": self.score,
                "findings": [vars(finding) for finding in self.findings],
                "tests": {name: vars(test) for name, test in self.tests.items()},
                "settings": vars(self.settings),
            }
        )
