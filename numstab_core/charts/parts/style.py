"""One look for every chart. Colours are from the Okabe-Ito and Tol sets, and read on light and dark."""

import html
import zlib
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from numpy.typing import NDArray

from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled.targets import OFFERED_FORMATS
from numstab_core.results.verdicts import CLEARED_DB, Thresholds
from numstab_core.results.vocabulary import OpType, Role

NEUTRAL = "#8A8F98"
FAINT = "rgba(128,128,128,0.16)"  # for bands and rules, on any background
ACCENT = "#3D8FD1"
_SERIES = ("#3D8FD1", "#E69F00", "#009E73", "#CC79A7", "#8E6BD8", "#56C4E9", "#999933", "#AA4499", "#CC6677", NEUTRAL)
_SCALED_SERIES = (
    "#EE99AA", "#CC6677", "#B0487A", "#77AADD", "#009E73", "#66BB44", "#DDAA33", "#E67E22",
    "#BB5500", "#AA77EE", "#6699CC", "#33BBEE", "#0099AA", "#A08050", "#BBBB44", "#EE3377",
)  # fmt: skip
_PLAIN_SERIES = (NEUTRAL, "#999933", "#3D8FD1", "#8E6BD8", "#CC79A7", "#44AA99", "#AA4499", "#56C4E9")
_ROLE_SERIES = (_SERIES[0], _SERIES[2], _SERIES[3], _SERIES[1], _SERIES[4])
_SCALED_FORMATS = OFFERED_FORMATS[len(FORMATS) :]
FORMAT_COLOURS = dict(zip(FORMATS, cycle(_PLAIN_SERIES))) | dict(zip(_SCALED_FORMATS, cycle(_SCALED_SERIES)))
GROUP_COLOURS: dict[str, str] = dict(zip(Role, _ROLE_SERIES, strict=True)) | dict(zip(OpType, _SERIES, strict=True))
VERDICT_COLOURS = {"safe": "#009E73", "risky": "#E69F00", "unsafe": "#D5431B"}
# Red, green, blue and opacity, from harmless to bad. The low end is translucent, so that it recedes on any background.
SCALE = {0.0: (110, 150, 190, 0.2), 0.35: (240, 200, 80, 0.85), 0.7: (230, 126, 34, 1.0), 1.0: (161, 29, 75, 1.0)}


@dataclass(frozen=True)
class Mark:
    """The symbol that a chart puts on a point with some kind of trouble."""

    label: str
    symbol: str
    colour: str


# From least to most severe. Each has its own shape, so none depends on colour.
MARKS = {
    "risky": Mark("risky", "diamond", VERDICT_COLOURS["risky"]),
    "outliers": Mark("risky by its outliers", "star-diamond", VERDICT_COLOURS["risky"]),
    "headroom": Mark("near overflow", "triangle-up", VERDICT_COLOURS["risky"]),
    "underflow": Mark("underflow", "triangle-down", VERDICT_COLOURS["risky"]),
    "unsafe": Mark("unsafe", "square", VERDICT_COLOURS["unsafe"]),
    "inf": Mark("infinity", "star", VERDICT_COLOURS["unsafe"]),
    "overflow": Mark("overflow", "triangle-up", VERDICT_COLOURS["unsafe"]),
    "nan": Mark("NaN", "x", "#111111"),
}


def mark_ranks(table: pd.DataFrame) -> NDArray[np.int64]:
    """Return the index in MARKS of each row's most severe mark, or -1 if the row is safe."""
    verdict = table["verdict"]
    ranks = {mark: rank for rank, mark in enumerate(MARKS)} | {"": -1}
    conditions = {  # the first that holds gives the mark
        "": verdict == "safe",
        "nan": table["nan"] > 0,
        "inf": (table["inf"] > 0) & ~table["is_mask"] & (table["overflow"] == 0),
        "overflow": table["overflow"] > 0,
        "unsafe": verdict == "unsafe",
        "headroom": table["headroom_bits"] <= Thresholds.min_headroom_bits,
        "outliers": _is_lifted_by_outliers(table),
        "underflow": (table["underflow"] > 0) & (table["excess_bits"] > 0.5) & table["format"].isin(FORMATS),
    }
    return np.select(list(conditions.values()), [ranks[mark] for mark in conditions], ranks["risky"])


def _is_lifted_by_outliers(table: pd.DataFrame) -> "pd.Series[bool]":
    """Mark the stored tensors in a scaled format whose SQNR is within its limit, and whose harm is not known."""
    is_scaled = ~table["format"].isin(FORMATS) & (table["recipe"] == "")
    return is_scaled & (table["sqnr_db"] >= CLEARED_DB) & table["harm"].isna()


def mark_traces(points: pd.DataFrame, shown: set[str], size: float = 11) -> list[go.Scatter]:
    """Make the markers for `points` (x, y, mark, hover). `shown` collects the marks that are in the legend already."""
    traces = []
    for key, mark in MARKS.items():
        rows = points[points["mark"] == key]
        if len(rows):
            style = {"symbol": mark.symbol, "color": mark.colour, "size": size, "line": {"color": "white", "width": 1}}
            traces.append(
                go.Scatter(
                    x=rows["x"].to_numpy(),
                    y=rows["y"].to_numpy(),
                    hovertext=rows["hover"].to_numpy(),
                    hoverinfo="text",
                    customdata=rows["id"].tolist() if "id" in rows else None,
                    mode="markers",
                    marker=style,
                    name=mark.label,
                    legendgroup=key,
                    showlegend=key not in shown,
                    unselected={"marker": {"opacity": 1}},
                )
            )
            shown.add(key)
    return traces


def plain(text: object, longest: int = 120) -> str:
    """Escape text from a file, since Plotly reads tags in it. Text that is too long keeps its end."""
    text = str(text)
    return html.escape(text if len(text) <= longest else f"…{text[1 - longest :]}", quote=False)


def finish(figure: go.Figure, height: int) -> go.Figure:
    """Give a figure its height, and the margins, legend and hover that all charts share."""
    return figure.update_layout(
        height=height,
        margin={"l": 8, "r": 8, "t": 56, "b": 8},
        legend={"orientation": "h", "yref": "container", "y": 1, "yanchor": "top", "x": 0, "title": None},
        hoverlabel={"align": "left"},
        hovermode="closest",
    )


def colour_of_format(name: str) -> str:
    """A format's colour. A scheme, or a format that no form offers, takes one by its name."""
    return FORMAT_COLOURS.get(name) or _SCALED_SERIES[zlib.crc32(name.encode()) % len(_SCALED_SERIES)]


def has_points_to_compare(figure: go.Figure) -> bool:
    """Whether a figure shows more than one datum. Guides, such as limits, take no hover and do not count."""
    points = 0
    for trace in figure.data:
        if trace.hoverinfo != "skip":
            values = next((trace[key] for key in ("z", "y", "ids") if key in trace and trace[key] is not None), ())
            points += int(np.count_nonzero(pd.notna(np.asarray(values))))
    return points > 1
