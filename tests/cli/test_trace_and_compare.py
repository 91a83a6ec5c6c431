import json

import numpy as np
import pytest

import numstab_core as ns
from tests.cli.driving import numstab
from tests.models import failures


def test_trace_prints_the_blame_and_saves_it(tmp_path):
    result = numstab("trace", f"{failures.__file__}:rope_positions", "--format", "bf16", "-o", tmp_path / "t.numstab")
    assert result.exit_code == 1
    assert "The model is unsafe in bf16 under cast." in result.stdout
    assert "Cause: to in angles (failures.py:" in result.stdout
    assert ns.load(tmp_path / "t.numstab").findings[0].module == "angles"


def test_a_models_own_prints_do_not_spoil_the_json(tmp_path):
    (tmp_path / "parts.py").write_text("import torch\nlayer = torch.nn.Tanh()")
    (tmp_path / "mine.py").write_text(
        "import parts, torch\ndef build():\n print('hi')\n return parts.layer, torch.rand(9)"
    )
    result = numstab("trace", f"{tmp_path}/mine.py:build", "--backward", "--json")
    report = json.loads(result.stdout, parse_constant=ValueError)
    assert (result.exit_code, report["verdict"], report["output"]["kl"]) == (0, "safe", None)
    assert [(op["op"], op["role"], op["share"]) for op in report["ops"]][:2] == [
        ("tanh", "activation", 1),
        ("tanh", "gradient", 0),
    ]


def test_compare_names_the_first_divergence(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones(3), y=np.ones(3), z=np.ones(1))
    np.savez(tmp_path / "b.npz", x=np.ones(3), y=-np.ones(3))
    report = json.loads(numstab("compare", tmp_path / "a.npz", tmp_path / "b.npz", "--json").stdout)
    assert (report["first_divergence"], report["unmatched"][0]["name"]) == ("y", "z")
    assert [t["cosine"] for t in report["tensors"]] == pytest.approx([1, -1])
    result = numstab("compare", tmp_path / "a.npz", tmp_path / "b.npz")
    assert (result.exit_code, "They first diverge at y." in result.stdout) == (1, True)
