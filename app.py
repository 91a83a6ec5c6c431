"""The home page: open something, and read what to do with it."""

import streamlit as st

from numstab_core.results.run import only_formats
from numstab_core.results.showing.format_rows import NOT_RUN
from numstab_core.results.showing.kinds import presentation
from numstab_core.results.showing.recommendation import recommend
from numstab_core.results.vocabulary import RunKind
from numstab_core.service.viewing import could_be_put_in_a_model, is_ranking, rows_of
from numstab_core.ui import shell
from numstab_core.ui.forms import form, model_run_form, naming_model, open_form
from numstab_core.ui.markdown import plain
from numstab_core.ui.state import address
from numstab_core.ui.state.choices import linked
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import findings, headings, overview, ranking, widgets
from numstab_core.ui.views.home import recent, ways_in

view = shell.begin("Home", runs_model=True)
if view is None:
    st.header("Does your model survive in fewer bits?", anchor=False)
    st.write("Open a checkpoint or a tensor dump to see where it breaks, and why. No code in a file is ever run.")
with form.frame("Open another", "folder_open", view.answer if view else None):
    open_form.open_form()
    if view is None:
        ways_in.ways_in()
    recent.recent_results()
if view is None:
    st.stop()

if is_ranking(view.answer):
    ranking.ranking(view, None)
    link = address.of(this_tab())
    st.page_link("pages/Compare.py", label="See each in full", icon=":material/arrow_forward:", query_params=link)
    st.stop()

run = view.run
rows = rows_of(view)
recommendation = recommend(rows, run) if rows else None
if recommendation:
    overview.advice(view, recommendation)
else:
    headings.run_heading(view)
open_form.opened_as(view)
if view.answer.run_error:
    st.warning(plain(f"Its model could not be run, so only its weights are judged. {view.answer.run_error}"))
if could_be_put_in_a_model(view):
    naming_model.model_question(view)
page = presentation(run).page
if page:
    link = address.of(this_tab())
    st.page_link(f"pages/{page}.py", label="See it in full", icon=":material/arrow_forward:", query_params=link)
elif view.answer.is_graph:
    with st.container(horizontal=True):
        model_run_form.trace_button("Run the graph in fp16 and bf16", is_primary=True)
        st.button("Quantise it", icon=":material/compress:", on_click=address.go_to, args=("pages/Trade_offs.py",))

chart_slot = st.container()
chosen = view.variant
if recommendation and run.kind != RunKind.TRACE:
    names = [row.name for row in rows]
    usual = recommendation.focus.name
    with st.container(horizontal=True, vertical_alignment="bottom"):
        chosen = st.selectbox(
            "Checks and findings in",
            names,
            index=names.index(usual),
            width=220,
            **linked("format", usual, tuple(names)),
        )
        if not view.answer.is_graph:
            model_run_form.trace_button("Try each recipe, and trace its ops")
    run = only_formats(run, [chosen])
if rows:
    with chart_slot:
        overview.chart(view, rows, chosen, "variant" if run.kind == RunKind.TRACE else "format")

if not any(row.name == chosen and row.verdict == NOT_RUN for row in rows):
    findings.checks_of(run)
    findings.findings(run)
if rows:
    overview.table(rows)
findings.skipped(run)
widgets.run_downloads(view)
