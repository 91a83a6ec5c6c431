"""The rules for updates and Adam moments that a narrow format loses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS, Format
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.results.wording import verb_for_count
from numstab_core.rules.rule import FindingText, Location, RuleTable


def lost_by_layer(table: pd.DataFrame) -> pd.DataFrame:
    """Return each weight's shares of lost updates and moments in each format, as means over the table's steps."""
    rows = table[table["lost_updates"].notna() | table["lost_moments"].notna()]
    weights = rows.groupby(["name", "module", "dtype", "format"], sort=False)
    return weights[["count", "lost_updates", "lost_moments"]].mean().reset_index()


def overall_share(layers: pd.DataFrame, column: str) -> float:
    """Return the mean of a share over all elements of the layers that have a figure for it."""
    counts = layers["count"][layers[column].notna()]
    return float((layers[column] * counts).sum() / counts.sum()) if len(counts) else np.nan


@dataclass(frozen=True)
class UpdateLosses:
    """What one format does to an optimizer's work."""

    format: Format
    layers: pd.DataFrame  # from `lost_by_layer`
    eps: float | None
    is_in_use: bool  # whether the weights are kept in the format. If not, the rules only say what would happen.

    @property
    def location(self) -> Location:
        return Location(format=self.format.name)

    @property
    def severity(self) -> Severity:
        return Severity.RISKY if self.is_in_use else Severity.INFO

    def words(self, column: str, notable: float, where: str, what: str, advice: str) -> FindingText:
        """Describe one column of the layers. A layer counts as losing if its share is `notable` or more."""
        layers = self.layers
        worst = layers.iloc[layers[column].argmax()]
        losing = int((layers[column] >= notable).sum())
        return FindingText(
            f"{where}, {overall_share(layers, column):.1%} of {what}. {losing:,} of {counted(len(layers), 'tensor')} "
            f"{verb_for_count(losing, 'loses', 'lose')} {notable:.0%} or more. The worst, {worst['name']}, loses "
            f"{worst[column]:.1%}.",
            advice,
            Location(str(worst["name"]), str(worst["module"]), format=self.format.name),
        )


UPDATES: RuleTable[UpdateLosses] = RuleTable()

NOTABLE_UPDATES = 0.5


@UPDATES.rule(
    "lost_updates",
    lambda case: (
        Severity.UNSAFE if case.is_in_use and overall_share(case.layers, "lost_updates") >= 0.9 else case.severity
    ),
    when=lambda case: (case.layers["lost_updates"] >= NOTABLE_UPDATES).any(),
    basis="At a half, a layer loses more updates than it keeps. At nine tenths overall, the model has all but stopped.",
)
def lost_updates(case: UpdateLosses) -> FindingText:
    name = case.format.name
    where = f"In the {name} weights" if case.is_in_use else f"If training kept no fp32 copy of {name} weights"
    advice = "Keep master weights, and any average of them, in fp32. Or use stochastic rounding or Kahan summation."
    return case.words("lost_updates", NOTABLE_UPDATES, where=where, what="updates are rounded away", advice=advice)


_NOTABLE_MOMENTS = 0.01


@UPDATES.rule(
    "lost_moments",
    lambda case: case.severity,
    when=lambda case: (case.layers["lost_moments"] >= _NOTABLE_MOMENTS).any(),
    basis="A second moment of zero makes its update explode, so the bar is the least that the sample can tell: 1%.",
)
def lost_moments(case: UpdateLosses) -> FindingText:
    where = (
        f"With {case.format.name} state" if case.is_in_use else f"If the optimizer's state were in {case.format.name}"
    )
    advice = "Keep the optimizer's state in fp32 or bf16."
    return case.words("lost_moments", _NOTABLE_MOMENTS, where=where, what="Adam's moments become zero", advice=advice)


@UPDATES.rule(
    "eps_underflow",
    lambda case: case.severity,
    when=lambda case: case.eps is not None and 0 < case.eps <= case.format.smallest / 2,
    basis="Half the format's smallest value, or less, rounds to zero.",
)
def eps_underflow(case: UpdateLosses) -> FindingText:
    name = case.format.name
    return FindingText(
        f"Adam's eps, {case.eps:g}, is zero in {name}, so with {name} state a zero moment gives a division by zero.",
        f"Keep the optimizer's state in fp32, or raise eps to {case.format.smallest_normal:.0e}.",
    )


def update_findings(table: pd.DataFrame, eps: float | None, training: bool = True) -> Iterator[Finding]:
    """Judge the lost updates and moments in each format. Unless it is of `training`, a table gives only forecasts."""
    for name, layers in lost_by_layer(table).groupby("format", sort=False):
        stored_in_format = layers[layers["dtype"] == name]
        is_in_use = training and not stored_in_format.empty
        judged = stored_in_format if is_in_use else layers
        yield from UPDATES.findings(UpdateLosses(FORMATS[str(name)], judged, eps=eps, is_in_use=is_in_use))
