"""What adds quantised schemes to a model's run: the usual ones, and the user's own."""

import streamlit as st

from numstab_core.engine.schemes import OFFERED_ACTIVATIONS, OFFERED_CACHES, PRESETS
from numstab_core.examples import catalogue
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.targets import OFFERED
from numstab_core.service.answers import Answer
from numstab_core.service.requests import TraceSchemes
from numstab_core.service.viewing import CHEAP_VALUES, untried_schemes
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import status

KEEP_HELP = (
    "Patterns such as `*.down_proj`, with spaces between them. With `!` in front, a head or a router is quantised."
)


def offer_usual(answer: Answer) -> None:
    """The exhibits are each about one fault in 16 bits, and a large model takes long, so those wait to be asked."""
    if answer.quantise_error:
        st.caption(plain(f"No quantised scheme was tried. {answer.quantise_error}"))
    if (step := untried_schemes(answer)) and Slot.SOURCE not in this_tab().jobs:
        is_exhibit = answer.model is not None and answer.model.location in catalogue.EXHIBITS
        unasked = 0 < answer.parameter_count <= CHEAP_VALUES and not is_exhibit
        status.offer(answer, step, "Try the usual schemes", unasked, "It has not been run in 8 and 4 bits yet.")


def own_scheme(answer: Answer) -> None:
    with st.expander("Try another scheme", icon=":material/tune:"):
        with st.container(horizontal=True):
            formats = [*PRESETS, *(name for name in OFFERED if name != FP32.name)]
            format = st.selectbox("Weights, or a scheme", formats, width=240, **kept("scheme:format", "int4:group64"))
            activations, cache = (
                st.selectbox(label, options, None, placeholder=hint, width=220, **kept(f"scheme:{label}", None))
                for label, options, hint in (
                    ("Activations", OFFERED_ACTIVATIONS, "As the scheme has them"),
                    ("KV cache", OFFERED_CACHES, "Unquantised"),
                )
            )
            keep = st.text_input("Leave unquantised", help=KEEP_HELP, width=240, **kept("scheme:keep", ""))
        status.offer(answer, TraceSchemes((format,), activations, cache, tuple(keep.split())), "Add it")
