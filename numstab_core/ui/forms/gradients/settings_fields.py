"""The gradient check's settings, which can be saved and loaded."""

import streamlit as st

from numstab_core.analyses.gradcheck import gradient_settings as stored
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.base.errors import NumstabError
from numstab_core.service.requests import Upload
from numstab_core.ui.forms import uploading
from numstab_core.ui.markdown import plain
from numstab_core.ui.state.choices import kept
from numstab_core.ui.state.server import this_tab
from numstab_core.ui.views import widgets


def fill(settings: GradientSettings) -> None:
    st.session_state.update({f"setting:{name}": value for name, value in vars(settings).items()})
    st.session_state["setting:elements"] = str(settings.elements)


def _load(upload: Upload) -> None:
    uploading.put("settings_file", None)
    fill(stored.from_json(this_tab().service.access.paths(upload)[0].read_bytes(), upload.label))


def settings_fields() -> GradientSettings | None:
    """None if they are not valid, which this says."""
    usual = GradientSettings()
    with st.expander("Settings"):
        with st.container(horizontal=True):
            step, rtol, atol = (
                st.number_input(label, 0.0, 1.0, step=1e-6, format="%g", **kept(f"setting:{name}", vars(usual)[name]))
                for name, label in (("step", "Step"), ("rtol", "Relative tolerance"), ("atol", "Absolute tolerance"))
            )
            elements = st.text_input("Elements, or all", **kept("setting:elements", str(usual.elements)))
            method = st.selectbox("Differences", stored.METHODS, **kept("setting:method", usual.method))
            comparison = st.selectbox("Comparison", stored.COMPARISONS, **kept("setting:comparison", usual.comparison))
            seed = st.number_input("Seed", 0, **kept("setting:seed", usual.seed))
        uploading.upload_field("settings_file", "Load settings", then=_load)
        saving = st.container()
    elements = elements.strip().lower().replace(",", "")
    try:
        count = int(elements) if elements.isdecimal() and len(elements) < 18 else elements
        chosen = GradientSettings(step, rtol, atol, method, count, comparison, seed)
    except NumstabError as error:
        st.error(plain(error))
        return None
    with saving:
        widgets.download("Save settings", lambda: stored.to_json(chosen), "gradcheck.json", "application/json")
    return chosen
