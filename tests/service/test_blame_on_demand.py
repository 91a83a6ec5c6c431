"""Recipes and the usual schemes get their verdicts at once, and their ops are traced only when they are shown."""

import pytest

from numstab_core.base.progress import silent
from numstab_core.engine.quantising.schemes import USUAL_SCHEMES
from numstab_core.results.details import TraceDetails
from numstab_core.results.showing.recommendation import recommend
from numstab_core.service import requests, viewing
from numstab_core.service.working import handlers
from tests.gguf_files import tiny_models
from tests.models import tiny
from tests.service.asking import ACCESS


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_models.tiny(folder, "llama")
    request = requests.TraceRequest(requests.SourceSpec(str(folder)), requests.InputSpec(" ".join(tiny.words(12))))
    answer = handlers.answer(request, ACCESS, silent)
    return handlers.follow_up(answer, viewing.missing_schemes(answer), ACCESS, silent)


@pytest.mark.parametrize("scheme", USUAL_SCHEMES)
def test_blame_adds_the_layers_and_changes_neither_the_verdict_nor_the_figures(judged, scheme):
    before = viewing.view_of(judged, scheme)
    after = viewing.view_of(handlers.follow_up(judged, viewing.missing_blame(before), ACCESS, silent), scheme)
    assert (before.run.table.empty, after.run.table["share"].sum()) == (True, pytest.approx(1))
    assert before.run.verdicts == after.run.verdicts
    assert TraceDetails.of(before.run).output.kl == pytest.approx(TraceDetails.of(after.run).output.kl, rel=1e-3)
    assert viewing.missing_blame(after) is None


def test_a_scheme_that_is_not_safe_says_why_before_it_is_traced(judged):
    rows = viewing.rows_of(viewing.view_of(judged, "W4A16"))
    assert any(row.is_in_trouble for row in rows)
    assert all(row.reason for row in rows if row.is_in_trouble)
    narrow = [row for row in rows if row.bits < 16]
    cause = recommend(narrow, judged.runs["W4A16"]).cause
    assert any(row.name in cause for row in narrow if row.is_in_trouble)


def test_no_chart_offers_a_scheme_that_has_no_ops(judged):
    assert viewing.runs_by_format(viewing.view_of(judged, "cast fp16")).keys() == {"fp16", "bf16"}


def test_a_sound_recipe_is_traced_in_both_formats_once_it_is_shown(tmp_path):
    tiny_models.tiny(tmp_path, "llama")
    request = requests.TraceRequest(requests.SourceSpec(str(tmp_path)))
    before = handlers.answer(request, ACCESS, silent)
    waiting = {name for name, run in before.runs.items() if viewing.awaits_blame(run)}
    assert waiting == {"autocast fp16", "autocast bf16", "load fp16", "load bf16"}

    after = handlers.follow_up(before, viewing.missing_blame(viewing.view_of(before, "load fp16")), ACCESS, silent)
    assert {name for name, run in after.runs.items() if run.table.empty} == {"autocast fp16", "autocast bf16"}
    for name, run in before.runs.items():
        assert run.verdicts == after.runs[name].verdicts
        assert TraceDetails.of(run).output == TraceDetails.of(after.runs[name]).output
