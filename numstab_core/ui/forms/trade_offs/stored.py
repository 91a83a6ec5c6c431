"""Trade-offs for tensors that are written one by one: their formats, the user's pins, and the file."""

import json

import pandas as pd
import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.engine.precision import other_16_bit_format
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results.outputs.outcome import OutputFigures
from numstab_core.results.showing.columns import label_of, labelled
from numstab_core.results.showing.export import defuse
from numstab_core.results.table import at_step
from numstab_core.results.vocabulary import Verdict
from numstab_core.service.requests import ConvertMix, MeasureMix, subject_of
from numstab_core.service.runtimes import Runtime, formats_for
from numstab_core.service.viewing import (
    View,
    can_run_model,
    missing_scan,
    missing_sensitivity,
    running_verdict,
    runs_model_unasked,
)
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import MixSearch, formats_needed, parse_pins, search_mixes
from numstab_core.tensors.converting.tradeoffs import (
    REST,
    Sensitivity,
    as_written,
    changed_wherever_possible,
    choice_table,
    format_costs,
)
from numstab_core.ui.forms.trade_offs import budget as budgets
from numstab_core.ui.forms.trade_offs.budget import ChosenBudget
from numstab_core.ui.forms.trade_offs.planner import Proposal, estimate_sentence, format_counts, written_sizes_of
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import status, widgets, written_files

_WEIGHTS_ONLY = (
    "This is the error of the weights, which predicts harm to the output poorly: layers with the same weight error "
    "can differ tenfold or more in harm. For a model that can be run, the error can be measured at its output."
)


class StoredPlanner:
    """The `Planner` for the runtimes that load safetensors from `convert`."""

    def __init__(self, view: View, runtime: Runtime) -> None:
        self._view = view
        self._runtime = runtime
        self._offered = formats_for(runtime, view)
        self._mix_from: list[str] = []
        self._pins: dict[str, str] = {}
        self._problems: list[str] = []  # of the pins
        self._is_by_output = False
        self._sensitivity: Sensitivity | None = None
        self._can_write = view.has_tensors
        largest_tensor = at_step(view.run.table).nlargest(1, "count").iloc[0]
        self._largest_name, self._stored_in = str(largest_tensor["name"]), str(largest_tensor["reference"])

    def choose_settings(self) -> None:
        view = self._view
        left, right = st.columns(2, gap="large")
        with left:
            usual = self._usual_formats()
            options = linked("mix", usual, owner=(self._runtime.name, *self._offered))
            self._mix_from = list(st.multiselect("Mix from", self._offered, default=usual, wrap=True, **options))
            if can_run_model(view):
                self._is_by_output = (
                    widgets.choose_one("Measure the error at the", "basis", ("output", "weights")) == "output"
                )
        with right:
            options = linked("pins", "", owner=(subject_of(view.answer.request), view.variant))
            label = "Pins: a name or a pattern, and its format"
            text = st.text_area(label, placeholder=f"{self._largest_name} = {KEEP}", height=110, **options)
        pins, self._problems = parse_pins(str(text).splitlines())
        for pattern, format in pins.items():
            if format in (KEEP, "fp32", *self._offered):
                self._pins[pattern] = format
            else:
                self._problems.append(
                    f"The pin {pattern} was left out, as {format} is not written for {self._runtime.name}."
                )

    def _usual_formats(self) -> list[str]:
        """The runtime's usual formats. Where that is one 16-bit type, it is the one that has the better verdict."""
        usual = [name for name in self._runtime.usual_formats if name in self._offered] or self._offered[:1]
        verdicts = self._view.run.verdicts
        judged = [name for name in MODEL_FORMATS if name in verdicts]
        return [min(judged, key=lambda name: Verdict(verdicts[name]).rank)] if len(usual) == 1 and judged else usual

    def search(self) -> MixSearch | None:
        view = self._view
        wanted = formats_needed([*self._usual_formats(), *self._mix_from], self._pins)
        if not self._is_prepared_for(wanted):
            return None
        if self._is_by_output and view.answer.sensitivity:
            self._sensitivity = view.answer.sensitivity.estimates
        formats = [name for name in wanted if name in view.full_run.verdicts]
        costs = format_costs(view.full_run.table, formats, self._sensitivity)
        if self._stored_in in MODEL_FORMATS and running_verdict(view.answer, self._stored_in) is Verdict.UNSAFE:
            other = other_16_bit_format(self._stored_in)
            costs = changed_wherever_possible(costs, other) if other in self._mix_from else costs
        other_bytes = 0
        try:
            if view.has_tensors:
                sizes = written_sizes_of(view, self._runtime.takes_one_file)
                costs = as_written(costs, sizes.copies)
                other_bytes = sizes.other_bytes + (0 if self._runtime.takes_one_file else sizes.companion_bytes)
        except NumstabError as error:
            self._can_write = False
            st.info(plain(f"Nothing can be written. {error}"))
        search = search_mixes(costs, self._mix_from, self._pins, other_bytes)
        for problem in (*self._problems, *search.pin_problems):
            st.error(plain(problem))
        return search

    def _is_prepared_for(self, formats: list[str]) -> bool:
        """Start or offer the follow-up that a search among these formats lacks. Returns True once it lacks none."""
        view = self._view
        scan = missing_scan(view, formats)
        if scan:
            status.offer(view.answer, scan, "Scan the scaled formats", unasked=True)
            return False
        model_run = missing_sensitivity(view, formats) if self._is_by_output else None
        if model_run:
            why = "The model has not been run yet, so each tensor's effect on the output is unknown."
            status.offer(view.answer, model_run, "Run the model", unasked=runs_model_unasked(view), why=why)
        return model_run is None

    def choose_budget(self, search: MixSearch) -> ChosenBudget:
        return budgets.choose_budget(search, [budgets.ERROR, budgets.SIZE], self._view.run.thresholds)

    def propose(self, search: MixSearch, budget: ChosenBudget) -> Proposal:
        costs = search.costs
        mix = search.within_size(budget.value) if budget.kind == budgets.SIZE else search.within_error(budget.value)
        formats = {name: format for name, format in mix.formats.items() if name != REST}
        self._write_or_download(formats, mix.bytes, is_within_budget=mix.met or budget.kind != budgets.SIZE)
        figures = self._measurement_of(formats)

        limit = budgets.limit_of(costs, self._view.run.thresholds)
        lines = [f"{estimate_sentence(costs, mix, budget, limit)} It has {format_counts(formats.values(), 'tensor')}."]
        measured = []
        if figures:
            top1 = "" if figures.top1 is None else f", top-1 {figures.top1:.1%}"
            lines.append(f"**Measured with these weights, and all arithmetic in fp32: {plain(figures)}{top1}.**")
            shown = figures.kl if costs.basis == "kl" else figures.sqnr_db
            if shown is not None and costs.basis != "weights":
                measured.append((mix.bytes, costs.error_at(shown)))
        lines += self._warnings_of_running(formats)
        caption = self._sensitivity.evidence if self._sensitivity else _WEIGHTS_ONLY
        return Proposal(mix, "  \n".join(lines), caption, (mix.bytes, mix.error), measured)

    def _warnings_of_running(self, formats: dict[str, str]) -> list[str]:
        """A mix only rounds weights, but a loader computes in the type that it finds them in."""
        written = {self._stored_in if format == KEEP else format for format in formats.values()}
        warnings = []
        for format in MODEL_FORMATS:
            verdict = running_verdict(self._view.answer, format)
            if format in formats.values() and verdict is None:
                warnings.append(f"This only stores values in {format}. No model has been run in it.")
            elif format in written and verdict not in (None, Verdict.SAFE):
                warnings.append(f"**Load it in fp32, since running the model in {format} is {verdict}.** See Fix.")
        return warnings

    def _measurement_of(self, formats: dict[str, str]) -> OutputFigures | None:
        """The figures of running the model with this mix. If there are none yet, it draws the button that gets them."""
        for measured_formats, figures in self._view.answer.measured_mixes:
            if measured_formats == formats:
                return figures
        if can_run_model(self._view):
            status.offer(self._view.answer, MeasureMix(formats), "Measure this mix")
        return None

    def _write_or_download(self, formats: dict[str, str], size: int, is_within_budget: bool) -> None:
        tab = this_tab()
        view, as_one_file = self._view, self._runtime.takes_one_file

        def convert() -> None:
            tab.follow_up(view.answer, ConvertMix(view.variant, formats, tab.new_destination(), as_one_file))

        converted = view.answer.converted
        is_of_this_mix = converted and (converted.variant, converted.mix) == (view.variant, formats)
        is_of_this_kind = converted and as_one_file == (converted.file.names == ("converted.safetensors",))
        if converted and is_of_this_mix and is_of_this_kind and tab.service.access.has(converted.file):
            written_files.download(converted.file)
        elif self._can_write and size <= written_files.MOST_BYTES:
            is_off = Slot.FOLLOW_UP in tab.jobs or not is_within_budget
            st.button("Convert to safetensors", type="primary", disabled=is_off, on_click=convert)

    def show_mix(self, search: MixSearch, proposal: Proposal) -> None:
        formats = {name: format for name, format in proposal.mix.formats.items() if name != REST}
        st.subheader("The format of each tensor", anchor=False)
        table = choice_table(search.costs, proposal.mix.choice)
        _editable_table(table.sort_values("share", ascending=False, kind="stable"), [KEEP, *self._offered])
        converted = self._view.answer.converted
        if converted and converted.mix == formats:
            for note in converted.notes:
                st.caption(plain(note))
        st.caption(
            f"The page converts up to {size_text(written_files.MOST_BYTES)}. With mix.json, this converts any size:"
        )
        destination = "converted.safetensors" if self._runtime.takes_one_file else "converted"
        st.code(f"numstab convert SOURCE {destination} --format keep --mix mix.json", language="sh")
        widgets.download("mix.json", lambda: json.dumps(formats, indent=1), "mix.json", "application/json")


def _editable_table(table: pd.DataFrame, formats: list[str]) -> None:
    """Draw each tensor's format in a table, where choosing another format in a row adds a pin."""
    state = st.session_state
    shown = table.head(widgets.MOST_ROWS)
    key = f"mix_table_{state.get('mix_edits', 0)}"  # a new key after each edit, so that the table forgets it

    def pin() -> None:
        edits = state[key]["edited_rows"].items()
        lines = [f"{shown['name'].iloc[int(row)]} = {cells[label_of('format')]}" for row, cells in edits]
        state["pins"] = "\n".join([*lines, state.get("pins", "")]).strip()
        state["mix_edits"] = state.get("mix_edits", 0) + 1

    columns = {
        label_of("name"): st.column_config.TextColumn(width="large"),
        label_of("format"): st.column_config.SelectboxColumn(options=formats, required=True),
        label_of("bytes"): st.column_config.NumberColumn(format="localized"),
        label_of("share"): st.column_config.NumberColumn(format="percent"),
    }
    read_only = [label_of(column) for column in shown.columns.drop("format")]
    st.data_editor(
        defuse(labelled(shown)), hide_index=True, column_config=columns, disabled=read_only, key=key, on_change=pin
    )
    widgets.table_download(table, "mix")
