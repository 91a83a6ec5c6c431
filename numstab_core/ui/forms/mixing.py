"""The Trade-offs page's choices: the formats, the pins, the inputs and the budget."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pandas as pd
import streamlit as st

from numstab_core.analyses.plan.saved_plan import Measured
from numstab_core.base.phrases import counted, listed, size_text
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.numerics.scaled.targets import OFFERED
from numstab_core.results.showing.export import defuse
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import verdict_of
from numstab_core.results.vocabulary import Verdict
from numstab_core.service.requests import MeasureMix, OpenRequest
from numstab_core.service.viewing import View, can_be_weighed, is_weighed_unasked, unscanned, unweighed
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
_BASES = ("output", "weights")
_LINKED: dict[str, Any] = {"bind": "query-params"}


def choose_formats(view: View) -> list[str]:
    offered = OFFERED if view.has_tensors else list(view.whole.verdicts)
    usual = [name for name in _USUAL_MIX if name in offered]
    return list(st.multiselect("Mix from", offered, usual, **linked("mix", usual, tuple(offered))))


def choose_pins(view: View) -> list[str]:
    """They belong to one checkpoint, whatever it was weighed on."""
    weights = at_step(view.run.table).nlargest(1, "count")["name"]
    owner = getattr(view.answer.request, "subject", None), view.variant
    label = "Pins: a name or a pattern, and its format"
    text = st.text_area(label, placeholder=f"{weights.iloc[0]} = {KEEP}", height=140, **linked("pins", "", owner))
    return str(text).splitlines()


def inputs_form(view: View) -> OpenRequest | None:
    """What the model is weighed on. Other inputs are another request, with an answer of its own."""
    form, request = Form(OpenRequest, Slot.SOURCE), view.answer.request
    assert isinstance(request, OpenRequest)
    if news := form.news():
        model_fields.fill_inputs("weigh", news.inputs)
    with st.expander("Inputs", icon=":material/notes:"):
        inputs = model_fields.input_fields("weigh", request.subject, apart=True)
        return form.send_button("Run on these inputs", OpenRequest(request.subject, inputs))


def weighed_at_output(view: View) -> bool:
    if view.answer.run_error:
        st.warning(plain(f"The model could not be run. {view.answer.run_error}"))
    return can_be_weighed(view) and widgets.choose_one("Measure the error at the", "basis", _BASES) == "output"


def is_ready(view: View, formats: list[str], by_output: bool) -> bool:
    """Whether the answer has all that a search among these formats needs. If not, this sees to it."""
    if step := unscanned(view, formats):
        status.offer(view.answer, step, "Scan the scaled formats", unasked=True)
    elif by_output and (step := unweighed(view, formats)):
        why = "The model has not been run yet, so each tensor's effect on the output is unknown."
        status.offer(view.answer, step, "Run the model", is_weighed_unasked(view), why)
    return not step


def error_text(costs: FormatCosts, error: float) -> str:
    if not error:
        return "no error"
    if costs.basis == "kl":
        return f"an estimated KL of {error:.2g}"
    return f"{'a weight' if costs.basis == 'weights' else 'an estimated output'} SQNR of {costs.shown(error):.1f} dB"


def choose_bytes(usual: float) -> float:
    megabytes = float(f"{usual / 1e6:.3g}")
    step = 10 ** (math.floor(math.log10(megabytes)) - 1.0)
    return 1e6 * float(
        st.number_input("At most (MB)", 0.0, None, megabytes, step, "%g", width=200, **linked("mb", megabytes))
    )


def choose_mix(search: MixSearch) -> tuple[Mix, str]:
    """The budget's widgets. Gives the best mix within it, and how to begin a sentence about that mix."""
    costs, budget = (
        search.costs,
        widgets.choose_one("Choose by", "budget", ["error", "size", "size in MB", "one format"]),
    )
    if budget == "one format":
        return search.in_one_format(
            st.selectbox("Format", costs.formats[1:], key="only", width=200, **_LINKED)
        ), "This mix"
    if budget != "error":
        usual = min(round(150 * costs.values / costs.stored_bytes, 1), 100.0)  # 12 bits a value
        if budget == "size":
            limit = st.number_input(
                "At most (% of today)", 0.0, None, usual, 1.0, "%g", key="size", width=200, **_LINKED
            )
            size = limit * costs.stored_bytes / 100
        else:
            size = choose_bytes(usual * costs.stored_bytes / 100)
        mix = search.within_size(size)
        return mix, "This mix" if mix.met else f"No mix fits {size_text(size)}. The smallest"
    if costs.basis == "kl":
        limit = st.number_input("KL at most", 0.0, None, 1e-3, 1e-4, "%g", key="max_kl", width=200, **_LINKED)
    else:
        limit = st.number_input(
            "SQNR at least (dB)", 0.0, 400.0, 40.0, 1.0, "%g", key="min_sqnr_db", width=200, **_LINKED
        )
    mix = search.within_error(limit)
    return mix, "This mix" if mix.met else "With these pins, no mix is that exact. The best"


def format_counts(formats: Iterable[str], noun: str) -> str:
    """In Markdown, such as "12 tensors in fp16 and 1 tensor unchanged"."""
    counts = Counter(formats).most_common()
    return plain(listed(f"{counted(n, noun)} {'unchanged' if name == KEEP else f'in {name}'}" for name, n in counts))


def mix_sentence(costs: FormatCosts, mix: Mix, subject: str) -> str:
    """In Markdown."""
    counts = format_counts(mix.formats.values(), "tensor")
    size = f"{size_text(mix.bytes)}, {mix.bytes / costs.stored_bytes:.1%} of today's size"
    return f"**{subject} takes {size}, with {error_text(costs, mix.error)}.** It has {counts}."


def warn_of_running(view: View, mix: dict[str, str]) -> None:
    """A mix only rounds weights, but a loader computes in the type that it finds them in."""
    tried = view.answer.sensitivity.format_results if view.answer.sensitivity else {}
    for format in (name for name in MODEL_FORMATS if name in mix.values()):
        if format not in tried:
            st.caption(f"This page only stores weights in {format}. The model has not been run in it.")
        elif (verdict := verdict_of(tried[format].findings)) != Verdict.SAFE:
            st.warning(f"This page only stores weights in {format}. Running the model in it is {verdict}: see Fix.")


def measured(view: View, mix: dict[str, str]) -> Measured | None:
    """What the model did with this mix, or else a button that runs it."""
    found = next((found for tried, found in view.answer.measured_mixes if tried == mix), None)
    if found is None and can_be_weighed(view):
        status.offer(view.answer, MeasureMix(mix), "Measure this mix")
    return found


def editable_table(table: pd.DataFrame, formats: list[str]) -> None:
    """Choosing another format in a row adds a pin."""
    state, shown = st.session_state, table.head(widgets.MOST_ROWS)
    key = f"mix_table_{state.get('mix_edits', 0)}"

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
    fixed = list(shown.columns.drop("format"))
    st.data_editor(defuse(shown), hide_index=True, column_config=columns, disabled=fixed, key=key, on_change=pin)
    widgets.table_download(table, "mix")
