"""An exported model, once it is cast, computes what its original does in plain torch."""

import copy

import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.exported.reading import read_export
from tests.models.sources.exported.exporting import Overflowing, X, exported


class Widening(nn.Module):
    def forward(self, x):
        dtype = x.dtype
        x = x.to(torch.float32)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x.to(dtype)


class WideningOnOneLine(nn.Module):
    def forward(self, x):
        return torch.softmax(x / 500, -1, dtype=torch.float32).to(x.dtype)


class WideningInVain(nn.Module):
    """It squares the narrow values, which the graph records as the wide ones."""

    def forward(self, x):
        wide = x.float()
        mean = wide.mean(-1, keepdim=True)
        variance = x.pow(2).mean(-1, keepdim=True)
        return ((wide - mean) * variance.rsqrt()).type_as(x)


class TwoCastsOnOneLine(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = torch.full((32,), 1 / 300), torch.full((32,), 0.1)

    def forward(self, x):
        y = (self.scale.to(x.dtype) * x).sin() + self.shift.to(torch.float32)
        return y.to(x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Widening()

    def forward(self, x):
        return x / 500 + self.norm(x)


class Masking(nn.Module):
    def forward(self, x):
        scores = (x / 500).masked_fill(x < 0, torch.finfo(x.dtype).min)
        scores[..., 0] = 0.3
        return scores.softmax(-1) + torch.ones(32, dtype=x.dtype) + torch.tensor([0.1], dtype=x.dtype)


class FollowingAWideValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(32) / 500)

    def forward(self, x):
        wide = x.float()
        mixed = wide @ self.mix.to(wide.dtype)
        return mixed.type_as(x)


class WithConstant(nn.Module):
    """A cast leaves a plain attribute in fp32."""

    def __init__(self):
        super().__init__()
        self.scale = torch.full((32,), 1 / 300)

    def forward(self, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            scaled = x * self.scale
        return torch.cond(scaled.sum() > 0, torch.sin, torch.cos, (scaled,)).to(x.dtype)


NORMS = [
    TwoCastsOnOneLine,
    Widening,
    WideningOnOneLine,
    WideningInVain,
    Residual,
    Masking,
    FollowingAWideValue,
    WithConstant,
]


@pytest.mark.parametrize("norm", NORMS)
def test_it_computes_the_same_bits_in_each_type(norm, tmp_path):
    model = Overflowing(norm)
    export = read_export(exported(model, tmp_path), "model")
    assert export.unknown_types == []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        expected, found = (copy.deepcopy(module).to(dtype)(X.to(dtype)) for module in (model, export.module))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_so_does_a_model_of_transformers(kind, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 99, "use_cache": False}
    config = transformers.AutoConfig.for_model(kind, **sizes, intermediate_size=32, d_ff=32, num_decoder_layers=1)
    model = transformers.AutoModel.from_config(config).eval()
    tokens = torch.arange(24).view(2, 12)
    inputs = {"input_ids": tokens, "attention_mask": (tokens < 20).long()}
    inputs |= {"decoder_input_ids": tokens + 1} if kind == "t5" else {}
    rebuilt = read_export(exported(model, tmp_path, (), inputs), "model").module
    assert torch.equal(rebuilt.bfloat16()(**inputs)["last_hidden_state"], model.bfloat16()(**inputs).last_hidden_state)


@pytest.mark.parametrize(("norm", "verdict"), [(Widening, "safe"), (WideningInVain, "unsafe")])
def test_only_a_cast_that_is_used_prevents_an_overflow(norm, verdict, tmp_path):
    assert ns.trace(exported(Overflowing(norm), tmp_path)).verdict == verdict


def normalised(x, dtype):
    return nn.functional.normalize(x.to(dtype) ** 2, dim=-1)


class InAHelper(nn.Module):
    """Its graph is the same whether the helper widens or not."""

    def forward(self, x):
        return normalised(x, x.dtype).type_as(x)


class WithSetting(nn.Module):
    """In 16 bits it hands fp32 to the next layer, which raises."""

    dtype = torch.float32

    def forward(self, x):
        return (x / 500).to(self.dtype)


@pytest.mark.parametrize("norm", [InAHelper, WithSetting])
def test_a_type_that_the_file_does_not_show_is_never_safe(norm, tmp_path):
    run = ns.trace(exported(Overflowing(norm), tmp_path))
    assert run.verdict != "safe"
    assert "does not say whether it stays float32" in run.checks[0].text


def test_nor_is_a_decomposed_graph(tmp_path):
    run = ns.trace(exported(nn.Linear(8, 8), tmp_path, decomposed=True))
    assert (run.verdict, "run_decompositions" in run.checks[0].text) == ("risky", True)


def test_a_model_that_was_exported_in_fp16_runs_in_its_own_types(tmp_path):
    run = ns.trace(exported(Overflowing(InAHelper).half(), tmp_path, (X.half(),)))
    assert (run.verdict, run.checks[0].status) == ("unsafe", "passed")


class ToAWeightsType(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(me, x):  # noqa: N805
        return me.second((me.first(x).float() * 1e5).to(me.first.weight.dtype) / 1e5)


class ToALocalsType(ToAWeightsType):
    def forward(self, x):
        weight = self.first.weight
        return self.second((self.first(x).float() * 1e5).to(weight.dtype) / 1e5)


@pytest.mark.parametrize("model_class", [ToAWeightsType, ToALocalsType])
def test_a_plan_does_not_take_a_weights_type_for_the_inputs(model_class, tmp_path):
    model = model_class()
    plan = ns.plan(exported(model, tmp_path), list(X.expand(2, *X.shape) * torch.tensor([1, 0.9]).view(2, 1, 1, 1)))
    code = {}
    exec(plan.code, code)  # noqa: S102
    assert plan.met
    torch.testing.assert_close(code["apply"](copy.deepcopy(model))(X).float(), model(X), atol=0.03, rtol=0)


def with_positions(x):
    return x + torch.arange(32, dtype=torch.float32).sin().to(x.dtype)


class NarrowingInAHelper(nn.Module):
    def forward(self, x):
        return with_positions(x / 500)


class WithAMultipleOfEpsilon(nn.Module):
    def forward(self, x):
        return x / (x.abs() + torch.finfo(x.dtype).eps * 1000)


@pytest.mark.parametrize("norm", [NarrowingInAHelper, WithAMultipleOfEpsilon])
def test_a_guess_is_risky_and_no_worse(norm, tmp_path):
    assert ns.trace(exported(Overflowing(norm), tmp_path)).verdict == "risky"
