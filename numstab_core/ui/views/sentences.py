"""The sentences that open each view of a Run, in Markdown."""

import math
import re

import pandas as pd

from numstab_core.base.phrases import counted, listed
from numstab_core.results.showing.groups import harm_words, harms_of, standing_out
from numstab_core.results.showing.kinds import headline
from numstab_core.results.showing.recommendation import recommend
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.showing.summaries import worst_rows
from numstab_core.results.table import has_steps
from numstab_core.results.vocabulary import Verdict
from numstab_core.results.wording import verb_for_count
from numstab_core.service.viewing import View, rows_of
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.views.tensors.selection import NOTABLE_CHANGE, ChosenFormats


def _noun(rows: pd.DataFrame) -> str:
    return "op" if (rows["recipe"] != "").any() else "tensor"


def _troubled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["verdict"] != Verdict.SAFE]


def _are(count: int, total: int, noun: str) -> str:
    """A part of the whole with its verb, as in "1 of 12 tensors is"."""
    return f"{count:,} of {counted(total, noun)} {verb_for_count(count, 'is', 'are')}"


def worst_fault(rows: pd.DataFrame, measure: Measure, formats: ChosenFormats) -> str:
    """Name the worst of these rows, and say what is wrong with it, or else that nothing is."""
    if formats.of_ops and formats.of_ops[0] is formats.findings[0]:
        worst = formats.of_ops[0]
        where = code(worst.module) if worst.module else "The model"
        return f"**{where} is {worst.severity} in {plain(str(worst.format))} when it runs.** {plain(worst.message)}"
    troubled = _troubled(rows)
    if troubled.empty:
        calm = f"No {_noun(rows)} is risky or unsafe by itself in {plain(' or '.join(formats.names))}."
        return f"**{calm}** {_worst_of_the_calm(rows, measure)}"
    keys = set(zip(troubled["name"], troubled["format"], strict=True))
    names = {name for name, _ in keys}
    about_these = (f for f in formats.findings if (f.name, f.format) in keys or (f.format is None and f.name in names))
    finding = next(about_these, None)
    blamed = troubled
    if finding:
        blamed = troubled[
            (troubled["name"] == finding.name) & ((troubled["format"] == finding.format) | (not finding.format))
        ]
    row = worst_rows(blamed, measure, 1).iloc[0]
    first_step = blamed["step"][(blamed["name"] == row["name"]) & (blamed["verdict"] == row["verdict"])].min()
    since = f" from step {first_step:,}" if has_steps(rows) else ""
    format = "every format" if finding and finding.format is None else plain(row["format"])
    sentences = [f"**{code(row['name'])} is {row['verdict']} in {format}{since}.**"]
    if finding:
        sentences.append(plain(re.sub(f"^{re.escape(finding.name)} ", "It ", finding.message)))
    else:
        sentences.append(f"{measure.label}: {measure.text(measure.of(worst_rows(blamed, measure, 1)).iloc[0])}.")
    if len(names) > 1 and _noun(rows) == "tensor":
        sentences.append(f"In all, {_are(len(names), rows['name'].nunique(), 'tensor')} risky or unsafe.")
    return " ".join(sentences)


def _worst_of_the_calm(rows: pd.DataFrame, measure: Measure) -> str:
    worst = worst_rows(rows, measure, 1)
    name, format = worst["name"].iloc[0], worst["format"].iloc[0]
    value = measure.of(worst).iloc[0]
    if measure.key == "share":
        return f"{code(name)} makes most of the error in {plain(format)}: {value:.0%}."
    if measure.key == "harm":
        return f"{code(name)} does most harm to the output in {plain(format)}: {measure.text(value, '.2g')}."
    return f"{code(name)} comes off worst, in {plain(format)}. {measure.label}: {measure.text(value)}."


def greatest_change(rows: pd.DataFrame) -> str:
    """Name the tensor whose largest value changes most along the steps. `rows` have their `peak_change`."""
    row = rows.iloc[int(rows["peak_change"].to_numpy().argmax())]
    if row["peak_change"] < NOTABLE_CHANGE:
        return f"**No tensor changes much:** the most is {code(row['name'])}, by {row['peak_change']:.2f} times."
    history = rows[(rows["name"] == row["name"]) & (rows["peak"] > 0)]
    first = history.iloc[int(history["step"].to_numpy("int64").argmin())]
    verb = "grows" if row["peak"] > first["peak"] else "shrinks"
    factor = round(row["peak_change"], 2 - math.floor(math.log10(row["peak_change"])))
    return (
        f"**{code(row['name'])} changes most: it {verb} {factor:,g}-fold.** Its largest value goes from "
        f"{first['peak']:.3g} at step {first['step']:,} to {row['peak']:.3g} at step {row['step']:,}."
    )


def outstanding_group(rows: pd.DataFrame, statistics: pd.DataFrame, by: str, kind: str) -> str:
    """Name the group that stands out in the worst of the formats, or say that none does. `kind` is "op type" or so."""
    ranks = rows["verdict"].map({verdict.value: verdict.rank for verdict in Verdict})
    by_format = (
        pd.DataFrame({"rank": ranks, "harm": harms_of(rows)})
        .groupby(rows["format"])
        .agg({"rank": "max", "harm": "sum"})
    )
    format = by_format.sort_values(["rank", "harm"], kind="stable").index[-1]
    groups = statistics[statistics["format"] == format]
    outstanding = standing_out(groups)
    noun = "op call" if _noun(rows) == "op" else "tensor"  # an op has a row for each time that it ran
    in_trouble = int(groups["in_trouble"].sum())
    if outstanding.empty:
        detail = f"Each makes about as much of {harm_words(rows)} as its size would suggest."
        if in_trouble:
            detail = f"{_are(in_trouble, int(groups['tensors'].sum()), noun)} risky or unsafe, whatever their {kind}."
        return f"**No {kind} stands out in {plain(format)}.** {detail}"
    group = outstanding.iloc[0]
    harm, values = _percent(group["part_of_harm"]), _percent(group["part_of_values"])
    detail = f"It makes {harm} of {harm_words(rows)}, with {values} of the values."
    if in_trouble:
        detail = f"Of its {counted(group['tensors'], noun)}, {group['in_trouble']:,} "
        detail += f"{verb_for_count(group['in_trouble'], 'is', 'are')} risky or unsafe."
        detail += f" The other {kind}s have {in_trouble - group['in_trouble'] or 'none'}."
    return f"**In {plain(format)}, {plain(group[by])} stands out.** {detail}"


def _percent(part: float) -> str:
    return f"{part:.0%}" if part >= 0.005 else "under 1%"


def with_advice(sentence: str, view: View, formats: ChosenFormats, rows: pd.DataFrame) -> str:
    """Add the whole model's verdict to a sentence about some of its rows, since the whole can be worse than those."""
    format_rows = rows_of(view)
    whole = plain(headline(view.run))
    if format_rows:
        recommendation = recommend(format_rows, view.run)
        whole = plain(recommendation.headline)
        if recommendation.trouble and _troubled(formats.table).empty and not formats.of_ops:
            whole += f" **Why:** {plain(recommendation.cause)}"
    hidden = _troubled(formats.table[~formats.table["role"].isin(rows["role"].unique())])
    if len(hidden):
        count = counted(hidden["name"].nunique(), "risky or unsafe tensor")
        sentence += f" Not drawn: {count}, with the role {plain(listed(hidden['role'].unique()))}."
    return f"{sentence}  \n**Overall:** {whole}"
