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
from numstab_core.results.wording import verb_for_count
from numstab_core.ui.markdown import code, plain


def worst_fault(rows: pd.DataFrame, measure: Measure) -> str:
    """Name the worst of these rows. Along steps, it names the step at which that tensor first has that verdict."""
    worst = worst_rows(rows, measure, 1)
    row = worst.iloc[0]
    if row["verdict"] == Verdict.SAFE:
        where = f"{code(row['name'])} in {plain(row['format'])}{_at_step(row['step'], rows)}"
        figure = f"{measure.label}: {measure.text(measure.of(worst).iloc[0])}"
        return f"**None of these is risky or unsafe by itself.** The worst is {where}. {figure}."
    identity = ["name", "format", "verdict"]
    first_step = rows[(rows[identity] == row[identity]).all(axis=1)]["step"].min()
    troubled_count = rows["name"][rows["verdict"] != Verdict.SAFE].nunique()
    return (
        f"**The worst is {code(row['name'])}, which is {row['verdict']} in {plain(row['format'])}"
        f"{_at_step(first_step, rows)}.** In all, {_tensors_are(troubled_count, rows['name'].nunique())} "
        "risky or unsafe."
    )


def _tensors_are(count: int, total: int) -> str:
    """A share of the tensors with its verb, as in "1 of 12 tensors is"."""
    return f"{count:,} of {counted(total, 'tensor')} {verb_for_count(count, 'is', 'are')}"


def _at_step(step: int, rows: pd.DataFrame) -> str:
    return f" at step {step:,}" if has_steps(rows) else ""


def worst_group(statistics: pd.DataFrame, measure: Measure, format: str, thresholds: Thresholds) -> str:
    """Name the group that fares worst in a table of `loss_statistics`, whose first row is for all groups together."""
    overall = statistics.iloc[0]
    groups = statistics.iloc[1:]
    worst = groups.sort_values(["share_above", "mean"], ascending=False, na_position="first").iloc[0]
    lead = f"**In {plain(format)}, {plain(worst.iloc[0])} fares worst:**"
    if measure.key == "harm":
        threshold = f"a harm of {thresholds.risky_kl:g}"
    else:
        bits = thresholds.max_excess_bits
        threshold = f"an excess loss of {bits:g} {verb_for_count(bits, 'bit', 'bits')}"
    above = f"above the threshold, {threshold}"
    if overall["above_threshold"]:
        in_group = _tensors_are(worst["above_threshold"], worst["count"])
        in_all = _tensors_are(overall["above_threshold"], overall["count"])
        return f"{lead} {in_group} {above}. Overall, {in_all}."
    if overall["max"] == 0:
        return f"**In {plain(format)}, this measure is zero throughout.** Nothing is {above}."
    means = f"{measure.text(worst['mean'])} on average, against {measure.text(overall['mean'])} overall"
    return f"{lead} {means}. Nothing is {above}."


def with_verdicts(sentence: str, run: Run, rows: pd.DataFrame) -> str:
    """Add the whole run's headline to a sentence about some of its rows, since the whole can be worse than those."""
    table = run.table
    is_hidden = ~table["role"].isin(rows["role"].unique())
    hidden_count = table["name"][is_hidden & (table["verdict"] != Verdict.SAFE)].nunique()
    text = f"{sentence}  \n{plain(headline(run))}"
    if hidden_count:
        text += f" The chosen role leaves out {counted(hidden_count, 'risky or unsafe tensor')}."
    return text
