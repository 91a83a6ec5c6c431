import json

import numpy as np
import pytest

from tests.cli.driving import numstab
from tests.models import failures


def test_an_expression_with_typed_and_random_inputs_passes():
    result = numstab("gradcheck", "logsumexp(x @ w, -1)", "--input", "x=[[1,2],[3,4]]", "--input", "w=normal(2,3)")
    assert (result.exit_code, "w [2, 3]: pass. 6 elements checked" in result.stdout) == (0, True)


def test_a_dump_is_checked_under_saved_settings(tmp_path):
    np.save(tmp_path / "grad.npy", [2.0, 4.02])
    (tmp_path / "s.json").write_text('{"rtol": 0.1}')
    command = (
        "gradcheck",
        "x**2",
        "--input",
        "x=1,2",
        "--gradient",
        f"x={tmp_path}/grad.npy",
        "--settings",
        tmp_path / "s.json",
    )
    assert numstab(*command).exit_code == 0
    result = numstab(*command, "--rtol", "1e-3", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["inputs"]["x"]["failures"] == [
        {"index": [1], "analytical": 4.02, "numerical": pytest.approx(4)}
    ]


def test_a_model_and_the_line_for_failing():
    assert numstab("gradcheck", f"{failures.__file__}:backward_ignores_upstream").exit_code == 1
    tiny = "gradcheck", "1e-9 * x", "--input", "x=1"
    assert [numstab(*tiny, *option).exit_code for option in ([], ["--fail-on", "inconclusive"])] == [0, 1]


def test_a_mistake_is_pointed_at():
    result = numstab("gradcheck", "x + sine(x)", "--input", "x=1")
    assert (result.exit_code, result.stderr.splitlines()[1:]) == (2, ["  x + sine(x)", "      ^^^^"])


def test_check_gives_six_tests_and_an_exit_status():
    healthy = numstab(
        "check", f"{failures.__file__}:rmsnorm_square_overflow", "--mode", "quick", "--max-gradient-norm", 1e9
    )
    assert (healthy.exit_code, "The model passes" in healthy.stdout) == (0, True)
    result = numstab("check", f"{failures.__file__}:where_unused_branch", "--json")
    report = json.loads(result.stdout, parse_constant=pytest.fail)
    assert (result.exit_code, report["passed"], report["tests"]["gradients"]["passed"], len(report["tests"])) == (
        1,
        False,
        False,
        6,
    )
