"""Any Run as one HTML file that needs no network. All text goes through `escape`."""

from collections.abc import Iterator
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from numstab_core.base.phrases import size_text
from numstab_core.charts.parts.style import NEUTRAL, VERDICT_COLOURS
from numstab_core.charts.tensors import positions
from numstab_core.charts.tensors.distributions import box_plot
from numstab_core.charts.tensors.heatmap import heatmap, overview, step_heatmap
from numstab_core.charts.tensors.shares import share_chart
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.charts.training.curves_chart import curves_chart
from numstab_core.charts.training.range_chart import range_chart
from numstab_core.results.details import HistoryDetails, TraceDetails, TrainingDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.input_text import without_input_text
from numstab_core.results.showing.kinds import ExtraChart, headline, presentation
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import (
    finding_title,
    format_summaries,
    group_findings,
    ranked_ops,
    unread_first,
    worst_rows,
)
from numstab_core.results.table import at_step, has_steps
from numstab_core.results.wording import figure_text

_OPENING = "<!doctype html>\n<!-- Written by numstab. -->"
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_MOST_LISTED, _MOST_ROWS, _MOST_CHARTS = 200, 25, 8
_AXIS = {"gridcolor": "rgba(128,128,128,0.2)", "zerolinecolor": "rgba(128,128,128,0.4)", "automargin": True}
_CLEAR = "rgba(0,0,0,0)"
_LOOK = {"font_color": "#7A7F89", "paper_bgcolor": _CLEAR, "plot_bgcolor": _CLEAR, "xaxis": _AXIS, "yaxis": _AXIS}

Chart = tuple[str, str, go.Figure]  # with its title and caption


def objection_to_replacing(path: Path) -> str | None:
    with path.open("rb") as file:
        is_report = file.read(len(_OPENING)) == _OPENING.encode()
    return None if is_report else "exists and is not a report from numstab"


def report_html(run: Run, include_text: bool = False) -> str:
    """Make the report. Reports get shared, so the text of the inputs is left out unless `include_text` is set."""
    if not include_text:
        run = without_input_text(run)
    style = files(__package__).joinpath("report.css").read_text("utf-8")
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{_text('title', f'{run.source} · numstab')}<style>{style}</style><script>{get_plotlyjs()}</script>"
    )
    body = (
        _text("h1", headline(run)),
        f"<p>{_text('code', run.source)} · {escape(run.evidence)}</p>",
        f"<div class='cards'>{''.join(_cards(run))}</div>",
        *_findings(run),
        *(_chart(index, *chart) for index, chart in enumerate(_charts(run))),
        *_tables(run),
    )
    return "\n".join((_OPENING, f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"))


def _text(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _card(title: str, level: str, content: str) -> str:
    badge = f"<span class='badge' style='--colour: {VERDICT_COLOURS.get(level, NEUTRAL)}'>{escape(level)}</span>"
    return f"<section><header>{_text('b', title)}{badge}</header>{content}</section>"


def _folded(summary: str, lines: list[str]) -> str:
    rest = [f"And {len(lines) - _MOST_LISTED:,} more."] * (len(lines) > _MOST_LISTED)
    items = "".join(_text("li", line) for line in (*lines[:_MOST_LISTED], *rest))
    return f"<details>{_text('summary', f'{summary} ({len(lines):,})')}<ul>{items}</ul></details>" if lines else ""


def _cards(run: Run) -> Iterator[str]:
    for found in format_summaries(run):
        lines = presentation(run).card_notes(run, found)
        if found.bytes_before:
            lines.append(f"{size_text(found.bytes_after)}, from {size_text(found.bytes_before)}")
        yield _card(found.title, found.verdict, "".join(_text("small", line) for line in lines))


def _findings(run: Run) -> Iterator[str]:
    yield _text("h2", "Findings")
    if not any(finding.is_serious for finding in run.findings):
        yield _text("p", "Nothing unsafe or risky was found.")
    for worst, *others in group_findings(run.findings):
        more = _folded("More like it", [finding.message for finding in others])
        yield _card(
            finding_title(worst), worst.severity, _text("p", worst.message) + _text("small", worst.advice) + more
        )
    for remark in presentation(run).remarks(run):
        yield _text("p", remark)


def _curves(run: Run) -> Iterator[Chart]:
    if len(curves := TrainingDetails.of(run).curves.frame()):
        yield "Curves", "Dotted lines mark the findings.", curves_chart(curves, run.findings)


def _ranges(run: Run) -> Iterator[Chart]:
    for history in HistoryDetails.of(run).histories[:_MOST_CHARTS]:
        chart = range_chart(pd.DataFrame(history.operations))
        yield history.name, "The range and the mean of the finite values, after each operation.", chart


def _positions(run: Run) -> Iterator[Chart]:
    if (data := TraceDetails.of(run).data) and data.by_position:
        yield "Error by position", positions.CAPTION, positions.position_chart(data.by_position, run.thresholds)


def _peaks(run: Run) -> Iterator[Chart]:
    if len(narrow := run.table.query("role == 'activation' and dtype == format")):
        caption = "The largest value that reaches the output, for each op that runs in this format."
        yield "Peak along execution", caption, timeline(narrow, MEASURES["peak"], run.thresholds)


def _shares(run: Run) -> Iterator[Chart]:
    if len(run.table):
        yield "Ops by their share of the error", MEASURES["share"].explanation, share_chart(ranked_ops(run.table))


_OWN_CHARTS = {
    ExtraChart.CURVES: _curves,
    ExtraChart.RANGES: _ranges,
    ExtraChart.POSITIONS: _positions,
    ExtraChart.PEAKS: _peaks,
    ExtraChart.SHARES: _shares,
}


def _charts(run: Run) -> Iterator[Chart]:
    table, limits, measure = run.table, run.thresholds, presentation(run).measure
    for chart in presentation(run).charts:
        yield from _OWN_CHARTS[chart](run)
    if table.empty:
        return
    caption = f"{measure.explanation} A cell that holds several shows the worst."
    if has_steps(table):
        yield "Layer by step", caption, step_heatmap(table, measure, limits)
    elif len(run.verdicts) > 1:
        yield "Layer by format", caption, overview(table, measure, limits)
    last, lost = at_step(table), MEASURES["bits_lost"]
    worst = worst_rows(last, measure, 1)["format"].iloc[0]
    when = f", at step {last['step'].iloc[0]:,}" if has_steps(table) else ""
    yield f"Layer by component{when}", caption, heatmap(last, [worst], measure, limits)
    yield f"Timeline{when}", lost.explanation, timeline(last, lost, limits)
    caption = f"{lost.explanation} Boxes span the quartiles, and whiskers the extremes."
    yield f"Op types in {worst}{when}", caption, box_plot(last[last["format"] == worst], lost, "op_type", limits)


def _chart(index: int, title: str, caption: str, figure: go.Figure) -> str:
    figure.layout.template = go.layout.Template(layout=_LOOK)
    drawn = figure.to_html({"displaylogo": False}, include_plotlyjs=False, full_html=False, div_id=f"chart{index}")
    return f"{_text('h2', title)}{_text('small', caption)}{drawn}"


def _tables(run: Run) -> Iterator[str]:
    if len(run.table):
        rows = presentation(run).worst(run.table).head(_MOST_ROWS)
        yield _text("h2", "The worst rows")
        yield _text("small", " ".join(f"{key}: {MEASURES[key].explanation}" for key in rows if key in MEASURES))
        shown = {
            str(key): partial(figure_text, spec=".4g", infinite=MEASURES[key].infinite if key in MEASURES else "inf")
            for key in rows.select_dtypes("float")
        }
        yield f"<div class='wide'>{rows.to_html(index=False, border=0, formatters=shown, na_rep='undefined')}</div>"
    yield _folded("Unmatched", presentation(run).unmatched(run))
    yield _folded("Not measured", [f"{entry.name}: {entry.reason}" for entry in unread_first(run)])
