"""The Trade-offs page's choices, and the jobs that weigh and measure a mix with the model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import size_text
from numstab_core.base.progress import Progress
from numstab_core.models.fixing.plan import Measured
from numstab_core.numerics.scaled_formats import OFFERED
from numstab_core.results.export import defuse
from numstab_core.tensors.converting import tradeoffs
from numstab_core.tensors.converting.tradeoffs import Choice, FormatCosts, Frontier, Sensitivity
from numstab_core.ui.forms import running
from numstab_core.ui.state import jobs
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.views import widgets

ALWAYS_DRAWN = ("fp8_e4m3:channel", "int8:channel", "int4:group64", "mxfp4", "nvfp4")
WEIGHTS_ONLY = (
    "This is the error of the weights, which predicts harm to the output poorly: layers with the same weight error "
    "can differ tenfold or more in harm. For a model that can be run, the error can be weighed at its output."
)
_USUAL_MIX = ("fp16", "bf16", "fp8_e4m3:channel")
_LINKED: dict[str, Any] = {"bind": "query-params"}


def choose_formats(opened: Opened) -> list[str]:
    offered = OFFERED if opened.source else list(opened.run.verdicts)
    return st.multiselect("Mix from", offered, [name for name in _USUAL_MIX if name in offered], key="mix", **_LINKED)


def _with_model(opened: Opened, name: str, *arguments: Any) -> Callable[[Progress], Any]:
    """Work that calls a function of models.weighing. The model is loaded for it, and then let go."""
    request = replace(running.request_for(opened), text=st.session_state.get("prompts", ""), apart=True)
    access, source = Access(), opened.source
    assert source

    def work(progress: Progress) -> Any:
        subject = running.build(request, access, progress)
        from numstab_core.models.quantising import weight_sensitivity

        return getattr(weight_sensitivity, name)(subject, source.checkpoints[-1], *arguments, progress)

    return work


def sensitivity_of(opened: Opened, formats: Sequence[str]) -> Sensitivity | None:
    """None until the model has been run for all these formats, which this starts."""
    text = st.session_state.get("prompts", "")
    if (found := opened.sensitivities.get(text)) and all(set(formats) <= h.keys() for h in found.harms.values()):
        return found
    work, done = _with_model(opened, "weigh", formats), partial(opened.sensitivities.__setitem__, text)
    if jobs.start_once((opened.identity, text, *formats), "Weighing", work, done):
        st.rerun()
    return None


def error_text(costs: FormatCosts, error: float) -> str:
    if not error:
        return "no error"
    if costs.basis == "kl":
        return f"an estimated KL of {error:.2g}"
    return f"{'a weight' if costs.basis == 'weights' else 'an estimated output'} SQNR of {costs.shown(error):.1f} dB"


def choose_point(costs: FormatCosts, frontier: Frontier, formats: list[str]) -> tuple[Choice, str]:
    """The budget's widgets. Gives the best mix within it, and if there is none, how to begin saying so."""
    budget = widgets.choose_one("Choose by", "budget", ["error", "size", "one format"])
    if budget == "one format":
        return tradeoffs.uniform(costs, st.selectbox("Format", costs.formats[1:], key="only", width=200, **_LINKED)), ""
    if budget == "size":
        usual = min(round(150 * costs.values / costs.stored_bytes, 1), 100.0)  # 12 bits a value
        limit = st.number_input("At most (% of today)", 0.0, None, usual, 1.0, "%g", key="size", width=200, **_LINKED)
        choice = tradeoffs.within_size(costs, frontier, formats, size := limit * costs.stored_bytes / 100)
        return choice, f"No mix fits {size_text(size)}. The smallest" if costs.of(choice)[0] > size else ""
    if costs.basis == "kl":
        limit = st.number_input("KL at most", 0.0, None, 1e-3, 1e-4, "%g", key="max_kl", width=200, **_LINKED)
    else:
        limit = st.number_input(
            "SQNR at least (dB)", 0.0, 400.0, 40.0, 1.0, "%g", key="min_sqnr_db", width=200, **_LINKED
        )
    choice = tradeoffs.within_error(costs, frontier, formats, costs.error_at(limit))
    short = costs.of(choice)[1] > costs.error_at(limit) * (1 + 1e-9)
    return choice, "With these pins, no mix is that exact. The best" if short else ""


def measured(opened: Opened, mix: dict[str, str]) -> Measured | None:
    """A button that runs the model with this mix, and what it found if it has."""
    state = st.session_state
    key = opened.identity, state.get("prompts", ""), mix
    if state.get("measured", (None,))[0] == key:
        found: Measured = state["measured"][1]
        return found
    work, done = _with_model(opened, "measure", mix), lambda found: state.update(measured=(key, found))
    st.button("Measure this mix", icon=":material/speed:", on_click=jobs.start, args=("Measuring", work, done))
    return None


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
