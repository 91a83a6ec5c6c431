import json
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import numstab_core as ns
from tests.cli.driving import numstab

MODEL = """
import torch

def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    model[0].weight.data *= 3e4
    return model, list(10 * torch.randn(4, 16, 8))
"""


def test_plan_writes_code_that_repairs_the_model(tmp_path):
    (script := tmp_path / "model.py").write_text(MODEL)
    result = numstab("plan", f"{script}:build", "--code", tmp_path / "fix.py", "-o", tmp_path / "plan.json", "--json")
    printed = json.loads(result.stdout)
    assert (result.exit_code, printed["met"], ns.Plan.load(tmp_path / "plan.json").bytes) == (0, True, printed["bytes"])
    model, x = runpy.run_path(script)["build"]()[0], 10 * torch.randn(5, 8)
    expected = model(x)
    torch.testing.assert_close(
        runpy.run_path(tmp_path / "fix.py")["apply"](model)(x).float(), expected, atol=0.01, rtol=0
    )

    result = numstab("plan", f"{script}:build", "--min-sqnr-db", 200)
    assert result.exit_code == 1
    assert "No fix meets the budget" in result.stdout
    assert numstab("plan", f"{script}:build", "--code", script).exit_code == 2
    assert script.read_text() == MODEL


def test_convert_refuses_an_overflow_and_follows_a_mix(tmp_path):
    np.savez(source := tmp_path / "x.npz", a=np.float32([7e4]), b=np.float32([1]), c=np.float32([2]))
    (tmp_path / "mix.json").write_text('{"b": "bf16"}')
    arguments = "convert", source, tmp_path / "y.safetensors", "--format", "fp16"
    refused = numstab(*arguments)
    assert refused.exit_code == 2
    assert "1 tensor would overflow: a." in refused.stderr
    result = numstab(*arguments, "--set", "a=keep", "--mix", tmp_path / "mix.json", "--json")
    assert json.loads(result.stdout)["bytes_after"] == 8
    written = {name: (values.dtype, values.item()) for name, values in load_file(arguments[2]).items()}
    assert written == {"a": (torch.float32, 7e4), "b": (torch.bfloat16, 1), "c": (torch.float16, 2)}
    assert "never writes over" in numstab(*arguments).stderr


def test_a_fix_or_a_plan_is_replaced_only_if_nobody_has_edited_it(tmp_path):
    (script := tmp_path / "model.py").write_text(MODEL)
    code, plan = tmp_path / "fix.py", tmp_path / "plan.json"
    arguments = "plan", f"{script}:build", "--code", code, "-o", plan
    assert [numstab(*arguments).exit_code for _ in range(2)] == [0, 0]
    checksum = json.loads(plan.read_text())["checksum"]
    for path, old, new in (
        (code, "import torch\n", "import torch  # mine\n"),
        (plan, '"fp16"', '"bf16"'),
        (plan, f',\n "checksum": "{checksum}"', ""),
    ):
        original = path.read_text()
        path.write_text(edited := original.replace(old, new, 1))
        result = numstab(*arguments)
        assert (result.exit_code, result.stdout, path.read_text()) == (2, "", edited)
        assert f"{path.name} has been edited" in result.stderr
        path.write_text(original)


@pytest.mark.parametrize("command", ["scan", "compare", "trace", "diff", "plan"])
@pytest.mark.parametrize("output", ["no/folder/out", "weights.bin", "."])
def test_a_bad_output_is_noticed_before_the_source_is_even_opened(command, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_text("precious")
    result = numstab(command, *["./missing"] * (2 if command == "compare" else 1), "-o", output)
    assert (result.exit_code, result.stderr.split()[1]) == (2, output)
