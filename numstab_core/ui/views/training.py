"""The views of the Training page. Each draws whatever Run has what it needs."""

import math
from collections.abc import Callable

import streamlit as st

from numstab_core.base.phrases import counted, listed, power_text
from numstab_core.charts.tensors.exponents import exponents_over_time
from numstab_core.charts.tensors.heatmap import step_heatmap
from numstab_core.charts.training.curves_chart import curves_chart
from numstab_core.charts.training.loss_scale_chart import scale_chart
from numstab_core.charts.training.lost_updates_chart import lost_chart
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.details import TrainingDetails
from numstab_core.results.run import Run, formats_of
from numstab_core.results.showing.shown_measures import measures_of
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules.training.update_rules import lost_by_layer, overall_share
from numstab_core.service.viewing import replay_dynamic_scaler
from numstab_core.tensors.scanning.loss_scale import POWERS
from numstab_core.training.analysis import what_if
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import badges, findings, widgets

SNIPPET = """import numstab_core as ns

with ns.record(model, "train.numstab", optimizer=optimizer, every=10) as recorder:
    for batch in loader:
        ...
        optimizer.step()
        recorder.step(loss)
        optimizer.zero_grad()"""


def views_of(run: Run) -> dict[str, Callable[[Run], None]]:
    """The functions that draw each view for which this run has the data, by title."""
    views: dict[str, Callable[[Run], None]] = {}
    if run.kind == RunKind.TRAINING:
        views["Curves"] = _curves
        if len(run.table):
            views["Layers"] = _layers
        if TrainingDetails.of(run).precisions:
            views["Which precision"] = _precisions
    if what_if.recent_rows(run)["lost_updates"].notna().any():
        views["Lost updates"] = _lost_updates
    if what_if.modes_for(run):
        views["Loss scale"] = _loss_scale
    return views


def cause_and_checks(run: Run) -> None:
    """Draw what stands above every view of a training run: its worst finding, and its checks."""
    worst = next((finding for finding in run.findings if finding.is_serious), None)
    if worst:
        st.markdown(f"**Why:** {plain(worst.message)}  \n**What to do:** {plain(worst.advice)}")
    findings.checks_of(run)


def _curves(run: Run) -> None:
    curves = TrainingDetails.of(run).curves.frame()
    if len(curves):
        widgets.chart(curves_chart(curves, run.findings), "Loss, gradient norm, loss scale and learning rate by step")
        st.caption("The gradient norm is unscaled, and taken before clipping. A finding at one step has a dotted line.")
    findings.findings(run)
    with st.expander("Each step"):
        widgets.table(curves, "curves")


def _precisions(run: Run) -> None:
    for way in TrainingDetails.of(run).precisions:
        name, verdict, reason = st.columns([2, 1, 7], vertical_alignment="center")
        name.markdown(f"**{plain(way.name)}**")
        with verdict:
            badges.badge(way.verdict)
        reason.text(way.reason)
    st.caption(
        "These are forecasts from the recorded values and updates. Scaled fp8 casts the operands of matrix products, "
        "with one scale for each tensor, and keeps fp32 master weights."
    )


def _layers(run: Run) -> None:
    with st.container(horizontal=True):
        measure = widgets.choose_measure("step_measure", measures_of(run.table, "headroom_bits"))
        format = widgets.choose_one("Format", "format", formats_of(run))
        rows = widgets.choose_role(run.table[run.table["format"] == format], with_all=False)
    widgets.clickable_chart(
        step_heatmap(rows, measure),
        f"{measure.title} by layer and step",
        "steps",
        lambda row: st.session_state.update(followed=rows["name"][row]),
    )
    st.caption(f"{measure.explanation} A cell that holds several shows the worst. Click one to follow its tensor.")
    names = rows["name"].unique().tolist()
    worst = names.index(rows["name"].iloc[measure.badness(rows).argmax()])
    followed = st.selectbox("Magnitudes over time", names, index=worst, key="followed", bind="query-params")
    tensor_rows = rows[rows["name"] == followed]
    widgets.chart(exponents_over_time(tensor_rows, FORMATS[format]), "The tensor's exponent histogram at each step")
    widgets.rows_table(tensor_rows, measure, "tensor_steps")


def _lost_updates(run: Run) -> None:
    layers = lost_by_layer(what_if.recent_rows(run))
    shares = {format: overall_share(rows, "lost_updates") for format, rows in layers.groupby("format", sort=False)}
    lost = listed(f"{share:.1%} in {plain(format)}" for format, share in shares.items() if not math.isnan(share))
    st.markdown(f"**Without an fp32 copy of the weights, the share of updates that is rounded away is {lost}.**")
    widgets.chart(lost_chart(layers, "lost_updates", "Updates rounded away"), "Lost updates by layer")
    st.caption("An update is lost if the weight, kept in the format, is the same after it. From the latest steps.")
    if (layers["lost_moments"] > 0).any():
        widgets.chart(lost_chart(layers, "lost_moments", "Adam moments that become zero"), "Lost moments by layer")
    for finding in run.findings:
        if finding.kind == "eps_underflow":
            st.text(f"{finding.message} {finding.advice}")
    widgets.table(layers.drop(columns="module").astype({"count": "int64"}), "lost_updates")


def _loss_scale(run: Run) -> None:
    top = st.container()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        mode = widgets.choose_one("What if it trained in", "mode", what_if.modes_for(run))
        advised = what_if.forecast(run, what_if.MixedPrecision(mode)).window.recommended
        power = st.number_input(
            "Scale, as a power of 2",
            min_value=int(POWERS[0]),
            max_value=int(POWERS[-1]),
            value=round(math.log2(advised)) if advised else 16,
            key="power",
            bind="query-params",
            width=170,
        )
        is_scaled = st.toggle("Loss scaling", value=True, key="scaling", bind="query-params")
    scale = 2.0**power
    forecast = what_if.forecast(run, what_if.MixedPrecision(mode, is_scaled, scale))
    top.markdown(f"**{plain(forecast.window.advice)}**")
    if forecast.swept.empty:
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        badges.badge(forecast.verdict)
        st.text("At any scale." if forecast.fails_at_any_scale else forecast.message)
    figure = scale_chart(forecast.swept, forecast.window, scale if is_scaled else 1.0)
    widgets.chart(figure, "Gradients against the loss scale")
    st.caption(
        "Mixed is fp16 compute with fp32 master weights and gradients. The figures are estimated from exponent "
        "histograms."
    )
    if run.kind == RunKind.TRAINING and is_scaled:
        _dynamic_scaler(run, mode, scale)
    with st.expander("Each scale"):
        widgets.table(forecast.swept, "loss_scales")


def _dynamic_scaler(run: Run, mode: str, first_scale: float) -> None:
    st.subheader("A dynamic scaler, replayed", anchor=False)
    interval = st.number_input(
        "Steps between doublings", min_value=1, value=2000, key="interval", bind="query-params", width=200
    )
    steps, last_scale = replay_dynamic_scaler(run, mode, first_scale, interval)
    st.write(
        f"It would skip {steps['skipped'].sum():,} of {counted(len(steps), 'step')}, and end at a scale of "
        f"{power_text(last_scale)}."
    )
    widgets.chart(curves_chart(steps), "The replayed scale, and the steps that it skips")
