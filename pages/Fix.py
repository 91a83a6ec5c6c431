"""What is the cheapest way to run the model in fp16 or bf16?"""

import streamlit as st

from numstab_core.models.fixing.plan import Plan, budget_text, headline
from numstab_core.ui import shell
from numstab_core.ui.forms import planning
from numstab_core.ui.text import code, plain
from numstab_core.ui.views import widgets

opened = shell.begin("Fix")
plan: Plan | None = st.session_state.get("plan")
if plan is None:
    st.header("Fix")
    st.write(
        "Find the cheapest change that lets a model run in fp16 or bf16, verified on prompts the search never saw."
    )
    planning.plan_form(opened)
    st.caption("For your own module, save `ns.plan(model, inputs)` where it lives, and open that here.")
    st.stop()

with st.expander("Fix another", icon=":material/build:"):
    planning.plan_form(opened)
st.header(plain(headline(plan)), anchor=False)
st.markdown(f"{code(plan.source)} · {plain(budget_text(plan))} {plain(plan.evidence)}")
with st.grid(4 if len(plan.fixes) == 4 else 3, min_column_width=200):
    for index in range(len(plan.fixes)):
        planning.card(plan, index)
st.caption(
    "KL is how far the predicted distribution moves, in nats. Headroom is how many times the largest activation can "
    "double before it overflows."
)

fix = plan.fixes[st.session_state["chosen_fix"]]
st.subheader("The code", anchor=False)
if st.session_state["plan_was_uploaded"]:
    st.warning("This code comes from the uploaded file, and was not verified here. Read it before you run it.")
else:
    st.caption("This very file is what was run to get the figures. Use it as `model = fix.apply(model)`.")
with st.container(horizontal=True):
    widgets.download("fix.py", lambda: fix.code, "fix.py", "text/x-python")
    widgets.download("Save the plan", plan.to_json, "plan.json", "application/json")
st.code(fix.code, language="python", height=520 if fix.code.count("\n") > 24 else "content")
