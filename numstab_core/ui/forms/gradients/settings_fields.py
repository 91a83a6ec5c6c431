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


def _fraction_field(label: str, name: str, usual: float) -> float:
    options = kept(f"setting:{name}", usual)
    return float(st.number_input(label, min_value=0.0, max_value=1.0, step=1e-6, format="%g", **options))


def _parse_elements(typed: str) -> int | str:
    """A typed count as a number. Any other text is left for GradientSettings to accept, as "all", or to refuse."""
    text = typed.strip().lower().replace(",", "")
    return int(text) if text.isdecimal() and len(text) < 18 else text


def settings_fields() -> GradientSettings | None:
    """Draw the settings' widgets. If they are not valid, it says why and returns None."""
    usual = GradientSettings()
    with st.expander("Settings"):
        with st.container(horizontal=True):
            step = _fraction_field("Step", "step", usual.step)
            rtol = _fraction_field("Relative tolerance", "rtol", usual.rtol)
            atol = _fraction_field("Absolute tolerance", "atol", usual.atol)
            elements = st.text_input("Elements, or all", **kept("setting:elements", str(usual.elements)))
            method = st.selectbox("Differences", stored.METHODS, **kept("setting:method", usual.method))
            comparison = st.selectbox("Comparison", stored.COMPARISONS, **kept("setting:comparison", usual.comparison))
            seed = st.number_input("Seed", min_value=0, **kept("setting:seed", usual.seed))
        uploading.upload_field("settings_file", "Load settings", on_arrival=_load)
        save_slot = st.container()
    try:
        chosen = GradientSettings(
            step=step,
            rtol=rtol,
            atol=atol,
            method=method,
            elements=_parse_elements(elements),
            comparison=comparison,
            seed=seed,
        )
    except NumstabError as error:
        st.error(plain(error))
        return None
    with save_slot:
        widgets.download("Save settings", lambda: stored.to_json(chosen), "gradcheck.json", "application/json")
    return chosen
