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

from numstab_core.charts import diffusion_charts
from numstab_core.charts.model_map import map_caption, model_map
from numstab_core.charts.parts.style import NEUTRAL, VERDICT_COLOURS, has_points_to_compare
from numstab_core.charts.tensors import positions
from numstab_core.charts.tensors.distributions import group_chart
from numstab_core.charts.tensors.heatmap import heatmap, step_heatmap
from numstab_core.charts.tensors.shares import share_chart
from numstab_core.charts.tensors.timeline import timeline
from numstab_core.charts.training.curves_chart import curves_chart
from numstab_core.charts.training.range_chart import range_chart
from numstab_core.charts.verdict_chart import verdict_chart
from numstab_core.results.details import HistoryDetails, TraceDetails, TrainingDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.columns import label_of, labelled
from numstab_core.results.showing.format_rows import format_rows
from numstab_core.results.showing.input_text import without_input_text
from numstab_core.results.showing.kinds import ExtraChart, headline, presentation
from numstab_core.results.showing.recommendation import recommend
from numstab_core.results.showing.shown_measures import MEASURES, telling_measure
from numstab_core.results.showing.summaries import (
    finding_title,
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
_MOST_PANELS = 2  # of a heatmap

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
        f"<p>{_element('code', run.source)}</p>",
        *_recommendation(run),
        *_findings(run),
        *_checks(run),
        _element("small", run.evidence),
        *(_chart_html(index, chart) for index, chart in enumerate(_charts(run)) if has_points_to_compare(chart.figure)),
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


def _recommendation(run: Run) -> Iterator[str]:
    rows = format_rows(run)
    if rows:
        for step in recommend(rows, run).steps:
            yield f"<p>{escape(step.text)} {_element('code', step.code) if step.code else ''}</p>"
    if len(rows) > 1:
        yield _figure_html(verdict_chart(rows, run.thresholds), "verdicts")
    elif rows:
        yield _element("p", f"Rounded: {rows[0].rounded}. It has {rows[0].error_text}.")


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


def _diffusion_charts(run: Run) -> Iterator[_ReportChart]:
    details = TraceDetails.of(run).diffusion
    if details and details.pictures:
        figure = diffusion_charts.pictures_chart(details.pictures, next(iter(run.verdicts)))
        yield _ReportChart("Pictures", details.pictures.label, figure)
    if details and details.steps:
        figure = diffusion_charts.steps_chart(details.steps, run.thresholds)
        yield _ReportChart("Denoising steps", diffusion_charts.STEPS_CAPTION, figure)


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
    ExtraChart.DIFFUSION: _diffusion_charts,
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
    """All steps if there are several, and then the last step in detail."""
    thresholds = run.thresholds
    measure = presentation(run).measure or telling_measure(run.table, thresholds)
    table = measure.rows(run.table)
    heatmap_caption = f"{measure.explanation} A cell that holds several shows the worst."
    if has_steps(table):
        yield _ReportChart("Layer by step", heatmap_caption, step_heatmap(table, measure))

    last_step = at_step(table)
    when = f", at step {last_step['step'].iloc[0]:,}" if has_steps(table) else ""
    worst_formats = list(worst_rows(last_step, measure)["format"].unique()[:_MOST_PANELS])
    yield _ReportChart(f"Layer by component{when}", heatmap_caption, heatmap(last_step, worst_formats, measure))
    in_worst_format = last_step[last_step["format"] == worst_formats[0]]
    map_title = f"Map of the model in {worst_formats[0]}{when}"
    yield _ReportChart(map_title, map_caption(in_worst_format), model_map(in_worst_format, measure, run.source))

    along = MEASURES["bits_lost"] if measure.key == "share" else measure
    yield _ReportChart(f"Timeline{when}", along.explanation, timeline(last_step, along, thresholds))
    box_caption = f"{along.explanation} Boxes span the quartiles, and lines the extremes."
    yield _ReportChart(f"Op types{when}", box_caption, group_chart(last_step, along, "op_type", thresholds))


def _figure_html(figure: go.Figure, name: str) -> str:
    figure.layout.template = go.layout.Template(layout=_CHART_LAYOUT)
    return str(figure.to_html(config={"displayModeBar": False}, include_plotlyjs=False, full_html=False, div_id=name))


def _chart_html(index: int, chart: _ReportChart) -> str:
    figure_html = _figure_html(chart.figure, f"chart{index}")
    return f"{_element('h2', chart.title)}{_element('small', chart.caption)}{figure_html}"


def _tables(run: Run) -> Iterator[str]:
    if len(run.table):
        rows = presentation(run).worst(run.table).head(_MOST_ROWS)
        legend = " ".join(
            f"{label_of(column)}: {MEASURES[column].explanation}" for column in rows if column in MEASURES
        )
        yield _element("h2", "The worst rows")
        yield _element("small", legend)
        yield f"<div class='wide'>{_table_html(rows)}</div>"
    yield _folded_list("Unmatched", presentation(run).unmatched(run))
    yield _folded_list("Not measured", [f"{entry.name}: {entry.reason}" for entry in unread_first(run)])


def _table_html(rows: pd.DataFrame) -> str:
    formatters = {}
    for column in map(str, rows.select_dtypes("float")):
        infinite = MEASURES[column].infinite if column in MEASURES else "inf"
        formatters[label_of(column)] = partial(figure_text, spec=".4g", infinite=infinite)
    html: str = labelled(rows).to_html(index=False, border=0, formatters=formatters, na_rep="undefined")
    return html
