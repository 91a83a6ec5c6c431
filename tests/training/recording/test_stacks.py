"""The recorder under FSDP2 and DeepSpeed, on two real ranks, against the same steps in plain torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import numstab_core as ns

ROOT = Path(__file__).parents[3]
DEEPSPEED = ROOT / ".venv" / "deepspeed"  # apart from the rest, since transformers behaves differently beside it
NAMES = ["fsdp2", *(["zero0", "zero2", "zero3"] if DEEPSPEED.exists() else [])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    command = [sys.executable, "-m", "tests.training.stacks", folder]
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "TRITON_CACHE_DIR": str(folder)}
    settings["PYTHONPATH"] = str(DEEPSPEED)
    ranks = [subprocess.Popen([*command, rank, *NAMES], cwd=ROOT, env=settings) for rank in "01"]
    assert [rank.wait(500) for rank in ranks] == [0, 0]
    return folder


@pytest.mark.parametrize("name", ["fsdp2", "zero2", "zero3"])
def test_a_healthy_run_is_safe_with_its_true_loss_and_norm(folder, name):
    if name not in NAMES:
        pytest.skip("`make test-slow` installs DeepSpeed")
    run, true = ns.load(folder / f"{name}.numstab"), json.loads((folder / f"{name}.json").read_text())
    curves = run.details["curves"]
    applied = ~np.array(curves["skipped"])
    assert (run.verdict, applied.sum() > 5, applied.all()) == ("safe", True, name != "zero2"), str(run)
    assert curves["loss"] == pytest.approx(true["loss"], rel=5e-3)
    assert np.array(curves["grad_norm"])[applied] == pytest.approx(np.array(true["grad_norm"])[applied], rel=5e-3)


def test_the_norm_of_shards_is_left_out_without_all_ranks(folder, tmp_path):
    assert "grad_norm" not in ns.load(shutil.copy(folder / "fsdp2.numstab", tmp_path)).details["curves"]


def test_an_engine_that_unscales_what_it_never_scaled_is_caught(folder):
    """Without ZeRO, this release of DeepSpeed does so in fp16, and then learns less than plain torch."""
    if "zero0" not in NAMES:
        pytest.skip("`make test-slow` installs DeepSpeed")
    run, true = ns.load(folder / "zero0.numstab"), json.loads((folder / "zero0.json").read_text())
    losses = run.details["curves"]["loss"]
    assert (losses[0], losses[-1] > 1.1 * true["loss"][-1]) == (pytest.approx(true["loss"][0], rel=5e-3), True)
    assert (run.verdict, "once too often" in run.findings[0].message) == ("unsafe", True)
