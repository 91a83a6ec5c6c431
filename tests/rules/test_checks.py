"""`safe` is the result of six checks that have all passed, and what was never checked leaves one open."""

import copy
import json
import math
import re

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.results.showing.export import to_json
from tests.analyses.onnx.building import written
from tests.models.failures import Chain
from tests.rules.plans import fixed

READ, REFERENCE, RAN, RANGE, OUTPUT, TASK = NAMES = (
    "Everything was read",
    "The reference is sound",
    "Everything ran",
    "Every value stays in range",
    "The output holds, in every slice",
    "The task holds",
)


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def not_passed(result):
    return {check.name: check.status for check in result.checks if check.status != "passed"}


def text_of(result, name):
    return next(check.text for check in result.checks if check.name == name)


def test_every_command_lists_the_same_checks_and_keeps_them(tmp_path):
    model, x = nn.Linear(8, 8), normal(32, 8)
    runs = [ns.trace(model, x), ns.diff(model, model, x), ns.scan(model), ns.compare(model, model)]
    plan = ns.plan(model, x)
    for text in [*map(to_json, runs), plan.to_json()]:
        checks = json.loads(text)["checks"]
        assert [(check["name"], check["status"]) for check in checks] == [(name, "passed") for name in NAMES]
    runs[0].save(tmp_path / "run.numstab")
    plan.save(tmp_path / "plan.json")
    assert ns.load(tmp_path / "run.numstab").checks == runs[0].checks
    assert ns.Plan.load(tmp_path / "plan.json").checks == plan.checks
    assert all("the shape [32, 8]" in result.evidence for result in (*runs[:2], plan))


def test_each_fault_fails_its_own_check():
    x = normal(32, 8)
    assert not_passed(ns.trace(Chain(gain=lambda x: x * 15_000), x)) == {RANGE: "failed"}
    assert not_passed(ns.trace(Chain(offset=lambda x: x + 4000 - 4000), x, output_kind="values")) == {OUTPUT: "failed"}
    assert not_passed(ns.trace(Chain(log=torch.log), x))[REFERENCE] == "failed"
    assert not_passed(ns.scan({"weight": np.float32([[7e4, 1]])}, "fp16"))[RANGE] == "failed"
    assert not_passed(ns.scan({"fc.weight": normal(64, 64)}, "int4:group64")) == {OUTPUT: "open"}


def test_a_mean_whose_interval_includes_its_limit_leaves_the_check_open():
    model, x = Chain(head=lambda x: x - 100), normal(1, 60, 50)
    p, q = (model(x.to(dtype)).double().log_softmax(-1) for dtype in (torch.float32, torch.bfloat16))
    kl = (p.exp() * (p - q)).sum(-1)
    standard_error = float(kl.std()) / math.sqrt(60)
    near, far = (
        ns.trace(model, x, "bf16", output_kind="logits", risky_kl=float(kl.mean()) + errors * standard_error)
        for errors in (1.5, 2.5)
    )
    assert (near.verdict, not_passed(near), far.verdict) == ("risky", {OUTPUT: "open"}, "safe")
    assert "Give more inputs" in text_of(near, OUTPUT)


class Towers(nn.Module):
    def __init__(self, text_width):
        super().__init__()
        self.text = nn.Sequential(nn.Linear(8, text_width), nn.Linear(text_width, 8))
        self.vision = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)))

    def forward(self, text, picture=None):
        return self.text(text) + (0 if picture is None else self.vision(picture))


@pytest.mark.parametrize("text_width", [8, 4000])
def test_a_tower_that_no_input_reached_holds_every_command_back(text_width):
    torch.manual_seed(0)
    model, texts = Towers(text_width), list(normal(8, 16, 8))
    for result in (ns.trace(model, texts[0]), ns.diff(model, model, texts), ns.plan(model, texts)):
        assert not_passed(result) == {RAN: "open"}
        assert "No input reached vision" in text_of(result, RAN)
    assert (ns.trace(model, texts).verdict, ns.plan(model, texts).met) == ("risky", False)
    assert ns.trace(model, [*texts, (texts[0], texts[1])]).verdict == "safe"


@pytest.mark.parametrize(
    "idle",
    [
        lambda vision, x: vision(x[x[:, 0] > 9]).sum(),
        lambda vision, x: sum((weight * 0).sum() for weight in vision.parameters()),
    ],
)
def test_a_tower_is_not_reached_by_no_rows_or_by_a_factor_of_zero(idle):
    class Guarded(Towers):
        def forward(self, x):
            return self.text(x) + idle(self.vision, x)

    assert "No input reached vision" in text_of(ns.trace(Guarded(8), normal(32, 8)), RAN)


def test_an_unused_pooler_is_only_said():
    model = nn.ModuleDict({"body": nn.Linear(8, 8), "pooler": nn.Linear(8, 8)})
    model.forward = model.body.forward
    run = ns.trace(model, normal(32, 8))
    assert (run.verdict, "but pooler, with 50% of the weights" in text_of(run, RAN)) == ("safe", True)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize(("tokens", "status"), [(1, "open"), (200, "passed")])
def test_a_few_idle_experts_are_only_said_and_most_are_not(implementation, tokens, status):
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=64, num_hidden_layers=1, max_position_embeddings=200, experts_implementation=implementation, **sizes
    )
    torch.manual_seed(0)
    run = ns.trace(transformers.MixtralForCausalLM(config).eval(), {"input_ids": torch.randint(64, (1, tokens))})
    assert not_passed(run).get(RAN, "passed") == status


class Pooled(nn.Module):
    """Its sum grows with the number of positions."""

    def __init__(self, gain):
        super().__init__()
        self.pool = Chain(sum=lambda x: (x.abs() * gain).sum(1) / x.shape[1] / gain)
        self.head = nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.pool(x))


def test_a_sum_that_grows_with_the_input_is_forecast():
    torch.manual_seed(0)
    model, x = Pooled(gain=100), normal(16, 256, 8) * 1.1
    run = ns.trace(model, x)
    size = int(re.search(r"overflow at about ([\d,]+) positions", run.findings[0].message)[1].replace(",", ""))
    assert (run.verdict, run.findings[0].kind, not_passed(run)) == ("risky", "growth", {RANGE: "failed"})
    longer = x.repeat(1, 4, 1)
    half = copy.deepcopy(model).half()
    assert half(longer[:, : int(0.9 * size)].half()).isfinite().all()
    assert not half(longer[:, : int(1.1 * size)].half()).isfinite().all()
    assert ns.diff(model, inputs=x, format="fp16").verdict == "risky"
    assert ns.trace(Pooled(gain=20), x).verdict == "safe"


LAYOUTS = {
    "steps first": (lambda x: x.abs().sum(0), lambda size: (normal(size, 2, 16),)),
    "channels last": (lambda x: x.abs().sum((1, 2)), lambda size: (normal(2, size // 16, 16, 16),)),
    "beside a larger input": (
        lambda x, large: x.abs().sum(1) + large.mean(-1),
        lambda size: (normal(2, size, 16), normal(2, 16, 2000)),
    ),
    "nodes": (
        lambda x, edges: x.abs().index_add(0, edges[1], x[edges[0]] / 100).sum(0),
        lambda size: (normal(size, 16), torch.arange(size).view(2, -1)),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_growth_is_found_along_any_axis_of_any_input(layout):
    pool, inputs = LAYOUTS[layout]

    class Pool(nn.Module):
        def forward(self, x, *others):
            return pool(x * 100, *others)

    def in_half(size):
        return Pool()(*(tensor.half() if tensor.is_floating_point() else tensor for tensor in inputs(size)))

    assert (in_half(256).max() < 65504 / 2, in_half(1024).isinf().any()) == (True, True)
    assert "growth" in [finding.kind for finding in ns.trace(Pool(), [inputs(256)]).findings]


def test_a_plan_leaves_room_for_quadratic_growth():
    torch.manual_seed(0)
    model = nn.Sequential(Chain(pool=lambda x: x.abs().sum((2, 3)) / x[0, 0].numel() * 4 - 3), nn.Linear(3, 8))
    x = normal(8, 3, 96, 96)
    plan = ns.plan(model, list(x.split(2)))
    large = x.repeat(1, 1, 4, 4)
    assert not copy.deepcopy(model).half()(large.half()).isfinite().all()
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    assert torch.allclose(fixed(plan, model)(large).float(), model(large), atol=0.01)


@pytest.mark.parametrize(("length", "verdict"), [("n", "risky"), ("256", "safe")])
def test_a_graph_grows_only_along_a_free_axis(length, verdict, tmp_path):
    text = f"g (float[16, {length}] x) => (float[16, 1] y) {{ a = Abs(x) y = ReduceSum(a, axes) }}"
    path = written(tmp_path / "sum.onnx", text, axes=np.int64([1]))
    assert ns.trace(path, {"x": normal(16, 256).numpy() * 110}).verdict == verdict


def test_a_peak_that_comes_late_by_chance_is_no_growth():
    x = normal(1, 64, 8)
    x[0, -1] = 20_000
    assert ns.trace(Chain(gain=lambda x: x * 1.1), x).verdict == "safe"


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.rand(16))
        self.head = nn.Linear(16, 16)

    def forward(self, positions):
        return self.head((positions[:, None] * self.frequencies.float()).sin().to(self.head.weight.dtype))


@pytest.mark.parametrize(("positions", "checks"), [(8, {}), (4000, {REFERENCE: "open"})])
def test_a_model_that_was_cast_is_no_reference_if_its_lost_bits_matter(positions, checks):
    torch.manual_seed(0)
    model, inputs = Waves(), torch.arange(positions)
    half = copy.deepcopy(model).half()
    assert bool((half(inputs) - model(inputs)).norm() > 0.1 * model(inputs).norm()) == bool(checks)
    assert not_passed(ns.trace(half, inputs)) == checks


@pytest.mark.parametrize(("offset", "checks"), [(0, {}), (1000, {REFERENCE: "open"})])
def test_nor_is_a_graph_that_was_cast(offset, checks, tmp_path):
    text = "g (float16[64, 16] x) => (float16[64, 16] y) { shift = Sub(a, b) y = Add(x, shift) }"
    a, b = (normal(2, 16, seed=1) + offset).half().numpy()
    path = written(tmp_path / "half.onnx", text, a=a, b=b)
    assert not_passed(ns.trace(path, {"x": normal(64, 16).half().numpy()})) == checks


@pytest.mark.parametrize("format", ["fp16", "bf16"])
def test_what_an_earlier_cast_made_infinite_is_laid_at_its_door(format):
    model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8)).eval()
    model[0].running_var.fill_(1e6)
    run = ns.trace(model.half(), normal(32, 8) * 1000, format)
    assert (run.verdict, not_passed(run)[REFERENCE]) == ("unsafe", "failed")
    assert run.findings[0].advice.endswith("as it was before that cast.")


def test_a_power_of_two_lost_no_bits():
    model = Waves()
    model.frequencies.fill_(0.5)
    assert ns.trace(model.half(), torch.arange(4000)).verdict == "safe"


class Time(nn.Linear):
    def forward(self, times):
        return super().forward(torch.sin(times[:, None] * torch.arange(1, 17, dtype=times.dtype) / 4))


def test_a_fix_that_needs_fp32_inputs_says_so_and_refuses_others():
    torch.manual_seed(0)
    model, batches = Time(16, 16), list(torch.rand(8, 32) * 1000)
    plan = ns.plan(model, batches)
    mended = fixed(plan, model)
    assert (plan.met, mended.weight.dtype, "must stay in fp32" in plan.fixes[0].summary) == (True, torch.float16, True)
    assert torch.allclose(mended(batches[0]), model(batches[0]), atol=0.01)
    with pytest.raises(TypeError, match="needs its inputs in fp32"):
        mended(batches[0].half())
    assert "The inputs must stay in fp32" in ns.trace(model, batches).findings[0].advice
    assert ns.trace(mended, batches).verdict == "safe"
