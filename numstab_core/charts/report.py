"""Makes any Run into one HTML file that needs no network. All text goes through `escape`."""

from collections.abc import Iterator
from functools import partial
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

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
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_MOST_LISTED = 200  # lines of a folded list
_MOST_ROWS = 25  # of the table
_MOST_HISTORY_CHARTS = 8

# Greys and transparency, which suit both a light and a dark page.
_AXIS = {"gridcolor": "rgba(128,128,128,0.2)", "zerolinecolor": "rgba(128,128,128,0.4)", "automargin": True}
_TRANSPARENT = "rgba(0,0,0,0)"
_CHART_LAYOUT = {
    "font_color": "#7A7F89",
    "paper_bgcolor": _TRANSPARENT,
    "plot_bgcolor": _TRANSPARENT,
    "xaxis": _AXIS,
    "yaxis": _AXIS,
}


class _ReportChart(NamedTuple):
    title: str
    caption: str
    figure: go.Figure


def objection_to_replacing(path: Path) -> str | None:
    """Why a report must not be written over this file, or None if the file is an earlier report."""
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
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"{_element('title', f'{run.source} · numstab')}<style>{style}</style><script>{get_plotlyjs()}</script>"
    )
    body = (
        _element("h1", headline(run)),
        f"<p>{_element('code', run.source)} · {escape(run.evidence)}</p>",
        f"<div class='cards'>{''.join(_format_cards(run))}</div>",
        *_findings(run),
        *_checks(run),
        *(_chart_html(index, chart) for index, chart in enumerate(_charts(run))),
        *_tables(run),
    )
    return "\n".join((_OPENING, f'<html lang="en"><head>{head}</head><body>', *body, "</body></html>\n"))


def _element(tag: str, text: object) -> str:
    """An HTML element that holds this text, escaped."""
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _card(title: str, level: str, content: str) -> str:
    """A box with a title and a badge for a verdict or a severity. `content` is HTML."""
    badge = f"<span class='badge' style='--colour: {VERDICT_COLOURS.get(level, NEUTRAL)}'>{escape(level)}</span>"
    return f"<section><header>{_element('b', title)}{badge}</header>{content}</section>"


def _folded_list(summary: str, lines: list[str]) -> str:
    """A list that opens on a click, or nothing if there are no lines."""
    if not lines:
        return ""
    shown = lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        shown.append(f"And {len(lines) - _MOST_LISTED:,} more.")
    heading = _element("summary", f"{summary} ({len(lines):,})")
    items = "".join(_element("li", line) for line in shown)
    return f"<details>{heading}<ul>{items}</ul></details>"


def _format_cards(run: Run) -> Iterator[str]:
    for summary in format_summaries(run):
        lines = presentation(run).card_notes(run, summary)
        if summary.bytes_before:
            lines.append(f"{size_text(summary.bytes_after)}, from {size_text(summary.bytes_before)}")
        yield _card(summary.title, summary.verdict, "".join(_element("small", line) for line in lines))


def _findings(run: Run) -> Iterator[str]:
    yield _element("h2", "Findings")
    if not any(finding.is_serious for finding in run.findings):
        yield _element("p", "Nothing unsafe or risky was found.")
    for worst, *others in group_findings(run.findings):
        similar = _folded_list("More like it", [finding.message for finding in others])
        content = _element("p", worst.message) + _element("small", worst.advice) + similar
        yield _card(finding_title(worst), worst.severity, content)
    for remark in presentation(run).remarks(run):
        yield _element("p", remark)


def _checks(run: Run) -> Iterator[str]:
    if run.checks:
        yield _element("h2", "Checks")
        lines = (_element("li", f"{check.name}: {check.status}. {check.text}") for check in run.checks)
        yield f"<ul>{''.join(lines)}</ul>"


def _curve_charts(run: Run) -> Iterator[_ReportChart]:
    curves = TrainingDetails.of(run).curves.frame()
    if len(curves):
        yield _ReportChart("Curves", "Dotted lines mark the findings.", curves_chart(curves, run.findings))


def _range_charts(run: Run) -> Iterator[_ReportChart]:
    caption = "The range and the mean of the finite values, after each operation."
    for history in HistoryDetails.of(run).histories[:_MOST_HISTORY_CHARTS]:
        yield _ReportChart(history.name, caption, range_chart(pd.DataFrame(history.operations)))


def _position_charts(run: Run) -> Iterator[_ReportChart]:
    data = TraceDetails.of(run).data
    if data and data.by_position:
        figure = positions.position_chart(data.by_position, run.thresholds)
        yield _ReportChart("Error by position", positions.CAPTION, figure)


def _peak_charts(run: Run) -> Iterator[_ReportChart]:
    narrow_ops = run.table.query("role == 'activation' and dtype == format")
    if len(narrow_ops):
        caption = "The largest value that reaches the output, for each op that runs in this format."
        yield _ReportChart("Peak along execution", caption, timeline(narrow_ops, MEASURES["peak"], run.thresholds))


def _share_charts(run: Run) -> Iterator[_ReportChart]:
    if len(run.table):
        figure = share_chart(ranked_ops(run.table))
        yield _ReportChart("Ops by their share of the error", MEASURES["share"].explanation, figure)


_EXTRA_CHARTS = {
    ExtraChart.CURVES: _curve_charts,
    ExtraChart.RANGES: _range_charts,
    ExtraChart.POSITIONS: _position_charts,
    ExtraChart.PEAKS: _peak_charts,
    ExtraChart.SHARES: _share_charts,
}


def _charts(run: Run) -> Iterator[_ReportChart]:
    """The charts that only this kind of Run has, and then those of its table."""
    for extra_chart in presentation(run).charts:
        yield from _EXTRA_CHARTS[extra_chart](run)
    if not run.table.empty:
        yield from _table_charts(run)


def _table_charts(run: Run) -> Iterator[_ReportChart]:
    """An overview of all steps or formats, and then the last step in detail."""
    table = run.table
    thresholds = run.thresholds
    measure = presentation(run).measure
    heatmap_caption = f"{measure.explanation} A cell that holds several shows the worst."
    if has_steps(table):
        yield _ReportChart("Layer by step", heatmap_caption, step_heatmap(table, measure, thresholds))
    elif len(run.verdicts) > 1:
        yield _ReportChart("Layer by format", heatmap_caption, overview(table, measure, thresholds))

    last_step = at_step(table)
    when = f", at step {last_step['step'].iloc[0]:,}" if has_steps(table) else ""
    worst_format = worst_rows(last_step, measure, 1)["format"].iloc[0]
    by_component = heatmap(last_step, [worst_format], measure, thresholds)
    yield _ReportChart(f"Layer by component{when}", heatmap_caption, by_component)

    bits_lost = MEASURES["bits_lost"]
    yield _ReportChart(f"Timeline{when}", bits_lost.explanation, timeline(last_step, bits_lost, thresholds))
    box_caption = f"{bits_lost.explanation} Boxes span the quartiles, and whiskers the extremes."
    by_op_type = box_plot(last_step[last_step["format"] == worst_format], bits_lost, "op_type", thresholds)
    yield _ReportChart(f"Op types in {worst_format}{when}", box_caption, by_op_type)


def _chart_html(index: int, chart: _ReportChart) -> str:
    chart.figure.layout.template = go.layout.Template(layout=_CHART_LAYOUT)
    figure_html = chart.figure.to_html(
        config={"displaylogo": False}, include_plotlyjs=False, full_html=False, div_id=f"chart{index}"
    )
    return f"{_element('h2', chart.title)}{_element('small', chart.caption)}{figure_html}"


def _tables(run: Run) -> Iterator[str]:
    if len(run.table):
        rows = presentation(run).worst(run.table).head(_MOST_ROWS)
        legend = " ".join(f"{column}: {MEASURES[column].explanation}" for column in rows if column in MEASURES)
        yield _element("h2", "The worst rows")
        yield _element("small", legend)
        yield f"<div class='wide'>{_table_html(rows)}</div>"
    yield _folded_list("Unmatched", presentation(run).unmatched(run))
    yield _folded_list("Not measured", [f"{entry.name}: {entry.reason}" for entry in unread_first(run)])


def _table_html(rows: pd.DataFrame) -> str:
    formatters = {}
    for column in map(str, rows.select_dtypes("float")):
        infinite = MEASURES[column].infinite if column in MEASURES else "inf"
        formatters[column] = partial(figure_text, spec=".4g", infinite=infinite)
    html: str = rows.to_html(index=False, border=0, formatters=formatters, na_rep="undefined")
    return html
