"""The sentence that opens each page, in Markdown."""

import pandas as pd

from numstab_core.base.phrases import listed
from numstab_core.results.measures import Measure
from numstab_core.results.table import has_steps
from numstab_core.results.verdicts import Thresholds
from numstab_core.ui.text import code, plain


def first_problem(table: pd.DataFrame) -> str:
    problems = table.loc[table["verdict"] != "safe", ["step", "position", "name", "format", "verdict"]].sort_values(
        ["step", "position"], kind="stable"
    )
    if problems.empty:
        means = table.groupby("format", sort=False)["bits_lost"].mean()
        losses = listed(f"{bits:.1f} in {plain(format)}" for format, bits in means.items())
        return f"**Nothing is risky or unsafe.** The mean loss, in bits, is {losses}."
    first = problems.iloc[0]
    when = f" at step {first['step']:,}" if has_steps(table) else ""
    return (
        f"**{problems['name'].nunique():,} of {table['name'].nunique():,} are risky or unsafe.** "
        f"The first is {code(first['name'])}{when}, which is {first['verdict']} in {plain(first['format'])}."
    )


def worst_group(statistics: pd.DataFrame, measure: Measure, format: str, thresholds: Thresholds) -> str:
    overall, groups = statistics.iloc[0], statistics.iloc[1:]
    worst = groups.sort_values(["share_above", "mean"], ascending=False, na_position="first").iloc[0]
    lead = f"**In {plain(format)}, {plain(worst.iloc[0])} fares worst:**"
    above = f"above the threshold, an excess loss of {thresholds.max_excess_bits:g} bit"
    if overall["above_threshold"]:
        own, everywhere = (f"{row['above_threshold']:,} of {row['count']:,}" for row in (worst, overall))
        return f"{lead} {own} are {above}. Overall, {everywhere} are."
    if overall["max"] == 0:
        return f"**In {plain(format)}, this measure is zero throughout.** Nothing is {above}."
    means = f"{worst['mean']:.2f} {measure.unit} on average, against {overall['mean']:.2f} overall"
    return f"{lead} {means}. Nothing is {above}."


def worst_row(worst_first: pd.DataFrame, measure: Measure) -> str:
    row, value = worst_first.iloc[0], measure.of(worst_first).iloc[0]
    lead = "**Every cell is safe.** The worst is" if row["verdict"] == "safe" else f"**The worst is {row['verdict']}:**"
    return (
        f"{lead} {code(row['name'])} in {plain(row['format'])}. {measure.label}: {value:.3g} {measure.unit}".strip()
        + "."
    )
