"""On the failure suite, `plan` and `diff` keep their results. test_recorded_blame.py does that for `trace`.

After a change that is meant to move them, run this file as a module to record them again, and read the diff.
"""

import json
from itertools import product
from pathlib import Path

import pytest

import numstab_core as ns
from tests.models import failures

RECORD = Path(__file__).with_name("recorded_verdicts.json")
CASES = [name for name, case in vars(failures).items() if callable(case) and str(case.__doc__).startswith("Format")]
RUNS = list(map(" ".join, product(CASES, ("fp16", "bf16"))))


def results_of(title):
    case, format = title.split()
    model, inputs = getattr(failures, case)()
    difference = ns.diff(model, model, inputs, format=format)
    try:
        plan = ns.plan(model, inputs, format)
    except ns.NumstabError:
        return {"diff": difference.verdict, "plan": "refused"}
    return {"diff": difference.verdict, "plan": f"{plan.fixes[0].kind} {plan.fixes[0].format}" if plan.met else "none"}


@pytest.mark.parametrize("title", RUNS)
def test_results_are_as_recorded(title):
    assert results_of(title) == json.loads(RECORD.read_text())[title]


if __name__ == "__main__":
    lines = (f" {json.dumps(title)}: {json.dumps(results_of(title))}" for title in RUNS)
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
