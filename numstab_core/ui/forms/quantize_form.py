"""Trade-offs for a model that can be written quantised: a budget, the mix of layers that it buys, and the folder."""

import shlex

import streamlit as st

from numstab_core.analyses.defaults import ROUNDINGS
from numstab_core.analyses.quantize.quantisation import headline
from numstab_core.analyses.quantize.quantize_options import (
    OFFERED_WEIGHT_FORMATS,
    Budget,
    QuantizeSettings,
    parse_quantize_settings,
)
from numstab_core.analyses.quantize.scores import REST, LayerScores
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.charts.tensors.frontier_chart import tradeoff_chart
from numstab_core.engine.schemes import OFFERED_ACTIVATIONS
from numstab_core.service.answers import QuantisedModel
from numstab_core.service.requests import QuantiseToBudget, ScoreLayers, subject_of
from numstab_core.service.viewing import (
    QuantisedSearch,
    View,
    can_be_quantised,
    quantised_search,
    runs_model_unasked,
    usual_quantised_formats,
)
from numstab_core.tensors.converting.mix_search import Mix
from numstab_core.tensors.converting.tradeoffs import choice_table
from numstab_core.ui.forms import convert_form, mixing
from numstab_core.ui.forms.scheme_form import KEEP_HELP
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import headings, status, widgets

_QUANTISED_MODEL = "a quantised model"
_STORED_TENSORS = "stored tensors"
_KEYS_OF_TENSORS = ("basis", "mix", "pins", "budget", "only", "size", "max_kl", "min_sqnr_db")  # in the address
_USUAL_BITS = 5.0
_USUAL_KL = 0.05
_MORE_FORMATS = ("int4:channel", "fp8_e4m3:tensor", "fp8_e4m3:block128x128")
_WIDE = "wide"  # the choice of activations that are not quantised


def is_chosen(view: View) -> bool:
    """Draw the choice between a quantised model and stored tensors, and return whether it is the former.

    A link that makes a choice among stored tensors opens those.
    """
    if view.answer.quantise_error:
        st.caption(plain(f"No quantised model can be made. {view.answer.quantise_error}"))
    if not can_be_quantised(view):
        return False
    has_chosen = "make" in st.session_state or "make" in st.query_params
    if not has_chosen and any(key in st.query_params for key in _KEYS_OF_TENSORS):
        st.session_state["make"] = _STORED_TENSORS
    return widgets.choose_one("Choose formats for", "make", (_QUANTISED_MODEL, _STORED_TENSORS)) == _QUANTISED_MODEL


def page(view: View) -> None:
    """Draw the rest of Trade-offs for a quantised model. What stands at the top is filled in last."""
    top = st.container()
    budget_row = st.container(horizontal=True, vertical_alignment="bottom")
    picture = st.container()
    st.subheader("What to choose from", anchor=False)
    settings = _choose_settings(view)
    request = mixing.inputs_form(view)
    with top:
        headings.out_of_date(view.answer, request)
        if settings is None:
            return
        search = quantised_search(view.answer, settings)
        if search is None:
            _offer_scoring(view, settings)
            return
    with budget_row:
        budget = _choose_budget(search.scores)
        mix = search.scores.within(search.mixes, budget)
        written = search.model_for(settings, budget)
        _write_or_download(view, settings, budget, mix, written)
    with top:
        st.markdown(_measured_sentence(written) if written else _estimated_sentence(search, mix, budget))
        headings.inputs(view.answer)
    with picture:
        _chart(search, mix, written)
    st.subheader("Which layers get which format", anchor=False)
    table = choice_table(search.mixes.costs, mix.choice).drop(columns="pinned")
    widgets.table(table.sort_values("share", ascending=False, kind="stable"), "layers")
    st.caption(
        f"The page writes up to {size_text(convert_form.MOST_BYTES)}. This does the same at any size, on your data:"
    )
    st.code(_command(settings, budget), language="sh", wrap_lines=True)


def _choose_settings(view: View) -> QuantizeSettings | None:
    """Draw the settings' widgets. If they are not valid together, it says why and returns None."""
    usual = usual_quantised_formats(view)
    offered = (*OFFERED_WEIGHT_FORMATS, *_MORE_FORMATS)
    formats = st.multiselect("Mix from", offered, default=usual, wrap=True, **linked("among", usual))
    with st.container(horizontal=True):
        activations = st.selectbox(
            "Activations",
            (_WIDE, *(name for name in OFFERED_ACTIVATIONS if name != "mxfp8")),
            format_func=lambda name: "not quantised" if name == _WIDE else name,
            width=220,
            **linked("activations", _WIDE),
        )
        owner = subject_of(view.answer.request)
        keep = st.text_input("Leave unquantised", help=KEEP_HELP, width=280, **linked("keep", "", owner))
        rounding = widgets.choose_one("Rounding", "rounding", ROUNDINGS)
    try:
        return parse_quantize_settings(
            formats, None if activations == _WIDE else activations, rounding, tuple(keep.split())
        )
    except NumstabError as error:
        st.error(plain(error))
        return None


def _offer_scoring(view: View, settings: QuantizeSettings) -> None:
    """Start or offer the scoring of the layers. Only the first starts unasked, so several settings can be changed."""
    unasked = runs_model_unasked(view) and not view.answer.layer_scores
    why = "The model's layers have not been scored with these settings."
    status.offer(view.answer, ScoreLayers(settings), "Score them", unasked=unasked, why=why)


def _choose_budget(scores: LayerScores) -> Budget:
    """Draw the controls for a budget, and return what they are set to. Only a model with logits has a KL."""
    targets = ["size", "bits", "KL"] if scores.logits else ["size", "bits"]
    target = widgets.choose_one("Choose by", "target", targets)
    if target == "size":
        usual_bytes = scores.other_bytes + _USUAL_BITS * scores.weights / 8
        return Budget(size=int(mixing.choose_bytes(usual_bytes)))
    if target == "bits":
        bits = st.number_input(
            "Bits per weight, at most",
            min_value=1.0,
            value=_USUAL_BITS,
            step=0.25,
            format="%g",
            width=200,
            **linked("bits", _USUAL_BITS),
        )
        return Budget(bits=bits)
    max_kl = st.number_input(
        "KL at most", min_value=1e-9, value=_USUAL_KL, step=0.01, format="%g", width=200, **linked("kl", _USUAL_KL)
    )
    return Budget(max_kl=max_kl)


def _estimated_sentence(search: QuantisedSearch, mix: Mix, budget: Budget) -> str:
    """Describe a mix that has not been written yet. Its error is an estimate, so it has no verdict."""
    opening = "This mix" if mix.met else f"No mix meets {budget}. The nearest"
    size = f"{size_text(mix.bytes)}, at {search.scores.bits_of(mix.bytes):.2f} bits per quantised weight"
    counts = mixing.format_counts((format for name, format in mix.formats.items() if name != REST), "layer group")
    error = mixing.error_text(search.mixes.costs, mix.error)
    return f"**{opening} takes {size}, with {error}.** It has {counts}."


def _measured_sentence(model: QuantisedModel) -> str:
    how = "That was measured with the folder, loaded by `from_pretrained`."
    return f"**{headline(model.result)}** {how} It has {mixing.format_counts(model.result.formats.values(), 'layer')}."


def _chart(search: QuantisedSearch, mix: Mix, written: QuantisedModel | None) -> None:
    measured_points = [(model.result.bytes, search.mixes.costs.shown(model.result.harm)) for model in search.models]
    widgets.chart(tradeoff_chart(search.mixes, mix.choice, measured_points), "Size against error")
    sentences = ["Hollow marks and the line are estimates, and crosses were measured."]
    if search.models:
        sentences.append(f"Estimates were multiplied by {search.correction:.2g}, to agree with the last measurement.")
    sentences += written.result.notes if written else search.scores.notes
    st.caption(plain(" ".join(sentences)))


def _quantise(view: View, settings: QuantizeSettings, budget: Budget) -> None:
    tab = this_tab()
    tab.follow_up(view.answer, QuantiseToBudget(settings, budget, tab.new_destination()))


def _write_or_download(
    view: View, settings: QuantizeSettings, budget: Budget, mix: Mix, written: QuantisedModel | None
) -> None:
    tab = this_tab()
    if written and written.file and tab.service.access.has(written.file):
        convert_form.download(written.file)
    elif mix.bytes <= convert_form.MOST_BYTES:
        may_meet_budget = mix.met or budget.max_kl  # a size is known beforehand, but a KL is only estimated
        is_off = Slot.FOLLOW_UP in tab.jobs or not may_meet_budget
        st.button(
            "Quantise and measure", type="primary", disabled=is_off, on_click=_quantise, args=(view, settings, budget)
        )


def _command(settings: QuantizeSettings, budget: Budget) -> str:
    """The `numstab quantize` command that makes the same choices."""
    words = ["numstab", "quantize", "MODEL", "quantised"]
    if settings.formats:
        words += ["--formats", ",".join(settings.formats)]
    if budget.bits:
        words += ["--bits", str(budget.bits)]
    if budget.size:
        words += ["--size", f"{budget.size / 1e6:g}MB"]
    if budget.max_kl:
        words += ["--max-kl", str(budget.max_kl)]
    if settings.activations:
        words += ["--activations", settings.activations]
    if settings.rounding != ROUNDINGS[0]:
        words += ["--rounding", settings.rounding]
    for pattern in settings.keep:
        words += ["--keep", pattern]
    return shlex.join([*words, "--data", "DATA"])
