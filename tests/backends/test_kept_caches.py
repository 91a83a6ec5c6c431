"""`keep` spares a layer's KV cache, and a trace tries that as a remedy."""

import re

import pytest
import torch
import transformers

import numstab_core as ns

ATTENTION = "model.layers.1.self_attn"
BATCHES = [{"input_ids": torch.randint(64, (1, 48), generator=torch.Generator().manual_seed(seed))} for seed in (0, 1)]


@pytest.fixture(scope="module")
def model():
    """A decoder whose second layer has keys with one huge channel, which leaves int8 nothing for the others."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    model = transformers.Qwen2ForCausalLM(config).eval()
    model.get_submodule(ATTENTION).k_proj.bias.data[15] = 500  # the slowest rotary channel
    return model


@pytest.mark.parametrize("format", ["fp16", "fp32", "int8:channel"])
def test_the_advice_names_the_cache_to_keep_and_following_it_works(model, format):
    run = ns.trace(model, BATCHES, format, kv_cache="int8:token")
    assert run.verdict != "safe"
    assert re.findall(r"--keep (\S+),", run.findings[0].advice) == [ATTENTION]
    spared = ns.trace(model, BATCHES, format, kv_cache="int8:token", keep=ATTENTION)
    assert spared.verdict == "safe"
    assert "int8:token, except in 1 layer." in spared.evidence


def test_keeping_a_projection_leaves_the_cache_quantised(model):
    assert ns.trace(model, BATCHES, "int8:channel", kv_cache="int8:token", keep="k_proj").verdict != "safe"


def test_with_every_cache_kept_nothing_is_rounded(model):
    assert ns.trace(model, BATCHES, "fp32", kv_cache="int4:token", keep="self_attn").details["output"]["sqnr_db"] > 100


def test_where_only_the_cache_is_quantised_a_pattern_must_match_one(model):
    with pytest.raises(ns.NumstabError, match=r"No layer matches k_proj.*self_attn"):
        ns.trace(model, BATCHES, "fp16", kv_cache="int8:token", keep="k_proj")
