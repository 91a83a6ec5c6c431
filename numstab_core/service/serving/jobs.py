"""One request or follow-up on its way to an answer. It goes on whether or not a tab is watching."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import Work
from numstab_core.service.serving.worker_loop import JobFailure
from numstab_core.service.serving.workers import Worker

CANCELLED = JobFailure("Cancelled.", was_cancelled=True)


class Job:
    """The state of one request or follow-up. A thread of the Service writes it, and tabs read it or cancel it."""

    def __init__(self, work: Work, title: str, amends: str = "") -> None:
        self.token = new_token()  # for a request, its answer's too
        self.work = work
        self.title = title
        self.amends = amends  # for a follow-up, the token of the answer that it adds to
        self.share_done = 0.0
        self.activity = ""
        self.outcome: Answer | JobFailure | None = None
        self.warning = ""  # about an answer that could not be kept
        self.ended = threading.Event()
        self.cancelled = False
        self._lock = threading.Lock()
        self._worker: Worker | None = None

    @property
    def is_over(self) -> bool:
        """Whether it has ended, or was cancelled and is about to."""
        return self.cancelled or self.ended.is_set()

    def report(self, share_done: float, activity: str) -> None:
        self.share_done = share_done
        self.activity = activity

    def run_on(self, worker: Worker, function: Callable[..., Answer], arguments: Sequence[Any]) -> Answer | JobFailure:
        """Call a function in a worker, and wait for it. Meanwhile, `cancel` kills that worker."""
        with self._lock:
            if self.cancelled:
                return CANCELLED
            self._worker = worker
        outcome = worker.call(function, arguments, self.report)
        with self._lock:
            self._worker = None
            return CANCELLED if self.cancelled else outcome

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._worker:
                self._worker.kill()
                self._worker.process.wait()  # else it could be lent again before it has died
