"""A plan's fixes, as cards."""

import streamlit as st

from numstab_core.analyses.plan.saved_plan import Fix, Plan, headroom_text, size_share
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import verdict_cards


def choose_fix(plan: Plan, token: str) -> Fix:
    """Draw a card for each fix, and return the chosen one. Until a click, that is the plan's best."""
    key = f"chosen_fix:{token}"
    chosen: int = st.session_state.get(key, 0)
    with st.grid(4 if len(plan.fixes) == 4 else 3, min_column_width=200):
        for index, fix in enumerate(plan.fixes):
            with verdict_cards.card():
                with verdict_cards.card_header():
                    st.button(
                        plain(f"{fix.kind} {fix.format}"),
                        key=f"fix_{index}",
                        type="primary" if index == chosen else "secondary",
                        on_click=st.session_state.update,
                        args=({key: index},),
                        size="small",
                    )
                    verdict_cards.badge("pass" if fix.met else "fail")
                st.text(fix.summary)
                st.caption("  \n".join(_figures(plan, fix)))
    return plan.fixes[chosen]


def _figures(plan: Plan, fix: Fix) -> list[str]:
    return [
        f"Searched: {fix.searched}",
        f"Held out: {fix.held_out or 'nothing'}",
        size_share(plan, fix),
        f"{fix.fp32_matmul_share:.1%} of matmul work in fp32",
        headroom_text(fix),
    ]
