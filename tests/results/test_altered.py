"""Whatever is done to a file that numstab saved, it gives the same figures, or says that it is damaged."""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import numstab_core as ns
from numstab_core.backends.torch.workload import Batch
from numstab_core.models.inputs.saved_step import read_step, save_step
from numstab_core.results.showing.export import to_csv, to_json
from numstab_core.results.showing.kinds import headline
from numstab_core.service.requests import OpenRequest, SourceSpec
from numstab_core.service.serving.store import Store
from tests.analyses.onnx import building
from tests.runs import KINDS
from tests.service.asking import answer_to

FORMAT_1 = Path(__file__).parents[1] / "released/format1"


def altered(data, whole):
    content = bytearray(whole)
    words = [found.start() for found in re.finditer(rb"[a-z\"]", content)]  # most other bytes are padding
    places = st.integers(0, len(content) - 1) | st.sampled_from(words)
    pieces = st.binary(min_size=1, max_size=1) | st.just(b"x") | st.binary(max_size=9)
    for place, piece in data.draw(st.lists(st.tuples(places, pieces), max_size=3)):
        content[place : place + 1] = piece
    return content[: data.draw(st.none() | places)]


def everything(path):
    try:
        run = ns.load(path)
    except ns.NumstabError as error:
        return str(error)
    return headline(run) + to_json(run) + to_csv(run.table)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=150)
@given(data=st.data())
def test_cut_or_altered_results(kind, saved_runs, tmp_path, data):
    whole = saved_runs[kind].read_bytes()
    (path := tmp_path / "r.numstab").write_bytes(content := altered(data, whole))
    is_earlier_state = kind == "training" and whole.startswith(content) and whole[len(content) :][:4] == b"\xff" * 4
    found = everything(path)
    assert re.search("damaged|cut off", found) or is_earlier_state or found == everything(saved_runs[kind])


@pytest.mark.parametrize("kind", ["scan", "training"])
@settings(max_examples=100)
@given(data=st.data())
def test_format_1_has_no_checksums_but_is_refused_or_usable(kind, tmp_path, data):
    (path := tmp_path / "r.numstab").write_bytes(altered(data, (FORMAT_1 / f"{kind}.numstab").read_bytes()))
    assert everything(path)


@pytest.mark.parametrize(("old", "new"), [(b'"risky"', b'"safe" '), (b'"recipe"', b'"recipx"')])
def test_an_altered_summary_is_never_believed(old, new, saved_runs, tmp_path):
    (tmp_path / "r.numstab").write_bytes(saved_runs["trace"].read_bytes().replace(old, new))
    with pytest.raises(ns.NumstabError, match="does not match its checksum"):
        ns.load(tmp_path / "r.numstab")


def flipped(content, count=300):
    """Copies with one bit flipped in each. Half of the places are in the first 2 kB, where headers are."""
    random = np.random.default_rng(0)
    for number in range(count):
        copy = bytearray(content)
        copy[random.integers(len(copy) if number % 2 else min(len(copy), 2000))] ^= 1 << random.integers(8)
        yield bytes(copy)


def test_a_saved_step_with_a_flipped_bit_is_refused(tmp_path):
    path, model = tmp_path / "step.safetensors", torch.nn.Linear(8, 64).bfloat16()
    save_step(
        path,
        "",
        model,
        Batch((torch.ones(2, 8), 1.5), {"flag": torch.tensor(True)}),
        torch.Generator().get_state(),
        "forward",
    )
    assert torch.equal(read_step(path).weights["weight"], model.weight)
    for content in flipped(path.read_bytes()):
        path.write_bytes(content)
        with pytest.raises(ns.NumstabError):
            read_step(path)


def test_a_plan_with_a_flipped_bit_is_refused_and_one_that_is_laid_out_anew_is_not(tmp_path):
    path, plan = tmp_path / "plan.json", ns.Plan.load(FORMAT_1.parent / "release2/onnx_plan.json")
    plan.save(path)
    whole = path.read_bytes()
    path.write_text(json.dumps(json.loads(whole), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert ns.Plan.load(path).to_json() == plan.to_json()
    for content in (*flipped(whole), whole.replace(b'"checksum"', b'"checksun"')):
        path.write_bytes(content)
        with suppress(ns.NumstabError):
            assert ns.Plan.load(path).to_json() == plan.to_json()  # as where 1e-5 has become 1E-5


def test_an_edited_plan_is_not_applied(tmp_path):
    graph, inputs = building.attention(tmp_path / "attention.onnx")
    values = json.loads(ns.Plan.load(FORMAT_1.parent / "release2/onnx_plan.json").to_json())
    values["fixes"][0]["precision"]["graph"]["wide_nodes"] = ["another"]
    (tmp_path / "plan.json").write_text(json.dumps(values))
    with pytest.raises(ns.NumstabError, match="was changed or damaged after numstab verified it"):
        ns.convert(graph, tmp_path / "fixed.onnx", plan=tmp_path / "plan.json", inputs=inputs)


def test_a_kept_result_with_a_flipped_bit_is_absent(tmp_path):
    Store(tmp_path).put(answer := answer_to(OpenRequest(SourceSpec("example:history"))))
    for path in (tmp_path / answer.token).iterdir():
        whole = path.read_bytes()
        for content in flipped(whole, 100):
            path.write_bytes(content)
            assert Store(tmp_path).get(answer.token) is None
        path.write_bytes(whole)
    assert Store(tmp_path).get(answer.token).request == answer.request
