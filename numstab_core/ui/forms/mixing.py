"""The Trade-offs page's choices, and the jobs that weigh and measure a mix with the model."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
import streamlit as st

from numstab_core.base.phrases import listed, size_text
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.models.fixing.plan import Measured
from numstab_core.numerics.scaled_formats import OFFERED
from numstab_core.results.export import defuse
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts, Sensitivity
from numstab_core.ui.forms import running
from numstab_core.ui.state import jobs
from numstab_core.ui.state.access import Access
from numstab_core.ui.state.session import Opened
from numstab_core.ui.text import plain
from numstab_core.ui.views import widgets

if TYPE_CHECKING:
    from numstab_core.models.loading.subject import Subject

Result = TypeVar("Result")
WEIGHTS_ONLY = (
    "This is the error of the weights, which predicts harm to the output poorly: layers with the same weight error "
    "can differ tenfold or more in harm. For a model that can be run, the error can be weighed at its output."
)
_USUAL_MIX = ("fp16", "bf16", "fp8_e4m3:channel")
_LINKED: dict[str, Any] = {"bind": "query-params"}


def choose_formats(opened: Opened) -> list[str]:
    offered = OFFERED if opened.source else list(opened.run.verdicts)
    return st.multiselect("Mix from", offered, [name for name in _USUAL_MIX if name in offered], key="mix", **_LINKED)


def _with_model(
    opened: Opened, work: Callable[["Subject", Checkpoint, Progress], Result]
) -> Callable[[Progress], Result]:
    """A job's work, for which the model is loaded, and then let go."""
    request = replace(running.request_for(opened), text=st.session_state.get("prompts", ""), apart=True)
    access, source = Access(), opened.source
    assert source
    return lambda progress: work(running.build(request, access, progress), source.checkpoints[-1], progress)


def sensitivity_of(opened: Opened, formats: Sequence[str]) -> Sensitivity | None:
    """None until the model has been run for all these formats, which this starts."""
    text = st.session_state.get("prompts", "")
    if (found := opened.sensitivities.get(text)) and all(set(formats) <= h.keys() for h in found.harms.values()):
        return found

    def estimate(subject: "Subject", checkpoint: Checkpoint, progress: Progress) -> Sensitivity:
        from numstab_core.models.quantising.weight_sensitivity import estimate_harms  # it loads torch

        return estimate_harms(subject, checkpoint, formats, progress)

    work, done = _with_model(opened, estimate), partial(opened.sensitivities.__setitem__, text)
    if jobs.start_once((opened.identity, text, *formats), "Weighing", work, done):
        st.rerun()
    return None


def _error_text(costs: FormatCosts, error: float) -> str:
    if not error:
        return "no error"
    if costs.basis == "kl":
        return f"an estimated KL of {error:.2g}"
    return f"{'a weight' if costs.basis == 'weights' else 'an estimated output'} SQNR of {costs.shown(error):.1f} dB"


def choose_mix(search: MixSearch) -> tuple[Mix, str]:
    """The budget's widgets. Gives the best mix within it, and how to begin a sentence about that mix."""
    costs, budget = search.costs, widgets.choose_one("Choose by", "budget", ["error", "size", "one format"])
    if budget == "one format":
        return search.in_one_format(
            st.selectbox("Format", costs.formats[1:], key="only", width=200, **_LINKED)
        ), "This mix"
    if budget == "size":
        usual = min(round(150 * costs.values / costs.stored_bytes, 1), 100.0)  # 12 bits a value
        limit = st.number_input("At most (% of today)", 0.0, None, usual, 1.0, "%g", key="size", width=200, **_LINKED)
        mix = search.within_size(size := limit * costs.stored_bytes / 100)
        return mix, "This mix" if mix.met else f"No mix fits {size_text(size)}. The smallest"
    if costs.basis == "kl":
        limit = st.number_input("KL at most", 0.0, None, 1e-3, 1e-4, "%g", key="max_kl", width=200, **_LINKED)
    else:
        limit = st.number_input(
            "SQNR at least (dB)", 0.0, 400.0, 40.0, 1.0, "%g", key="min_sqnr_db", width=200, **_LINKED
        )
    mix = search.within_error(limit)
    return mix, "This mix" if mix.met else "With these pins, no mix is that exact. The best"


def mix_sentence(costs: FormatCosts, mix: Mix, subject: str) -> str:
    """In Markdown."""
    used = Counter(mix.formats.values()).most_common()
    counts = listed(f"{count:,} {'as they are' if name == KEEP else f'in {name}'}" for name, count in used)
    size = f"{size_text(mix.bytes)}, {mix.bytes / costs.stored_bytes:.1%} of today's size"
    return f"**{subject} takes {size}, with {_error_text(costs, mix.error)}.** Of the tensors, it has {plain(counts)}."


def measured(opened: Opened, mix: dict[str, str]) -> Measured | None:
    """A button that runs the model with this mix, and what it found if it has."""
    state = st.session_state
    key = opened.identity, state.get("prompts", ""), mix
    if state.get("measured", (None,))[0] == key:
        found: Measured = state["measured"][1]
        return found

    def measure(subject: "Subject", checkpoint: Checkpoint, progress: Progress) -> Measured:
        from numstab_core.models.quantising.weight_sensitivity import measure_mix  # it loads torch

        return measure_mix(subject, checkpoint, mix, progress)

    work, done = _with_model(opened, measure), lambda found: state.update(measured=(key, found))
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
