import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from torch import nn

import numstab_core as ns
from tests import runs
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
    train(path, 3, train(None, 4)[0], every=2)
    assert steps_of(path) == list(range(7))
    assert set(pa.ipc.open_stream(path).read_all()["step"].to_pylist()) == {0, 2, 4, 6}


def poison(at):
    def before(step, model):
        if step == at:
            next(model.parameters()).data.fill_(float("nan"))

    return before


def starts_of_steps(content):
    return [content.rindex(b"\xff\xff\xff\xff", 0, found.start()) for found in re.finditer(b"numstab.step", content)]


@pytest.mark.parametrize("offset", [0, 5, 6, 40, 300, -9])
def test_one_flipped_bit_costs_one_step_and_resuming_cuts_nothing(path, offset):
    train(path, 30, before=poison(25))
    content = bytearray(path.read_bytes())
    content[starts_of_steps(content)[20 + (offset < 0)] + offset] ^= 16
    path.write_bytes(content)
    run = ns.load(path)
    assert (run.verdict, run.details["curves"]["step"]) == ("unsafe", [*range(20), *range(21, 30)])
    assert (
        "What follows step 19 was not checked: the file is damaged there, which costs at least 1 step" in run.evidence
    )
    with pytest.warns(UserWarning, match="is damaged"):
        train(path, 2, first_step=30)
    assert path.read_bytes().startswith(content)
    assert steps_of(path)[-3:] == [29, 30, 31]


@pytest.mark.parametrize("damage", ["zeroed end", "last bit", "removed step", "doubled step"])
def test_a_healthy_run_with_steps_missing_is_not_safe_and_is_not_cut(path, damage):
    train(path, 6)
    assert ns.load(path).verdict == "safe"
    whole = path.read_bytes()
    starts = starts_of_steps(whole)
    content = {
        "zeroed end": whole[: starts[3] + 20].ljust(len(whole), b"\0"),
        "last bit": whole[:-1] + bytes([whole[-1] ^ 1]),
        "removed step": whole[: starts[2]] + whole[starts[3] :],
        "doubled step": whole[: starts[3]] + whole[starts[2] :],
    }[damage]
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="is damaged"):
        train(path, 1)
    assert (ns.load(path).verdict, path.read_bytes().startswith(content)) == ("risky", True)


def test_a_recording_of_format_1_is_read_past_damage_and_kept_beside_a_new_run(path):
    content = bytearray((Path(__file__).parents[2] / "released/format1/training.numstab").read_bytes())
    content[starts_of_steps(content)[1] + 6] ^= 16
    path.write_bytes(content)
    assert (steps_of(path), ns.load(path).verdict) == ([0, 2], "unsafe")
    with pytest.warns(UserWarning, match="is damaged"):
        runs.record(path)
    assert (steps_of(path), path.read_bytes().startswith(content)) == ([0, 1, 2], True)
    assert ns.load(path, run=1).details["curves"]["step"] == [0, 2]


def test_a_second_writer_is_refused_until_the_first_has_closed(path):
    model = nn.Linear(2, 2)
    with ns.record(model, path) as first:
        with pytest.raises(ns.NumstabError, match="Another recorder is writing"):
            ns.record(model, path)
        first.step(1.0)
    first.close()
    with ns.record(model, path) as second:
        second.step(1.0)
    assert steps_of(path) == [0, 1]


def test_deleting_the_file_during_a_run_warns_once(path):
    with pytest.warns(UserWarning, match="was deleted") as warned:
        train(path, 5, before=lambda step, _: step == 2 and path.unlink())
    assert len(warned) == 1


def test_resuming_from_an_earlier_step_overrules_the_later_ones(path):
    _, first = train(path, 6)
    _, second = train(path, 2, first_step=3)
    assert ns.load(path).details["curves"]["loss"] == first[:3] + second
    assert "replaced 3 steps" in ns.load(path).evidence
    train(path, 2)
    assert "hides" not in ns.load(path).evidence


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
        assert "no step has finished" in ns.load(tmp_path / "empty.numstab").evidence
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
        assert run.findings[0].message.startswith("At step 2, the batch is at fault")
    other.unlink()
    assert "no file was found for rank 1" in ns.load(path).evidence
