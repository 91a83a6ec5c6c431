"""Trade-offs for a model that is written quantised: a mix of its layers' formats, and the folder or file."""

import shlex
from dataclasses import replace

import pandas as pd
import streamlit as st

from numstab_core.analyses.defaults import ROUNDINGS
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import headline, how_it_ran
from numstab_core.analyses.quantize.quantize_options import FileKind, QuantizeSettings, parse_quantize_settings
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.engine.quantising.schemes import OFFERED_ACTIVATIONS
from numstab_core.numerics.formats import FP32
from numstab_core.results.vocabulary import Verdict
from numstab_core.results.wording import sqnr_text
from numstab_core.service.answers import QuantisedModel
from numstab_core.service.requests import QuantiseToBudget, ScoreLayers, subject_of
from numstab_core.service.runtimes import Runtime
from numstab_core.service.viewing import QuantisedSearch, View, quantised_search, running_verdict, runs_model_unasked
from numstab_core.tensors.converting.format_patterns import KEEP
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import choice_table
from numstab_core.ui.forms.scheme_form import KEEP_HELP
from numstab_core.ui.forms.trade_offs import budget as budgets
from numstab_core.ui.forms.trade_offs.budget import ChosenBudget
from numstab_core.ui.forms.trade_offs.planner import Proposal, estimate_sentence, format_counts, written_sizes_of
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import graph_costs, status, widgets, written_files

_WIDE = "wide"  # the choice of activations that are not quantised
_CARD_BYTES = 4000  # at most, for the folder's README and its config's new settings, once they are zipped


class QuantisedPlanner:
    """The `Planner` for the runtimes that load what `quantize` writes."""

    def __init__(self, view: View, runtime: Runtime) -> None:
        self._view = view
        self._runtime = runtime
        assert runtime.file_kind
        self._kind = runtime.file_kind
        self._settings: QuantizeSettings | None = None
        self._problem = ""  # why the chosen settings are not valid
        self._search: QuantisedSearch | None = None
        self._budget = Budget()
        self._written: QuantisedModel | None = None

    def choose_settings(self) -> None:
        usual = list(self._runtime.usual_formats)
        options = linked("mix", usual, owner=self._runtime.name)
        formats = st.multiselect("Mix from", self._runtime.formats, default=usual, wrap=True, **options)
        with st.container(horizontal=True):
            activations = _choose_activations(self._kind)
            owner = subject_of(self._view.answer.request)
            keep = st.text_input("Leave unquantised", help=KEEP_HELP, width=280, **linked("keep", "", owner))
            rounding = widgets.choose_one("Rounding", "rounding", ROUNDINGS)
        try:
            self._settings = parse_quantize_settings(formats, activations, rounding, tuple(keep.split()), self._kind)
        except NumstabError as error:
            self._problem = str(error)

    def search(self) -> MixSearch | None:
        """Only the first scoring starts unasked, so that several settings can be changed before the next."""
        answer = self._view.answer
        if self._settings is None:
            st.error(plain(self._problem))
            return None
        self._search = quantised_search(answer, self._settings)
        if self._search is None:
            is_first = all(scores.settings.file_kind is not self._kind for scores in answer.layer_scores)
            unasked = runs_model_unasked(self._view) and is_first
            why = "The model's layers have not been scored with these settings."
            status.offer(answer, ScoreLayers(self._settings), "Score them", unasked=unasked, why=why)
            return None
        return self._search.mixes

    def _bytes_beside_weights(self) -> int:
        if self._kind is not FileKind.FOLDER:
            return 0
        sizes = written_sizes_of(self._view, as_one_file=False)
        return sizes.companion_bytes + sizes.component_bytes + _CARD_BYTES

    def choose_budget(self, search: MixSearch) -> ChosenBudget:
        assert self._search
        kinds = [budgets.SIZE, budgets.BITS, budgets.ERROR]
        named_sizes = self._search.scores.named_sizes
        if named_sizes:
            kinds.insert(0, budgets.NAME)
        # Before any correction, so that a measurement does not move the budget that it was made for.
        uncorrected = self._search.scores.search(search.costs.formats[1:])
        budget = budgets.choose_budget(
            uncorrected, kinds, self._view.run.thresholds, self._bytes_beside_weights(), named_sizes
        )
        return replace(budget, max_time=budgets.choose_time()) if self._kind is FileKind.ONNX else budget

    def propose(self, search: MixSearch, budget: ChosenBudget) -> Proposal:
        assert self._search
        assert self._settings
        scores = self._search.scores
        self._budget = replace(self._as_budget(budget, scores), max_time=budget.max_time)
        mix = scores.within(search, self._budget)
        self._written = self._search.model_for(self._settings, self._budget)
        self._write_or_download(self._settings, mix)

        notes = ["Hollow marks and the line are estimates, and crosses were measured."]
        if self._search.models:
            notes.append(
                f"Estimates were multiplied by {self._search.correction:.2g}, to agree with the last measurement."
            )
        if self._written:
            result = self._written.result
            point = (result.bytes, scores.harm_in(result.held_out))
            sentence = f"**{headline(result)}** numstab wrote it, and {how_it_ran(result.runtime)}."
            sentence += f" It has {format_counts(result.formats.values(), 'layer')}."
            if result.held_out.shortfall:
                sentence += f"  \n**Why:** {plain(result.held_out.shortfall)} A larger budget may mend that.  \n"
            elif result.cause:
                sentence += f"  \n**Why:** {plain(result.cause)}  \n"
        else:
            point = (mix.bytes, mix.error)
            limit = budgets.limit_of(search.costs, self._view.run.thresholds)
            counts = format_counts(
                scores.formats_in(mix).values(), "layer group" if self._kind is FileKind.FOLDER else "layer"
            )
            sentence = f"{estimate_sentence(search.costs, mix, budget, limit)} It would have {counts}."
            if self._kind is FileKind.ONNX:
                sentence += _time_sentence(scores.time_of(mix.choice, search), budget.max_time)
        if running_verdict(self._view.answer, "fp16") is Verdict.UNSAFE and self._kind is FileKind.FOLDER:
            sentence += " **Do not load it as float16**, in which this model is unsafe."
        notes += self._written.result.notes if self._written else scores.notes
        measured = [(model.result.bytes, scores.harm_in(model.result.held_out)) for model in self._search.models]
        return Proposal(mix, f"{sentence} {_floor_sentence(scores, search)}", " ".join(notes), point, measured)

    def _as_budget(self, budget: ChosenBudget, scores: LayerScores) -> Budget:
        if budget.name:
            return Budget(like=budget.name)
        if budget.kind == budgets.SIZE:
            return Budget(size=max(int(budget.value) - self._bytes_beside_weights(), 1))
        if budget.kind == budgets.BITS:
            return Budget(bits=budget.value)
        return Budget(max_kl=budget.value) if scores.logits else Budget(min_sqnr_db=max(budget.value, 0.1))

    def _write_or_download(self, settings: QuantizeSettings, mix: Mix) -> None:
        tab = this_tab()
        answer, budget, written = self._view.answer, self._budget, self._written

        def quantise() -> None:
            tab.follow_up(answer, QuantiseToBudget(settings, budget, tab.new_destination()))

        if written and written.file and tab.service.access.has(written.file):
            written_files.download(written.file)
        elif mix.bytes <= written_files.MOST_BYTES:
            may_meet_budget = mix.met or budget.max_error  # a size is known beforehand, but an error is only estimated
            is_off = Slot.FOLLOW_UP in tab.jobs or not may_meet_budget
            st.button("Quantise and measure", type="primary", disabled=is_off, on_click=quantise)

    def show_mix(self, search: MixSearch, proposal: Proposal) -> None:
        assert self._search
        assert self._settings
        if self._kind is FileKind.ONNX:
            graph_costs.each_format(self._search.scores, search)
            graph_costs.nodes_that_suffer(search)
        if self._written:
            st.subheader("The format that each layer was written in", anchor=False)
            widgets.table(pd.DataFrame(self._written.result.formats.items(), columns=["name", "format"]), "layers")
            graph_costs.excluded_nodes(self._written.result.fp32_nodes)
        else:
            st.subheader("The format that each layer would get", anchor=False)
            table = choice_table(search.costs, proposal.mix.choice).drop(columns="pinned")
            table["format"] = table["name"].map(self._search.scores.formats_in(proposal.mix)).fillna(KEEP)
            widgets.table(table.sort_values("share", ascending=False, kind="stable"), "layers")
        st.caption(
            f"The page writes up to {size_text(written_files.MOST_BYTES)}. This writes any size, from your data:"
        )
        st.code(_command(self._settings, self._budget), language="sh", wrap_lines=True)


def _choose_activations(kind: FileKind) -> str | None:
    if kind is FileKind.GGUF:
        return None
    if kind is FileKind.ONNX:
        chosen = widgets.choose_one("Activations", "kernels", ("int8", FP32.name))
        return chosen if chosen == FP32.name else None
    activations = st.selectbox(
        "Activations",
        (_WIDE, *(name for name in OFFERED_ACTIVATIONS if name != "mxfp8")),
        format_func=lambda name: "not quantised" if name == _WIDE else name,
        width=220,
        **linked("activations", _WIDE),
    )
    return None if activations == _WIDE else str(activations)


def _time_sentence(time: float, limit: float | None) -> str:
    missed = " **No such mix is as fast as you ask.**" if limit and time > limit else ""
    return f" On this processor, it would take about {time:.2f} of fp32's time.{missed}"


def _floor_sentence(scores: LayerScores, search: MixSearch) -> str:
    """Say what the model's own type costs, which every mix includes."""
    if not scores.floor:
        return ""
    error = f"a KL of {scores.floor:.2g}" if scores.logits else sqnr_text(search.costs.shown(scores.floor))
    return (
        f"With nothing quantised, computing in {scores.dtype} already gives {error} against fp32, which is the floor."
    )


def _command(settings: QuantizeSettings, budget: Budget) -> str:
    """The `numstab quantize` command that makes the same choices."""
    words = ["numstab", "quantize", "MODEL", f"quantised{settings.file_kind.suffix}"]
    if settings.formats:
        words += ["--formats", ",".join(settings.formats)]
    if budget.bits:
        words += ["--bits", str(budget.bits)]
    if budget.like:
        words += ["--size", budget.like]
    if budget.size:
        words += ["--size", f"{budget.size / 1e6:g}MB"]
    if budget.max_kl:
        words += ["--max-kl", str(budget.max_kl)]
    if budget.min_sqnr_db:
        words += ["--min-sqnr-db", f"{budget.min_sqnr_db:g}"]
    if budget.max_time:
        words += ["--max-time", f"{budget.max_time:g}"]
    if settings.activations:
        words += ["--activations", settings.activations]
    if settings.rounding != ROUNDINGS[0]:
        words += ["--rounding", settings.rounding]
    for pattern in settings.keep:
        words += ["--keep", pattern]
    return shlex.join([*words, "--data", "DATA"])
