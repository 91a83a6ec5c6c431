"""A Run's verdict cards and findings."""

from typing import Literal

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import counted, size_text
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.details import TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.kinds import output_text, presentation
from numstab_core.results.showing.summaries import (
    FormatSummary,
    finding_title,
    format_summaries,
    group_findings,
    unread_first,
)
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Recipe
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import widgets

# The theme gives these names the charts' verdict colours.
_BADGES: dict[str, tuple[Literal["green", "orange", "red", "gray"], str]] = {
    "safe": ("green", ":material/check_circle:"),
    "risky": ("orange", ":material/warning:"),
    "unsafe": ("red", ":material/dangerous:"),
    "pass": ("green", ":material/check_circle:"),
    "inconclusive": ("orange", ":material/help:"),
    "fail": ("red", ":material/dangerous:"),
    "info": ("gray", ":material/info:"),
}


def badge(level: str) -> None:
    colour, icon = _BADGES[level]
    st.badge(level, icon=icon, color=colour)


def _memory(summary: FormatSummary) -> str:
    saved = summary.bytes_before - summary.bytes_after
    return f"saves {size_text(saved)}" if saved > 0 else f"adds {size_text(-saved)}" if saved else "same size"


def cards(run: Run) -> None:
    summaries = format_summaries(run)
    with st.grid(3 if len(summaries) in (5, 6) else 4, min_column_width=180):
        for summary in summaries:
            with st.container(border=True, gap="xsmall", height="stretch"):
                with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
                    st.markdown(f"**{plain(summary.title)}**", width="content")
                    badge(summary.verdict)
                if summary.bytes_before:
                    label = f"From {size_text(summary.bytes_before)}, {_memory(summary)}"
                    st.metric(label, size_text(summary.bytes_after))
                st.caption("  \n".join(presentation(run).card_notes(run, summary)))


def findings(run: Run) -> None:
    groups = group_findings(run.findings)
    serious, notes = ([group for group in groups if group[0].is_serious == wanted] for wanted in (True, False))
    if not serious:
        st.write("Nothing unsafe or risky was found.")
    for group in serious:
        _finding(group)
    if notes:
        with st.expander(f"{counted(sum(map(len, notes)), 'note')}, with no effect on the verdict"):
            for group in notes:
                _finding(group)


def _finding(group: list[Finding]) -> None:
    """The worst of a group in full, and the rest in a table."""
    worst = group[0]
    with st.container(border=True, gap="xsmall"):
        with st.container(horizontal=True, vertical_alignment="center"):
            badge(worst.severity)
            st.markdown(f"**{plain(finding_title(worst))}**", width="content")
        st.text(worst.message)
        st.caption(plain(worst.advice))
        if len(group) > 1:
            with st.expander(f"{len(group) - 1:,} more like it", type="compact"):
                rest = pd.DataFrame({"finding": finding.message, "advice": finding.advice} for finding in group[1:])
                widgets.table(rest, f"{worst.severity}_{worst.kind}_{worst.format or 'all'}")


def grid(variants: dict[str, Run], chosen: Run) -> None:
    """A model's verdict under each recipe and format, and each scheme. A button makes one the one that pages show."""
    keys = [key for format in MODEL_FORMATS for recipe in Recipe if (key := f"{recipe} {format}") in variants]
    _runs(variants, keys, chosen, max(len(keys) // len(MODEL_FORMATS), 2))
    if schemes := [key for key in variants if key not in keys]:
        _runs(variants, schemes, chosen, 3)


def _meaning(details: TraceDetails) -> str:
    if details.onnx:
        return (
            "With the types that the file has" if details.recipe is Recipe.LOAD else "Every node and constant is cast"
        )
    if (scheme := details.scheme) is None:
        return details.recipe.meaning
    return f"Weights in {scheme.weights}" + (f", and activations in {scheme.activations}" if scheme.activations else "")


def _runs(variants: dict[str, Run], keys: list[str], chosen: Run, columns: int) -> None:
    with st.grid(columns, min_column_width=180):
        for key in keys:
            run, details = variants[key], TraceDetails.of(variants[key])
            with st.container(border=True, gap="xsmall", height="stretch"):
                with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center"):
                    st.button(
                        plain(key),
                        type="primary" if run is chosen else "secondary",
                        help=plain(_meaning(details)),
                        on_click=st.session_state.update,
                        args=({"variant": key},),
                        size="small",
                    )
                    badge(run.verdict)
                st.caption(output_text(run))
                if generated := details.generated:
                    same = generated.candidate == generated.reference
                    st.text("Writes the same text." if same else f"Writes: {generated.candidate!r}")


def skipped(run: Run) -> None:
    if run.skipped:
        with st.expander(
            f"{counted(len(run.skipped), 'item')} not measured", expanded=any(entry.unread for entry in run.skipped)
        ):
            widgets.table(pd.DataFrame(map(vars, unread_first(run))), "skipped")
