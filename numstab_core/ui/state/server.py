"""The one Service of this server, and the Tab of the session whose script is running."""

import os
import threading
import time
from pathlib import Path

import streamlit as st
from streamlit.runtime import Runtime
from streamlit.runtime.scriptrunner import get_script_run_ctx

from numstab_core.base.serving import ROOT_VARIABLE, SOURCE_VARIABLE, is_loopback
from numstab_core.service.serving.service import Service
from numstab_core.ui.state.tab import Tab

_SWEEP_SECONDS = 20
_session_of_tab: dict[str, str] = {}  # Streamlit's id for each Tab's


def this_tab() -> Tab:
    """The Tab of the session whose script is running. The session's first call makes it."""
    if "tab" not in st.session_state:
        st.session_state["tab"] = _new_tab()
    tab: Tab = st.session_state["tab"]
    return tab


def _new_tab() -> Tab:
    root = os.environ.get(ROOT_VARIABLE)
    service = _service(
        loopback=is_loopback(st.get_option("server.address")),
        root=Path(root).resolve() if root else None,
        granted=os.environ.get(SOURCE_VARIABLE, ""),
    )
    tab = Tab(service)
    context = get_script_run_ctx()
    if context:
        _session_of_tab[tab.id] = context.session_id
    return tab


@st.cache_resource(show_spinner=False)
def _service(loopback: bool, root: Path | None, granted: str) -> Service:
    service = Service(loopback, root, granted)
    threading.Thread(target=service.warm_up, daemon=True).start()
    threading.Thread(target=_keep_sweeping, args=(service,), daemon=True).start()
    return service


def _keep_sweeping(service: Service) -> None:
    """Clean up after closed tabs. Streamlit drops their state only when it next looks at them, which may be never."""
    while True:
        time.sleep(_SWEEP_SECONDS)
        service.sweep(_is_connected)


def _is_connected(tab_id: str) -> bool:
    return Runtime.exists() and Runtime.instance().is_active_session(_session_of_tab.get(tab_id, ""))
