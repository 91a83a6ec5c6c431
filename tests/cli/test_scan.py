import json
import os

import numpy as np
import pytest

import numstab_core as ns
from tests.cli.driving import numstab


@pytest.fixture
def dump(tmp_path):
    np.savez(tmp_path / "dump.npz", **{"[red]fc\x1b[2J.weight": np.float32([[4e4, 1]]), "ids": np.arange(2)})
    return tmp_path / "dump.npz"


def test_people_get_the_verdict_the_cause_and_the_fix_and_on_request_the_evidence(dump):
    result = numstab("scan", dump)
    assert result.exit_code == 0
    assert result.stdout.startswith("dump.npz: The weights are risky in fp16; safe in bf16.")
    assert "[red]fc\\x1b[2J.weight reaches 40000" in result.stdout
    assert [line.partition(":")[0] for line in result.stdout.splitlines()[1:3]] == ["Cause", "Fix"]
    assert len(result.stdout.splitlines()) <= 10
    assert "say nothing of activations" in numstab("scan", dump, "--verbose").stdout


def test_programs_get_json_and_the_dashboard_a_file(dump, tmp_path):
    result = numstab("scan", dump, "--formats", "half, E4M3", "--workers", 1, "--json", "-o", tmp_path / "r.numstab")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["skipped"][0]["name"]) == (1, "unsafe", "ids")
    assert report["tensors"][0]["formats"]["fp8_e4m3"]["overflow"] == 1
    assert report["formats"]["fp16"]["bytes_after"] == 4
    assert ns.load(tmp_path / "r.numstab").verdicts == {"fp16": "risky", "fp8_e4m3": "unsafe"}


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["--fail-on", "risky"], 1),
        (["--fail-on", "risky", "--min-headroom-bits", "0.5"], 0),
        (["--formats", "e4m3", "--fail-on", "never"], 0),
    ],
)
def test_fail_on_moves_the_line(dump, options, status):
    assert numstab("scan", dump, *options).exit_code == status


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scan", "gone.pt"], "gone.pt does not exist"),
        (["scan", "gone.pt", "--formats", "fp9"], "'fp9' is not a known format"),
        (["dashboard", "gone.pt"], "gone.pt does not exist"),
        (["dashboard", "--root", "gone"], "--root must be a folder"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, cause):
    result = numstab(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert cause in result.stderr


def test_a_pipe_is_not_replaced_by_the_results(dump, tmp_path):
    os.mkfifo(pipe := tmp_path / "out.numstab")
    assert numstab("scan", dump, "-o", pipe).exit_code == 2
    assert pipe.is_fifo()


@pytest.mark.parametrize(("length", "status"), [(240, 0), (300, 2)])
def test_a_long_name_is_written_or_refused_but_is_no_verdict(dump, tmp_path, length, status):
    path = tmp_path / ("n" * length + ".numstab")
    assert numstab("scan", dump, "-o", path).exit_code == status
    assert (path.name in os.listdir(tmp_path)) == (status == 0)


def test_a_gate_fails_when_most_values_were_not_read(tmp_path):
    np.savez(tmp_path / "m.npz", **{"fc.weight": np.ones((8, 8), np.complex64), "fc.bias": np.ones(8, np.float32)})
    result = numstab("scan", tmp_path / "m.npz", "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["coverage"]["measured"]) == (1, "risky", 8)
