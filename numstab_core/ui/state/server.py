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
_sessions: dict[str, str] = {}  # Streamlit's id for each Tab's


def this_tab() -> Tab:
    if "tab" not in st.session_state:
        root = Path(given).resolve() if (given := os.environ.get(ROOT_VARIABLE)) else None
        service = _service(is_loopback(st.get_option("server.address")), root, os.environ.get(SOURCE_VARIABLE, ""))
        st.session_state["tab"] = made = Tab(service)
        if context := get_script_run_ctx():
            _sessions[made.id] = context.session_id
    tab: Tab = st.session_state["tab"]
    return tab


@st.cache_resource(show_spinner=False)
def _service(loopback: bool, root: Path | None, granted: str) -> Service:
    service = Service(loopback, root, granted)
    threading.Thread(target=service.warm_up, daemon=True).start()
    threading.Thread(target=_keep_sweeping, args=(service,), daemon=True).start()
    return service


def _keep_sweeping(service: Service) -> None:
    """Streamlit drops a closed tab's state only when it next looks at its sessions, which may be never."""
    while True:
        time.sleep(_SWEEP_SECONDS)
        service.sweep(lambda tab: Runtime.exists() and Runtime.instance().is_active_session(_sessions.get(tab, "")))
