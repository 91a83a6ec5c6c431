import csv
import dataclasses
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import numstab_core as ns
from numstab_core.results.details import DETAILS
from numstab_core.results.showing.export import to_csv, to_json
from numstab_core.results.showing.groups import loss_statistics
from numstab_core.results.showing.kinds import headline
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import format_summaries, worst_rows
from numstab_core.results.storage import container
from numstab_core.results.table import from_rows
from tests.runs import KINDS


@pytest.fixture(scope="module")
def run():
    return ns.scan(
        {
            "=cmd|' /C calc'!A0": np.float32([1e-12, -1e-12]),
            "fc.weight": np.float32([[7e4, 1]]),
            "norm.weight": np.full(3, np.nan),
            "ids": np.arange(3),
        }
    )


def test_a_saved_run_opens_whole(run, tmp_path):
    run.save(tmp_path / "r.numstab")
    loaded = ns.load(tmp_path / "r.numstab")
    pd.testing.assert_frame_equal(loaded.table, run.table)
    assert to_json(loaded) == to_json(run)
    assert (loaded.findings, loaded.skipped) == (run.findings, run.skipped)


def test_a_misspelt_column_is_refused_rather_than_read_as_zero():
    assert from_rows([{"overflow": 5}])["overflow"].tolist() == [5]
    with pytest.raises(KeyError, match="overflwo"):
        from_rows([{"overflow": 5}, {"overflwo": 5}])


@pytest.mark.parametrize("kind", KINDS)
def test_details_are_a_plain_dict_that_holds_just_what_its_type_declares(kind, saved_runs):
    run = ns.load(saved_runs[kind])
    assert type(run.details) is dict
    assert json.dumps(DETAILS[run.kind].of(run).as_dict()) == json.dumps(run.details)


def test_details_of_other_types_are_damage(saved_runs, tmp_path):
    run = ns.load(saved_runs["trace"])
    dataclasses.replace(run, details=run.details | {"output": "fine"}).save(tmp_path / "r.numstab")
    with pytest.raises(ns.NumstabError, match="damaged"):
        ns.load(tmp_path / "r.numstab")


def test_what_users_get_holds_plain_strings_which_a_checkpoint_can_store(run, tmp_path):
    plan = ns.plan(torch.nn.Tanh(), torch.ones(2))
    stored = [run.kind, run.verdict, run.verdicts, run.details, *map(dataclasses.asdict, (*run.findings, plan))]
    torch.save(stored, tmp_path / "notes.pt")
    assert torch.load(tmp_path / "notes.pt", weights_only=True)[:2] == ["scan", "unsafe"]


def test_pyarrow_alone_reads_the_file(run, tmp_path):
    run.save(tmp_path / "r.numstab")
    table = pa.ipc.open_stream(tmp_path / "r.numstab").read_all()
    assert table.schema.metadata[b"numstab.version"] == b"2"
    assert table["name"].to_pylist() == run.table["name"].tolist()


def test_a_cut_off_file_loses_only_its_last_batch_and_keeps_its_verdict(run, tmp_path, monkeypatch):
    monkeypatch.setattr(container, "_BATCH_ROWS", 2)
    run.save(path := tmp_path / "r.numstab")
    path.write_bytes(path.read_bytes()[:-40])
    loaded = ns.load(path)
    assert (len(loaded.table), loaded.verdict) == (4, "unsafe")
    assert "lacks 2 rows" in loaded.evidence


def test_files_that_cannot_be_opened_say_why(run, tmp_path, monkeypatch):
    (tmp_path / "text.numstab").write_text("hello")
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 99)
        run.save(tmp_path / "future.numstab")
    run.save(tmp_path / "stub.numstab")
    (tmp_path / "stub.numstab").write_bytes((tmp_path / "stub.numstab").read_bytes()[:3000])
    for name, cause in {"text": "is not a", "future": "Upgrade", "gone": "cannot be read", "stub": "cut off"}.items():
        with pytest.raises(ns.NumstabError, match=cause):
            ns.load(tmp_path / f"{name}.numstab")


def test_saving_replaces_results_but_never_a_checkpoint(run, tmp_path):
    (tmp_path / "model.pt").write_bytes(b"weights")
    with pytest.raises(ns.NumstabError, match="left alone"):
        run.save(tmp_path / "model.pt")
    for _ in range(2):
        run.save(tmp_path / "r.numstab")
    assert {path.name: path.read_bytes()[:4] for path in tmp_path.iterdir()} == {
        "model.pt": b"weig",
        "r.numstab": b"\xff" * 4,
    }


def test_json_is_strict_and_keeps_tiny_numbers(run):
    tensors = {t["name"]: t for t in json.loads(to_json(run), parse_constant=pytest.fail)["tensors"]}
    assert tensors["=cmd|' /C calc'!A0"]["max"] == float(np.float32(1e-12))
    assert tensors["norm.weight"]["mean"] == "NaN"
    assert tensors["fc.weight"]["shape"] == [1, 2]
    assert tensors["fc.weight"]["formats"]["fp16"]["max_abs_error"] == 70000 - 65504


def test_csv_keeps_formulas_as_text_and_numbers_as_numbers(run):
    rows = list(csv.DictReader(io.StringIO(to_csv(run.table))))
    assert rows[0]["name"] == rows[0]["module"] == "'=cmd|' /C calc'!A0"
    assert float(rows[0]["min"]) == -float(np.float32(1e-12))
    assert {row["mean"] for row in rows if row["name"] == "norm.weight"} == {"NaN"}


@pytest.mark.parametrize("name", ["x\r=2+2", "x\n=2+2", "\r=2+2", "\t=2+2", " =2+2"])
def test_no_name_starts_a_formula_in_a_cell_of_its_own(name):
    text = to_csv(ns.scan({name: np.ones(2)}, ["fp16"]).table)
    _, row = csv.reader(io.StringIO(text, newline=""))
    assert not any(cell.lstrip().startswith("=") for cell in row)


def test_memory_is_totalled_for_each_format(run):
    fp16 = format_summaries(run)[0]
    assert (fp16.bytes_before, fp16.bytes_after, fp16.unsafe, fp16.risky) == (8 + 8 + 24, 14, 3, 0)
    assert headline(run) == "The weights are unsafe in fp16 and bf16."


def test_loss_statistics_are_those_of_numpy_and_a_nan_is_never_dropped(run):
    table = pd.DataFrame({"op_type": list("aabb"), "bits_lost": [1, 4, 2, 9.0], "excess_bits": [0, 2, 0, 0.0]})
    statistics = loss_statistics(table, "op_type", run.thresholds)
    assert statistics.to_numpy().tolist()[:2] == [
        ["all", 4, 4, 9, 1, pytest.approx(np.std([1, 4, 2, 9])), 1, 0.25],
        ["a", 2, 2.5, 4, 1, 1.5, 1, 0.5],
    ]
    assert np.isnan(loss_statistics(run.table, "role", run.thresholds)["max"][0])
    assert worst_rows(run.table, MEASURES["sqnr_db"])["name"].iloc[0] == "norm.weight"
