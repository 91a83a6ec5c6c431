"""All that one browser tab knows: what it has open, its answers, its jobs and its uploads."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from numstab_core.service import requests
from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import FollowUp, Request, SourceSpec, Upload, uploads_in
from numstab_core.service.serving.jobs import CANCELLED, Job
from numstab_core.service.serving.service import Service

_QUICK_SECONDS = 0.7  # work that ends this soon never shows a progress bar


class Slot(StrEnum):
    """A tab has at most one job in each. The value is the key under which the address names the slot's answer."""

    SOURCE = "result"  # what is open, which most pages draw
    PLAN = "plan"
    STABILITY = "stability"
    GRADIENT = "gradient"
    FOLLOW_UP = "follow-up"


def slot_of(work: Request | FollowUp) -> Slot:
    match work:
        case requests.OpenRequest() | requests.CompareRequest() | requests.DiffRequest() | requests.TraceRequest():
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
    """It stays until the next request, or until the user leaves the page on which it was shown."""

    level: Literal["info", "warning", "error"]
    message: str
    pointer: str = ""  # the place of a mistake in an expression
    shown_on: str | None = None


@dataclass
class Box:
    """The files of one of a form's fields."""

    upload: Upload
    sent: bool = False  # the next files then take the place of these
    lacks: str = ""  # the message that asked for another file beside these


class Tab:
    """Pages read it, and change it only through its methods. An answer is replaced only by a finished one."""

    def __init__(self, service: Service) -> None:
        self.id, self.service = new_token(), service
        self.opened: dict[str, Answer] = {}  # by token
        self.jobs: dict[Slot, Job] = {}
        self.boxes: dict[str, Box] = {}
        self.notices: list[Notice] = []
        self._current = ""
        # A plan or a stability report shows while its own model is open. If it was asked for while something else
        # was, it is a guest there, until the user turns to another source.
        self._beside: dict[tuple[Slot, SourceSpec | None], Answer] = {}
        self._guests: dict[tuple[Slot, SourceSpec | None], Answer] = {}
        self._asked_beside: dict[Slot, SourceSpec | None] = {}
        self._just_begun: Job | None = None
        self._unasked: Job | None = None
        self._halted: set[tuple[str, type]] = set()  # follow-ups that failed or were cancelled, by answer and kind

    def answer(self, slot: Slot = Slot.SOURCE) -> Answer | None:
        if slot is not Slot.SOURCE:
            return (self._beside | self._guests).get((slot, self._open_subject(slot)))
        if self._current in self.opened:  # another tab may have added to it
            self.opened[self._current] = self.service.store.get(self._current) or self.opened[self._current]
        return self.opened.get(self._current)

    def _open_subject(self, slot: Slot) -> SourceSpec | None:
        if slot is Slot.GRADIENT or (answer := self.opened.get(self._current)) is None:
            return None
        return answer.model or getattr(answer.request, "subject", None)

    def show(self, answer: Answer) -> None:
        self._show(answer, self._open_subject(slot_of(answer.request)))

    def _show(self, answer: Answer, beside: SourceSpec | None) -> None:
        if (slot := slot_of(answer.request)) is Slot.SOURCE:
            others = {token: other for token, other in self.opened.items() if other.request != answer.request}
            self.opened = self.opened if answer.token in self.opened else others | {answer.token: answer}
            self._guests = self._guests if answer.token == self._current else {}
            self._current = answer.token
        else:
            self._beside[slot, answer.model or beside] = self._guests[slot, beside] = answer

    def close(self, token: str) -> None:
        self.opened.pop(token, None)
        self._beside, self._guests = (
            {key: answer for key, answer in answers.items() if answer.token != token}
            for answers in (self._beside, self._guests)
        )
        if (job := self.jobs.get(Slot.FOLLOW_UP)) and job.amends == token:
            self._abandon(Slot.FOLLOW_UP)
        if token == self._current:
            self._current = next(reversed(self.opened), "")

    def ask(self, request: Request) -> None:
        self.notices.clear()
        for box in self._boxes_of(request):
            box.sent, box.lacks = True, ""
        self._begin(self.service.ask(request))

    def follow_up(self, answer: Answer, step: FollowUp) -> None:
        """At the user's word."""
        self.notices.clear()
        self._halted.discard((answer.token, type(step)))
        self._begin(self.service.follow_up(answer, step))

    def want(self, answer: Answer, step: FollowUp) -> bool:
        """Starts a follow-up unasked, if it has not just failed and no other is in its way. Says whether it did."""
        busy = self.jobs.get(Slot.FOLLOW_UP)
        if (answer.token, type(step)) in self._halted:
            return False
        if busy and (busy is not self._unasked or busy.amends == answer.token):
            return False
        self._unasked = self.service.follow_up(answer, step)
        self._begin(self._unasked)
        return True

    def _begin(self, job: Job) -> None:
        self._abandon(slot_of(job.work))
        self.watch(job)
        self._just_begun = job

    def watch(self, job: Job) -> None:
        slot = slot_of(job.work)
        self.jobs[slot], self._asked_beside[slot] = job, self._open_subject(slot)

    def _abandon(self, slot: Slot) -> None:
        if job := self.jobs.pop(slot, None):
            job.cancel()

    def collect(self) -> None:
        """Takes in the jobs that have ended, or been cancelled."""
        if self._just_begun:
            self._just_begun.ended.wait(_QUICK_SECONDS)
            self._just_begun = None
        for slot, job in list(self.jobs.items()):
            if job.cancelled or job.ended.is_set():
                del self.jobs[slot]
                self._take(slot, job)
                self.hold()
                self.service.release(job.token)

    def _take(self, slot: Slot, job: Job) -> None:
        outcome = job.outcome or CANCELLED
        if job.warning:
            self.notices.append(Notice("warning", job.warning))
        if isinstance(outcome, Answer):
            if not job.amends:
                self._show(outcome, self._asked_beside[slot])
            elif job.amends in self.opened:
                self.opened[job.amends] = outcome
            for answers in (self._beside, self._guests):
                answers.update({key: outcome for key, answer in answers.items() if answer.token == job.amends})
            return
        self._halted.add((job.amends, type(job.work)))
        if outcome == CANCELLED:
            self.notices.append(Notice("info", f"Cancelled: {job.title}."))
        else:
            self.notices.append(Notice("error", outcome.message, outcome.pointer))
            for box in self._boxes_of(job.work) if outcome.lacks_a_file else ():
                box.lacks = outcome.message

    def _boxes_of(self, work: Request | FollowUp) -> list[Box]:
        uploads = list(uploads_in(work))
        return [box for box in self.boxes.values() if box.upload in uploads]

    def turn_to(self, page: str) -> None:
        self.notices = [notice for notice in self.notices if notice.shown_on in (None, page)]

    def hold(self) -> None:
        """Tells the server which uploads and answers this tab still needs."""
        answers = [*self.opened.values(), *self._beside.values(), *self._guests.values()]
        uploads = [box.upload for box in self.boxes.values()]
        uploads += [upload for answer in answers for upload in answer.uploads]
        uploads += [upload for job in self.jobs.values() for upload in uploads_in(job.work)]
        self.service.hold(self.id, {*(answer.token for answer in answers), *(upload.folder for upload in uploads)})
