"""The Trade-offs page's choices: the formats, the pins, the inputs and the budget."""

import math
from collections import Counter
from collections.abc import Iterable

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import counted, listed, size_text
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.scaled.targets import OFFERED_FORMATS
from numstab_core.results.outcome import OutputFigures
from numstab_core.results.showing.export import defuse
from numstab_core.results.table import at_step
from numstab_core.results.vocabulary import Verdict
from numstab_core.service.requests import MeasureMix, OpenRequest, subject_of
from numstab_core.service.viewing import (
    View,
    can_run_model,
    missing_scan,
    missing_sensitivity,
    running_verdict,
    runs_model_unasked,
)
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts
from numstab_core.ui.forms import model_fields
from numstab_core.ui.forms.form import Form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import status, widgets

WEIGHTS_ONLY = (
    "This is the error of the weights, which predicts harm to the output poorly: layers with the same weight error "
    "can differ tenfold or more in harm. For a model that can be run, the error can be measured at its output."
)
_USUAL_MIX = ("fp16", "bf16", "fp8_e4m3:channel")
_USUAL_BITS_PER_VALUE = 12  # where a budget of size starts: between 16 and 8 bits, so that the mix has both


def choose_formats(view: View) -> list[str]:
    """Draw the choice of the formats that the search may use."""
    offered = OFFERED_FORMATS if view.has_tensors else list(view.full_run.verdicts)
    usual = [name for name in _USUAL_MIX if name in offered]
    return list(st.multiselect("Mix from", offered, default=usual, **linked("mix", usual, owner=tuple(offered))))


def choose_pins(view: View) -> list[str]:
    """Draw the field that pins tensors to formats, and return its lines. They belong to the checkpoint."""
    largest_tensor = at_step(view.run.table).nlargest(1, "count")["name"].iloc[0]
    owner = subject_of(view.answer.request), view.variant
    label = "Pins: a name or a pattern, and its format"
    text = st.text_area(label, placeholder=f"{largest_tensor} = {KEEP}", height=140, **linked("pins", "", owner))
    return str(text).splitlines()


def inputs_form(view: View) -> OpenRequest | None:
    """Draw the form for the inputs that the model runs on. Other inputs are another request, with its own answer."""
    request = view.answer.request
    assert isinstance(request, OpenRequest)
    form = Form(OpenRequest, Slot.SOURCE)
    to_fill = form.request_to_fill()
    if to_fill:
        model_fields.fill_inputs("weigh", to_fill.inputs)
    with st.expander("Inputs", icon=":material/notes:"):
        inputs = model_fields.input_fields("weigh", request.subject, prompt_per_line=True)
        return form.send_button("Run on these inputs", OpenRequest(request.subject, inputs))


def choose_error_at_output(view: View) -> bool:
    """Draw the choice of where the error is measured. Returns whether that is at the output, and not the weights."""
    if view.answer.run_error:
        st.warning(plain(f"The model could not be run. {view.answer.run_error}"))
    if not can_run_model(view):
        return False
    return widgets.choose_one("Measure the error at the", "basis", ("output", "weights")) == "output"


def prepare_search(view: View, formats: list[str], by_output: bool) -> bool:
    """Start or offer the follow-up that a search among these formats lacks. Returns True once it lacks none."""
    scan = missing_scan(view, formats)
    if scan:
        status.offer(view.answer, scan, "Scan the scaled formats", unasked=True)
        return False
    model_run = missing_sensitivity(view, formats) if by_output else None
    if model_run:
        why = "The model has not been run yet, so each tensor's effect on the output is unknown."
        status.offer(view.answer, model_run, "Run the model", unasked=runs_model_unasked(view), why=why)
        return False
    return True


def error_text(costs: FormatCosts, error: float) -> str:
    """A mix's error in words, such as "an estimated KL of 0.002"."""
    if not error:
        return "no error"
    if costs.basis == "kl":
        return f"an estimated KL of {error:.2g}"
    where = "a weight" if costs.basis == "weights" else "an estimated output"
    return f"{where} SQNR of {costs.shown(error):.1f} dB"


def choose_bytes(usual_bytes: float) -> float:
    """Draw a field for a size in MB, whose buttons change its second digit. Returns that size in bytes."""
    usual = float(f"{usual_bytes / 1e6:.3g}")
    step = 10 ** (math.floor(math.log10(usual)) - 1.0)
    megabytes = st.number_input(
        "At most (MB)", min_value=0.0, value=usual, step=step, format="%g", width=200, **linked("mb", usual)
    )
    return 1e6 * float(megabytes)


def choose_mix(search: MixSearch) -> tuple[Mix, str]:
    """Draw the budget's widgets. Returns the best mix within it, and the words that begin a sentence about that mix."""
    budget_kind = widgets.choose_one("Choose by", "budget", ["error", "size", "size in MB", "one format"])
    if budget_kind == "one format":
        format = st.selectbox("Format", search.costs.formats[1:], key="only", width=200, bind="query-params")
        return search.in_one_format(format), "This mix"
    if budget_kind == "error":
        mix = search.within_error(_choose_error_limit(search.costs))
        return mix, "This mix" if mix.met else "With these pins, no mix is that exact. The best"
    size = _choose_size_limit(search.costs, as_percent=budget_kind == "size")
    mix = search.within_size(size)
    return mix, "This mix" if mix.met else f"No mix fits {size_text(size)}. The smallest"


def _choose_size_limit(costs: FormatCosts, as_percent: bool) -> float:
    usual_bytes = _USUAL_BITS_PER_VALUE / 8 * costs.values
    usual_percent = min(round(100 * usual_bytes / costs.stored_bytes, 1), 100.0)
    if not as_percent:
        return choose_bytes(usual_percent * costs.stored_bytes / 100)
    percent = st.number_input(
        "At most (% of today)",
        min_value=0.0,
        value=usual_percent,
        step=1.0,
        format="%g",
        key="size",
        width=200,
        bind="query-params",
    )
    return percent * costs.stored_bytes / 100


def _choose_error_limit(costs: FormatCosts) -> float:
    if costs.basis == "kl":
        return st.number_input(
            "KL at most",
            min_value=0.0,
            value=1e-3,
            step=1e-4,
            format="%g",
            key="max_kl",
            width=200,
            bind="query-params",
        )
    return st.number_input(
        "SQNR at least (dB)",
        min_value=0.0,
        max_value=400.0,
        value=40.0,
        step=1.0,
        format="%g",
        key="min_sqnr_db",
        width=200,
        bind="query-params",
    )


def format_counts(formats: Iterable[str], noun: str) -> str:
    """Count the uses of each format in Markdown, such as "12 tensors in fp16 and 1 tensor unchanged"."""
    phrases = []
    for format, count in Counter(formats).most_common():
        how = "unchanged" if format == KEEP else f"in {format}"
        phrases.append(f"{counted(count, noun)} {how}")
    return plain(listed(phrases))


def mix_sentence(costs: FormatCosts, mix: Mix, opening: str) -> str:
    """Give a mix's size, error and formats in Markdown. `opening` is the sentence's subject, from `choose_mix`."""
    counts = format_counts(mix.formats.values(), "tensor")
    size = f"{size_text(mix.bytes)}, {mix.bytes / costs.stored_bytes:.1%} of today's size"
    return f"**{opening} takes {size}, with {error_text(costs, mix.error)}.** It has {counts}."


def warn_of_running(view: View, mix: dict[str, str]) -> None:
    """Say if running the model in one of the mix's 16-bit formats is untried, or not safe.

    A mix only rounds weights, but a loader computes in the type that it finds them in.
    """
    for format in MODEL_FORMATS:
        if format not in mix.values():
            continue
        verdict = running_verdict(view.answer, format)
        if verdict is None:
            st.caption(f"This page only stores weights in {format}. The model has not been run in it.")
        elif verdict != Verdict.SAFE:
            st.warning(f"This page only stores weights in {format}. Running the model in it is {verdict}: see Fix.")


def measurement_of(view: View, mix: dict[str, str]) -> OutputFigures | None:
    """The figures of running the model with this mix. If there are none yet, it draws the button that gets them."""
    for measured_mix, figures in view.answer.measured_mixes:
        if measured_mix == mix:
            return figures
    if can_run_model(view):
        status.offer(view.answer, MeasureMix(mix), "Measure this mix")
    return None


def editable_table(table: pd.DataFrame, formats: list[str]) -> None:
    """Draw each tensor's format in a table, where choosing another format in a row adds a pin."""
    state = st.session_state
    shown = table.head(widgets.MOST_ROWS)
    key = f"mix_table_{state.get('mix_edits', 0)}"  # a new key after each edit, so that the table forgets it

    def pin() -> None:
        edits = state[key]["edited_rows"].items()
        lines = [f"{shown['name'].iloc[int(row)]} = {cells['format']}" for row, cells in edits]
        state["pins"] = "\n".join([*lines, state.get("pins", "")]).strip()
        state["mix_edits"] = state.get("mix_edits", 0) + 1

    columns = {
        "name": st.column_config.TextColumn(width="large"),
        "format": st.column_config.SelectboxColumn(options=formats, required=True),
        "bytes": st.column_config.NumberColumn(format="localized"),
        "share": st.column_config.NumberColumn("share of the error", format="percent"),
    }
    read_only = list(shown.columns.drop("format"))
    st.data_editor(defuse(shown), hide_index=True, column_config=columns, disabled=read_only, key=key, on_change=pin)
    widgets.table_download(table, "mix")
