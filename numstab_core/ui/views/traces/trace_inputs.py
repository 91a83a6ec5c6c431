"""What a trace found in its data: the task's measures, the worst inputs, and the tokens that moved."""

import pandas as pd
import streamlit as st

from numstab_core.charts.tensors import positions
from numstab_core.results.details import DataDetails, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing import figures
from numstab_core.results.showing.kinds import output_text
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import widgets


def summary(run: Run) -> None:
    details = TraceDetails.of(run)
    st.markdown(plain(" ".join([f"Output: {output_text(run)}.", *figures.task_sentences(details)])))
    if details.output.kl is not None:
        st.caption(
            "KL is how far the predicted distribution moves, in nats. Top-1 is the share of tokens with the same first "
            "choice. ± is a standard error."
        )
    generated = details.generated
    if generated:
        same = generated.candidate == generated.reference
        in_this_format = "the same" if same else repr(generated.candidate)
        st.text(f"At full precision it writes {generated.reference!r}. In this format it writes {in_this_format}.")
    to_keep = figures.layers_to_keep(details)
    if to_keep:
        sentence, options = to_keep
        st.markdown(plain(sentence))
        st.code(options, language=None, wrap_lines=True)
    for sentence in figures.doubts(details):
        st.info(plain(sentence), icon=":material/query_stats:")


def inputs_and_tokens(run: Run) -> None:
    data = TraceDetails.of(run).data
    if data is None:
        return
    if data.batches > 1 and data.blamed:
        _worst_inputs(data)
    if data.by_position and len(data.by_position.mean) > 1:
        st.subheader("Error by position", anchor=False)
        st.caption(positions.CAPTION)
        widgets.chart(positions.position_chart(data.by_position, run.thresholds), "KL at each position in the text")
    if data.moved:
        st.subheader("Tokens that moved most", anchor=False)
        st.caption("Each side's first choice after the same text.")
        widgets.table(figures.moved_table(data), "moved_tokens")


def _worst_inputs(data: DataDetails) -> None:
    st.subheader("Worst inputs", anchor=False)
    st.caption(f"The verdict covers all {data.batches:,} inputs. The ops were traced on these.")
    rows = pd.DataFrame(batch.as_dict() for batch in data.blamed).rename(columns={"label": "input"})
    statuses = rows.pop("status").str.replace("_", " ")
    rows = rows.dropna(axis=1, how="all")
    if data.failed:
        rows = rows.assign(output=statuses)
    widgets.table(rows, "worst_inputs")
