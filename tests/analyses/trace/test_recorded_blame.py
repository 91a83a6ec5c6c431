"""The failure suite keeps its findings and shares. The other tests say that a cause is right; this one, that it stays.

After a change that is meant to move them, run this file as a module to record them again, and read the diff.
"""

import json
from itertools import product
from pathlib import Path

import pytest

import numstab_core as ns
from tests.models import failures

RECORD = Path(__file__).with_name("recorded_blame.json")
CASES = [name for name, case in vars(failures).items() if callable(case) and str(case.__doc__).startswith("Format")]
RUNS = list(map(" ".join, product(CASES, ("fp16", "bf16"), ("cast", "autocast"))))


def blame_of(title):
    case, format, recipe = title.split()
    build = getattr(failures, case)
    run = ns.trace(*build(), format, recipe, backward="Pass: backward" in build.__doc__)
    shares = run.table.groupby(["module", "op"], sort=False)["share"].sum()
    return {
        "verdict": run.verdict,
        "findings": [f"{found.severity} {found.kind} at {found.module}.{found.op}" for found in run.findings],
        "shares": {".".join(site): round(share, 3) for site, share in shares.items() if share > 0},
    }


@pytest.mark.parametrize("title", RUNS)
def test_findings_and_shares_are_as_recorded(title):
    found, recorded = blame_of(title), json.loads(RECORD.read_text())[title]
    assert found == recorded | {"shares": pytest.approx(recorded["shares"], abs=0.01)}


if __name__ == "__main__":
    lines = (f" {json.dumps(title)}: {json.dumps(blame_of(title))}" for title in RUNS)
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
