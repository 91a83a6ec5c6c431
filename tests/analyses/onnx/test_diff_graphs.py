"""A graph against another, and against its torch model."""

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import numstab_core as ns
from tests.analyses.onnx.building import attention, exported, normal, rms_norm, sqnr

X = {"x": normal(8, 16)}


def test_an_overflow_in_a_converted_graph_is_found_at_its_node(tmp_path):
    for scale, verdict, first in ((1, "safe", None), (300, "unsafe", "square")):
        ns.convert(path := rms_norm(tmp_path / "model.onnx", scale), half := tmp_path / f"{scale}.onnx", "fp16")
        run = ns.diff(path, half, X)
        assert (run.verdicts, run.details["first_divergence"]) == ({"fp16": verdict}, first)


def test_a_milder_mask_is_no_fault(tmp_path):
    path, inputs = attention(tmp_path / "model.onnx")
    ns.convert(path, tmp_path / "half.onnx", plan=ns.plan(path, inputs), inputs=inputs)
    run = ns.diff(path, tmp_path / "half.onnx", inputs)
    assert (run.verdict, run.findings, run.table["sqnr_db"].min() > 60) == ("safe", (), True)


def test_another_constant_is_named_though_the_output_is_near(tmp_path):
    run = ns.diff(rms_norm(tmp_path / "a.onnx", 1), rms_norm(tmp_path / "b.onnx", 1, eps=1e-3), X)
    assert (run.verdict, [each.name for each in run.findings]) == ("risky", ["shifted"])
    assert "eps is 0.001, and the reference's is 1e-06" in run.findings[0].message


def test_an_int8_graph_gets_the_figure_that_onnxruntime_gives(tmp_path):
    quantize_dynamic(path := rms_norm(tmp_path / "model.onnx", 1), narrow := tmp_path / "int8.onnx")
    expected = sqnr(*(onnxruntime.InferenceSession(each).run(None, X)[0] for each in (path, narrow)))
    run = ns.diff(path, narrow, X, output_kind="values")
    assert (run.verdicts, run.details["first_divergence"]) == ({"int8": "safe" if expected > 25 else "risky"}, None)
    assert run.details["output"]["sqnr_db"] == pytest.approx(expected, abs=0.01)


def test_an_export_is_held_to_its_torch_model_from_either_side(tmp_path):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)), torch.randn(8, 16)
    path, inputs = exported(tmp_path / "model.onnx", model, (x,))
    assert [ns.diff(model, path, x).verdict, ns.diff(path, model, inputs).verdict] == ["safe", "safe"]
    model[1] = nn.GELU("tanh")
    expected = sqnr(model(x).detach().numpy(), onnxruntime.InferenceSession(path).run(None, inputs)[0])
    run = ns.diff(model, path, x)
    assert (run.verdict, run.details["output"]["sqnr_db"]) == ("risky", pytest.approx(expected, abs=0.1))
    assert "computes something else" in run.findings[0].message
    with pytest.raises(ns.NumstabError, match=r"takes input_0 \[8, 16\]"):
        ns.diff(model, path, torch.tensor(np.ones((3, 16), "f4")))


def test_an_overflow_in_one_row_of_thousands_is_not_safe(tmp_path):
    ns.convert(path := rms_norm(tmp_path / "model.onnx", 1), half := tmp_path / "half.onnx", "fp16")
    x = normal(8000, 16)
    x[7] *= 600
    run = ns.diff(path, half, {"x": x}, output_kind="values")
    assert run.details["output"]["sqnr_db"] > 30
    assert (run.verdict, run.details["first_divergence"]) == ("unsafe", "square")
    assert ns.trace(path, {"x": x}, output_kind="values").verdict == "unsafe"


class Pyramid(nn.Module):
    def __init__(self, wrap, first=1.0, levels=3):
        super().__init__()
        self.wrap, self.factors = wrap, (first, 2.0, 3.0)[:levels]

    def forward(self, x):
        return self.wrap([factor * x.tanh() for factor in self.factors])


@pytest.mark.parametrize("wrap", [list, lambda levels: {"levels": levels}])
@pytest.mark.parametrize(("change", "verdict"), [({}, "safe"), ({"first": -1.0}, "unsafe"), ({"levels": 2}, "risky")])
def test_every_tensor_in_a_list_of_outputs_is_held_to_the_graphs(tmp_path, wrap, change, verdict):
    x = torch.from_numpy(X["x"])
    path, _ = exported(tmp_path / "model.onnx", Pyramid(list, **change), (x,))
    assert ns.diff(Pyramid(wrap), path, x).verdict == verdict
