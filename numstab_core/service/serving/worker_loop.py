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
from typing import Any, NamedTuple

from numstab_core.base.errors import MissingFileError, NumstabError, one_line

_REPORT_SECONDS = 0.05  # between reports of progress; a scan makes one for every tensor
_MODULES_OF_A_FRAMEWORK = 200


class Report(NamedTuple):
    share: float
    activity: str


class JobFailure(NamedTuple):
    message: str
    pointer: str = ""  # the place of a mistake in an expression
    lacks_a_file: bool = False


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints goes to the server's log
    with suppress(OSError):  # Linux then kills this process, and not the server, when memory runs out
        Path("/proc/self/oom_score_adj").write_text("1000")
    calls: queue.Queue[bytes] = queue.Queue()
    threading.Thread(target=_listen, args=(calls,), daemon=True).start()
    lock, due = threading.Lock(), 0.0

    def reply(message: Any) -> None:
        with lock:
            pickle.dump(message, replies)
            replies.flush()

    def progress(share: float, activity: str) -> None:
        nonlocal due
        if not share or time.monotonic() >= due:
            due = time.monotonic() + _REPORT_SECONDS
            reply(Report(share, activity))

    while True:
        modules = len(sys.modules)
        reply(_outcome(calls.get(), progress))
        gc.collect()  # a model with its hooks is a cycle, and can be gigabytes
        if len(sys.modules) > modules + _MODULES_OF_A_FRAMEWORK:
            gc.freeze()  # or each later collection would visit them, while the next call waits


def _listen(calls: "queue.Queue[bytes]") -> None:
    """When the server has gone, nobody is waiting for the work in hand either."""
    try:
        while True:
            calls.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


def _outcome(call: bytes, progress: Callable[[float, str], None]) -> Any:
    try:
        function, arguments = pickle.loads(call)
        return function(*arguments, progress)
    except NumstabError as error:
        return JobFailure(str(error), getattr(error, "pointer", ""), isinstance(error, MissingFileError))
    except MemoryError:
        return JobFailure("The machine ran out of memory.")
    except Exception as error:
        traceback.print_exc()
        return JobFailure(f"numstab failed unexpectedly ({one_line(error)}). The server's log has more.")
