"""A row for each format or recipe: what was rounded, its size, its error against the limits, and its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from numstab_core.base.phrases import size_text
from numstab_core.charts.parts.style import FAINT, NEUTRAL, VERDICT_COLOURS, finish, plain
from numstab_core.results.showing.format_rows import FormatRow
from numstab_core.results.verdicts import CLEARED_DB, Thresholds

_SYMBOLS = {"safe": ("circle", "●"), "risky": ("diamond", "◆"), "unsafe": ("square", "■")}
_UNDECIDED = ("circle-open", "○")
_LEAST_KL = 1e-8  # that is drawn
_MOST_DB = 100  # that is drawn
_ROW_PIXELS = 32
_RIGHT_MARGIN = 290  # pixels, for the size and the verdict
_VERDICT_OFFSET = 84  # pixels from the plot's edge


@dataclass(frozen=True)
class ErrorAxis:
    """The one measure that all rows are drawn in. Its positions grow with the error."""

    title: str
    is_kl: bool
    positions: list[float]  # of each row: infinite without a finite output, and NaN if it lacks this measure
    risky: float
    unsafe: float

    @property
    def ends(self) -> tuple[float, float]:
        known = [position for position in (*self.positions, self.risky, self.unsafe) if math.isfinite(position)]
        known.append(self.risky - (self.unsafe - self.risky) / 2)  # so that some of the safe side always shows
        padding = max(max(known) - min(known), 1) / 12
        return min(known) - padding, max(known) + 2 * padding

    @property
    def ticks(self) -> dict[float, str]:
        low, high = self.ends
        step = 1 if self.is_kl else 10
        positions = range(step * math.ceil(low / step), math.floor(high) + 1, step)
        return {position: f"{10.0**position:g}" if self.is_kl else f"{-position}" for position in positions}


def error_axis(rows: Sequence[FormatRow], thresholds: Thresholds) -> ErrorAxis:
    """Measure at the output if the model was run in any row: by KL if it has logits, and else by SQNR."""
    outputs = [row.output for row in rows if row.output]
    is_kl = any(output.kl is not None for output in outputs)

    def position_of(row: FormatRow) -> float:
        if outputs and row.output is None:
            return math.nan
        if math.isnan(row.sqnr_db):
            return math.inf
        if is_kl and row.output:
            return math.log10(max(row.output.kl or 0.0, _LEAST_KL))
        return -min(max(row.sqnr_db, 0), _MOST_DB)

    positions = list(map(position_of, rows))
    if is_kl:
        limits = (math.log10(max(kl, _LEAST_KL)) for kl in (thresholds.risky_kl, thresholds.unsafe_kl))
        return ErrorAxis("How far the predictions move on average (KL, in nats)", True, positions, *limits)
    title = f"Signal over error, {'at the output' if outputs else 'in the worst tensor'} (SQNR, in dB)"
    risky_db = thresholds.risky_sqnr_db if outputs else CLEARED_DB
    return ErrorAxis(title, False, positions, risky=-risky_db, unsafe=-thresholds.unsafe_sqnr_db)


def verdict_chart(rows: Sequence[FormatRow], thresholds: Thresholds, chosen: str = "") -> go.Figure:
    """Draw the rows, with the one named `chosen` highlighted. A click on a row sends its index."""
    axis = error_axis(rows, thresholds)
    low, high = axis.ends
    indices = list(range(len(rows)))
    hover = [f"<b>{plain(row.name)}</b>: {row.verdict}<br>{plain(row.error_text)}" for row in rows]
    shared = {"y": indices, "customdata": indices, "hovertext": hover, "hoverinfo": "text", "showlegend": False}
    lanes = go.Bar(
        x=[high - low] * len(rows),
        base=low,
        orientation="h",
        width=0.92,
        marker={"color": [FAINT if row.name == chosen else "rgba(0,0,0,0)" for row in rows], "line": {"width": 0}},
        **shared,
    )
    at_the_edge = high - (high - low) / 40
    is_on_the_right = [position > (low + high) / 2 for position in axis.positions]
    markers = go.Scatter(
        x=[min(position, at_the_edge) for position in axis.positions],
        mode="markers+text",
        marker={
            "symbol": [_SYMBOLS.get(row.verdict, _UNDECIDED)[0] for row in rows],
            "color": [VERDICT_COLOURS.get(row.verdict, NEUTRAL) for row in rows],
            "size": 12,
        },
        text=[f" {plain(figure)} " for _, figure in (row.error for row in rows)],
        textposition=["middle left" if on_the_right else "middle right" for on_the_right in is_on_the_right],
        textfont={"size": 12},
        **shared,
    )
    figure = go.Figure([lanes, markers])
    for verdict, start, stop in (("risky", axis.risky, axis.unsafe), ("unsafe", axis.unsafe, high)):
        figure.add_vrect(start, stop, fillcolor=VERDICT_COLOURS[verdict], opacity=0.1, line_width=0, layer="below")
        figure.add_vline(start, line={"color": VERDICT_COLOURS[verdict], "dash": "dash", "width": 1}, layer="below")
        _write(figure, verdict, x=start, y=-1, on_axis=True)
    _add_columns(figure, rows)

    figure.update_xaxes(
        title=axis.title, range=[low, high], tickvals=list(axis.ticks), ticktext=list(axis.ticks.values())
    )
    figure.update_yaxes(
        range=[len(rows) - 0.5, -0.5],
        tickvals=indices,
        ticktext=[f"<b>{plain(row.name, 36)}</b><br>{plain(row.rounded)}" for row in rows],
        tickfont={"size": 12},
        showgrid=False,
    )
    for update in (figure.update_xaxes, figure.update_yaxes):
        update(fixedrange=True, zeroline=False, automargin=True)
    figure.update_traces(unselected={"marker": {"opacity": 1}})
    finish(figure, 76 + (_ROW_PIXELS + 8 * (len(rows) < 8)) * len(rows))
    return figure.update_layout(margin={"t": 22, "r": _RIGHT_MARGIN})


def _add_columns(figure: go.Figure, rows: Sequence[FormatRow]) -> None:
    """Write each row's size and verdict to the right of the plot."""
    before = max(row.bytes_before for row in rows)
    if before:
        _write(figure, f"From {size_text(before)}", x=1, y=-1, shift=8)
    for index, row in enumerate(rows):
        if row.bytes_after:
            _write(figure, size_text(row.bytes_after), x=1, y=index, shift=8)
        glyph = _SYMBOLS.get(row.verdict, _UNDECIDED)[1]
        text = f"<span style='color:{VERDICT_COLOURS.get(row.verdict, NEUTRAL)}'>{glyph}</span> <b>{row.verdict}</b>"
        _write(figure, f"{text}: {plain(row.reason)}" if row.reason else text, x=1, y=index, shift=_VERDICT_OFFSET)


def _write(figure: go.Figure, text: str, x: float, y: int, shift: int = 0, on_axis: bool = False) -> None:
    """Write text that starts at `x`, in the row `y`, or with -1 above all rows."""
    place = {"y": 1, "yref": "paper", "yanchor": "bottom"} if y < 0 else {"y": y, "yref": "y"}
    font = {"size": 12 if y < 0 else 13}
    xref = "x" if on_axis else "paper"
    figure.add_annotation(text=text, x=x, xref=xref, xanchor="left", xshift=shift, showarrow=False, font=font, **place)
