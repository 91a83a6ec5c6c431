import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch import devices
from numstab_core.backends.torch.precision import autocast
from tests.models.failures import Chain


def sqnr(x, y):
    return float(10 * (x.double().square().sum() / (x.double() - y.double()).square().sum()).log10())


@pytest.fixture
def mlp():
    torch.manual_seed(0)
    stages = {
        "up": nn.Linear(32, 64),
        "act": lambda x: F.gelu(x) * 2,
        "norm": nn.LayerNorm(64),
        "head": nn.Linear(64, 50),
    }
    return Chain(**stages).requires_grad_(False), torch.randn(64, 32)


def test_each_op_has_a_row_whose_figures_are_those_of_a_plain_cast_run(mlp):
    model, x = mlp
    table = ns.trace(model, x, "bf16").table
    assert table[["name", "op_type"]].to_numpy().tolist() == [
        ["up.linear", "matmul"],
        ["act.gelu", "activation"],
        ["act.mul", "elementwise"],
        ["norm.layer_norm", "norm"],
        ["head.linear", "matmul"],
    ]
    half = copy.deepcopy(model).bfloat16()
    assert table["sqnr_db"][0] == pytest.approx(sqnr(model.up(x), half.up(x.bfloat16())), abs=0.05)
    assert table["sqnr_db"][4] == pytest.approx(sqnr(model(x), half(x.bfloat16())), abs=0.2)
    assert table["peak"][0] == pytest.approx(float(model.up(x).abs().max()), rel=1e-3)
    assert table["bits_in"].tolist() == pytest.approx([24, *table["bits"][:4]])
    assert table.loc[2, ["bits_dropped", "share", "excess_bits"]].tolist() == pytest.approx([0, 0, 0], abs=1e-9)


def test_shares_agree_with_rounding_each_op_alone(mlp):
    model, x = mlp

    def harm(stage):
        def low(tensor, when):
            return tensor.bfloat16().float() if stage == when else tensor

        h = low(F.linear(low(x, 0), low(model.up.weight, 0), low(model.up.bias, 0)), 0)
        h = low(model.norm(low(F.gelu(h), 1) * 2), 3)
        return (low(F.linear(h, low(model.head.weight, 4), low(model.head.bias, 4)), 4) - model(x)).square().sum()

    harms = torch.stack([harm(stage) for stage in range(5)])
    table = ns.trace(model, x, "bf16").table
    assert table["share"].tolist() == pytest.approx((harms / harms.sum()).tolist(), abs=0.03)
    assert table["share_basis"][table["share"].idxmax()] == "measured"


class Head(nn.Module):
    def forward(self, x, attention_mask):
        return {"logits": x * 3}


def test_kl_and_top1_are_torchs_over_unpadded_tokens_of_every_batch():
    torch.manual_seed(0)
    batches = [{"x": torch.randn(3, 7, 40) + 30, "attention_mask": (torch.rand(3, 7) > 0.3).long()} for _ in range(2)]
    x = torch.cat([batch["x"][batch["attention_mask"].bool()] for batch in batches])
    p, q = (x * 3).double().log_softmax(-1), (x.bfloat16() * 3).double().log_softmax(-1)
    run = ns.trace(Head(), batches, "bf16", output_kind="logits")
    assert run.details["output"] == pytest.approx(
        {
            "kl": float(F.kl_div(q, p, reduction="batchmean", log_target=True)),
            "top1": float((p.argmax(-1) == q.argmax(-1)).double().mean()),
            "sqnr_db": sqnr(x * 3, x.bfloat16() * 3),
            "tokens": len(x),
        }
    )
    assert f"{len(x)} tokens" in run.evidence
    assert "on CPU" in run.evidence
    assert (run.verdict, ns.trace(Head(), batches, "bf16", output_kind="logits", risky_kl=0.09).verdict) == (
        "risky",
        "safe",
    )


def test_gradient_rows_are_those_of_a_plain_backward_pass():
    torch.manual_seed(0)
    model, x = Chain(fc=nn.Linear(8, 8), loss=lambda y: y.tanh().square().mean()), torch.randn(16, 8)
    rows = ns.trace(model, x, "bf16", backward=True).table.query("role == 'gradient'").set_index("name")
    half = copy.deepcopy(model).bfloat16()
    model(x).backward()
    half(x.bfloat16()).backward()
    assert rows.index[:2].tolist() == ["loss.mean.grad", "loss.square.grad"]
    assert rows.loc["fc.weight.grad", ["module", "op_type"]].tolist() == ["fc", "matmul"]
    assert rows["sqnr_db"]["fc.weight.grad"] == pytest.approx(sqnr(model.fc.weight.grad, half.fc.weight.grad), abs=0.3)


def test_gradients_are_held_to_the_outputs_thresholds_less_15_db():
    torch.manual_seed(0)
    model, x = Chain(fc=nn.Linear(8, 8), loss=lambda y: (y.float() * 1e-6).sum()), torch.randn(16, 8)
    half, leaves = copy.deepcopy(model).half(), [x.clone().requires_grad_(), x.half().requires_grad_()]
    for each, leaf in zip((model, half), leaves, strict=True):
        each(leaf).backward()
    bar = 15 + sqnr(*(leaf.grad for leaf in leaves))  # the input's gradient is the one that underflows most

    def verdicts(**thresholds):
        return [ns.trace(model, x, backward=backward, **thresholds).verdict for backward in (False, True)]

    assert verdicts(risky_sqnr_db=bar - 2) == ["safe", "safe"]
    assert verdicts(risky_sqnr_db=bar + 2) == ["safe", "risky"]
    assert verdicts(risky_sqnr_db=bar + 2, unsafe_sqnr_db=bar + 2) == ["safe", "unsafe"]


@pytest.mark.parametrize("recipe", ["cast", "autocast"])
def test_the_callers_model_inputs_gradients_and_random_state_are_left_alone(recipe):
    model = nn.Sequential(nn.ReLU(True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model[1].weight.grad, x = torch.ones(4, 4), torch.randn(8, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with torch.inference_mode():
        assert ns.trace(model, x, recipe=recipe, backward=True).table["share"].sum() == pytest.approx(1)
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.training
    assert (model[1].weight.grad.sum(), model[1].bias.grad) == (16, None)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_autocast_follows_cudas_rules_and_a_models_own_regions():
    def in_fp32(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x.T

    model = Chain(fc=nn.Linear(4, 4), act=F.gelu, soft=nn.Softmax(-1), kept=in_fp32, low=lambda x: x @ x, sum=torch.sum)
    table = ns.trace(model, torch.randn(4, 4), recipe="autocast").table
    assert table["dtype"].tolist() == ["fp16", "fp16", "fp32", "fp32", "fp16", "fp32"]


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("LOWER_PRECISION_FP", autocast.LOWER),
        ("FP32", autocast.FLOAT32),
        ("FP32_SET_OPT_DTYPE", autocast.FLOAT32),
        ("PROMOTE", autocast.WIDEST),
    ],
)
def test_the_autocast_lists_are_torchs(macro, ours):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    listed = set(re.findall(r"_\(([a-z]\w+)", header.split(f"#define AT_FORALL_{macro}(_)")[1].split("\n\n")[0]))
    assert len(listed) >= 8
    assert listed <= ours


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((nn.Linear(3, 3), torch.ones(4)), {}, "fails on these inputs at full precision.*shapes"),
        ((nn.Linear(3, 3),), {}, "needs inputs"),
        ((len, torch.ones(3)), {}, "must be a torch.nn.Module"),
        ((Chain(pick=torch.argmax), torch.ones(3)), {}, "no floating-point tensor"),
        ((nn.Tanh(), torch.ones(3), "fp8"), {}, "No linear layer"),
        ((nn.Tanh(), torch.ones(3), "fp16", "load"), {}, "needs a Hugging Face model"),
        ((nn.Tanh(), torch.ones(3), "fp16", "amp"), {}, "not a recipe"),
        ((nn.Tanh(), torch.ones(3)), {"device": "cuda:99"}, "no device cuda:99"),
        ((nn.Tanh(), torch.ones(3)), {"max_kl": 1}, "not an option"),
        (("gone.py:build",), {}, "gone.py does not exist"),
        ((f"{__file__}:sqnr",), {}, "could not build the model: TypeError"),
    ],
)
def test_bad_input_gets_a_clear_message(arguments, options, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        ns.trace(*arguments, **options)


def test_a_model_too_large_is_refused_with_the_sizes(monkeypatch):
    monkeypatch.setattr(devices.psutil, "virtual_memory", lambda: type("Memory", (), {"available": 5000}))
    with pytest.raises(ns.NumstabError, match=r"1,000 parameters.*7 kB.*5 kB is free"):
        ns.trace(nn.Linear(100, 10, bias=False), torch.ones(100))
