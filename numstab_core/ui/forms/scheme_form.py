"""What adds quantised schemes to a model's run: the usual ones, and the user's own."""

import streamlit as st

from numstab_core.engine.quantising.schemes import OFFERED_ACTIVATIONS, OFFERED_CACHES, PRESETS
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.scaled.targets import OFFERED_FORMATS
from numstab_core.service.answers import Answer
from numstab_core.service.requests import TraceSchemes
from numstab_core.service.viewing import missing_schemes, traces_schemes_unasked
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import status

KEEP_HELP = (
    "Patterns such as `*.down_proj`, with spaces between them. With `!` in front, a head or a router is quantised."
)


def offer_usual(answer: Answer) -> None:
    """Start or offer the traces under the usual schemes, if the run lacks them."""
    if answer.quantise_error:
        st.caption(plain(f"No quantised scheme was tried. {answer.quantise_error}"))
    step = missing_schemes(answer)
    if step and Slot.SOURCE not in this_tab().jobs:
        why = "It has not been run in 8 and 4 bits yet."
        status.offer(answer, step, "Try the usual schemes", unasked=traces_schemes_unasked(answer), why=why)


def custom_scheme_form(answer: Answer) -> None:
    """Draw the form that adds a trace under a scheme of the user's choice."""
    with st.expander("Try another scheme", icon=":material/tune:"):
        with st.container(horizontal=True):
            formats = [*PRESETS, *(name for name in OFFERED_FORMATS if name != FP32.name)]
            format = st.selectbox("Weights, or a scheme", formats, width=240, **kept("scheme:format", "int4:group64"))
            activations = st.selectbox(
                "Activations",
                OFFERED_ACTIVATIONS,
                index=None,
                placeholder="As the scheme has them",
                width=220,
                **kept("scheme:Activations", None),
            )
            kv_cache = st.selectbox(
                "KV cache",
                OFFERED_CACHES,
                index=None,
                placeholder="Unquantised",
                width=220,
                **kept("scheme:KV cache", None),
            )
            keep = st.text_input("Leave unquantised", help=KEEP_HELP, width=240, **kept("scheme:keep", ""))
        step = TraceSchemes(formats=(format,), activations=activations, kv_cache=kv_cache, keep=tuple(keep.split()))
        status.offer(answer, step, "Add it")
