"""One request or follow-up on its way to an answer. It goes on whether or not a tab is watching."""

import threading
from collections.abc import Callable

from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import FollowUp, Request
from numstab_core.service.serving.worker_loop import JobFailure
from numstab_core.service.serving.workers import Worker

CANCELLED = JobFailure("Cancelled.")


class Job:
    def __init__(self, work: Request | FollowUp, title: str, amends: str = "") -> None:
        self.token = new_token()  # for a request, its answer's too
        self.work, self.title = work, title
        self.amends = amends  # for a follow-up, the token of its answer
        self.share, self.activity = 0.0, ""
        self.outcome: Answer | JobFailure | None = None
        self.warning = ""  # about an answer that could not be kept
        self.ended = threading.Event()
        self._lock = threading.Lock()
        self._worker: Worker | None = None
        self.cancelled = False

    def report(self, share: float, activity: str) -> None:
        self.share, self.activity = share, activity

    def run_on(self, worker: Worker, call: Callable[[], Answer | JobFailure]) -> Answer | JobFailure:
        """While `call` waits for the worker, cancelling kills that."""
        with self._lock:
            if self.cancelled:
                return CANCELLED
            self._worker = worker
        outcome = call()
        with self._lock:
            self._worker = None
            return CANCELLED if self.cancelled else outcome

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            if self._worker:
                self._worker.kill()
                self._worker.process.wait()  # else it could be lent again before it has died
