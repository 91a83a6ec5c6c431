"""An output that cannot be scored says why, in its own words."""

import math

import pytest
import torch

import numstab_core as ns
from numstab_core.results.showing.kinds import output_text
from tests.analyses.trace.test_failures import normal
from tests.models.failures import Chain

X = normal(1400) / 20
SCORE_FILTER = Chain(score=torch.sigmoid, keep=lambda scores: scores[scores > 0.5])


def test_a_filter_that_lets_other_rows_through_is_not_said_to_give_nan():
    kept, expected = SCORE_FILTER(X.bfloat16()), SCORE_FILTER(X)
    assert kept.isfinite().all()
    assert len(kept) < len(expected)
    run = ns.trace(SCORE_FILTER, X, "bf16")
    assert (run.verdict, run.details["output"]["status"], run.findings[0].module) == ("unsafe", "other_shape", "score")
    assert f"shape: it is [{len(kept)}], where the reference's is [{len(expected)}]." in run.findings[0].message


@pytest.mark.parametrize(
    ("stages", "format", "status", "summary", "words"),
    [
        ({"log": lambda x: (x.square() * 1e-7).log()}, "fp16", "not_finite", "no finite output", "NaN or infinite"),
        ({"keep": lambda x: x[x + 1 > 1]}, "bf16", "other_shape", "another shape", "change the output's shape"),
        ({"keep": lambda x: x[(x + 1 > 1) & (x < 1e-3)]}, "bf16", "other_shape", "another shape", "it is empty"),
        (
            {"keep": lambda x: x.masked_fill(x + 1 < 1, -math.inf)},
            "bf16",
            "other_mask",
            "different logits masked",
            "are masked",
        ),
        ({"mask": lambda x: x.masked_fill(x < 0, -1e9)}, "fp16", "raised", "raises", "raises RuntimeError"),
        ({"root": torch.sqrt}, "fp16", "reference_not_finite", "even at full precision", "at full precision either"),
    ],
)
def test_each_status_has_its_own_words_which_survive_saving(stages, format, status, summary, words, tmp_path):
    ns.trace(Chain(**stages), X, format).save(tmp_path / "run.numstab")
    run = ns.load(tmp_path / "run.numstab")
    assert (run.verdict, run.details["output"]["status"]) == ("unsafe", status)
    assert summary in output_text(run)
    assert words in run.findings[0].message
    assert ("NaN" in run.findings[0].message) == (status == "not_finite")


def test_a_plan_gives_the_status_too(tmp_path):
    ns.plan(SCORE_FILTER, X, "bf16").save(tmp_path / "plan.json")
    plain = next(
        fix for fix in ns.Plan.load(tmp_path / "plan.json").fixes if (fix.kind, fix.format) == ("cast", "bf16")
    )
    assert (plain.met, str(plain.searched)) == (False, "an output of another shape")
