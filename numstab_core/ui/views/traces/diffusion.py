"""What a trace or a diff shows of a model that draws."""

import streamlit as st

from numstab_core.charts.diffusion_charts import STEPS_CAPTION, pictures_chart, steps_chart, worst_steps
from numstab_core.results.details import CompareDetails, DiffusionDetails, TraceDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.figures import diffusion_sentences
from numstab_core.ui.markdown import plain
from numstab_core.ui.views import widgets


def details_of(run: Run) -> DiffusionDetails:
    """The denoising steps and pictures of a Run, which are empty unless it is of a diffusion model."""
    for details_class in (TraceDetails, CompareDetails):
        if run.kind == details_class.kind:
            return details_class.of(run).diffusion or DiffusionDetails()
    return DiffusionDetails()


def pictures(run: Run, name: str) -> None:
    """Draw the two sides' pictures and their difference, if there are any. `name` is what the candidate is called."""
    details = details_of(run)
    if details.pictures:
        caption = " ".join([f"The input is {details.pictures.label}.", *diffusion_sentences(details)])
        description = "The reference's picture, the candidate's, and their difference"
        widgets.chart(pictures_chart(details.pictures, name), description, plain(caption))


def steps(run: Run) -> None:
    """Draw the error along the denoising steps, with its table."""
    details = details_of(run)
    rows = worst_steps(details.steps)
    worst = rows.sort_values("sqnr_db", na_position="first").iloc[0]
    if rows["sqnr_db"].isna().all():
        st.markdown("The denoiser fails at every timestep.")
    elif rows["sqnr_db"].isna().any():
        st.markdown(plain(diffusion_sentences(details)[0]))
    else:
        st.markdown(
            f"The denoiser is furthest off at timestep {worst['timestep']:,.0f}, with {worst['sqnr_db']:.1f} dB."
        )
    widgets.chart(steps_chart(details.steps, run.thresholds), "The error at each denoising step", STEPS_CAPTION)
    with st.expander("Every step, as a table", type="compact"):
        widgets.table(rows, "steps")
