"""The audit's modules as .pt2 files: none that is ruined is cleared, and each gets the verdict of the module itself."""

import copy
import runpy

import pytest

import numstab_core as ns
from tests.audit import modules, oracle
from tests.audit.cases import BODIES, FAULTS, OUTPUTS, PLACES, case_of
from tests.models.sources.exported.exporting import exported

CASES = [case_of(seed) for seed in (16, 21, 32, 33, 39, 81, 84, 88)]


def saved(case, folder):
    model, batches = modules.model_of(case), modules.batches_of(case)
    return model, batches, exported(model, folder, batches[0])


def test_the_seeds_cover_every_choice():
    for field, options in {"body": BODIES, "output": OUTPUTS, "fault": FAULTS, "place": PLACES}.items():
        assert {getattr(case, field) for case in CASES} == set(options)


@pytest.mark.parametrize("case", [*CASES, *(case.twin for case in CASES[::2])], ids=lambda case: str(case.seed))
def test_a_file_gets_the_verdict_of_its_module(case, tmp_path):
    model, batches, file = saved(case, tmp_path)
    is_ruined = oracle.is_ruined(
        oracle.outputs_of(model, batches), oracle.outputs_in(case.format, model, batches), by_softmax=False
    )
    ask = ns.diff if case.command == "diff" else ns.trace
    of_file, of_module = (ask(subject, inputs=batches, format=case.format) for subject in (file, model))
    assert not (is_ruined and of_file.verdict == "safe")
    assert of_file.verdict == of_module.verdict


@pytest.mark.parametrize("case", CASES[::3], ids=lambda case: str(case.seed))
def test_a_plan_for_the_file_mends_the_module(case, tmp_path):
    model, batches, file = saved(case, tmp_path)
    plan = ns.plan(file, batches, case.format)
    (tmp_path / "fix.py").write_text(plan.code)
    mended = runpy.run_path(str(tmp_path / "fix.py"))["apply"](copy.deepcopy(model))
    assert plan.met
    assert not oracle.is_ruined(oracle.outputs_of(model, batches), oracle.outputs_of(mended, batches), by_softmax=False)
