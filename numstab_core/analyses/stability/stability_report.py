"""The stability suite's tests and modes, and its results."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.base.phrases import listed
from numstab_core.results.showing import lines
from numstab_core.results.showing.export import strict_json
from numstab_core.results.verdicts import Finding

TESTS = ("parameters", "forward", "activations", "precision", "loss", "gradients")
# The settings that each mode changes.
MODES: dict[str, dict[str, Any]] = {
    "given": {},
    "quick": {"random_inputs": 5, "input_range": 1.0},
    "comprehensive": {"random_inputs": 10, "input_range": 5.0, "pathological": True},
}


@dataclass(frozen=True)
class LayerFinding(Finding):
    """A finding of the stability suite."""

    value: float = float("nan")  # the figure that is out of bounds


@dataclass(frozen=True)
class CheckResult:
    """The result of one test on one input."""

    score: float  # from 0 to 1
    metrics: dict[str, float]
    findings: list[LayerFinding] = field(default_factory=list)
    ran: bool = True  # False if the forward pass that it needs raised

    @property
    def passed(self) -> bool:
        return self.ran and not self.findings


@dataclass(frozen=True)
class TestResult:
    """The result of one test over all inputs."""

    passed: bool
    score: float
    message: str
    metrics: dict[str, float]


@dataclass(frozen=True, eq=False, repr=False)
class StabilityReport:
    """What `check_stability` returns: whether a model is sound in fp32, test by test and layer by layer."""

    source: str
    tests: dict[str, TestResult]
    findings: tuple[LayerFinding, ...]  # worst first
    grid: pd.DataFrame  # test, input, passed, score
    layers: pd.DataFrame  # input, layer, measure, value
    settings: StabilitySettings

    @property
    def score(self) -> float:
        return sum(test.score for test in self.tests.values()) / len(self.tests)

    @property
    def passed(self) -> bool:
        """Whether every test passed, which is to say that there is no finding, and the score is 1."""
        return all(test.passed for test in self.tests.values())

    @property
    def advice(self) -> list[str]:
        return list(dict.fromkeys(finding.advice for finding in self.findings))

    @property
    def headline(self) -> str:
        failed = [name for name, test in self.tests.items() if not test.passed]
        outcome = f"fails on {listed(failed)}" if failed else "passes"
        return f"The model {outcome}, with a score of {self.score:.2f}."

    def text(self, verbose: bool = False) -> str:
        """The verdict, its cause and each test's score, as the command prints them. `verbose` adds all the findings."""
        rows = [(name, "pass" if test.passed else "fail", f"{test.score:.2f}") for name, test in self.tests.items()]
        text = [f"{self.source}: {self.headline}", *lines.cause_and_fix(self.findings), *lines.table_lines(rows, 2)]
        if verbose:
            text += ["", *(f"{name}: {test.message}" for name, test in self.tests.items()), ""]
            text += lines.findings_in_full(self.findings)
        return lines.as_text(text)

    def __repr__(self) -> str:
        return self.text()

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
