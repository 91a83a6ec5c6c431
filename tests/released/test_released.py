"""The two promises: programs keep working, and what was stored opens whole."""

import json
import re
from pathlib import Path

import pytest

import numstab_core as ns
from numstab_core.analyses.gradcheck import gradient_settings
from numstab_core.charts.report import report_html
from numstab_core.results.showing.export import to_json
from numstab_core.results.storage.container import VERSION
from numstab_core.service import answer_sentences
from numstab_core.service.serving.store import Store
from tests.analyses.onnx import building
from tests.released import stored_models
from tests.released.surface import surface
from tests.runs import KINDS

HERE = Path(__file__).parent
FORMAT_1, RELEASE_2, RELEASE_3 = HERE / "format1", HERE / "release2", HERE / "release3"


def assert_has_all_of(found, expected):
    """Keys may have been added."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_has_all_of(found[key], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_has_all_of(*pair)
    else:
        assert found == expected


def figures_in(sentence):
    """Its numbers and its verdicts. The words around them may change."""
    return re.findall(r"\d[\d,.]*\d|\d|\b(?:unsafe|risky|safe)\b", sentence)


def test_the_public_surface_is_the_one_listed():
    listed, found = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert listed - found == set(), "this breaks programs that were written against a release"
    assert found - listed == set(), "if these deserve to stay for ever, add them to surface.txt"


RUNS = [HERE / f"format{version}" / f"{kind}.numstab" for version in range(1, VERSION + 1) for kind in KINDS]
RUNS += [
    RELEASE_2 / f"{name}.numstab" for name in ("quantised_trace", "onnx_trace", "diff", "dump_compare", "two_runs")
]
RUNS += sorted(RELEASE_3.glob("*.numstab"))


@pytest.mark.parametrize("path", RUNS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_file_of_each_format_and_kind_opens_whole(path):
    run, expected = ns.load(path), json.loads(path.with_suffix(".json").read_text())
    if run.kind == "training":  # it is judged as it is opened, so the words may improve
        expected["findings"], expected["evidence"] = (
            [{"kind": found["kind"]} for found in expected["findings"]],
            run.evidence,
        )
    assert_has_all_of(json.loads(to_json(run)), expected)
    assert "Plotly.newPlot" in report_html(run)


@pytest.mark.parametrize(
    ("folder", "count"), [(HERE / "recent1", 5), (RELEASE_2 / "recent", 3), (RELEASE_3 / "recent", 2)]
)
def test_the_dashboard_s_kept_results_open_whole(folder, count):
    store = Store(folder)
    assert len(store.cards()) == count
    for card in store.cards():
        answer = store.get(card.token)
        assert answer.request == card.request
        now, then = (sentence.split(";") for sentence in (answer_sentences.sentence(answer), card.sentence))
        assert sorted(map(figures_in, now)) == sorted(map(figures_in, then))


def test_a_plan_and_settings_of_format_1_open_whole():
    plan, chosen = FORMAT_1 / "plan.json", FORMAT_1 / "gradcheck.json"
    assert_has_all_of(json.loads(ns.Plan.load(plan).to_json()), json.loads(plan.read_text()))
    again = gradient_settings.to_json(gradient_settings.from_json(chosen.read_bytes(), chosen.name))
    assert_has_all_of(json.loads(again), json.loads(chosen.read_text()))


def test_a_kept_quantisation_and_a_kept_onnx_file_keep_their_figures():
    fixed, quantised = (Store(RELEASE_2 / "recent").get(f"{number:024x}") for number in (1, 2))
    assert fixed.written_fix.verdict == "safe"
    assert quantised.layer_scores
    assert quantised.quantised_models[0].result.met
    assert set(quantised.quantised_models[0].result.formats.values()) == {"int4:group32", "int8:channel"}


def test_the_earlier_run_of_a_recording_and_its_saved_step_still_show_their_fault():
    earlier = ns.load(RELEASE_2 / "two_runs.numstab", run=1).findings[0]
    again = ns.trace(stored_models.model(0.0), data=RELEASE_2 / "step.safetensors", format="bf16").findings[0]
    assert (earlier.kind, earlier.step, earlier.op) == ("non_finite", 2, "exp")
    assert (again.kind, again.module, again.op) == ("overflow", "1", "exp")


def test_a_saved_step_of_version_2_still_shows_its_fault():
    again = ns.trace(stored_models.model(0.0), data=HERE / "steps2/step.safetensors", format="bf16").findings[0]
    assert (again.kind, again.module, again.op) == ("overflow", "1", "exp")


def test_the_plans_of_release_2_open_whole_and_still_fix_their_models(tmp_path):
    for path in (RELEASE_2 / "onnx_plan.json", RELEASE_2 / "torch_plan.json"):
        assert_has_all_of(json.loads(ns.Plan.load(path).to_json()), json.loads(path.read_text()))
    graph, inputs = building.attention(tmp_path / "attention.onnx")
    ns.convert(graph, tmp_path / "fixed.onnx", plan=RELEASE_2 / "onnx_plan.json", inputs=inputs)
    expected, found = (building.evaluated(path, inputs[0]) for path in (graph, tmp_path / "fixed.onnx"))
    assert building.sqnr(expected, found) > 40


def test_a_vae_s_plan_of_release_3_opens_whole():
    path = RELEASE_3 / "vae_plan.json"
    assert_has_all_of(json.loads(ns.Plan.load(path).to_json()), json.loads(path.read_text()))
