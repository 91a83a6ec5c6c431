"""Each broken link of a training run is named, and healthy runs raise no alarm."""

import pytest

from tests.audit.training import FAULTS, HABITS, audited_training, training_case_of

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
CASES = [training_case_of(seed) for seed in range(3 * len(FAULTS))]


def results_of(cases, folders):
    return {case: audited_training(case, folders.mktemp("case")) for case in cases}


def test_the_seeds_cover_every_habit():
    assert {case.habit for case in CASES} == set(HABITS)


def test_each_broken_link_fails_its_check(tmp_path_factory):
    results = results_of(CASES, tmp_path_factory)
    assert {case: result.words for case, result in results.items() if not result.names_the_link} == {}
    assert not any(result.is_cleared for result in results.values())
    assert sum(result.is_ruined for result in results.values()) > len(results) / 2, "the faults must be real"


def test_no_healthy_twin_raises_an_alarm(tmp_path_factory):
    results = results_of([case.twin for case in CASES], tmp_path_factory)
    assert {case: result.words for case, result in results.items() if not result.is_cleared} == {}
