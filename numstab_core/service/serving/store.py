"""Keeps answers on disk, a folder each, within a bound. Nothing in it is a pickle.

`card.json` is what a list of results shows. Runs are .numstab files, a plan is `plan.json`, and the rest of the
answer is MessagePack, with its tables in Arrow. `checksums.json` has the CRC-32 of each of those files.
"""

import re
import shutil
import threading
import weakref
import zlib
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
import pyarrow as pa

from numstab_core.analyses.plan.saved_plan import Plan
from numstab_core.base.errors import NumstabError
from numstab_core.saved_results import load
from numstab_core.service import answer_sentences
from numstab_core.service.answers import Answer, new_token
from numstab_core.service.requests import Request

MOST_BYTES, MOST_ANSWERS = 10**9, 200
_VERSION = 2
_CARD, _CHECKSUMS = "card.json", "checksums.json"  # version 1 has no checksums
_TOKEN = re.compile(r"[0-9a-f]{24}")


@dataclass(frozen=True)
class Card:
    version: int
    token: str
    request: Request
    subject: str
    sentence: str
    made: datetime
    bytes: int
    runs: list[str]


def _encoded(value: Any) -> Any:
    if not isinstance(value, pd.DataFrame):
        return value.item()  # one of NumPy's scalars
    table, sink = pa.Table.from_pandas(value), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _decoded(kind: type, content: bytes) -> Any:
    return pa.ipc.open_stream(content).read_pandas()


class Store:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # answers hold their owner's prompts
        self.folder, self._lock = folder, threading.RLock()
        self._in_memory: weakref.WeakValueDictionary[str, Answer] = weakref.WeakValueDictionary()

    def get(self, token: str) -> Answer | None:
        """None if there is no such answer, or if it is damaged."""
        if (answer := self._in_memory.get(token)) or not _TOKEN.fullmatch(token):
            return answer
        with self._lock, suppress(OSError, ValueError, msgspec.DecodeError, pa.ArrowException):
            home = self.folder / token
            card = _card(home)
            if card and _is_intact(home, card):
                rest = msgspec.msgpack.decode((home / "answer.msgpack").read_bytes(), type=Answer, dec_hook=_decoded)
                runs = {name: load(home / f"{index}.numstab") for index, name in enumerate(card.runs)}
                plan = Plan.load(home / "plan.json") if (home / "plan.json").exists() else None
                return self.remember(replace(rest, runs=runs, plan=plan))
        return None

    def remember(self, answer: Answer) -> Answer:
        """In memory alone, for as long as something refers to it."""
        self._in_memory[answer.token] = answer
        return answer

    def put(self, answer: Answer, spared: Collection[str] = ()) -> None:
        """The oldest answers make room for it, but for those that are `spared`. If this raises, it is in memory."""
        self.remember(answer)
        draft, former = (self.folder / f"draft-{new_token()}" for _ in range(2))
        try:
            _write(answer, draft)
            with self._lock:
                with suppress(FileNotFoundError):
                    (self.folder / answer.token).rename(former)
                draft.rename(self.folder / answer.token)
        except OSError as error:
            raise NumstabError(f"{self.folder} cannot be written: {error.strerror}.") from error
        finally:
            for folder in (draft, former):
                shutil.rmtree(folder, ignore_errors=True)
        size = 0
        for count, card in enumerate(self.cards(), 1):
            size += card.bytes
            if (size > MOST_BYTES or count > MOST_ANSWERS) and card.token not in (answer.token, *spared):
                self.delete(card.token)

    def cards(self) -> list[Card]:
        """The newest first."""
        cards = (_card(home) for home in self.folder.glob("*") if _TOKEN.fullmatch(home.name))
        return sorted(filter(None, cards), key=lambda card: card.made, reverse=True)

    def delete(self, token: str) -> None:
        if _TOKEN.fullmatch(token):
            self._in_memory.pop(token, None)
            shutil.rmtree(self.folder / token, ignore_errors=True)


def _card(home: Path) -> Card | None:
    """Read an answer's card. None if it is damaged, or if a later numstab wrote it."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        card = msgspec.json.decode((home / _CARD).read_bytes(), type=Card)
        if card.version == 1 or (card.version == _VERSION and _recorded(home).get(_CARD) == _checksum(home / _CARD)):
            return card
    return None


def _is_intact(home: Path, card: Card) -> bool:
    """Whether an answer's folder holds the very files that were written to it."""
    if card.version == 1 and not (home / _CHECKSUMS).exists():
        return True
    return all(_checksum(home / Path(name).name) == recorded for name, recorded in _recorded(home).items())


def _recorded(home: Path) -> dict[str, int]:
    return msgspec.json.decode((home / _CHECKSUMS).read_bytes(), type=dict[str, int])


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _write(answer: Answer, home: Path) -> None:
    home.mkdir(parents=True)
    for index, run in enumerate(answer.runs.values()):
        run.save(home / f"{index}.numstab")
    if answer.plan:
        answer.plan.save(home / "plan.json")
    rest = msgspec.msgpack.encode(replace(answer, runs={}, plan=None), enc_hook=_encoded)
    (home / "answer.msgpack").write_bytes(rest)
    size, now = sum(path.stat().st_size for path in home.iterdir()), datetime.now().astimezone()
    sentence = answer_sentences.sentence(answer)
    card = Card(_VERSION, answer.token, answer.request, answer.subject, sentence, now, size, list(answer.runs))
    (home / _CARD).write_bytes(msgspec.json.encode(card))
    checksums = {path.name: _checksum(path) for path in home.iterdir()}
    (home / _CHECKSUMS).write_bytes(msgspec.json.encode(checksums))
