"""Trade-offs for a model that can be written quantised: a budget, the mix of layers that it buys, and the folder."""

import shlex

import streamlit as st

from numstab_core.analyses.defaults import ROUNDINGS
from numstab_core.analyses.quantize.quantisation import headline
from numstab_core.analyses.quantize.quantize_options import WRITABLE, Budget, Settings, settings_of
from numstab_core.analyses.quantize.scores import REST, LayerScores
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.charts.tensors.frontier_chart import tradeoff_chart
from numstab_core.engine.schemes import OFFERED_ACTIVATIONS
from numstab_core.service.answers import QuantisedModel
from numstab_core.service.requests import QuantiseToBudget, ScoreLayers
from numstab_core.service.viewing import View, can_be_quantised, is_weighed_unasked, scores_for
from numstab_core.tensors.converting.mix_search import Mix, MixSearch
from numstab_core.tensors.converting.tradeoffs import choice_table
from numstab_core.ui.forms import convert_form, mixing
from numstab_core.ui.forms.scheme_form import KEEP_HELP
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import headings, status, widgets

_MODES = ("a quantised model", "stored tensors")
_KEYS_OF_TENSORS = ("basis", "mix", "pins", "budget", "only", "size", "max_kl", "min_sqnr_db")
_USUAL_BITS, _USUAL_KL = 5.0, 0.05
_MORE_FORMATS = ("int4:channel", "fp8_e4m3:tensor", "fp8_e4m3:block128x128")


def is_chosen(view: View) -> bool:
    """A link that makes a choice among stored tensors opens those."""
    if view.answer.quantise_error:
        st.caption(plain(f"No quantised model can be made. {view.answer.quantise_error}"))
    if not can_be_quantised(view):
        return False
    if "make" not in (*st.session_state, *st.query_params) and any(key in st.query_params for key in _KEYS_OF_TENSORS):
        st.session_state["make"] = _MODES[1]
    return widgets.choose_one("Choose formats for", "make", _MODES) == _MODES[0]


def page(view: View) -> None:
    top, budget_row = st.container(), st.container(horizontal=True, vertical_alignment="bottom")
    result = st.container()
    st.subheader("What to choose from", anchor=False)
    settings, request = _choose_settings(view), mixing.inputs_form(view)
    with top:
        headings.out_of_date(view.answer, request)
        if settings is None or (scores := _scores(view, settings)) is None:
            return
    made = [each for each in view.answer.quantised_models if scores_for(view.answer, each.settings) is scores]
    correction = scores.correction(made[-1].result.estimate, made[-1].result.harm) if made else 1.0
    search = scores.search(settings.formats, correction)
    with budget_row:
        mix = scores.within(search, budget := _choose_budget(scores))
        done = next((each for each in reversed(made) if (each.settings, each.budget) == (settings, budget)), None)
        _hand_over(view, settings, budget, mix, done)
    with top:
        st.markdown(_measured_sentence(done) if done else _estimated_sentence(scores, search, mix, budget))
        headings.inputs(view.answer)
    with result:
        points = [(each.result.bytes, search.costs.shown(each.result.harm)) for each in made]
        widgets.chart(tradeoff_chart(search, mix.choice, points), "Size against error")
        corrected = f"Estimates were multiplied by {correction:.2g}, to agree with the last measurement. " * bool(made)
        notes = " ".join(done.result.notes if done else scores.notes)
        st.caption(plain(f"Hollow marks and the line are estimates, and crosses were measured. {corrected}{notes}"))
    st.subheader("Which layers get which format", anchor=False)
    table = choice_table(search.costs, mix.choice).drop(columns="pinned")
    widgets.table(table.sort_values("share", ascending=False, kind="stable"), "layers")
    st.caption(
        f"The page writes up to {size_text(convert_form.MOST_BYTES)}. This does the same at any size, on your data:"
    )
    st.code(_command(settings, budget), language="sh", wrap_lines=True)


def _choose_settings(view: View) -> Settings | None:
    """fp4 would turn all else into bf16, so it is among the usual formats only for a model that is in bf16."""
    is_bf16 = view.whole.table.nlargest(1, "count")["dtype"].iloc[0] == "bf16"
    usual = [name for name in WRITABLE if is_bf16 or "fp4" not in name]
    formats = st.multiselect("Mix from", (*WRITABLE, *_MORE_FORMATS), usual, wrap=True, **linked("among", usual))
    with st.container(horizontal=True):
        options = ("wide", *(name for name in OFFERED_ACTIVATIONS if name != "mxfp8"))
        shown, field = {options[0]: "not quantised"}, linked("activations", options[0])
        activations = st.selectbox("Activations", options, format_func=lambda o: shown.get(o, o), width=220, **field)
        owner = getattr(view.answer.request, "subject", None)
        keep = st.text_input("Leave unquantised", help=KEEP_HELP, width=280, **linked("keep", "", owner))
        rounding = widgets.choose_one("Rounding", "rounding", ROUNDINGS)
    try:
        return settings_of(formats, None if activations == options[0] else activations, rounding, tuple(keep.split()))
    except NumstabError as error:
        st.error(plain(error))
        return None


def _scores(view: View, settings: Settings) -> LayerScores | None:
    """Only the first scoring starts unasked, so that several settings can be changed before the next."""
    if (scores := scores_for(view.answer, settings)) is None:
        unasked = is_weighed_unasked(view) and not view.answer.layer_scores
        why = "The model's layers have not been scored with these settings."
        status.offer(view.answer, ScoreLayers(settings), "Score them", unasked, why)
    return scores


def _choose_budget(scores: LayerScores) -> Budget:
    target = widgets.choose_one("Choose by", "target", ["size", "bits", "KL"][: 2 + scores.logits])
    if target == "size":
        return Budget(size=int(mixing.choose_bytes(scores.other_bytes + _USUAL_BITS * scores.weights / 8)))
    if target == "bits":
        label, field = "Bits per weight, at most", linked("bits", _USUAL_BITS)
        return Budget(bits=st.number_input(label, 1.0, None, _USUAL_BITS, 0.25, "%g", width=200, **field))
    return Budget(
        max_kl=st.number_input("KL at most", 1e-9, None, _USUAL_KL, 0.01, "%g", width=200, **linked("kl", _USUAL_KL))
    )


def _estimated_sentence(scores: LayerScores, search: MixSearch, mix: Mix, budget: Budget) -> str:
    subject = "This mix" if mix.met else f"No mix meets {budget}. The nearest"
    size = f"{size_text(mix.bytes)}, at {scores.bits_of(mix.bytes):.2f} bits per quantised weight"
    counts = mixing.format_counts((format for name, format in mix.formats.items() if name != REST), "layer group")
    error = mixing.error_text(search.costs, mix.error)
    return f"**{subject} takes {size}, with {error}.** It has {counts}."


def _measured_sentence(made: QuantisedModel) -> str:
    how = "That was measured with the folder, loaded by `from_pretrained`."
    return f"**{headline(made.result)}** {how} It has {mixing.format_counts(made.result.formats.values(), 'layer')}."


def _quantise(view: View, settings: Settings, budget: Budget) -> None:
    tab = this_tab()
    tab.follow_up(view.answer, QuantiseToBudget(settings, budget, tab.service.upload(tab.id, [])))


def _hand_over(view: View, settings: Settings, budget: Budget, mix: Mix, done: QuantisedModel | None) -> None:
    tab = this_tab()
    if done and done.file and tab.service.access.has(done.file):
        convert_form.download(done.file)
    elif mix.bytes <= convert_form.MOST_BYTES:
        is_off = Slot.FOLLOW_UP in tab.jobs or not (mix.met or budget.max_kl)
        st.button(
            "Quantise and measure", type="primary", disabled=is_off, on_click=_quantise, args=(view, settings, budget)
        )


def _command(settings: Settings, budget: Budget) -> str:
    options = [
        ("--formats", ",".join(settings.formats)),
        ("--bits", budget.bits),
        ("--size", budget.size and f"{budget.size / 1e6:g}MB"),
        ("--max-kl", budget.max_kl),
        ("--activations", settings.activations),
        ("--rounding", settings.rounding != ROUNDINGS[0] and settings.rounding),
        *(("--keep", pattern) for pattern in settings.keep),
    ]
    given = (word for option, value in options if value for word in (option, str(value)))
    return shlex.join(["numstab", "quantize", "MODEL", "quantised", *given, "--data", "DATA"])
