import json
import math

import numpy as np
import pytest

import numstab_core as ns
from tests.training.loops import kinds


@pytest.fixture
def opened(tmp_path):
    """A healthy, noisy run of 400 steps, with some values replaced."""

    def open_with(**changes):
        random = np.random.default_rng(0)
        curves = {
            "loss": 2 + 5 * np.exp(-np.arange(400) / 40) + random.normal(0, 0.1, 400),
            "grad_norm": random.lognormal(0, 0.4, 400),
        }
        for key, (steps, value) in changes.items():
            curves.setdefault(key, np.full(400, 65536.0))[steps] = value
        log = [{"step": step} | {key: values[step] for key, values in curves.items()} for step in range(400)]
        path = tmp_path / "trainer_state.json"
        path.write_text(json.dumps({"log_history": [*log, {"step": 399, "eval_loss": 9.0}]}))
        return ns.load(path)

    return open_with


def test_a_healthy_run_has_no_finding(opened):
    assert (opened().verdict, opened().findings) == ("safe", ())


@pytest.mark.parametrize(
    ("change", "kind", "step"),
    [
        ({"loss": (250, 6.0)}, "loss_spike", 250),
        ({"loss": (slice(1, 400), 9e6)}, "diverging_loss", 1),
        ({"loss": (slice(0, 400), 1 + np.arange(400) / 64)}, "diverging_loss", 150),  # past 3 * (1 + 7 / 64)
        ({"grad_norm": (120, 900.0)}, "exploding_gradient", 120),
        ({"grad_norm": (slice(300, None), 1e-9)}, "vanishing_gradient", 300),
        ({"grad_norm": (slice(310, None), math.nan)}, "non_finite", 310),  # behind a loss that still looks fine
        ({"loss_scale": (slice(200, None), 4.0)}, "loss_scale_collapse", 200),
    ],
)
def test_each_fault_is_found_at_its_step(opened, change, kind, step):
    assert [(finding.kind, finding.step) for finding in opened(**change).findings] == [(kind, step)]


def test_an_infinite_norm_that_recovers_was_a_skipped_step(opened):
    run = opened(grad_norm=(5, math.inf))
    assert (run.verdict, list(kinds(run))) == ("safe", ["skipped_steps"])


@pytest.mark.parametrize(
    "content", ["", "[]", '{"log_history": 3}', '{"log_history": []}', '{"log_history": [{"loss": 1}]}']
)
def test_another_file_of_that_name_gets_a_message(tmp_path, content):
    (tmp_path / "trainer_state.json").write_text(content)
    with pytest.raises(ns.NumstabError, match=r"trainer_state\.json"):
        ns.load(tmp_path / "trainer_state.json")
