"""What Timeline, Op types and Heatmaps share: the choice of formats, of a measure, and of a tensor to follow."""

from dataclasses import dataclass

import pandas as pd
import streamlit as st

from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.showing.shown_measures import MEASURES, Measure, measures_of, telling_measure
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import RunKind, Severity, Verdict
from numstab_core.service.viewing import View, runs_by_format
from numstab_core.ui.state.choices import linked
from numstab_core.ui.views import widgets

NOTABLE_CHANGE = 2  # times, of a tensor's largest value along the steps
_WORST = "The worst at each step"
_MOST_LISTED = 500  # tensors, of those that change most


@dataclass(frozen=True)
class ChosenFormats:
    """The formats that a page draws, with all their rows and the findings about those."""

    names: list[str]
    table: pd.DataFrame
    findings: tuple[Finding, ...]  # the serious ones, worst first
    of_ops: tuple[Finding, ...]  # those of them that only running a checkpoint's model has shown


def choose_formats(view: View) -> ChosenFormats:
    """Draw the choice of formats. It opens on fp16 and bf16, or on the scheme that the sidebar has chosen."""
    runs = runs_by_format(view)
    usual = [format for format in runs if format in MODEL_FORMATS]
    if not set(usual) & set(view.run.verdicts):
        usual = [format for format in runs if format in view.run.verdicts][:2]
    names = usual
    if len(runs) > 1:
        options = linked("shown", usual, owner=tuple(runs))
        chosen = st.segmented_control(
            "Formats to draw", list(runs), selection_mode="multi", default=usual, wrap=True, **options
        )
        names = [format for format in runs if format in chosen] or usual
    distinct_runs = list({id(runs[format]): runs[format] for format in names}.values())
    table = pd.concat([run.table[run.table["format"].isin(names)] for run in distinct_runs], ignore_index=True)
    findings = (finding for run in distinct_runs for finding in run.findings if finding.format in (None, *names))
    serious = worst_first(finding for finding in findings if finding.is_serious)
    stored_names = set(table["name"].unique())
    was_run = view.run.kind == RunKind.SCAN and view.run.ran_a_model
    of_ops = tuple(finding for finding in serious if was_run and finding.op and finding.name not in stored_names)
    return ChosenFormats(names, _with_blame(table, of_ops), serious, of_ops)


def _with_blame(table: pd.DataFrame, findings: tuple[Finding, ...]) -> pd.DataFrame:
    """Give a module's stored tensors the verdict of what it computes, where a run has found one of its ops at fault."""
    for finding in reversed(findings):
        is_inside = (table["module"] + ".").str.startswith(f"{finding.module}.")
        is_blamed = is_inside & (table["format"] == finding.format)
        is_raised = is_blamed & (table["verdict"] != Verdict.UNSAFE)
        table = table.assign(verdict=table["verdict"].mask(is_raised, Severity(finding.severity).verdict))
    return table


def choose_measure(key: str, run: Run, rows: pd.DataFrame, for_a_trace: str = "share") -> Measure:
    """Draw the choice of a measure for these rows. `for_a_trace` is the one that the page opens a trace on."""
    usual = presentation(run).measure or telling_measure(rows, run.thresholds)
    if run.kind == RunKind.TRACE:  # a quantised layer is judged by its share alone
        usual = MEASURES["share" if TraceDetails.of(run).scheme else for_a_trace]
    return widgets.choose_measure(key, measures_of(rows, usual.key))


def choose_followed_tensor(rows: pd.DataFrame) -> pd.DataFrame:
    """Draw a choice of the tensor to follow along the steps, and return its rows, or for the worst at each step, all.

    It opens on the one that changes most, if any changes much. `rows` have their `peak_change`.
    """
    changes = rows.groupby("name")["peak_change"].max().nlargest(_MOST_LISTED)
    names = [*changes.index, _WORST] if changes.iloc[0] >= NOTABLE_CHANGE else [_WORST, *changes.index]
    name = st.selectbox("Tensor", names, width=340, **linked("followed", names[0]))
    return rows if name == _WORST else rows[rows["name"] == name]
