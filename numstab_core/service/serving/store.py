"""Keeps answers on disk, a folder each, within a bound. Nothing in it is a pickle.

`card.json` is what a list of results shows. Runs are .numstab files, a plan is `plan.json`, and the rest of the answer
is `answer.msgpack`. `checksums.json` has the CRC-32 of each of those files. `schema/records.py` defines what the card
and the MessagePack file hold.
"""

import re
import shutil
import threading
import weakref
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.base.errors import NumstabError
from numstab_core.saved_results import load
from numstab_core.service import answer_sentences
from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import Request
from numstab_core.service.serving.schema import from_records, to_records, version1
from numstab_core.service.serving.schema.records import VERSION, KeptAnswer, KeptCard

MOST_BYTES = 10**9
MOST_ANSWERS = 200
_CARD = "card.json"
_ANSWER = "answer.msgpack"
_PLAN = "plan.json"
_CHECKSUMS = "checksums.json"  # version 1 has none
_TOKEN = re.compile(r"[0-9a-f]{24}")
_DAMAGE = (OSError, ValueError, msgspec.DecodeError, pa.ArrowException)  # what reading a damaged answer can raise


@dataclass(frozen=True)
class Card:
    """What the list of recent results shows of a kept answer. It is read without the answer itself."""

    token: str
    request: Request
    subject: str
    sentence: str
    saved_at: datetime
    bytes: int


class Store:
    """The kept answers, by token. The Service puts each finished answer here, and a tab gets the one in its address."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # answers hold their owner's prompts
        self.folder = folder
        self._lock = threading.RLock()
        self._in_memory: weakref.WeakValueDictionary[str, Answer] = weakref.WeakValueDictionary()

    def get(self, token: str) -> Answer | None:
        """The answer with this token. None if there is none, if it is damaged, or if a later numstab wrote it."""
        answer = self._in_memory.get(token)
        if answer or not _TOKEN.fullmatch(token):
            return answer
        with self._lock:
            try:
                return self.remember(_read_answer(self.folder / token))
            except _DAMAGE:
                return None

    def remember(self, answer: Answer) -> Answer:
        """Keep an answer in memory alone, for as long as something refers to it."""
        self._in_memory[answer.token] = answer
        return answer

    def put(self, answer: Answer, spared: Collection[str] = ()) -> None:
        """Keep an answer on disk, and delete the oldest ones beyond the bounds, but for the `spared` tokens.

        If this raises NumstabError, the answer is still in memory.
        """
        self.remember(answer)
        draft = self.folder / f"draft-{new_token()}"
        replaced = self.folder / f"draft-{new_token()}"
        try:
            _write_answer(answer, draft)
            with self._lock:
                with suppress(FileNotFoundError):
                    (self.folder / answer.token).rename(replaced)
                draft.rename(self.folder / answer.token)
        except OSError as error:
            raise NumstabError(f"{self.folder} cannot be written: {error.strerror}.") from error
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(replaced, ignore_errors=True)
        self._delete_oldest(spared={answer.token, *spared})

    def _delete_oldest(self, spared: Collection[str]) -> None:
        total_bytes = 0
        for count, card in enumerate(self.cards(), 1):
            total_bytes += card.bytes
            if (total_bytes > MOST_BYTES or count > MOST_ANSWERS) and card.token not in spared:
                self.delete(card.token)

    def cards(self) -> list[Card]:
        """The cards that can be read, the newest first."""
        cards = []
        for folder in self.folder.glob("*"):
            if _TOKEN.fullmatch(folder.name):
                with suppress(*_DAMAGE):
                    cards.append(_card_from(_read_card(folder)))
        return sorted(cards, key=lambda card: card.saved_at, reverse=True)

    def delete(self, token: str) -> None:
        if _TOKEN.fullmatch(token):
            self._in_memory.pop(token, None)
            shutil.rmtree(self.folder / token, ignore_errors=True)


def _card_from(record: KeptCard) -> Card:
    return Card(
        token=record.token,
        request=from_records.request_from(record.request),
        subject=record.subject,
        sentence=record.sentence,
        saved_at=record.saved_at,
        bytes=record.bytes,
    )


def _read_card(folder: Path) -> KeptCard:
    fields = msgspec.json.decode((folder / _CARD).read_bytes(), type=dict[str, Any])
    if fields.get("version") == 1:
        fields = _migrated(version1.migrate_card, fields)
    elif fields.get("version") != VERSION:
        raise NumstabError(f"{folder} was kept by a later numstab.")
    elif _recorded_checksums(folder).get(_CARD) != _checksum(folder / _CARD):
        raise NumstabError(f"{folder / _CARD} is damaged.")
    return msgspec.convert(fields, KeptCard)


def _read_answer(folder: Path) -> Answer:
    card = _read_card(folder)
    if card.version > 1 or (folder / _CHECKSUMS).exists():
        _verify_checksums(folder)
    fields = msgspec.msgpack.decode((folder / _ANSWER).read_bytes(), type=dict[str, Any])
    if card.version == 1:
        fields = _migrated(version1.migrate_answer, fields)
    runs = {name: load(folder / f"{index}.numstab") for index, name in enumerate(card.runs)}
    plan = Plan.load(folder / _PLAN) if (folder / _PLAN).exists() else None
    return from_records.answer_from(card, msgspec.convert(fields, KeptAnswer), runs, plan)


def _migrated(migrate: Callable[[version1.Fields], version1.Fields], fields: version1.Fields) -> version1.Fields:
    """Migrate a file of version 1. That has no checksums, so damage first shows here, as a missing or wrong field."""
    try:
        return migrate(fields)
    except (KeyError, TypeError) as error:
        raise NumstabError("The kept result is damaged.") from error


def _verify_checksums(folder: Path) -> None:
    for name, recorded in _recorded_checksums(folder).items():
        path = folder / Path(name).name
        if _checksum(path) != recorded:
            raise NumstabError(f"{path} is damaged.")


def _recorded_checksums(folder: Path) -> dict[str, int]:
    return msgspec.json.decode((folder / _CHECKSUMS).read_bytes(), type=dict[str, int])


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _write_answer(answer: Answer, folder: Path) -> None:
    folder.mkdir(parents=True)
    for index, run in enumerate(answer.runs.values()):
        run.save(folder / f"{index}.numstab")
    if answer.plan:
        answer.plan.save(folder / _PLAN)
    record = to_records.answer_record(answer)
    (folder / _ANSWER).write_bytes(msgspec.msgpack.encode(record, enc_hook=to_records.python_scalar))
    card = KeptCard(
        version=VERSION,
        token=answer.token,
        request=to_records.request_record(answer.request),
        subject=answer.subject,
        sentence=answer_sentences.sentence(answer),
        saved_at=datetime.now().astimezone(),
        bytes=sum(path.stat().st_size for path in folder.iterdir()),
        runs=tuple(answer.runs),
    )
    (folder / _CARD).write_bytes(msgspec.json.encode(card))
    checksums = {path.name: _checksum(path) for path in folder.iterdir()}
    (folder / _CHECKSUMS).write_bytes(msgspec.json.encode(checksums))
