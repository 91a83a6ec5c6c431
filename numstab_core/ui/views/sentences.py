"""The sentence that opens each view of a Run, in Markdown."""

import pandas as pd

from numstab_core.base.phrases import counted
from numstab_core.results.run import Run
from numstab_core.results.showing.kinds import headline
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.results.table import has_steps
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Verdict
from numstab_core.results.wording import agreeing
from numstab_core.ui.markdown import code, plain


def worst_fault(rows: pd.DataFrame, measure: Measure) -> str:
    """Along steps, it names the step at which that tensor first has that verdict."""
    worst = worst_rows(rows, measure, 1)
    row, value = worst.iloc[0], f"{measure.label}: {measure.text(measure.of(worst).iloc[0])}"
    if row["verdict"] == Verdict.SAFE:
        where = f"{code(row['name'])} in {plain(row['format'])}" + _at(row["step"], rows)
        return f"**None of these is risky or unsafe by itself.** The worst is {where}. {value}."
    same = rows[(rows[["name", "format", "verdict"]] == row[["name", "format", "verdict"]]).all(axis=1)]
    troubled = rows["name"][rows["verdict"] != Verdict.SAFE].nunique()
    return (
        f"**The worst is {code(row['name'])}, which is {row['verdict']} in {plain(row['format'])}"
        f"{_at(same['step'].min(), rows)}.** In all, {_share(troubled, rows['name'].nunique())} risky or unsafe."
    )


def _share(some: int, among: int) -> str:
    """With its verb, as in "1 of 12 tensors is"."""
    return f"{some:,} of {counted(among, 'tensor')} {agreeing(some, 'is', 'are')}"


def _at(step: int, rows: pd.DataFrame) -> str:
    return f" at step {step:,}" if has_steps(rows) else ""


def worst_group(statistics: pd.DataFrame, measure: Measure, format: str, thresholds: Thresholds) -> str:
    overall, groups = statistics.iloc[0], statistics.iloc[1:]
    worst = groups.sort_values(["share_above", "mean"], ascending=False, na_position="first").iloc[0]
    lead = f"**In {plain(format)}, {plain(worst.iloc[0])} fares worst:**"
    harm, loss = (
        f"a harm of {thresholds.risky_kl:g}",
        f"an excess loss of {thresholds.max_excess_bits:g} {agreeing(thresholds.max_excess_bits, 'bit', 'bits')}",
    )
    above = f"above the threshold, {harm if measure.key == 'harm' else loss}"
    if overall["above_threshold"]:
        own, everywhere = (_share(row["above_threshold"], row["count"]) for row in (worst, overall))
        return f"{lead} {own} {above}. Overall, {everywhere}."
    if overall["max"] == 0:
        return f"**In {plain(format)}, this measure is zero throughout.** Nothing is {above}."
    means = f"{measure.text(worst['mean'])} on average, against {measure.text(overall['mean'])} overall"
    return f"{lead} {means}. Nothing is {above}."


def with_verdicts(sentence: str, run: Run, rows: pd.DataFrame) -> str:
    """A view shows some rows, one by one. The whole can be worse, through the others or through all at once."""
    others = run.table[~run.table["role"].isin(rows["role"].unique()) & (run.table["verdict"] != Verdict.SAFE)]
    hidden = others["name"].nunique()
    note = f" The chosen role leaves out {counted(hidden, 'risky or unsafe tensor')}." * bool(hidden)
    return f"{sentence}  \n{plain(headline(run))}{note}"
