"""The top of Home and Model run: what to do with the model and why, and its verdict in every format."""

from collections.abc import Sequence

import pandas as pd
import streamlit as st

from numstab_core.charts.verdict_chart import verdict_chart
from numstab_core.results.showing.format_rows import FormatRow
from numstab_core.results.showing.recommendation import Recommendation
from numstab_core.service.requests import Request
from numstab_core.service.viewing import View
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.views import headings, widgets


def advice(view: View, recommendation: Recommendation, form: Request | None = None) -> None:
    """Draw the headline, its cause and the steps. `form` is what the page's form would send now."""
    headings.heading(view.answer, recommendation.headline, form=form, subject=view.run.source)
    lines = [f"**Why:** {plain(recommendation.cause)}"] if recommendation.cause else []
    for index, step in enumerate(recommendation.steps):
        label = "" if index else "**What to do:** "
        lines.append(f"{label}{plain(step.text)} {code(step.code) if step.code else ''}".strip())
    if lines:
        st.markdown("  \n".join(lines))


def chart(view: View, rows: Sequence[FormatRow], chosen: str, key: str) -> None:
    """Draw the rows. A click on one sets the widget with this `key` to its name. A single row is said in words."""
    if len(rows) == 1:
        st.markdown(plain(f"Rounded: {rows[0].rounded}. It has {rows[0].error_text}, and is {rows[0].verdict}."))
        return
    figure = verdict_chart(rows, view.run.thresholds, chosen)
    description = "The error, size and verdict of each format"
    widgets.clickable_chart(
        figure, description, "verdicts", lambda index: st.session_state.update({key: rows[index].name})
    )
    notes = ["Click a row for its checks."]
    if any(row.is_worse_than_its_mean for row in rows):
        notes.append(
            "A verdict also rests on the worst examples, the task and the range, so it can be worse than its mark."
        )
    if any(row.bits < 16 for row in rows):
        notes.append("Below 16 bits, all that is not quantised keeps its size.")
    st.caption(" ".join(notes))


def table(rows: Sequence[FormatRow]) -> None:
    """Fold away the chart's figures, as a table to read or download."""
    frame = pd.DataFrame(
        {
            "format": row.name,
            "rounded": row.rounded,
            "verdict": row.verdict,
            "reason": row.reason,
            "bytes": row.bytes_after,
            "kl": row.output.kl if row.output else None,
            "top1": row.output.top1 if row.output else None,
            "sqnr_db": row.sqnr_db,
        }
        for row in rows
    )
    with st.expander("Every format, as a table", type="compact"):
        widgets.table(frame.dropna(axis=1, how="all"), "formats")
