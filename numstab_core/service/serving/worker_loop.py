"""The inside of a worker process. Calls come pickled from its server on stdin, and replies go back on stdout."""

import gc
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from numstab_core.base.errors import MissingFileError, NumstabError, one_line

_REPORT_SECONDS = 0.05  # between reports of progress; a scan makes one for every tensor
_MODULES_OF_A_FRAMEWORK = 200  # a call that imports more than this has loaded torch or the like


class ProgressReport(NamedTuple):
    share_done: float
    activity: str


class JobFailure(NamedTuple):
    """Why a call gave no result, as the page will show it."""

    message: str
    pointer: str = ""  # the place of a mistake in an expression
    missing_files: tuple[str, ...] = ()  # names of files that would help, if they were added to the upload
    was_cancelled: bool = False


class _Replies:
    """The pipe to the server. Any thread of the work may report progress on it."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._next_report_at = 0.0

    def send(self, message: object) -> None:
        with self._lock:
            pickle.dump(message, self._pipe)
            self._pipe.flush()

    def report_progress(self, share_done: float, activity: str) -> None:
        if share_done == 0 or time.monotonic() >= self._next_report_at:
            self._next_report_at = time.monotonic() + _REPORT_SECONDS
            self.send(ProgressReport(share_done, activity))


def main() -> None:
    """Answer the server's calls, one at a time, until the server closes stdin."""
    replies = _Replies(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # whatever a library prints goes to the server's log
    with suppress(OSError):  # Linux then kills this process, and not the server, when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    calls: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_read_calls, args=(calls,), daemon=True).start()
    while True:
        modules_before = len(sys.modules)
        replies.send(_run_call(calls.get(), replies.report_progress))
        gc.collect()  # a model with its hooks is a cycle, and can be gigabytes
        if len(sys.modules) > modules_before + _MODULES_OF_A_FRAMEWORK:
            gc.freeze()  # or each later collection would visit them, while the next call waits


def _read_calls(calls: "queue.Queue[bytes]") -> None:
    """Queue the calls from stdin. End the process when that closes, since nobody is waiting for the work in hand."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _run_call(call: bytes, progress: Callable[[float, str], None]) -> Any:
    """Run a pickled call. Returns its result, or a JobFailure for whatever it raised."""
    try:
        function, arguments = pickle.loads(call)
        return function(*arguments, progress)
    except NumstabError as error:
        return JobFailure(
            message=str(error),
            pointer=getattr(error, "pointer", ""),
            missing_files=error.names if isinstance(error, MissingFileError) else (),
        )
    except MemoryError:
        return JobFailure("The machine ran out of memory.")
    except Exception as error:
        traceback.print_exc()
        return JobFailure(f"numstab failed unexpectedly ({one_line(error)}). The server's log has more.")
