"""What is the cheapest way to run the model in fp16 or bf16?"""

import streamlit as st

from numstab_core.analyses.plan.saved_plan import budget_text, folds_into_a_folder, headline, is_for_a_graph
from numstab_core.service.requests import OpenPlanRequest
from numstab_core.ui import shell
from numstab_core.ui.forms import fix_form, fixed_model, form
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.state.tab import Slot
from numstab_core.ui.views import findings, fixes, headings, widgets

shell.begin("Fix", draws_view=False)
answer = this_tab().answer(Slot.PLAN)
if answer is None:
    st.header("Fix", anchor=False)
    st.write(
        "Find the cheapest change that lets a model run in fp16 or bf16, verified on prompts the search never saw."
    )
with form.frame("Fix another", "build", answer):
    request = fix_form.plan_form()
    st.caption("For your own module, save `ns.plan(model, inputs)` where it lives, and open that here.")
if answer is None or answer.plan is None:
    st.stop()

plan = answer.plan
fix = fixes.chosen_fix(plan, answer.token)
headings.heading(answer, headline(plan, fix), f"Asked for {plan.format}. {budget_text(plan)}", request)
fixes.cards(plan, answer.token)
if fix is plan.fixes[0]:
    findings.checks(plan.checks, plan.evidence)

if is_for_a_graph(fix) or folds_into_a_folder(fix):
    fixed_model.export_buttons(answer, fix)

st.subheader("For other converters" if is_for_a_graph(fix) else "The code", anchor=False)
if isinstance(answer.request, OpenPlanRequest):
    st.warning("This code comes from the uploaded file, and was not verified here. Read it before you run it.")
elif not is_for_a_graph(fix):
    st.caption("This very file is what was run to get the figures. Use it as `model = fix.apply(model)`.")
with st.container(horizontal=True):
    file_name = "fix.py" if fix.met else "failing_fix.py"
    widgets.download(file_name, lambda: fix.code, file_name, "text/x-python")
    widgets.download("Save the plan", plan.to_json, "plan.json", "application/json")
st.code(fix.code, language="python", height=520 if fix.code.count("\n") > 24 else "content")
