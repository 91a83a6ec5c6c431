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
from numstab_core.service.requests import FollowUp, PutInModel, Request, Upload, uploads_in
from numstab_core.service.serving.jobs import CANCELLED, Job
from numstab_core.service.serving.store import Store
from numstab_core.service.serving.uploads import NamedBytes, write_upload
from numstab_core.service.serving.worker_loop import JobFailure
from numstab_core.service.serving.workers import WorkerPool
from numstab_core.service.working import handlers, warming

Result = TypeVar("Result")

GRACE_SECONDS = 300  # that a tab may be away, for a reload or a lost connection, before its uploads are deleted
_MODEL_JOBS_AT_ONCE = 2
_OTHER_JOBS_AT_ONCE = 4
_SCRATCH_PREFIX = "numstab-server-"


class Service:
    """Runs every tab's jobs in worker processes, keeps their answers, and owns the uploads. A server has one.

    Tabs and jobs are "holders": each names the uploads and answers that it needs, by their tokens. An upload is deleted
    when its last holder lets go of it, and a held answer is spared when the store makes room.
    """

    def __init__(self, loopback: bool, root: Path | None = None, granted: str = "") -> None:
        _remove_leftovers()
        self._scratch = tempfile.TemporaryDirectory(prefix=f"{_SCRATCH_PREFIX}{os.getpid()}-")
        scratch = Path(self._scratch.name)
        (scratch / "uploads").mkdir()
        self.access = Access(uploads=scratch / "uploads", loopback=loopback, root=root, granted=granted)
        self.store = Store(scratch / "results")
        if loopback:  # else the answers are other people's, and go with the server
            with suppress(OSError):  # a home folder can be read-only
                self.store = Store(_results_folder())
        self.jobs: dict[str, Job] = {}  # by token
        self.halted: set[tuple[str, type]] = set()  # follow-ups that failed or were cancelled, by answer and kind
        self._workers = WorkerPool(scratch)
        self._model_job_slots = threading.Semaphore(_MODEL_JOBS_AT_ONCE)
        self._other_job_slots = threading.Semaphore(_OTHER_JOBS_AT_ONCE)
        self._held_tokens: dict[str, set[str]] = {}  # by holder
        self._last_seen: dict[str, float] = {}  # by holder
        self._lock = threading.RLock()

    def warm_up(self) -> None:
        """Have a worker start and compile while the user chooses a file. If that fails, the first job will say why."""
        with suppress(NumstabError):
            self.call(warming.warm_up, None)

    def ask(self, request: Request | PutInModel) -> Job:
        """Start answering a request, and return its job at once."""
        job = Job(request, answer_sentences.job_title(request, answer_sentences.subject_label(request)))
        return self._start(job, handlers.answer, [request], uploads_in(request))

    def follow_up(self, answer: Answer, step: FollowUp) -> Job:
        """Start adding to an answer, and return the job at once."""
        job = Job(step, answer_sentences.job_title(step, answer.subject), amends=answer.token)
        return self._start(job, handlers.follow_up, [answer, step], [*answer.uploads, *uploads_in(step)])

    def call(self, function: Callable[..., Result], argument: Any) -> Result:
        """Call a quick function of `working` in a worker, and wait for it. Any failure is raised as a NumstabError."""
        with self._workers.borrow() as worker:
            outcome = worker.call(function, [argument, self.access], silent)
        if isinstance(outcome, JobFailure):
            raise NumstabError(self.access.without_paths(outcome.message))
        return outcome

    def _start(self, job: Job, function: Callable[..., Answer], arguments: list[Any], uploads: Iterable[Upload]) -> Job:
        with self._lock:
            self.jobs[job.token] = job
            self.hold(job.token, {upload.folder for upload in uploads})
        threading.Thread(target=self._run_and_keep, args=(job, function, arguments), daemon=True).start()
        return job

    def _run_and_keep(self, job: Job, function: Callable[..., Answer], arguments: list[Any]) -> None:
        """The body of a job's thread. Whatever goes wrong is logged and shown, so that no tab waits for ever."""
        try:
            outcome = self._run_in_turn(job, function, [*arguments, self.access])
            if isinstance(outcome, JobFailure):
                job.outcome = outcome._replace(message=self.access.without_paths(outcome.message))
            else:
                answer = replace(outcome, token=job.amends or job.token)
                job.outcome = answer
                self.store.put(answer, spared=self._all_held_tokens())
        except Exception as error:
            logging.getLogger("numstab").exception("A job failed in the server.")
            if job.outcome:
                job.warning = f"This result will not outlast its tab, as it could not be kept: {error}"
            else:
                job.outcome = JobFailure(f"The work could not be started ({one_line(error)}).")
        finally:
            job.ended.set()

    def _run_in_turn(self, job: Job, function: Callable[..., Answer], arguments: list[Any]) -> Answer | JobFailure:
        """Wait until few enough jobs of this one's kind are running, and then run it."""
        slots = self._model_job_slots if handlers.runs_a_model(job.work) else self._other_job_slots
        while not slots.acquire(timeout=0.2):
            job.report(0, "Waiting for other work to end")
            if job.cancelled:
                return CANCELLED
        try:
            job.report(0, "")
            with self._workers.borrow() as worker:
                return job.run_on(worker, function, arguments)
        finally:
            slots.release()

    def upload(
        self, holder: str, files: Sequence[NamedBytes], is_folder: bool = False, added_to: Upload | None = None
    ) -> Upload:
        """Write files to a new folder, which `holder` then holds. Those of `added_to` are copied into it too."""
        token = new_token()
        with self._lock:
            self.hold(holder, self._held_tokens.get(holder, set()) | {token})
        return write_upload(self.access.uploads / token, files, is_folder, added_to)

    def hold(self, holder: str, tokens: set[str]) -> None:
        """Record that this holder needs these uploads and answers, and no others. Delete uploads that nobody needs."""
        with self._lock:
            held_before = self._held_tokens.get(holder, set())
            self._held_tokens[holder] = tokens
            self._last_seen[holder] = time.monotonic()
            unneeded = held_before - self._all_held_tokens()
        for token in unneeded:
            shutil.rmtree(self.access.uploads / token, ignore_errors=True)

    def release(self, holder: str) -> None:
        """Forget a tab or a job, and all that it held."""
        with self._lock:
            self.hold(holder, set())
            del self._held_tokens[holder]
            del self._last_seen[holder]
            self.jobs.pop(holder, None)

    def _all_held_tokens(self) -> set[str]:
        with self._lock:
            return set().union(*self._held_tokens.values())

    def sweep(self, is_connected: Callable[[str], bool], grace: float = GRACE_SECONDS) -> None:
        """Let go of the tabs, jobs and workers that have been away, over or idle for `grace` seconds."""
        with self._lock:
            now = time.monotonic()
            for holder in list(self._held_tokens):
                job = self.jobs.get(holder)
                is_active = not job.ended.is_set() if job else is_connected(holder)
                if is_active:
                    self._last_seen[holder] = now
                elif now - self._last_seen[holder] >= grace:
                    self.release(holder)
        self._workers.retire(lambda worker: now - worker.idle_since >= grace)


def _results_folder() -> Path:
    return Path(os.environ.get(RESULTS_VARIABLE) or platformdirs.user_state_path("numstab") / "results")


def _remove_leftovers() -> None:
    """Delete the temporary folders of servers that were killed."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_SCRATCH_PREFIX}*-*"):
        server_pid = folder.name.removeprefix(_SCRATCH_PREFIX).partition("-")[0]
        if server_pid.isdecimal() and not psutil.pid_exists(int(server_pid)):
            shutil.rmtree(folder, ignore_errors=True)
