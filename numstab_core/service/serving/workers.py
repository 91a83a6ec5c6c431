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
from numstab_core.service.serving.worker_loop import JobFailure, ProgressReport

Result = TypeVar("Result")

_MOST_IDLE = 2  # each may hold torch, at some hundreds of megabytes


class Worker:
    """One child process that runs `worker_loop`, and the pipes to it.

    It is a plain subprocess. multiprocessing, and pebble on top of it, would run Streamlit's `__main__`, which is a
    page, again in the child. loky does not, but can neither cancel a running call nor report its progress.
    """

    def __init__(self, scratch: Path) -> None:
        self._folder = tempfile.mkdtemp(dir=scratch)  # for its temporary files, which it cannot remove if it is killed
        environment = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "TMPDIR": self._folder}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {worker_loop.__name__} import main; main()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | environment,
            start_new_session=True,  # Ctrl-C is for the server
        )
        self.idle_since = time.monotonic()

    def call(
        self, function: Callable[..., Result], arguments: Sequence[Any], progress: Progress
    ) -> Result | JobFailure:
        """Call `function(*arguments, progress)` in the process, and wait. It must be a module's top-level function."""
        calls = self.process.stdin
        replies = self.process.stdout
        assert calls
        assert replies
        try:
            # Pickled twice, so that the imports which unpickling needs happen in the worker's main thread.
            pickle.dump(pickle.dumps((function, arguments)), calls)
            calls.flush()
            reply = pickle.load(replies)
            while isinstance(reply, ProgressReport):
                progress(reply.share_done, reply.activity)
                reply = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            return JobFailure(_exit_message(self.process.wait()))
        outcome: Result | JobFailure = reply
        return outcome

    @property
    def has_died(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        """Kill the process, and remove its temporary files."""
        self.kill()
        with suppress(OSError), self.process:  # which closes its pipes, and waits
            pass
        shutil.rmtree(self._folder, ignore_errors=True)


def _exit_message(status: int) -> str:
    if status == -getattr(signal, "SIGKILL", 9):
        return "The process that did the work was killed, most likely because the machine ran out of memory."
    return f"The process that did the work stopped, with status {status}. The server's log may have more."


class WorkerPool:
    """Lends workers, and keeps a few for the next time, since loading torch takes seconds."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self._lock = threading.Lock()
        self._idle: list[Worker] = []

    @contextmanager
    def borrow(self) -> Iterator[Worker]:
        """Lend the worker that was used last, or else a new one."""
        self.retire(lambda worker: worker.has_died)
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
        self.retire(lambda other: other.has_died)  # first, so that a cancelled worker pushes no live one out
        self.retire(lambda other: other not in self._idle[-_MOST_IDLE:])

    def retire(self, is_due: Callable[[Worker], bool]) -> None:
        """Close the idle workers for which `is_due` holds."""
        with self._lock:
            due = list(filter(is_due, self._idle))
            self._idle = [worker for worker in self._idle if worker not in due]
        for worker in due:
            worker.close()
