"""Choices, charts and tables as every page shows them. Each choice lives in the address."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st

from numstab_core.charts.report import report_html
from numstab_core.results.run import Run, to_bytes
from numstab_core.results.showing.export import as_text_cells, defuse, to_csv, to_json
from numstab_core.results.showing.input_text import has_input_text
from numstab_core.results.showing.shown_measures import MEASURES, Measure
from numstab_core.results.showing.summaries import shown_verdicts
from numstab_core.results.table import at_step, has_steps
from numstab_core.results.vocabulary import Role
from numstab_core.ui.state.choices import linked

_ROW_COLUMNS = [
    "step", "name", "format", "verdict", "op_type", "role", "harm", "share", "excess_bits", "bits_lost", "bits_dropped",
    "sqnr_db", "cosine", "headroom_bits", "overflow", "underflow", "nan", "inf", "max_abs_error", "max_rel_error",
    "max_ulp_error", "min", "max", "mean", "std", "dtype", "shape", "bytes_before", "bytes_after",
]  # fmt: skip
MOST_ROWS = 5000
_ROOMY_PIXELS = 680
_NO_OPTIMIZER = "no optimizer"
_OPTIONAL_COLUMNS = ("step", "harm", "share", "bits_dropped", "cosine", "max_ulp_error")
_TWO_DECIMALS = ("excess_bits", "bits_lost", "sqnr_db", "headroom_bits", "bits", "bits_in", "bits_dropped")


def choose_measure(key: str, choices: Sequence[str]) -> Measure:
    """Draw a choice among these keys of MEASURES. The first is the default."""
    chosen = st.selectbox(
        "Measure", choices, format_func=lambda name: MEASURES[name].label, width=220, **linked(key, choices[0])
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


def choose_role(table: pd.DataFrame, with_all: bool = True) -> pd.DataFrame:
    """Draw a choice among the roles of the table's tensors, and return the rows of that role."""
    present = set(table["role"].unique())
    roles = [role for role in map(str, Role) if role in present]
    roles.sort(key=lambda role: role != "activation")
    if with_all and len(roles) > 1:
        roles.insert(0, "all")
        if Role.OPTIMIZER in roles:  # Adam's state is two tensors for each weight, and would crowd the weights out
            roles.insert(0, _NO_OPTIMIZER)
    role = choose_one("Role", "role", roles)
    if role == _NO_OPTIMIZER:
        return table[table["role"] != Role.OPTIMIZER]
    return table if role == "all" else table[table["role"] == role]


@contextmanager
def wide(name: str) -> Iterator[None]:
    """Give room to a chart whose labels need it. On a phone it scrolls sideways, and is not squeezed."""
    st.html(f"<style>.st-key-{name} {{overflow-x: auto}} .st-key-{name} > div {{min-width: {_ROOMY_PIXELS}px}}</style>")
    with st.container(key=name):
        yield


def chart(figure: go.Figure, description: str) -> None:
    st.plotly_chart(figure, config={"displaylogo": False}, alt=description)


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

    config = {"displayModeBar": False}
    with wide(f"wide_{name}"):
        st.plotly_chart(figure, key=key, on_select=clicked, selection_mode="points", config=config, alt=description)


def table(frame: pd.DataFrame, name: str, number_format: str = "%.4g", **columns: Any) -> None:
    """Draw a table, and a button that downloads it at full precision."""
    _draw_table(frame, number_format, columns)
    table_download(frame, name)


def _draw_table(frame: pd.DataFrame, number_format: str, columns: dict[str, Any]) -> None:
    formats = {
        str(column): st.column_config.NumberColumn(
            format="%.2f" if column in _TWO_DECIMALS else number_format,
            help=MEASURES[column].explanation if column in MEASURES else None,
        )
        for column in frame.select_dtypes("float")
    }
    # Defused here too, since the table's own toolbar can copy and export it.
    shown = defuse(as_text_cells(frame.head(MOST_ROWS)))
    st.dataframe(shown, hide_index=True, placeholder="NaN", column_config=formats | columns)


def table_download(frame: pd.DataFrame, name: str) -> None:
    if len(frame) > MOST_ROWS:
        st.caption(f"The first {MOST_ROWS:,} of {len(frame):,} rows. The download has them all.")
    download("CSV", lambda: to_csv(frame), f"{name}.csv", "text/csv", key=f"download_{name}")


def rows_table(rows: pd.DataFrame, name: str) -> None:
    """Draw rows of a Run's table, with the columns that people look at first."""
    unused = {column for column in _OPTIONAL_COLUMNS if rows[column].isna().all()}
    if not rows["bytes_before"].any():
        unused |= {"bytes_before", "bytes_after"}
    columns = [column for column in _ROW_COLUMNS if column not in unused]
    shown = rows.head(MOST_ROWS)
    _draw_table(shown.assign(verdict=shown_verdicts(shown))[columns], "%.4g", {})
    table_download(rows[columns], name)


def run_downloads(run: Run) -> None:
    with st.container(horizontal=True):
        download("Report", lambda: report_html(run), "numstab.html", "text/html")
        if has_input_text(run):
            download("Report with your text", lambda: report_html(run, include_text=True), "numstab.html", "text/html")
        download("All rows as CSV", lambda: to_csv(run.table), "numstab.csv", "text/csv")
        download("JSON", lambda: to_json(run), "numstab.json", "application/json")
        download("Save as .numstab", lambda: to_bytes(run), "results.numstab", "application/octet-stream")


def download(label: str, make: Callable[[], str | bytes], file_name: str, mime: str, key: str | None = None) -> None:
    """Draw a download button. `make` gives the content, and is called only on a click."""
    st.download_button(label, make, file_name, mime, key=key, on_click="ignore", icon=":material/download:")
