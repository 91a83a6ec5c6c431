"""Answers requests for all the tabs of one server, and cleans up after those that have gone."""

import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import platformdirs
import psutil

from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import silent
from numstab_core.base.serving import RESULTS_VARIABLE
from numstab_core.service import answer_sentences
from numstab_core.service.access import Access
from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import FollowUp, Request, Upload, uploads_in
from numstab_core.service.serving.jobs import CANCELLED, Job
from numstab_core.service.serving.store import Store
from numstab_core.service.serving.uploads import File, write_upload
from numstab_core.service.serving.worker_loop import JobFailure
from numstab_core.service.serving.workers import Workers
from numstab_core.service.working import handlers, warming

Result = TypeVar("Result")

GRACE_SECONDS = 300  # that a tab may be away, for a reload or a lost connection, before its uploads are deleted
_MODELS_AT_ONCE, _OTHERS_AT_ONCE = 2, 4
_SCRATCH_PREFIX = "numstab-server-"


class Service:
    """Tabs and jobs are holders: each names the uploads and answers that it needs. An upload goes with its last one."""

    def __init__(self, loopback: bool, root: Path | None = None, granted: str = "") -> None:
        _remove_leftovers()
        self._scratch = tempfile.TemporaryDirectory(prefix=f"{_SCRATCH_PREFIX}{os.getpid()}-")
        scratch = Path(self._scratch.name)
        (scratch / "uploads").mkdir()
        self.access = Access(scratch / "uploads", loopback, root, granted)
        self.store = Store(scratch / "results")
        if loopback:  # else the answers are other people's, and go with the server
            with suppress(OSError):  # a home folder can be read-only
                self.store = Store(_results_folder())
        self.jobs: dict[str, Job] = {}
        self._workers = Workers(scratch)
        self._turns = {True: threading.Semaphore(_MODELS_AT_ONCE), False: threading.Semaphore(_OTHERS_AT_ONCE)}
        self._held: dict[str, set[str]] = {}
        self._seen: dict[str, float] = {}
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """Has a worker start and compile while the user chooses a file. If that fails, the first job will say why."""
        with suppress(NumstabError):
            self.call(warming.warm_up, None)

    def ask(self, request: Request) -> Job:
        job = Job(request, answer_sentences.doing(request, answer_sentences.subject_of(request)))
        return self._start(job, handlers.answer, [request], uploads_in(request))

    def follow_up(self, answer: Answer, step: FollowUp) -> Job:
        job = Job(step, answer_sentences.doing(step, answer.subject), amends=answer.token)
        return self._start(job, handlers.follow_up, [answer, step], [*answer.uploads, *uploads_in(step)])

    def call(self, function: Callable[..., Result], argument: Any) -> Result:
        """Quick work that a page waits for, by one of the functions in `working`."""
        with self._workers.borrowed() as worker:
            outcome = worker.call(function, [argument, self.access], silent)
        if isinstance(outcome, JobFailure):
            raise NumstabError(self.access.without_paths(outcome.message))
        return outcome

    def _start(self, job: Job, function: Callable[..., Answer], arguments: list[Any], uploads: Iterable[Upload]) -> Job:
        with self._lock:
            self.jobs[job.token] = job
            self.hold(job.token, {upload.folder for upload in uploads})
        threading.Thread(target=self._see_through, args=(job, function, arguments), daemon=True).start()
        return job

    def _see_through(self, job: Job, function: Callable[..., Answer], arguments: list[Any]) -> None:
        try:
            outcome = self._in_turn(job, function, [*arguments, self.access])
            if isinstance(outcome, JobFailure):
                job.outcome = outcome._replace(message=self.access.without_paths(outcome.message))
            else:
                job.outcome = answer = replace(outcome, token=job.amends or job.token)
                self.store.put(answer, self._all_held())
        except Exception as error:
            logging.getLogger("numstab").exception("A job failed in the server.")
            if job.outcome:
                job.warning = f"This result will not outlast its tab, as it could not be kept: {error}"
            else:
                job.outcome = JobFailure(f"The work could not be started ({one_line(error)}).")
        finally:
            job.ended.set()

    def _in_turn(self, job: Job, function: Callable[..., Answer], arguments: list[Any]) -> Answer | JobFailure:
        turn = self._turns[handlers.runs_a_model(job.work)]
        while not turn.acquire(timeout=0.2):
            job.report(0, "Waiting for other work to end")
            if job.cancelled:
                return CANCELLED
        try:
            job.report(0, "")
            with self._workers.borrowed() as worker:
                return job.run_on(worker, lambda: worker.call(function, arguments, job.report))
        finally:
            turn.release()

    def upload(self, holder: str, files: Sequence[File], is_folder: bool = False, to: Upload | None = None) -> Upload:
        token = new_token()
        with self._lock:
            self.hold(holder, self._held.get(holder, set()) | {token})
        return write_upload(self.access.uploads / token, files, is_folder, to)

    def hold(self, holder: str, tokens: set[str]) -> None:
        """From now on, this holder needs these uploads and answers, and no others."""
        with self._lock:
            released = self._held.get(holder, set())
            self._held[holder], self._seen[holder] = tokens, time.monotonic()
            released = released - self._all_held()
        for token in released:
            shutil.rmtree(self.access.uploads / token, ignore_errors=True)

    def release(self, holder: str) -> None:
        with self._lock:
            self.hold(holder, set())
            del self._held[holder], self._seen[holder]
            self.jobs.pop(holder, None)

    def _all_held(self) -> set[str]:
        with self._lock:
            return set().union(*self._held.values())

    def sweep(self, is_connected: Callable[[str], bool], grace: float = GRACE_SECONDS) -> None:
        """Lets go of tabs that have been away, of jobs that ended, and of workers that were idle, for so long."""
        with self._lock:
            now = time.monotonic()
            for holder in list(self._held):
                job = self.jobs.get(holder)
                if not job.ended.is_set() if job else is_connected(holder):
                    self._seen[holder] = now
                elif now - self._seen[holder] >= grace:
                    self.release(holder)
        self._workers.retire(lambda worker: now - worker.idle_since >= grace)


def _results_folder() -> Path:
    return Path(os.environ.get(RESULTS_VARIABLE) or platformdirs.user_state_path("numstab") / "results")


def _remove_leftovers() -> None:
    """Those of servers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*-*"):
        owner = folder.name.removeprefix(_SCRATCH_PREFIX).partition("-")[0]
        if owner.isdecimal() and not psutil.pid_exists(int(owner)):
            shutil.rmtree(folder, ignore_errors=True)
