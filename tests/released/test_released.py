"""The two promises: programs keep working, and what was stored opens whole."""

import json
from pathlib import Path

import pytest

import numstab_core as ns
from numstab_core.charts.report import report_html
from numstab_core.gradients import settings
from numstab_core.questions import wording
from numstab_core.questions.serving.store import Store
from numstab_core.results.container import VERSION
from numstab_core.results.showing.export import to_json
from tests.released.surface import surface
from tests.runs import KINDS

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format1"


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


def test_the_public_surface_is_the_one_listed():
    listed, found = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert listed - found == set(), "this breaks programs that were written against a release"
    assert found - listed == set(), "if these deserve to stay for ever, add them to surface.txt"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_format_opens_whole(version, kind):
    path = HERE / f"format{version}" / f"{kind}.numstab"
    run, expected = ns.load(path), json.loads(path.with_suffix(".json").read_text())
    if kind == "training":  # it is judged as it is opened, so the words may improve
        expected["findings"], expected["evidence"] = (
            [{"kind": found["kind"]} for found in expected["findings"]],
            run.evidence,
        )
    assert_has_all_of(json.loads(to_json(run)), expected)
    assert "Plotly.newPlot" in report_html(run)


def test_the_dashboard_s_kept_results_of_version_1_open_whole():
    store = Store(HERE / "recent1")
    assert len(store.cards()) == 5
    for card in store.cards():
        answer = store.get(card.token)
        assert (answer.request, wording.sentence(answer)) == (card.request, card.sentence)


def test_a_plan_and_settings_of_format_1_open_whole():
    plan, chosen = FORMAT_1 / "plan.json", FORMAT_1 / "gradcheck.json"
    assert_has_all_of(json.loads(ns.Plan.load(plan).to_json()), json.loads(plan.read_text()))
    again = settings.to_json(settings.from_json(chosen.read_bytes(), chosen.name))
    assert_has_all_of(json.loads(again), json.loads(chosen.read_text()))
