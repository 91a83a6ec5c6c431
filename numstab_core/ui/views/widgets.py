"""Choices, charts and tables as every page shows them. Each choice lives in the address."""

import zlib
from collections.abc import Callable, Sequence

import pandas as pd
import plotly.graph_objects as go
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from numstab_core.charts.parts.style import has_points_to_compare
from numstab_core.charts.report import report_html
from numstab_core.results.run import to_bytes
from numstab_core.results.showing.columns import label_of, labelled, main_columns
from numstab_core.results.showing.export import as_text_cells, defuse, to_csv, to_json
from numstab_core.results.showing.input_text import has_input_text
from numstab_core.results.showing.shown_measures import MEASURES, Measure
from numstab_core.results.showing.summaries import shown_verdicts
from numstab_core.results.table import at_step, has_steps
from numstab_core.results.vocabulary import Role
from numstab_core.service.viewing import View
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked

MOST_ROWS = 5000
_NO_OPTIMIZER = "no optimizer"
_PERCENTAGES = ("share", "weights_share", "inputs_share", "part_of_harm", "part_of_values", "top1")
NO_TOOLBAR = {"displayModeBar": False}  # it would lie over the legend
_TWO_DECIMALS = ("excess_bits", "bits_lost", "sqnr_db", "headroom_bits", "bits", "bits_in", "bits_dropped")


def choose_measure(key: str, choices: Sequence[str]) -> Measure:
    """Draw a choice among these keys of MEASURES. The first is the default."""
    chosen = st.selectbox(
        "Measure", choices, format_func=lambda name: MEASURES[name].label, width=190, **linked(key, choices[0])
    )
    return MEASURES[chosen]


def choose_one(label: str, key: str, choices: Sequence[str], default: str | None = None) -> str:
    """Draw a row of buttons, by default with the first chosen. A single choice needs none."""
    if len(choices) == 1:
        return choices[0]
    default = default or choices[0]
    return str(st.segmented_control(label, choices, default=default, required=True, wrap=True, **linked(key, default)))


def choose_step(table: pd.DataFrame) -> pd.DataFrame:
    """Draw a choice among the table's steps, and return the rows of that step. The last is the default."""
    if not has_steps(table):
        return table
    steps = sorted(map(int, table["step"].dropna().unique()), reverse=True)
    step = st.selectbox("Step", steps, key="step", bind="query-params", width=160)
    return at_step(table, step)


def rows_at_chosen_step(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of the step that `choose_step` has drawn a choice of."""
    return at_step(table, st.session_state.get("step"))


def choose_role(table: pd.DataFrame, with_all: bool = True) -> pd.DataFrame:
    """Draw a choice among the roles of the table's tensors, and return the rows of that role."""
    present = set(table["role"].unique())
    if with_all and present <= {Role.WEIGHT, Role.BUFFER}:  # a checkpoint, with nothing to tell apart
        return table
    roles = [role for role in map(str, Role) if role in present]
    roles.sort(key=lambda role: role != "activation")
    if with_all and len(roles) > 1:
        roles.insert(0, "all")
        if Role.OPTIMIZER in roles:  # Adam's state is two tensors for each weight, and would crowd the weights out
            roles.insert(0, _NO_OPTIMIZER)
    role = st.selectbox("Role", roles, width=140, **linked("role", roles[0])) if len(roles) > 1 else roles[0]
    if role == _NO_OPTIMIZER:
        return table[table["role"] != Role.OPTIMIZER]
    return table if role == "all" else table[table["role"] == role]


def wide(name: str) -> DeltaGenerator:
    """A container for a chart whose labels need room. On a phone it scrolls sideways, and is not squeezed."""
    return st.container(key=f"wide_{name}")


def chart(figure: go.Figure, description: str, caption: str = "") -> None:
    """Draw a chart with its caption, unless it would be an empty grid or a single dot."""
    if has_points_to_compare(figure):
        st.plotly_chart(figure, config=NO_TOOLBAR, alt=description)
        if caption:
            st.caption(caption)


def clickable_chart(figure: go.Figure, description: str, name: str, on_click: Callable[[int], None]) -> None:
    """Draw a chart whose points carry an id, which a click passes to `on_click`.

    It gets a new key after each click, so the same point can be clicked again.
    """
    clicks_key = f"{name}_clicks"
    key = f"{name}_{st.session_state.get(clicks_key, 0)}"

    def clicked() -> None:
        st.session_state[clicks_key] = st.session_state.get(clicks_key, 0) + 1
        points = st.session_state[key]["selection"]["points"]
        if points:
            on_click(int(points[0]["customdata"]))

    with wide(name):
        st.plotly_chart(figure, key=key, on_select=clicked, selection_mode="points", config=NO_TOOLBAR, alt=description)


def table(frame: pd.DataFrame, name: str, number_format: str = "%.4g") -> None:
    """Draw a table under the labels that people use, and a button that downloads the same at full precision."""
    formats = {
        label_of(column): st.column_config.NumberColumn(
            format=_number_format(column, number_format),
            help=MEASURES[column].explanation if column in MEASURES else None,
        )
        for column in map(str, frame.select_dtypes("float"))
    }
    # Defused here too, since the table's own toolbar can copy and export it.
    shown = defuse(as_text_cells(labelled(frame.head(MOST_ROWS))))
    st.dataframe(shown, hide_index=True, placeholder="NaN", column_config=formats)
    table_download(frame, name)


def _number_format(column: str, usual: str) -> str:
    if column in _PERCENTAGES:
        return "percent"
    return "%.2f" if column in _TWO_DECIMALS else usual


def table_download(frame: pd.DataFrame, name: str) -> None:
    if len(frame) > MOST_ROWS:
        st.caption(f"The first {MOST_ROWS:,} of {len(frame):,} rows. The download has them all.")
    download("CSV", lambda: to_csv(labelled(frame)), f"{name}.csv", "text/csv")


def rows_table(rows: pd.DataFrame, measure: Measure, name: str) -> None:
    """Draw rows of a Run's table, starting with the measure that the page's chart draws."""
    table(main_columns(rows, measure), name)


def run_downloads(view: View) -> None:
    run = view.run
    if len(view.answer.runs) > 1:
        st.caption(plain(f"These downloads hold only {view.variant}. Choose another in the sidebar to download that."))
    with st.container(horizontal=True):
        download("Report", lambda: report_html(run), "numstab.html", "text/html")
        if has_input_text(run):
            download("Report with your text", lambda: report_html(run, include_text=True), "numstab.html", "text/html")
        download("All rows as CSV", lambda: to_csv(run.table.assign(verdict=shown_verdicts)), "numstab.csv", "text/csv")
        download("JSON", lambda: to_json(run), "numstab.json", "application/json")
        download("Save as .numstab", lambda: to_bytes(run), "results.numstab", "application/octet-stream")


def download(label: str, make: Callable[[], str | bytes], file_name: str, mime: str) -> None:
    """Draw a download button. `make` gives the content, and is called only on a click."""
    key = f"download_{zlib.crc32(f'{label} {file_name}'.encode())}"  # browser.js knows a download by this
    st.download_button(label, make, file_name, mime, key=key, on_click="ignore", icon=":material/download:")
