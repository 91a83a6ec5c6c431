"""The audit's seeded cases: no model that plain torch shows ruined is cleared, and few healthy twins raise an alarm."""

import pytest

from tests.audit.asking import audited
from tests.audit.cases import BODIES, COMMANDS, FAULTS, OUTPUTS, PLACES, WAYS_IN, case_of
from tests.audit.rates import MOST_FALSE_ALARMS

CASES = [case_of(seed) for seed in range(150)]


def results_of(cases, folders):
    return {case: audited(case, folders.mktemp("case")) for case in cases}


def test_the_seeds_cover_every_choice():
    choices = {"body": BODIES, "output": OUTPUTS, "fault": FAULTS, "place": PLACES, "way_in": WAYS_IN}
    for field, options in (choices | {"command": COMMANDS}).items():
        assert {getattr(case, field) for case in CASES} == set(options)


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_no_ruined_model_is_cleared(way_in, tmp_path_factory):
    results = results_of([case for case in CASES if case.way_in == way_in], tmp_path_factory)
    assert [case for case, result in results.items() if result.is_false_safe] == []
    judged = [result for case, result in results.items() if case.command != "plan"]
    assert sum(result.is_ruined for result in judged) > 0.8 * len(judged), "the faults must be real"
    plans = [result for case, result in results.items() if case.command == "plan" and not case.withholds_an_input]
    if way_in != "exported":  # which is one flat graph, with no module to keep in fp32
        assert all(result.is_cleared for result in plans), "a plan must mend them"


def test_few_healthy_twins_raise_an_alarm(tmp_path_factory):
    results = results_of([case.twin for case in CASES], tmp_path_factory)
    assert [case for case, result in results.items() if result.is_ruined] == []
    alarms = {case: result.words for case, result in results.items() if not result.is_cleared}
    assert len(alarms) <= MOST_FALSE_ALARMS * len(results), alarms
