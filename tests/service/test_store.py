from dataclasses import replace

import pytest

from numstab_core.results.showing.export import to_json
from numstab_core.service import answer_sentences
from numstab_core.service.requests import OpenRequest, SourceSpec
from numstab_core.service.serving import store
from numstab_core.service.serving.store import Store
from numstab_core.service.viewing import view_of
from tests.service.asking import REQUESTS, answer_to


def all_of(answer):
    reports = [report.to_json() for report in (answer.plan, answer.stability, answer.gradients) if report]
    runs = {name: to_json(view_of(answer, name).run) for name in answer.runs}
    return (
        answer.request,
        answer.subject,
        answer.model,
        answer.files,
        answer.measured_mixes,
        reports,
        list(runs.items()),
    )


@pytest.mark.parametrize("asked", REQUESTS, ids=lambda request: type(request).__name__)
def test_every_kind_of_answer_comes_back_whole_after_a_restart(asked, tmp_path):
    Store(tmp_path).put(answer := answer_to(asked))
    assert all_of(Store(tmp_path).get(answer.token)) == all_of(answer)
    assert [card.sentence for card in Store(tmp_path).cards()] == [answer_sentences.sentence(answer)]


@pytest.fixture(scope="module")
def answers():
    answer = answer_to(OpenRequest(SourceSpec("example:history")))
    return [replace(answer, token=f"{number:024x}") for number in range(4)]


@pytest.mark.parametrize("bound", ["MOST_ANSWERS", "MOST_BYTES"])
def test_the_oldest_make_room_unless_a_tab_has_them_open(answers, bound, tmp_path, monkeypatch):
    (kept := Store(tmp_path)).put(answers[0])
    monkeypatch.setattr(store, bound, 2 if bound == "MOST_ANSWERS" else 2.5 * kept.cards()[0].bytes)
    for answer in answers[1:]:
        kept.put(answer, spared={answers[0].token})
    assert [int(card.token, 16) for card in kept.cards()] == [3, 2, 0]
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("name", ["card.json", "answer.msgpack", "0.numstab"])
def test_a_damaged_answer_is_absent_and_harms_no_other(answers, name, tmp_path):
    for answer in answers[:2]:
        Store(tmp_path).put(answer)
    (tmp_path / answers[0].token / name).write_bytes(b"\x81damage")
    assert [Store(tmp_path).get(answer.token) is None for answer in answers[:2]] == [True, False]


def test_an_address_cannot_name_a_folder_outside_the_store(answers, tmp_path):
    Store(tmp_path).put(answers[0])
    inner, outside = Store(tmp_path / "inner"), f"../{answers[0].token}"
    inner.delete(outside)
    assert (inner.get(outside), len(Store(tmp_path).cards())) == (None, 1)
