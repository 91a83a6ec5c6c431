"""The result of a gradient check, as data, text and JSON."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.base.phrases import counted, first_of
from numstab_core.results.showing.export import strict_json
from numstab_core.results.wording import figure_text

VERDICTS = ("pass", "inconclusive", "fail")  # from best to worst
_FAILURES_IN_TEXT = 5


@dataclass(frozen=True)
class GradientFailure:
    """One element whose gradient is wrong."""

    index: tuple[int, ...]
    analytical: float
    numerical: float


@dataclass(frozen=True, eq=False)
class InputReport:
    """What the check found for one input or parameter. Each element's status is pass, fail, kink or undecided."""

    verdict: str
    shape: tuple[int, ...]
    elements: pd.DataFrame = field(repr=False)  # flat, analytical, numerical, status, abs_error, rel_error
    notes: tuple[str, ...]
    bug: str | None
    step_errors: dict[float, float] = field(repr=False)  # relative error by step size
    correct_bits: dict[str, float]  # when it is computed in each format

    def count(self, status: str) -> int:
        return int((self.elements["status"] == status).sum())

    @property
    def checked(self) -> int:
        return len(self.elements)

    @property
    def failed(self) -> int:
        return self.count("fail")

    @property
    def pass_percent(self) -> float:
        return 100 * self.count("pass") / self.checked

    @property
    def failures(self) -> list[GradientFailure]:
        """The elements that failed, worst first."""
        rows = self.elements.query("status == 'fail'").sort_values("abs_error", ascending=False, na_position="first")
        return [
            GradientFailure(self.index_of(flat), analytical, numerical)
            for flat, analytical, numerical in rows[["flat", "analytical", "numerical"]].itertuples(index=False)
        ]

    def index_of(self, flat: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(flat, self.shape)))

    def errors(self, column: str) -> dict[str, float]:
        """Return the max, mean and std of an error column.

        Kinks and undecided elements are left out, as their error has no meaning.
        """
        values = self.elements.query("status in ('pass', 'fail')")[column].to_numpy()
        with np.errstate(invalid="ignore"):
            return {
                name: float(getattr(np, name)(values)) if values.size else np.nan for name in ("max", "mean", "std")
            }

    def figures(self) -> dict[str, Any]:
        """Return the verdict and the counts, as the summary and the JSON have them."""
        return {
            "verdict": self.verdict,
            "checked": self.checked,
            "failed": self.failed,
            "kinks": self.count("kink"),
            "undecided": self.count("undecided"),
            "pass_percent": self.pass_percent,
        }


@dataclass(frozen=True, eq=False)
class GradientReport:
    """What `check_gradients` returns: a report for each input and parameter, and the worst of their verdicts."""

    inputs: dict[str, InputReport]
    notes: tuple[str, ...]
    settings: GradientSettings
    culprit: str = ""  # the submodule or autograd.Function whose backward pass is wrong, if one was found

    @property
    def verdict(self) -> str:
        return max((report.verdict for report in self.inputs.values()), key=VERDICTS.index)

    @property
    def headline(self) -> str:
        if self.verdict == "pass":
            return "The gradient is right."
        names = [name for name, report in self.inputs.items() if report.verdict == self.verdict]
        which = first_of(names)
        if self.verdict == "inconclusive":
            return f"The gradient of {which} could not be decided."
        if self.culprit:
            return f"The gradient of {which} is wrong, because of the backward pass of {self.culprit}."
        return f"The gradient of {which} is wrong."

    def summary(self) -> pd.DataFrame:
        """Return a table with a row of counts and errors for each input."""
        rows = []
        for name, report in self.inputs.items():
            row = {"input": name, **report.figures()}
            for column in ("abs_error", "rel_error"):
                for statistic, value in report.errors(column).items():
                    row[f"{statistic}_{column}"] = value
            rows.append(row)
        return pd.DataFrame(rows)

    def to_json(self) -> str:
        inputs = {
            name: {
                **report.figures(),
                "shape": report.shape,
                "bug": report.bug,
                "notes": report.notes,
                "correct_bits": report.correct_bits,
                "abs_error": report.errors("abs_error"),
                "rel_error": report.errors("rel_error"),
                "failures": [vars(failure) for failure in report.failures],
            }
            for name, report in self.inputs.items()
        }
        return strict_json(
            {
                "verdict": self.verdict,
                "notes": self.notes,
                "settings": vars(self.settings),
                "inputs": inputs,
                "culprit": self.culprit or None,
            }
        )

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.headline}", *self.notes]
        for name, report in self.inputs.items():
            lines += ["", *_input_lines(name, report)]
        return "\n".join(lines)


def _input_lines(name: str, report: InputReport) -> list[str]:
    checked = counted(report.checked, "element")
    counts = f"{checked} checked, {report.failed:,} failed, {report.pass_percent:.4g}% passed"
    lines = [f"{name} {list(report.shape)}: {report.verdict}. {counts}."]
    for label, column in (("absolute", "abs_error"), ("relative", "rel_error")):
        statistics = [f"{key} {figure_text(value, '.3g')}" for key, value in report.errors(column).items()]
        lines.append(f"  {label} error: {', '.join(statistics)}")
    lines += [f"  {note}" for note in report.notes]
    for failure in report.failures[:_FAILURES_IN_TEXT]:
        values = f"analytical {failure.analytical:.9g}, numerical {failure.numerical:.9g}"
        lines.append(f"  at {list(failure.index)}: {values}")
    return lines
