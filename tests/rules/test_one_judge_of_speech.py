"""Every command judges a speech model by the text that it generates too."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from tests.rules.plans import fixed, plain_cast_passes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.models
def test_every_command_measures_whispers_words(hub_model, tmp_path):
    whisper = hub_model("openai/whisper-tiny")
    clips = sorted(Path(ns.__path__[0], "models/inputs/speech").glob("*.ogg"))[:2]
    plan = ns.plan(whisper, format="fp16", data=clips)
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    assert ns.diff(whisper, format="fp16", data=clips[0]).details["output"]["metrics"]["word_error"] == 0
    result = ns.quantize(whisper, tmp_path / "out", "int4:channel", rounding="nearest", data=clips)
    assert "words change" in result.held_out.shortfall


@pytest.fixture
def whisper():
    """A small Whisper in memory, which has no tokenizer, and some sound."""
    sizes = dict.fromkeys(["encoder_layers", "decoder_layers"], 1) | dict.fromkeys(
        ["encoder_attention_heads", "decoder_attention_heads"], 2
    )
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 0) | {"eos_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=8,
        d_model=16,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_mel_bins=8,
        max_source_positions=8,
        max_target_positions=16,
        begin_suppress_tokens=None,
        **sizes | tokens,
    )
    sounds = np.random.default_rng(0).normal(size=(4, 1, 8, 16)).astype("f4")
    batches = [{"input_features": torch.tensor(x), "decoder_input_ids": torch.tensor([[0, 2, 3]])} for x in sounds]
    return transformers.WhisperForConditionalGeneration(config).eval(), batches


def test_a_cast_whisper_passes_every_command_and_its_fix_can_generate(whisper):
    model, batches = whisper
    plan = ns.plan(model, batches, "fp16")
    assert plain_cast_passes(plan)
    features = batches[0]["input_features"]
    assert fixed(plan, model).generate(features).tolist() == model.generate(features).tolist()
    for run in (ns.trace(model, batches, "fp16"), ns.diff(model, None, batches, format="fp16")):
        assert (run.verdict, run.details["output"]["metrics"]["word_error"]) == ("safe", 0)


def test_an_exception_in_generate_is_named_and_not_scored_as_an_empty_transcript(whisper):
    model, batches = whisper

    def refuse_single_tokens(layer, arguments):
        if arguments[0].dtype == torch.float16 and arguments[0].shape[1] == 1:
            raise RuntimeError("no kernel for one token")

    model.model.decoder.layers[0].fc1.register_forward_pre_hook(refuse_single_tokens)
    for run in (ns.trace(model, batches, "fp16"), ns.diff(model, None, batches, format="fp16")):
        assert (run.verdict, run.findings[0].kind) == ("unsafe", "exception")
        assert "no kernel for one token" in run.findings[0].message
        assert "word_error" not in run.details["output"].get("metrics", {})
    assert not plain_cast_passes(ns.plan(model, batches, "fp16"))


def test_logits_that_are_nan_only_while_decoding_are_not_safe(whisper):
    model, batches = whisper

    def spoil_single_tokens(layer, arguments, result):
        return result * torch.nan if result.dtype == torch.float16 and result.shape[1] == 1 else result

    model.model.decoder.layers[0].fc1.register_forward_hook(spoil_single_tokens)
    run = ns.trace(model, batches, "fp16")
    assert (run.verdict, "NaN" in run.findings[0].message) == ("unsafe", True)


def test_a_port_that_cannot_generate_leaves_the_words_unmeasured(whisper):
    class Port(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, **inputs):
            return self.model(**inputs)

    model, batches = whisper
    run = ns.diff(model, Port(copy.deepcopy(model)), batches)
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["The generated text"])
