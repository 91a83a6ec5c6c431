import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from torch import nn

import numstab_core as ns
from tests.browser.driving import free_port
from tests.training.loops import rows_of, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "train.numstab"


def python(code, *arguments):
    root = Path(__file__).parents[3]
    return subprocess.Popen(
        [sys.executable, "-c", code, *map(str, arguments)],
        cwd=root,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
    )


def steps_of(path):
    return ns.load(path).details["curves"]["step"]


def test_after_a_kill_every_finished_step_opens_and_the_run_resumes(path):
    code = (
        "import os, sys; from tests.training.loops import train; train(sys.argv[1], 9, every=2, before=lambda step, "
        "_: step == 5 and os.kill(os.getpid(), 9))"
    )
    assert python(code, path).wait() == -signal.SIGKILL
    assert steps_of(path) == [0, 1, 2, 3, 4]
    path.write_bytes(path.read_bytes()[:-100])  # as if it had been killed in the middle of a write
    assert steps_of(path) == [0, 1, 2, 3]
    train(path, 3, every=2)
    assert steps_of(path) == list(range(7))
    assert set(pa.ipc.open_stream(path).read_all()["step"].to_pylist()) == {0, 2, 4, 6}


def test_resuming_from_an_earlier_step_overrules_the_later_ones(path):
    _, first = train(path, 6)
    _, second = train(path, 2, first_step=3)
    assert ns.load(path).details["curves"]["loss"] == first[:3] + second


@pytest.mark.parametrize("kind", ["checkpoint", "results", "other model"])
def test_an_existing_file_is_left_alone(path, kind):
    if kind == "checkpoint":
        path.write_bytes(b"precious")
    elif kind == "results":
        ns.scan(nn.Linear(2, 2)).save(path)
    else:
        ns.record(nn.Linear(2, 2), path).close()
    content = path.read_bytes()
    with pytest.raises(ns.NumstabError, match="Choose another name"):
        train(path)
    assert path.read_bytes() == content


def test_saving_results_does_not_replace_a_recording(path):
    train(path, 1)
    with pytest.raises(ns.NumstabError, match="left alone"):
        ns.load(path).save(path)


def test_a_full_disk_warns_and_the_recording_goes_on_once_there_is_room(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(step, _model):
        if step in (2, 4):
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]) if step == 2 else limits)

    try:
        with pytest.warns(UserWarning, match="Training goes on") as warned:
            _, losses = train(path, 6, every=1, before=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(warned), losses, steps_of(path)) == (1, train(None, 6)[1], [0, 1, 4, 5])
    assert "2 steps could not be written" in ns.load(path).evidence


def test_a_recording_opens_before_its_first_step_and_can_be_saved_as_results(path, tmp_path):
    with ns.record(nn.Linear(2, 2), tmp_path / "empty.numstab"):
        assert "No step has finished" in ns.load(tmp_path / "empty.numstab").evidence
    train(path, 3)
    (run := ns.load(path)).save(tmp_path / "copy.numstab")
    assert ns.load(tmp_path / "copy.numstab").table.equals(run.table)


RANK = """
import sys, torch, numstab_core as ns
from tests.training.loops import Net
path, port, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(Net())
with ns.record(model, path, every=1) as recorder:
    for step in range(3):
        model(torch.full((4, 8), rank + 1.0 if step < 2 or not rank else torch.nan)).sum().backward()
        recorder.step(10.0 * rank)
torch.distributed.destroy_process_group()
"""


def test_two_ranks_write_a_file_each_and_open_as_one_run(path):
    port = free_port()
    assert [process.wait(120) for process in [python(RANK, path, port, rank) for rank in (0, 1)]] == [0, 0]
    other = path.with_name("train.rank1.numstab")
    for run in (ns.load(path), ns.load(other)):
        assert run.details["curves"]["loss"] == [5.0] * 3
        assert rows_of(run, "first.output", 0)["max"].nunique() == 2
        assert rows_of(run, "first.weight.grad", 0)["max"].nunique() == 1  # after they were averaged
        assert (run.findings[0].step, run.findings[0].module) == (2, "first")
    other.unlink()
    assert "No file was found for rank 1" in ns.load(path).evidence
