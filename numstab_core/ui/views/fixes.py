"""A plan's fixes, as cards."""

import streamlit as st

from numstab_core.analyses.plan.saved_plan import Fix, Plan, headroom_text, size_share
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import badges

_KL = "KL is how far the predicted distribution moves, in nats."
_SQNR = "SQNR is the output's size over its error's, where 6 dB is one bit."


def _key(token: str) -> str:
    return f"chosen_fix:{token}"


def chosen_fix(plan: Plan, token: str) -> Fix:
    """The fix whose card was clicked. Until one is, that is the plan's best."""
    index: int = st.session_state.get(_key(token), 0)
    return plan.fixes[index]


def cards(plan: Plan, token: str) -> None:
    """Draw a card for each fix, with a button that chooses it."""
    chosen = chosen_fix(plan, token)
    with st.grid(4 if len(plan.fixes) == 4 else 3, min_column_width=200):
        for index, fix in enumerate(plan.fixes):
            with badges.card():
                with badges.card_header():
                    st.button(
                        plain(f"{fix.kind} {fix.format}"),
                        key=f"fix_{index}",
                        type="primary" if fix is chosen else "secondary",
                        on_click=st.session_state.update,
                        args=({_key(token): index},),
                        size="small",
                    )
                    badges.badge("pass" if fix.met else "fail")
                st.text(fix.summary)
                st.caption("  \n".join(_figures(plan, fix)))
    measure = _SQNR if chosen.searched.kl is None else _KL
    st.caption(f"{measure} Headroom is how many times the largest activation can double before it overflows.")


def _figures(plan: Plan, fix: Fix) -> list[str]:
    return [
        f"Searched: {fix.searched}",
        f"Held out: {fix.held_out or 'nothing'}",
        size_share(plan, fix),
        f"{fix.fp32_matmul_share:.1%} of matmul work in fp32",
        headroom_text(fix),
    ]
