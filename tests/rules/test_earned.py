"""`safe` is earned: by values that are kept nearly exact, in everything that the user gave."""

import json

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import numstab_core as ns
from numstab_core.results.showing.kinds import headline
from tests.cli.driving import numstab

RANK = {"safe": 0, "risky": 1, "unsafe": 2}


def normal(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 0.05).astype(np.float32)


def test_a_format_is_judged_by_its_absolute_error_however_well_behaved_the_tensor():
    run = ns.scan({"fc.weight": normal(256, 256)}, "int2:group64,int4:group64,fp8_e5m2:tensor,int8:channel,bf16")
    assert list(run.verdicts.values()) == ["unsafe", "risky", "risky", "safe", "safe"]
    assert all("Only a run" in finding.advice for finding in run.findings if finding.severity == "risky")


@given(st.integers(0, 99), st.floats(0, 3))
def test_more_error_never_gets_a_better_verdict(seed, tail):
    values = normal(32, 64, seed=seed) * np.exp(tail * 20 * normal(32, 64, seed=seed + 1) / 2)
    formats = [f"int{bits}:{span}" for bits in (2, 3, 4, 6, 8) for span in ("tensor", "group32")] + ["mxfp4", "bf16"]
    rows = ns.scan({"fc.weight": values}, formats).table.sort_values("sqnr_db", ascending=False)
    assert rows["verdict"].map(RANK).is_monotonic_increasing


def test_what_no_tool_quantises_does_not_count_below_16_bits():
    vector = np.r_[np.float32(900), normal(255)]
    run = ns.scan({"fc.weight": normal(64, 256), "norm.weight": vector}, "int8:channel")
    assert (run.verdict, run.table.query("exempt")["name"].tolist()) == ("safe", ["norm.weight"])
    assert ns.scan({"norm.weight": vector}, "int8:channel").verdict != "safe"  # alone, it is the question
    assert ns.scan({"fc.weight": normal(64, 256), "norm.weight": vector * np.nan}, "int8:channel").verdict == "unsafe"


@pytest.fixture
def checkpoint(tmp_path):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(8)).sum().backward()
    optimizer.step()
    for state in optimizer.state.values():
        state["step"].fill_(100_000)
    callbacks = {"EarlyStopping": {"best_score": torch.tensor(torch.inf)}}
    content = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()], "callbacks": callbacks}
    torch.save(content, tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt"


def test_bookkeeping_is_neither_judged_nor_cast(checkpoint, tmp_path):
    for run in (ns.scan(checkpoint), ns.compare(checkpoint, checkpoint)):
        assert (run.verdict, run.coverage.complete) == ("safe", True)
        assert sum("bookkeeping" in entry.reason for entry in run.skipped) >= 3
    ns.convert(checkpoint, tmp_path / "half.safetensors", "fp16")
    written = load_file(tmp_path / "half.safetensors")
    assert written["optimizer_states.0.state.0.step"] == 100_000
    assert written["state_dict.weight"].dtype == np.float16


def test_a_scalar_of_the_model_is_no_bookkeeping():
    source = {"model.fc.weight": normal(4, 4), "model.logit_scale": np.float32(7e4), "model.score.bias": normal(1)}
    run = ns.scan(source, "fp16")
    assert (run.verdict, len(run.table)) == ("unsafe", 3)


def with_complex(path, size):
    np.savez(path, weight=normal(10, 10), spectrum=np.ones(size, np.complex64))
    return path


def test_what_is_not_measured_is_named_and_holds_the_verdict_at_risky(tmp_path):
    path = with_complex(tmp_path / "a.npz", 25)
    for run in (ns.scan(path), ns.compare(path, path)):
        assert (run.verdict, run.findings[0].kind, run.coverage.measured) == ("risky", "unread", 100)
        assert "spectrum" in run.findings[0].message
        assert "of the values could be measured" in headline(run)
        assert "Read all" not in run.evidence
    assert ns.scan({"weight": normal(4, 4), "ids": np.arange(99)}).coverage.complete


def test_a_run_that_measured_under_half_does_not_pass_the_default_gate(tmp_path):
    little, most = with_complex(tmp_path / "a.npz", 25), with_complex(tmp_path / "b.npz", 900)
    assert [numstab("scan", path).exit_code for path in (little, most)] == [0, 1]
    assert numstab("compare", most, most).exit_code == 1
    assert json.loads(numstab("scan", most, "--json").stdout)["coverage"] == {"values": 1000, "measured": 100}


def test_a_cast_that_destroys_a_tensor_is_unsafe_to_compare_too():
    values = normal(64, 64) / 200
    assert ns.compare({"w": values}, {"w": values.astype(ml_dtypes.float8_e4m3fn)}).verdict == "unsafe"
