"""Several candidates side by side, at the top of Compare."""

import streamlit as st

from numstab_core.charts.tensors.ranking_chart import ranking_chart
from numstab_core.results.ranking import Ranking
from numstab_core.service.requests import Request
from numstab_core.service.viewing import View
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import headings, widgets


def ranking(view: View, form: Request | None) -> None:
    """Draw the answer, its chart and its table. `form` is the request that the page's fields hold."""
    answer = view.answer
    ranked = Ranking(answer.runs)
    headings.heading(answer, ranked.headline, form=form)
    for failure in answer.run_error.splitlines():
        st.error(plain(failure))
    caption = f"{ranked.floor_sentence} A cross marks a candidate with a fault that is not rounding."
    widgets.chart(ranking_chart(ranked, view.run.thresholds), "Size against error", plain(caption))
    widgets.table(ranked.table.drop(columns="fault").dropna(axis="columns", how="all"), "ranking")
    for candidate in ranked.candidates:
        if candidate.fault:
            st.markdown(f"**{plain(candidate.name)}:** {plain(candidate.fault)}")
