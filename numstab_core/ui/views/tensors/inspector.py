"""One tensor up close: its figures, its error map with zoom, and its exponent histogram."""

import re
from typing import Any

import pandas as pd
import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.charts.tensors.error_map_chart import error_cells, error_map_chart
from numstab_core.charts.tensors.exponents import exponent_histogram
from numstab_core.numerics.arrays import matrix_shape
from numstab_core.numerics.formats import FORMATS, MODEL_FORMATS
from numstab_core.numerics.scaled.targets import table_format
from numstab_core.results.bulk import bulk_rms
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import NOT_JUDGED, shown_verdicts, worst_rows
from numstab_core.results.wording import figure_text
from numstab_core.service.requests import CompareRequest, ErrorMapRequest, OpenRequest
from numstab_core.service.viewing import View
from numstab_core.service.working.checkpoints import map_errors
from numstab_core.tensors.scanning.error_map import GRID, ErrorMap, MatrixWindow, ordinary_errors
from numstab_core.ui.markdown import code, plain
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import badges, widgets

_MOST_LISTED = 2000  # the browser searches a list at each keystroke


def choose(name: str | None, format: str | None = None) -> None:
    """Open this tensor in the inspector, zoomed out; or with None, close it."""
    st.session_state.update(tensor=name, rows="", columns="")
    if format:
        st.session_state["tensor_format"] = format


def tensor_picker(view: View, table: pd.DataFrame) -> None:
    """Draw a search box for the table's tensors, and the inspector if one is chosen there or by a click."""
    names = table["name"].drop_duplicates()
    options: dict[str, Any] = {
        "key": "tensor",
        "bind": "query-params",
        "width": 320,
        "placeholder": "Search by name",
        "on_change": lambda: choose(st.session_state["tensor"]),
    }
    if len(names) <= _MOST_LISTED:
        name = st.selectbox("Open a tensor", names.tolist(), index=None, **options)
    else:
        typed = st.text_input("Open a tensor", value=None, **options)
        name = _first_match(names, typed) if typed else None
        if typed and name is None:
            st.caption("No tensor has that in its name.")
    if name is not None:
        _inspect(view, table[table["name"] == name])


def _first_match(names: "pd.Series[str]", typed: str) -> str | None:
    """The name that was typed, or else the first that contains it."""
    if (names == typed).any():
        return typed
    return next(iter(names[names.str.contains(typed.strip(), case=False, regex=False)]), None)


@st.dialog("Tensor", width="large", on_dismiss=lambda: choose(None))
def _inspect(view: View, rows: pd.DataFrame) -> None:
    formats = rows["format"].unique().tolist()
    with st.container(horizontal=True, vertical_alignment="center"):
        first = rows.iloc[0]
        st.markdown(f"{code(first['name'])} · {plain(first['dtype'])} {code(first['shape'])}", width="stretch")
        verdict_slot = st.container(width="content")
    format = widgets.choose_one("Format", "tensor_format", formats)
    worst = worst_rows(rows[rows["format"] == format], MEASURES["excess_bits"], 1)  # of several ranks
    row = worst.iloc[0]
    with verdict_slot:
        if shown_verdicts(worst).iloc[0] == NOT_JUDGED:
            st.badge(NOT_JUDGED, color="gray", help="No tool puts such a tensor in fewer than 16 bits.")
        else:
            badges.badge(row["verdict"])
    with st.container(horizontal=True):
        for key in ("sqnr_db", "excess_bits", "headroom_bits"):
            measure = MEASURES[key]
            st.metric(measure.title, figure_text(row[key], ".2f", infinite=measure.infinite), help=measure.explanation)
        for label, key in (("Overflow", "overflow"), ("Become zero", "underflow"), ("NaN", "nan")):
            st.metric(label, f"{row[key]:,}")
    try:
        _error_map(view, row, float(bulk_rms(worst)[0]))
    except NumstabError as error:
        st.error(plain(error))
    st.markdown("**Magnitudes against each format's range**")
    unscaled = [name for name in formats if name in FORMATS] or list(MODEL_FORMATS)  # a scale moves a format's range
    histogram = exponent_histogram(row["first_exponent"], row["exponents"], unscaled)
    widgets.chart(histogram, "The tensor's exponent histogram")


@st.cache_data(max_entries=32, show_spinner="Reading the tensor", hash_funcs={ErrorMapRequest: hash})
def _cached_error_map(query: ErrorMapRequest) -> ErrorMap:
    return this_tab().service.call(map_errors, query)


def _parse_range(text: str, size: int) -> tuple[int, int]:
    """The start and the stop of a typed range along an axis: `12`, `0:64`, `100:` or nothing."""
    match = re.fullmatch(r"\s*(?P<start>\d{0,18})\s*(?P<colon>:?)\s*(?P<stop>\d{0,18})\s*", text)
    if not match or (match["stop"] and not match["colon"]):
        raise NumstabError(f"{text!r} is not a range. Type one as in Python, such as 0:64, or a single number.")
    start = int(match["start"] or 0)
    is_one_index = match["start"] and not match["colon"]
    stop = start + 1 if is_one_index else int(match["stop"] or size)
    if start >= min(stop, size):
        raise NumstabError(f"The range {text} is empty: this axis runs from 0 to {size - 1}.")
    return start, stop


def _zoom(window: MatrixWindow) -> None:
    st.session_state.update(rows=f"{window.top}:{window.bottom}", columns=f"{window.left}:{window.right}")


def _choose_window(name: str, rows_and_columns: tuple[int, int]) -> MatrixWindow:
    """Draw the fields for the rows and the columns to map, and the button that zooms out."""
    height, width = rows_and_columns
    rows = st.text_input("Rows", placeholder=f"0:{height}", key="rows", bind="query-params", width=150)
    columns = st.text_input("Columns", placeholder=f"0:{width}", key="columns", bind="query-params", width=150)
    st.button("Whole tensor", icon=":material/zoom_out:", on_click=choose, args=(name,), disabled=not (rows or columns))
    top, bottom = _parse_range(rows, height)
    left, right = _parse_range(columns, width)
    return MatrixWindow(top=top, bottom=bottom, left=left, right=right)


def _error_map(view: View, row: "pd.Series[Any]", bulk: float) -> None:
    """Draw the error map of the tensor in one row of the run's table. `bulk` is the size of its ordinary values."""
    request = view.answer.request
    if not view.has_tensors or not isinstance(request, OpenRequest | CompareRequest):
        st.caption("The error map needs the values themselves, which these results do not hold.")
        return
    rows_and_columns = matrix_shape(tuple(row["shape"]))
    controls = st.container(horizontal=True, vertical_alignment="bottom")
    with controls:
        kind = widgets.choose_one("Error", "error", ["absolute", "relative"])
        window = _choose_window(row["name"], rows_and_columns)
    query = ErrorMapRequest(
        request=request,
        stamps=view.answer.files.stamps,
        variant=view.variant,
        name=row["name"],
        step=None if pd.isna(row["step"]) else int(row["step"]),
        peak=row["peak"] if row["peak"] > 0 else None,
        format=row["format"],
        window=window,
        relative=kind == "relative",
    )
    errors = _cached_error_map(query)

    def zoom_to_cell(cell: int) -> None:
        cell_row, cell_column = divmod(cell, errors.error.shape[1])
        _zoom(errors.cell_window(cell_row, cell_column).grown_to(GRID, rows_and_columns))

    worst_row, worst_column = divmod(int(errors.element.flat[errors.error.argmax()]), rows_and_columns[1])
    around_worst = MatrixWindow(worst_row, worst_row + 1, worst_column, worst_column + 1).grown_to(
        GRID, rows_and_columns
    )
    shows_elements = errors.cell == (1, 1)
    controls.button(
        "Go to the worst", icon=":material/my_location:", on_click=_zoom, args=(around_worst,), disabled=shows_elements
    )
    usual_error = ordinary_errors(errors, table_format(row["format"]), bulk, query.relative)
    figure = error_map_chart(errors, f"{kind.capitalize()} error", usual_error)
    widgets.clickable_chart(figure, "The tensor's error map", "error_map", zoom_to_cell)
    if shows_elements:
        st.caption("Each cell is one element.")
    else:
        st.caption(
            f"Each cell shows the worst of {errors.cell[0]:,} by {errors.cell[1]:,} elements. Click one to zoom in."
        )
    with st.expander("Values before and after, worst first", expanded=shows_elements):
        values = error_cells(errors).sort_values("error", ascending=False)[["index", "before", "after", "error"]]
        widgets.table(values, "elements", "%.9g")
