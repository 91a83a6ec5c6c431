"""Long work, run in the background with progress and Cancel. It survives clicks and page switches."""

import gc
import logging
import threading
import time
import traceback
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import streamlit as st

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.ui.text import plain

Result = TypeVar("Result")

_QUICK_SECONDS = 0.7  # work that ends this soon never shows a progress bar
_LONG_SECONDS = 5


class CancelledError(BaseException):
    """Not an Exception, so that it passes through libraries that catch those."""


class Job:
    def __init__(self, activity: str, work: Callable[[Progress], Any], done: Callable[[Any], None]) -> None:
        self.share, self.activity, self.done = 0.0, activity, done
        self.cancelled = False
        self.result: Any = None
        self.error: str | None = None  # the message alone: an exception would keep the work's memory alive
        self.pointer = ""  # the place of a mistake in an expression
        self.thread = threading.Thread(target=self._run, args=(work,), name="numstab-job", daemon=True)

    def _report(self, share: float, activity: str) -> None:
        if self.cancelled:
            raise CancelledError
        self.share, self.activity = share, activity

    def _run(self, work: Callable[[Progress], Any]) -> None:
        started = time.monotonic()
        try:
            self.result = work(self._report)
        except CancelledError:
            pass
        except NumstabError as error:
            self.error, self.pointer = str(error), getattr(error, "pointer", "")
        except Exception as error:
            logging.getLogger("numstab").error(
                "A job failed:\n%s", traceback.format_exc()
            )  # a handler may keep its record
            self.error = f"numstab failed unexpectedly ({type(error).__name__}: {error}). The server's log has more."
        # A model with its hooks is a cycle, and can be gigabytes. Collecting holds up every session for a moment.
        if self.result is None or time.monotonic() - started > _LONG_SECONDS:
            gc.collect()


def start(activity: str, work: Callable[[Progress], Result], done: Callable[[Result], None]) -> None:
    """Run `work` in place of this session's current job. Once it succeeds, the next redraw calls `done`."""
    cancel()
    st.session_state.pop("job_error", None)
    job = st.session_state["job"] = Job(activity, work, done)
    job.thread.start()
    job.thread.join(_QUICK_SECONDS)


def start_once(
    key: Hashable, activity: str, work: Callable[[Progress], Result], done: Callable[[Result], None]
) -> bool:
    """For work that a page asks for by itself. If it fails or is cancelled, it stays so until `key` changes."""
    if running() or st.session_state.get(f"once:{activity}") == key:
        return False
    st.session_state[f"once:{activity}"] = key
    start(activity, work, done)
    return True


def fail(error: NumstabError) -> None:
    """Show an error where those of jobs are shown."""
    st.session_state["job_error"] = str(error), ""


def cancel() -> None:
    if job := st.session_state.pop("job", None):
        job.cancelled = True


def running() -> bool:
    return "job" in st.session_state


def collect() -> None:
    """Take in the result of a job that has ended."""
    job: Job | None = st.session_state.get("job")
    if job and not job.thread.is_alive():
        del st.session_state["job"]
        if job.error is None:
            job.done(job.result)
        else:
            st.session_state["job_error"] = job.error, job.pointer


def show() -> None:
    """The running job's progress, or why the last one failed."""
    with st.container():  # always there, so that what follows keeps its place and its state
        if running():
            _progress()
        elif error := st.session_state.pop("job_error", None):
            st.error(plain(error[0]), icon=":material/error:")
            if error[1]:
                st.code(error[1], language=None)


@st.fragment(run_every=0.4)
def _progress() -> None:
    job: Job | None = st.session_state.get("job")
    if job is None or not job.thread.is_alive():
        st.rerun()
    with st.container(horizontal=True, vertical_alignment="bottom", border=True):
        st.progress(min(max(job.share, 0.0), 1.0), plain(job.activity))
        st.button("Cancel", on_click=cancel, key="cancel_job")
