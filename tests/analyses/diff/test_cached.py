"""A model that decodes with its cache, against one pass over the whole text."""

import pytest
import torch
import transformers

import numstab_core as ns
from tests.models import tiny


def mistral(window=None):
    torch.manual_seed(0)
    sizes = tiny.FOR_TEXT | {"num_key_value_heads": 2, "initializer_range": 0.2}
    config = transformers.MistralConfig(**sizes, sliding_window=window, max_position_embeddings=8192)
    return transformers.MistralForCausalLM(config).eval().requires_grad_(False)


def ids(length, rows=1):
    return torch.randint(5, 70, (rows, length), generator=torch.manual_seed(1))


def wrong_when_decoding(model, first_position=0):
    """Has the last MLP give nothing for a single token, from that position on."""
    positions = []
    model.model.rotary_emb.register_forward_pre_hook(
        lambda module, args, kwargs: positions.append(kwargs.get("position_ids", args[-1])), with_kwargs=True
    )

    def silence(module, args, result):
        return result * 0 if result.shape[1] == 1 and positions[-1].max() >= first_position else result

    model.model.layers[1].mlp.register_forward_hook(silence)
    return model


def kl_without_the_last_mlp(tokens):
    """For each position. No later layer attends to it, so this is also what decoding without it gives."""
    model = mistral()
    expected = model(tokens).logits.log_softmax(-1)
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, result: result * 0)
    return (expected.exp() * (expected - model(tokens).logits.log_softmax(-1))).sum(-1)


def test_the_kl_is_that_of_the_decoded_tokens_however_long_the_prompt():
    run = ns.diff(wrong_when_decoding(mistral()), inputs=ids(400), itself="cached")
    assert run.details["output"]["kl"] == pytest.approx(float(kl_without_the_last_mlp(ids(400))[0, -16:].mean()), 1e-3)
    assert (run.verdict, run.details["first_divergence"]) == ("unsafe", "model.layers.1.mlp")


def test_each_row_of_a_padded_batch_has_its_own_last_tokens_decoded():
    tokens, mask = ids(100, rows=2), torch.ones(2, 100, dtype=torch.long)
    mask[1, 40:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    assert ns.diff(mistral(), inputs=inputs, itself="cached").verdict == "safe"
    kl = kl_without_the_last_mlp(tokens)
    expected = torch.cat([kl[0, 24:40], kl[0, 84:], kl[1, 24:40]]).mean()
    run = ns.diff(wrong_when_decoding(mistral()), inputs=inputs, itself="cached")
    assert run.details["output"]["kl"] == pytest.approx(float(expected), 1e-3)


@pytest.mark.parametrize("length", [10, 150])
def test_decoding_crosses_the_window_whatever_the_inputs_length(length):
    assert ns.diff(mistral(window=48), inputs=ids(length), itself="cached").verdict == "safe"
    run = ns.diff(wrong_when_decoding(mistral(window=48), first_position=48), inputs=ids(length), itself="cached")
    assert (run.verdict, run.details["first_divergence"]) == ("unsafe", "model.layers.1.mlp")


def test_a_window_that_is_too_long_to_cross_holds_the_verdict():
    run = ns.diff(mistral(window=4096), inputs=ids(20), itself="cached")
    assert run.verdict == "risky"
    assert "Give one of 4,128 or more" in run.findings[0].message


def test_a_decoder_with_an_encoder_agrees_with_itself():
    torch.manual_seed(0)
    sizes = {"vocab_size": 80, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    labels = ids(12, rows=2)
    labels[1, 8:] = -100
    run = ns.diff(model, inputs={"input_ids": ids(20, rows=2), "labels": labels}, itself="cached")
    assert (run.verdict, run.findings) == ("safe", ())


def test_a_state_space_model_decodes_padded_texts():
    torch.manual_seed(0)
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=70, hidden_size=16, num_hidden_layers=2))
    mask = (torch.arange(12) >= torch.tensor([[0], [8]])).long()
    inputs = {"input_ids": ids(12, rows=2), "attention_mask": mask}
    assert ns.diff(model.eval(), inputs=inputs, itself="cached").verdict == "safe"


def plain_gap(model, tokens):
    cache, steps = None, []
    for part in tokens.split([tokens.shape[1] - 16] + [1] * 16, 1):
        output = model(part, past_key_values=cache)
        cache = output.past_key_values
        steps.append(output.logits[0, -1].double().log_softmax(-1))
    sampler, trainer = torch.stack(steps[1:]), model(tokens).logits[0, -16:].double().log_softmax(-1)
    return float((sampler.exp() * (sampler - trainer).abs()).sum(-1).mean())


def test_the_gap_between_a_bf16_sampler_and_trainer_is_that_of_plain_torch_and_names_its_module():
    run = ns.diff(wrong_when_decoding(mistral()), inputs=ids(60), itself="cached", format="bf16")
    gap = run.details["sampler_gap"]
    assert gap["mean"] == pytest.approx(plain_gap(wrong_when_decoding(mistral()).bfloat16(), ids(60)), rel=0.01)
    assert (gap["tokens"], list(gap["modules"])) == (16, ["model.layers.*.mlp"])
    assert "Sampler against trainer" in str(run)
    assert "sampler_gap" not in ns.diff(mistral(), inputs=ids(60), itself="cached").details


def test_the_gap_of_a_healthy_model_is_the_one_that_its_real_kernels_give():
    gap = ns.diff(mistral(), inputs=ids(90), itself="cached", format="bf16").details["sampler_gap"]
    assert gap["mean"] == pytest.approx(plain_gap(mistral().bfloat16(), ids(90)), rel=0.01)
