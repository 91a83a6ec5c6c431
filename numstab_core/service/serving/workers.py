"""Processes that do the heavy work, so that it can be stopped at once, and can die without harm to the server."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from numstab_core.base.progress import Progress
from numstab_core.service.serving import worker_loop
from numstab_core.service.serving.worker_loop import JobFailure, Report

Result = TypeVar("Result")

_MOST_IDLE = 2  # each may hold torch, at some hundreds of megabytes


class Worker:
    """Not one of multiprocessing's, which would run Streamlit's `__main__`, a page, again."""

    def __init__(self, scratch: Path) -> None:
        self._folder = tempfile.mkdtemp(dir=scratch)  # for its temporary files, which it cannot remove if it is killed
        settings = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TMPDIR": self._folder}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {worker_loop.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
            start_new_session=True,  # Ctrl-C is for the server
        )
        self.idle_since = time.monotonic()

    def call(
        self, function: Callable[..., Result], arguments: Sequence[Any], progress: Progress
    ) -> Result | JobFailure:
        """`function` is one of a module's own, and takes a progress callback after its arguments."""
        calls, replies = self.process.stdin, self.process.stdout
        assert calls
        assert replies
        try:
            pickle.dump(pickle.dumps((function, arguments)), calls)
            calls.flush()
            while isinstance(reply := pickle.load(replies), Report):
                progress(*reply)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            return JobFailure(_last_words(self.process.wait()))
        outcome: Result | JobFailure = reply
        return outcome

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.kill()
        with suppress(OSError), self.process:  # which closes its pipes, and waits
            pass
        shutil.rmtree(self._folder, ignore_errors=True)


def _last_words(status: int) -> str:
    if status == -getattr(signal, "SIGKILL", 9):
        return "The process that did the work was killed, most likely because the machine ran out of memory."
    return f"The process that did the work stopped, with status {status}. The server's log may have more."


class Workers:
    """Lends workers, and keeps a few for the next time, since loading torch takes seconds."""

    def __init__(self, scratch: Path) -> None:
        self._scratch, self._lock = scratch, threading.Lock()
        self._idle: list[Worker] = []

    @contextmanager
    def borrowed(self) -> Iterator[Worker]:
        self.retire(lambda worker: worker.process.poll() is not None)
        with self._lock:
            worker = self._idle.pop() if self._idle else Worker(self._scratch)
        try:
            yield worker
        except BaseException:
            worker.close()  # it may be in the middle of a reply
            raise
        worker.idle_since = time.monotonic()
        with self._lock:
            self._idle.append(worker)
        self.retire(lambda other: other.process.poll() is not None or other not in self._idle[-_MOST_IDLE:])

    def retire(self, is_due: Callable[[Worker], bool]) -> None:
        with self._lock:
            due = list(filter(is_due, self._idle))
            self._idle = [worker for worker in self._idle if worker not in due]
        for worker in due:
            worker.close()
