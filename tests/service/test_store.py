from dataclasses import replace

import pytest

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.gradcheck.gradient_settings import GradientSettings
from numstab_core.results.showing.export import to_json
from numstab_core.service import answer_sentences, requests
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


UPLOAD = requests.Upload("token", ("a/x.npy",), "a", is_folder=True)
SOURCE = SourceSpec("somewhere", UPLOAD, npy_format="bf16", as_steps=True)
INPUTS = requests.InputSpec("text", "target", True, UPLOAD, "scores", (("batch", 3),))
TENSORS = {
    "a": requests.RandomTensor("2", "uniform", 3.0, 4),
    "b": requests.TypedTensor("1 2"),
    "c": requests.UploadedTensor(UPLOAD, "x"),
    "kind": requests.CheckpointTensor(SOURCE, "file", "w"),
}


@pytest.mark.parametrize(
    "asked",
    [
        OpenRequest(SOURCE, INPUTS),
        requests.CompareRequest(SOURCE, SourceSpec("other"), "fp16", "weights", "a=b"),
        requests.DiffRequest(SOURCE, SourceSpec("other"), INPUTS, "bf16", "a=b", "cached"),
        requests.TraceRequest(SOURCE, INPUTS, True, "cuda"),
        requests.PlanRequest(SOURCE, INPUTS, "bf16", 0.5, 30.0),
        requests.StabilityRequest(SOURCE, INPUTS, StabilitySettings(iterations=7)),
        requests.GradcheckRequest("a", TENSORS, {"a": TENSORS["c"]}, UPLOAD, GradientSettings(elements="all")),
    ],
    ids=lambda request: type(request).__name__,
)
def test_every_field_of_a_request_is_kept(answers, asked, tmp_path):
    Store(tmp_path).put(replace(answers[0], request=asked))
    assert Store(tmp_path).get(answers[0].token).request == asked
