"""Traces of quantised layers, against compressed-tensors and against rounding by hand."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from torch import nn
from torch.nn.utils import prune
from torch.nn.utils.parametrizations import spectral_norm, weight_norm

import numstab_core as ns
from numstab_core.engine.quantising.schemes import PRESETS
from tests.analyses.quantize.library import kl, parameters_for, simulated, token_batches
from tests.cli.driving import numstab
from tests.models import tiny

BATCHES = token_batches(4)


def rounded(values, format):
    return torch.from_numpy(ns.cast(values.detach(), format, "saturate"))


def sqnr(reference, candidate):
    return float(10 * torch.log10(reference.square().sum() / (reference - candidate).square().sum()).detach())


@pytest.mark.parametrize("preset", PRESETS)
def test_weights_are_rounded_as_compressed_tensors_rounds_them(preset):
    weight = torch.tensor(np.random.default_rng(0).standard_t(4, (200, 384)), dtype=torch.float32)
    arguments = preset_name_to_scheme(preset, ["Linear"]).weights
    scale, zero, outer = parameters_for(weight, arguments)
    expected = fake_quantize(weight, scale, zero, arguments, global_scale=outer)
    differing = ~torch.isclose(rounded(weight, PRESETS[preset][0]), expected, rtol=1e-6, atol=0)
    assert differing.float().mean() < 1e-4  # ties, which the order of two divisions decides


@pytest.mark.parametrize("preset", PRESETS)
def test_the_kl_is_within_a_tenth_of_the_librarys_own_run(llama, preset):
    run = ns.trace(llama[1], BATCHES, preset)
    expected = kl(llama[1], simulated(llama[1], preset, BATCHES[:2]), BATCHES)
    assert run.details["output"]["kl"] == pytest.approx(expected, rel=0.1)
    assert list(run.verdicts) == [preset]
    assert run.table["share"].sum() == pytest.approx(1)
    assert np.allclose((run.table["weights_share"] + run.table["inputs_share"]).fillna(0), run.table["share"])


def test_shares_rank_layers_as_rounding_each_alone_does(llama):
    model, alone = copy.deepcopy(llama[1]), {}
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            weight, layer.weight.data = layer.weight.data, rounded(layer.weight, "int4:group64")
            alone[name], layer.weight.data = kl(llama[1], model, BATCHES[:3]), weight
    shares = ns.trace(model, BATCHES[:3], "int4:group64").table.groupby("module")["share"].sum()
    assert pd.Series(alone).rank().corr(shares[list(alone)].rank()) > 0.8  # many of these 14 are near equal
    assert shares["lm_head"] == shares["model.embed_tokens"] == 0


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 8))

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize(
    ("make", "shape", "as_rows", "back"),
    [
        (lambda: nn.Linear(32, 4096), (5, 32), lambda w: w, lambda w, _: w),
        (lambda: transformers.Conv1D(4096, 32), (5, 32), lambda w: w.T, lambda w, _: w.T),
        (Custom, (5, 32), lambda w: w.T, lambda w, _: w.T),
        (lambda: nn.Conv2d(8, 6, 2), (2, 8, 5, 5), lambda w: w.flatten(1), lambda w, shape: w.view(shape)),
        (
            lambda: nn.ConvTranspose1d(8, 6, 4),
            (2, 8, 5),
            lambda w: w.transpose(0, 1).flatten(1),
            lambda w, _: w.view(6, 8, 4).transpose(0, 1),
        ),
    ],
)
def test_groups_run_along_a_layers_inputs_and_tokens_along_its_channels(make, shape, as_rows, back):
    torch.manual_seed(0)
    layer, x = make(), torch.randn(shape)
    by_hand = copy.deepcopy(layer)
    by_hand.weight.data = back(rounded(as_rows(layer.weight).contiguous(), "int4:group16"), layer.weight.shape)
    tokens = x.movedim(1, -1)
    inputs = rounded(tokens.reshape(-1, shape[1]), "int4:channel").view(tokens.shape).movedim(-1, 1)
    run = ns.trace(nn.Sequential(layer), x, "int4:group16", activations="int4", output_kind="values")
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr(layer(x), by_hand(inputs)), abs=0.01)
    weights, whole = (10 ** (-sqnr(layer(x), by_hand(each)) / 10) for each in (x, inputs))
    assert run.table["weights_share"].sum() == pytest.approx(weights / whole, abs=0.35)


@pytest.mark.parametrize(
    "wrap", [weight_norm, spectral_norm, lambda layer: prune.l1_unstructured(layer, "weight", 0.3)]
)
@pytest.mark.parametrize("kind", [nn.Linear, lambda *sizes: nn.Conv1d(*sizes, 1)])
def test_a_weight_that_is_computed_from_parameters_is_rounded_as_computed(wrap, kind):
    torch.manual_seed(0)
    model, plain, x = nn.Sequential(wrap(kind(32, 32))).eval(), kind(32, 32), torch.randn(4, 32, 32)
    plain.weight.data, plain.bias = (
        rounded(model[0].weight.flatten(1), "int4:channel").view(plain.weight.shape),
        model[0].bias,
    )
    run = ns.trace(model, x, "int4:channel", output_kind="values")
    assert run.details["output"]["sqnr_db"] == pytest.approx(sqnr(model(x), plain(x)), abs=0.01)


def test_a_tied_head_stays_wide_unless_asked_and_keep_takes_patterns(tmp_path):
    model = tiny.saved(tmp_path, transformers.LlamaForCausalLM, **tiny.FOR_TEXT, tie_word_embeddings=True)
    by_hand = copy.deepcopy(model)
    by_hand.lm_head.weight = nn.Parameter(rounded(model.lm_head.weight, "int8:channel"))
    run = ns.trace(model, BATCHES[0], "int8:channel", keep=["layers", "!lm_head"])
    assert run.details["output"]["kl"] == pytest.approx(kl(model, by_hand, BATCHES[:1]), rel=1e-3)
    with pytest.raises(ns.NumstabError, match="No layer matches"):
        ns.trace(model, BATCHES[0], "W4A16", keep="*.nothing")


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
def test_each_expert_is_rounded_and_the_router_is_not(tmp_path, implementation):
    sizes = {"num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.1}
    model = tiny.saved(tmp_path, transformers.MixtralForCausalLM, **tiny.FOR_TEXT | sizes)
    model.set_experts_implementation(implementation)
    by_hand = copy.deepcopy(model)
    for name, weight in by_hand.named_parameters():
        if "experts" in name:
            weight.data = torch.stack([rounded(expert, "int4:tensor") for expert in weight])
    run = ns.trace(model, BATCHES[0], "int4:tensor", keep="self_attn")
    assert run.details["output"]["kl"] == pytest.approx(kl(model, by_hand, BATCHES[:1]), rel=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_kv_cache_is_rounded_where_a_real_one_is(llama, attention):
    class Narrow(transformers.DynamicCache):
        def update(self, keys, values, *rest, **options):
            keys, values = (each.to(torch.float8_e5m2).float() for each in (keys, values))
            return super().update(keys, values, *rest, **options)

    model = copy.deepcopy(llama[1])
    model.set_attn_implementation(attention)
    expected = kl(model, lambda **batch: model(**batch, past_key_values=Narrow()), BATCHES[:1])
    run = ns.trace(model, BATCHES[0], "fp32", kv_cache="fp8_e5m2")
    assert run.details["output"]["kl"] == pytest.approx(expected, rel=0.01)
    assert run.details["scheme"]["shares"] == {"kv_cache": pytest.approx(1)}
    assert "other than the logits" not in run.evidence  # the cache that the model returns is no output
    with_bf16 = ns.trace(model, BATCHES[0], "bf16", kv_cache="fp8_e5m2")
    assert with_bf16.details["output"]["kl"] == pytest.approx(expected, rel=0.25)


def massive(x):
    x[0, 3] = 3000


def outlying(x):
    x[:, 3] = 300


@pytest.mark.parametrize(
    ("plant", "activations", "kind", "remedy"),
    [
        (massive, "int8:tensor", "massive_activation", "int8:token"),
        (outlying, "int8:token", "outlier_channels", "int8:block32"),
        (lambda x: x.mul_(1000), "fp8_e4m3", "clipping", "fp8_e4m3:token"),
        (lambda x: x.mul_(1e-3), "fp8_e4m3", "scale_underflow", "fp8_e4m3:token"),
        (lambda x: x[0, 3].fill_(1e6), "nvfp4", "scale_underflow", "fp8_e4m3:token"),
    ],
)
def test_a_planted_cause_is_named_with_a_remedy_whose_figure_is_true(plant, activations, kind, remedy):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(256, 16, bias=False)), torch.randn(64, 256)
    model[0].weight.data[:, 3] = 0
    plant(x)
    first, mended = (
        ns.trace(model, x, "int8:channel", activations=a, output_kind="values") for a in (activations, remedy)
    )
    assert (first.findings[0].kind, first.findings[0].module) == (kind, "0")
    assert first.verdict != "safe"
    assert f"to {mended.details['output']['sqnr_db']:.1f} dB" in first.findings[0].advice.split("Leaving it")[0]


def test_a_fixed_scale_comes_from_the_first_inputs_and_clips_the_later_ones():
    torch.manual_seed(0)
    batches = [torch.randn(32, 64), torch.randn(32, 64) * 10]
    run = ns.trace(nn.Sequential(nn.Linear(64, 16)), batches, "FP8", output_kind="values")
    assert (run.verdict, run.findings[0].kind) == ("unsafe", "clipping")


def test_inputs_that_cannot_be_rounded_hold_the_verdict():
    class Einsum(Custom):
        def forward(self, x):
            return torch.einsum("ti,io->to", x, self.weight)

    x = torch.randn(5, 32, generator=torch.manual_seed(0))
    assert ns.trace(Einsum(), x, "W8A16", output_kind="values").verdict == "safe"
    assert ns.trace(Einsum(), x, "W8A8", output_kind="values").verdict == "risky"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "W5A16"}, "name a scheme"),
        ({"format": "W4A16", "recipe": "autocast"}, "takes none"),
        ({"format": "W4A16", "backward": True}, "no gradient"),
        ({"format": "W4A16", "activations": "int8:block128x128"}, "not a format for activations"),
        ({"format": "W4A16", "kv_cache": "fp8"}, "no KV cache"),
        ({"format": "W4A16", "keep": "0"}, "No linear layer"),
        ({"format": "fp16", "keep": "0"}, "numstab plan"),
    ],
)
def test_what_makes_no_sense_is_refused(options, cause):
    with pytest.raises(ns.NumstabError, match=cause):
        ns.trace(nn.Sequential(nn.Linear(4, 4)), torch.ones(2, 4), **options)


def test_the_command_says_what_it_rounded_and_its_result_opens_again(tmp_path):
    tiny.saved(tmp_path / "model", transformers.LlamaForCausalLM, **tiny.FOR_TEXT)
    options = "--format", "w4a16", "--activations", "int8", "--kv-cache", "fp8", "--keep", "o_proj", "--text", "abc def"
    printed = numstab("trace", tmp_path / "model", *options, "--json", "-o", tmp_path / "run.numstab").stdout
    found = json.loads(printed)
    assert "do not divide the rows of 10 layers, so int4:group32 is used there" in found["evidence"]
    assert (found["scheme"]["activations"], found["scheme"]["kv_cache"]) == ("int8:token", "fp8_e4m3")
    assert ns.load(tmp_path / "run.numstab").table["inputs_share"].sum() > 0
    assert "to the KV cache" in numstab("trace", tmp_path / "model", *options, "--verbose").stdout
