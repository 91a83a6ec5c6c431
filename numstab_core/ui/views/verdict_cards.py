"""A Run's verdict cards and findings."""

from collections.abc import Sequence
from typing import Literal

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from numstab_core.base.phrases import counted, size_text
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.checks import Check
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
    "passed": ("green", ":material/check_circle:"),
    "open": ("orange", ":material/help:"),
    "failed": ("red", ":material/dangerous:"),
    "info": ("gray", ":material/info:"),
}


def badge(level: str) -> None:
    colour, icon = _BADGES[level]
    st.badge(level, icon=icon, color=colour)


def card() -> DeltaGenerator:
    """The frame of one card in a grid."""
    return st.container(border=True, gap="xsmall", height="stretch")


def card_header() -> DeltaGenerator:
    """A card's first row, with its title on the left and its badge on the right."""
    return st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="center")


def _size_change(summary: FormatSummary) -> str:
    saved = summary.bytes_before - summary.bytes_after
    if saved == 0:
        return "same size"
    return f"saves {size_text(saved)}" if saved > 0 else f"adds {size_text(-saved)}"


def cards(run: Run) -> None:
    """Draw a card for each format, with its verdict and its size."""
    summaries = format_summaries(run)
    with st.grid(3 if len(summaries) in (5, 6) else 4, min_column_width=180):
        for summary in summaries:
            with card():
                with card_header():
                    st.markdown(f"**{plain(summary.title)}**", width="content")
                    badge(summary.verdict)
                if summary.bytes_before:
                    label = f"From {size_text(summary.bytes_before)}, {_size_change(summary)}"
                    st.metric(label, size_text(summary.bytes_after))
                st.caption("  \n".join(presentation(run).card_notes(run, summary)))


def checks(listed: Sequence[Check]) -> None:
    """Draw the checks that a verdict rests on, a line for each. A result from before they were listed has none."""
    if not listed:
        return
    st.subheader("Checks", anchor=False)
    with st.container(border=True, gap="xsmall"):
        for check in listed:
            status_column, text_column = st.columns([1, 7])
            with status_column:
                badge(check.status)
            text_column.markdown(f"**{plain(check.name)}.** {plain(check.text)}")


def findings(run: Run) -> None:
    """Draw the findings that decide the verdict, and fold the others away."""
    groups = group_findings(run.findings)
    serious = [group for group in groups if group[0].is_serious]
    notes = [group for group in groups if not group[0].is_serious]
    if not serious:
        st.write("Nothing unsafe or risky was found.")
    for group in serious:
        _finding(group)
    if notes:
        with st.expander(f"{counted(sum(map(len, notes)), 'note')}, with no effect on the verdict"):
            for group in notes:
                _finding(group)


def _finding(group: list[Finding]) -> None:
    """Draw the worst of a group in full, and the rest in a table."""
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
    """Draw a model's verdict under each recipe and format, and each scheme. A card's button makes pages show it."""
    possible = [f"{recipe} {format}" for format in MODEL_FORMATS for recipe in Recipe]
    recipes = [key for key in possible if key in variants]
    _run_cards(variants, recipes, chosen, columns=max(len(recipes) // len(MODEL_FORMATS), 2))
    schemes = [key for key in variants if key not in recipes]
    if schemes:
        _run_cards(variants, schemes, chosen, columns=3)


def _how_it_ran(details: TraceDetails) -> str:
    if details.onnx and details.recipe is Recipe.LOAD:
        return "With the types that the file has"
    if details.onnx:
        return "Every node and constant is cast"
    scheme = details.scheme
    if scheme is None:
        return details.recipe.meaning
    if scheme.activations:
        return f"Weights in {scheme.weights}, and activations in {scheme.activations}"
    return f"Weights in {scheme.weights}"


def _run_cards(variants: dict[str, Run], keys: list[str], chosen: Run, columns: int) -> None:
    with st.grid(columns, min_column_width=180):
        for key in keys:
            run = variants[key]
            details = TraceDetails.of(run)
            with card():
                with card_header():
                    st.button(
                        plain(key),
                        type="primary" if run is chosen else "secondary",
                        help=plain(_how_it_ran(details)),
                        on_click=st.session_state.update,
                        args=({"variant": key},),
                        size="small",
                    )
                    badge(run.verdict)
                st.caption(output_text(run))
                generated = details.generated
                if generated:
                    same = generated.candidate == generated.reference
                    st.text("Writes the same text." if same else f"Writes: {generated.candidate!r}")


def skipped(run: Run) -> None:
    """List what was not measured. The list starts open if anything could not be read."""
    if run.skipped:
        with st.expander(
            f"{counted(len(run.skipped), 'item')} not measured", expanded=any(entry.unread for entry in run.skipped)
        ):
            widgets.table(pd.DataFrame(map(vars, unread_first(run))), "skipped")
