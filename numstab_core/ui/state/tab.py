"""All that one browser tab knows: what it has open, its answers, its jobs and its uploads."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from numstab_core.service import requests
from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import FollowUp, PutInModel, Request, SourceSpec, Upload, Work, uploads_in
from numstab_core.service.serving.jobs import CANCELLED, Job
from numstab_core.service.serving.service import Service
from numstab_core.service.serving.worker_loop import JobFailure

_QUICK_SECONDS = 0.7  # work that ends this soon never shows a progress bar


class Slot(StrEnum):
    """A kind of work, of which a tab runs one job at a time. The value is the key of its answer in the address."""

    SOURCE = "result"  # what is open, which most pages draw
    PLAN = "plan"
    STABILITY = "stability"
    GRADIENT = "gradient"
    FOLLOW_UP = "follow-up"


def slot_of(work: Work) -> Slot:
    match work:
        case requests.OpenRequest() | requests.CompareRequest() | requests.DiffRequest() | requests.TraceRequest():
            return Slot.SOURCE
        case requests.PutInModel():
            return Slot.SOURCE
        case requests.PlanRequest() | requests.OpenPlanRequest():
            return Slot.PLAN
        case requests.StabilityRequest():
            return Slot.STABILITY
        case requests.GradcheckRequest():
            return Slot.GRADIENT
    return Slot.FOLLOW_UP


@dataclass
class Notice:
    """A message above the page. It stays until the next request, or until the user leaves the page that showed it."""

    level: Literal["info", "warning", "error"]
    message: str
    pointer: str = ""  # the place of a mistake in an expression
    shown_on: str | None = None  # a page's title


@dataclass
class FieldFiles:
    """The files that one of a form's upload fields holds."""

    upload: Upload
    sent: bool = False  # they went with a request, so the next files take their place
    missing_files: tuple[str, ...] = ()  # the names of those that the request needed beside these


# A slot other than SOURCE, and the model that must be open for its answer to show. None stands for nothing open.
_SideKey = tuple[Slot, SourceSpec | None]


class Tab:
    """The state of one browser tab. Pages get it from `this_tab`, read it, and change it only through its methods.

    Several sources can be open, of which one is current. Plans, stability reports and gradient checks are "side
    answers", which have pages of their own. An answer is replaced only by a finished one.
    """

    def __init__(self, service: Service) -> None:
        self.id = new_token()
        self.service = service
        self.opened: dict[str, Answer] = {}  # the answers of Slot.SOURCE, by token
        self.jobs: dict[Slot, Job] = {}
        self.field_files: dict[str, FieldFiles] = {}  # by the field's name
        self.notices: list[Notice] = []
        self._current_token = ""
        # A side answer shows whenever its own model is open.
        self._side_answers: dict[_SideKey, Answer] = {}
        # It also shows with whatever was open when it was asked for, until the user turns to another source.
        self._guest_answers: dict[_SideKey, Answer] = {}
        self._open_when_asked: dict[Slot, SourceSpec | None] = {}  # for each slot's job
        self._just_begun: Job | None = None
        self._automatic_job: Job | None = None  # the latest follow-up that started without a click

    def answer(self, slot: Slot = Slot.SOURCE) -> Answer | None:
        """The answer that shows in a slot now."""
        if slot is not Slot.SOURCE:
            key = (slot, self._open_subject(slot))
            return self._guest_answers.get(key) or self._side_answers.get(key)
        if self._current_token not in self.opened:
            return None
        latest = self.service.store.get(self._current_token)  # another tab may have added to it
        if latest:
            self.opened[self._current_token] = latest
        return self.opened[self._current_token]

    def _open_subject(self, slot: Slot) -> SourceSpec | None:
        """The model or file that is open, as the key of a side answer. A gradient check belongs to none."""
        current = self.opened.get(self._current_token)
        if slot is Slot.GRADIENT or current is None:
            return None
        return current.model or requests.subject_of(current.request)

    def show(self, answer: Answer) -> None:
        """Make an answer the one that shows in its slot."""
        self._show(answer, self._open_subject(slot_of(answer.request)))

    def _show(self, answer: Answer, open_subject: SourceSpec | None) -> None:
        slot = slot_of(answer.request)
        if slot is not Slot.SOURCE:
            self._side_answers[slot, answer.model or open_subject] = answer
            self._guest_answers[slot, open_subject] = answer
            return
        if answer.token not in self.opened:  # it takes the place of any earlier answer to the same request
            self.opened = {token: other for token, other in self.opened.items() if other.request != answer.request}
            self.opened[answer.token] = answer
        if answer.token != self._current_token:
            self._guest_answers = {}
        self._current_token = answer.token

    def close(self, token: str) -> None:
        """Stop showing an answer, and cancel its follow-up. It stays in the store."""
        self.opened.pop(token, None)
        self._side_answers = {key: answer for key, answer in self._side_answers.items() if answer.token != token}
        self._guest_answers = {key: answer for key, answer in self._guest_answers.items() if answer.token != token}
        follow_up = self.jobs.get(Slot.FOLLOW_UP)
        if follow_up and follow_up.amends == token:
            self._cancel_job(Slot.FOLLOW_UP)
        if token == self._current_token:
            self._current_token = next(reversed(self.opened), "")

    def ask(self, request: Request | PutInModel) -> None:
        """Start a request, in place of any job in its slot."""
        self.notices.clear()
        for files in self._field_files_in(request):
            files.sent = True
            files.missing_files = ()
        self._begin(self.service.ask(request))

    def follow_up(self, answer: Answer, step: FollowUp) -> None:
        """Start a follow-up that the user asked for, in place of any other."""
        self.notices.clear()
        self.service.halted.discard((answer.token, type(step)))
        self._begin(self.service.follow_up(answer, step))

    def follow_up_unasked(self, answer: Answer, step: FollowUp) -> bool:
        """Start a follow-up without a click, unless it has just failed or another is in its way. Says whether it did.

        The only job that it replaces is one that also started without a click, for another answer.
        """
        if (answer.token, type(step)) in self.service.halted:
            return False
        running = self.jobs.get(Slot.FOLLOW_UP)
        if running and (running is not self._automatic_job or running.amends == answer.token):
            return False
        self._automatic_job = self.service.follow_up(answer, step)
        self._begin(self._automatic_job)
        return True

    def new_destination(self) -> Upload:
        """An empty folder on the server, for a follow-up to write a download into."""
        return self.service.upload(self.id, [])

    def _begin(self, job: Job) -> None:
        self._cancel_job(slot_of(job.work))
        self.watch(job)
        self._just_begun = job

    def watch(self, job: Job) -> None:
        """Show a job's progress in this tab, and its outcome when it ends."""
        slot = slot_of(job.work)
        self.jobs[slot] = job
        self._open_when_asked[slot] = self._open_subject(slot)

    def _cancel_job(self, slot: Slot) -> None:
        job = self.jobs.pop(slot, None)
        if job:
            job.cancel()

    def collect_jobs(self) -> None:
        """Take in the outcomes of the jobs that have ended, or been cancelled."""
        if self._just_begun:
            self._just_begun.ended.wait(_QUICK_SECONDS)
            self._just_begun = None
        for slot, job in list(self.jobs.items()):
            if job.is_over:
                del self.jobs[slot]
                self._take_outcome(slot, job)
                self.hold()  # before the job lets go of the same uploads
                self.service.release(job.token)

    def _take_outcome(self, slot: Slot, job: Job) -> None:
        outcome = job.outcome or CANCELLED
        if job.warning:
            self.notices.append(Notice("warning", job.warning))
        if not isinstance(outcome, Answer):
            self._report_failure(job, outcome)
        elif job.amends:
            self._replace_answer(outcome)
        else:
            self._show(outcome, self._open_when_asked[slot])

    def _replace_answer(self, amended: Answer) -> None:
        """Put a follow-up's answer wherever the one with its token is."""
        if amended.token in self.opened:
            self.opened[amended.token] = amended
        for answers in (self._side_answers, self._guest_answers):
            for key, answer in answers.items():
                if answer.token == amended.token:
                    answers[key] = amended

    def _report_failure(self, job: Job, failure: JobFailure) -> None:
        self.service.halted.add((job.amends, type(job.work)))
        if failure.was_cancelled:
            self.notices.append(Notice("info", f"Cancelled: {job.title}."))
            return
        self.notices.append(Notice("error", failure.message, failure.pointer))
        if failure.missing_files:
            for files in self._field_files_in(job.work):
                files.missing_files = failure.missing_files

    def _field_files_in(self, work: Work) -> list[FieldFiles]:
        uploads = list(uploads_in(work))
        return [files for files in self.field_files.values() if files.upload in uploads]

    def turn_to(self, page: str) -> None:
        """Drop the notices that another page has shown."""
        self.notices = [notice for notice in self.notices if notice.shown_on in (None, page)]

    def hold(self) -> None:
        """Tell the server which uploads and answers this tab still needs."""
        answers = [*self.opened.values(), *self._side_answers.values(), *self._guest_answers.values()]
        uploads = [files.upload for files in self.field_files.values()]
        uploads += [upload for answer in answers for upload in answer.uploads]
        uploads += [upload for job in self.jobs.values() for upload in uploads_in(job.work)]
        self.service.hold(self.id, {answer.token for answer in answers} | {upload.folder for upload in uploads})
