import os
import tempfile
import time

import numpy as np
import psutil
import pytest
from safetensors.numpy import save

from numstab_core.service.requests import OpenRequest, SourceSpec
from numstab_core.service.serving.jobs import CANCELLED
from numstab_core.service.serving.service import Service
from numstab_core.service.working import handlers
from tests.service import stand_ins

WEIGHTS = save({"w": np.float32([7e4])})
HISTORY = OpenRequest(SourceSpec("example:history"))


@pytest.fixture(scope="module")
def service():
    yield (running := Service(loopback=False))
    running.sweep(lambda _: False, grace=0)


def outcome(job):
    assert job.ended.wait(300)
    return job.outcome


def pid_behind(gate):
    while not (file := gate.with_suffix(".pid")).exists() or not file.read_text():
        time.sleep(0.02)
    return int(file.read_text())


def test_cancel_ends_work_that_never_reports_back(service, stall):
    gate, job = stall("answer"), service.ask(HISTORY)
    pid = pid_behind(gate)
    job.cancel()
    assert (pid != os.getpid(), psutil.pid_exists(pid), outcome(job)) == (True, False, CANCELLED)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (stand_ins.killed, "was killed, most likely because the machine ran out of memory"),
        (stand_ins.too_large, "The machine ran out of memory."),
        (stand_ins.crashed, "stopped, with status"),
        (stand_ins.mistaken, "failed unexpectedly (KeyError: 'key')"),
    ],
)
def test_however_a_worker_fails_there_is_a_message_and_the_next_job_runs(service, monkeypatch, work, message):
    with monkeypatch.context() as patch:
        patch.setattr(handlers, "answer", work)
        assert message in outcome(service.ask(HISTORY)).message
    assert outcome(service.ask(HISTORY)).subject == "Example tensor history"
    assert list(service.access.uploads.parent.glob("tmp*/*")) == []


def test_the_uploads_of_a_tab_that_has_gone_are_deleted_and_its_result_stays(service):
    gone, here = (service.upload(tab, [("w.safetensors", WEIGHTS)]) for tab in ("gone", "here"))
    answer = outcome(service.ask(OpenRequest(SourceSpec(upload=gone))))
    service.sweep(lambda tab: tab == "here")
    assert service.access.has(gone)  # it may only be reloading
    service.sweep(lambda tab: tab == "here", grace=0)
    assert (service.access.has(gone), service.access.has(here)) == (False, True)
    assert service.store.get(answer.token).runs["w.safetensors"].verdicts["fp16"] == "unsafe"
    assert "Upload it again" in outcome(service.ask(answer.request)).message


def test_a_running_job_keeps_its_upload_when_its_tab_goes(service, stall):
    gate, upload = stall("answer"), service.upload("tab", [("w.safetensors", WEIGHTS)])
    job = service.ask(OpenRequest(SourceSpec(upload=upload)))
    service.sweep(lambda _: False, grace=0)
    gate.touch()
    assert outcome(job).subject == "w.safetensors"


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize(
    "name", ["../../x.npy", "/etc/x.npy", "C:\\a\\..\\..\\x.npy", "a/../../x.npy", "..", "a\0/. /x"]
)
def test_no_name_leads_out_of_an_upload_s_folder(service, name, is_folder):
    upload = service.upload("tab", [(name, b"mine")], is_folder)
    folder = service.access.uploads / upload.folder
    assert [path.read_bytes() for path in folder.rglob("*") if path.is_file()] == [b"mine"]


def test_a_message_holds_no_path_of_the_server(service):
    upload = service.upload("tab", [("mine/notes.md", b"words")], is_folder=True)
    assert outcome(service.ask(OpenRequest(SourceSpec(upload=upload)))).message.startswith("mine holds no checkpoint")


def test_what_a_killed_server_left_is_removed_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    dead, alive = (tmp_path / f"numstab-server-{pid}-x" for pid in (2**22 + 1, os.getppid()))
    for folder in (dead, alive):
        (folder / "uploads").mkdir(parents=True)
    Service(loopback=False)
    assert (dead.exists(), alive.exists()) == (False, True)


def test_an_answer_that_cannot_be_kept_is_still_given(service, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(service.store, "folder", tmp_path / "file")
    assert outcome(job := service.ask(HISTORY)).runs
    assert "could not be kept" in job.warning
