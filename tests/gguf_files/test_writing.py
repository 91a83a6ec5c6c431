"""`convert` and `quantize` to GGUF, without llama.cpp. The gguf library reads what they write."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import normalizers

import numstab_core as ns
from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantize_options import FileKind, parse_quantize_settings
from numstab_core.analyses.quantize.scores import LayerGroup, LayerScores
from tests.cli.driving import numstab
from tests.gguf_files.other_architectures import faithful_file
from tests.gguf_files.tiny_models import CHAT, EXPERTS, KINDS, TEXTS, YARN, altered, kl, tiny, with_tokenizer_changed

TOKENS = [{"input_ids": row[None]} for row in torch.randint(5, 700, (12, 128), generator=torch.manual_seed(1))]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf") / "llama"
    return folder, tiny(folder, "llama", intermediate_size=256)


def types_in(file):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}


def with_weights_of(file, folder):
    """The Llama in the folder with the file's weights, as the gguf library decodes them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, weight in model.named_parameters():
        values = torch.tensor(stored[names.get_name(name, (".weight",))])
        if "q_proj" in name or "k_proj" in name:
            values = values.view(-1, 8, 2, 64).transpose(1, 2).reshape(weight.shape)
        weight.copy_(values)
    return model


def kl_of(file, llama, batches=TOKENS):
    tokens = torch.cat([batch["input_ids"] for batch in batches])
    return kl(llama[1](tokens).logits, with_weights_of(file, llama[0])(tokens).logits)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_in_fp32_reads_back_as_the_same_model(tmp_path, kind):
    tiny(tmp_path / "model", kind)
    result = ns.convert(tmp_path / "model", tmp_path / "model.gguf", "fp32", inputs=TEXTS[:3])
    assert result.output.kl < 1e-9
    assert (result.verdict, "llama.cpp was not found" in result.text()) == ("risky", True)
    assert ns.diff(tmp_path / "model", tmp_path / "model.gguf", TEXTS[:6]).verdict == "safe"
    compared = ns.compare(tmp_path / "model", tmp_path / "model.gguf")
    assert {entry["name"] for entry in compared.details["unmatched"]} <= {"rope_freqs.weight"}
    assert compared.table["sqnr_db"].min() > 120


def test_convert_gives_the_head_more_bits_and_takes_patterns(llama, tmp_path):
    result = ns.convert(
        llama[0],
        tmp_path / "a.gguf",
        {"*.0.mlp.up_proj.*": "bf16", "blk.0.attn_q.weight": "Q4_1", "*": "Q4_K"},
        inputs=TOKENS,
    )
    types = types_in(tmp_path / "a.gguf")
    expected = {
        "token_embd": "Q8_0",
        "blk.0.ffn_up": "BF16",
        "blk.0.attn_q": "Q4_1",
        "blk.1.ffn_up": "Q5_0",
        "blk.1.ffn_down": "Q4_K",
        "output_norm": "F32",
    }
    assert {name: types[f"{name}.weight"] for name in expected} == expected
    assert result.output.kl == pytest.approx(kl_of(tmp_path / "a.gguf", llama), rel=0.1)
    assert result.bytes_after == (tmp_path / "a.gguf").stat().st_size
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.chat_template"].contents() == CHAT


def test_quantize_fills_a_named_size_and_beats_nearest_rounding_in_it(llama, tmp_path):
    ns.convert(llama[0], tmp_path / "nearest.gguf", "Q4_K_M", inputs=TOKENS[:1])
    result = ns.quantize(llama[0], tmp_path / "tuned.gguf", size="q4_k_m", inputs=TOKENS)
    limit = (tmp_path / "nearest.gguf").stat().st_size
    assert 0.98 * limit < result.bytes == (tmp_path / "tuned.gguf").stat().st_size <= limit
    held_out = TOKENS[3::4]
    assert result.held_out.kl == pytest.approx(kl_of(tmp_path / "tuned.gguf", llama, held_out), rel=0.2)
    assert kl_of(tmp_path / "tuned.gguf", llama, held_out) < 0.8 * kl_of(tmp_path / "nearest.gguf", llama, held_out)
    assert 0.5 < result.estimate / result.held_out.kl < 2
    assert (result.runtime, result.verdict != "safe") == ("torch", True)


@pytest.mark.parametrize("tied", [True, False])
def test_the_estimate_for_the_embedding_and_the_head_is_their_measured_harm(tmp_path, tied):
    folder = tmp_path / "model"
    model = tiny(folder, "llama", tie_word_embeddings=tied)
    result = ns.quantize(
        folder, tmp_path / "a.gguf", "Q4_0,Q8_0", bits=4.5, keep="layers", rounding="nearest", inputs=TOKENS
    )
    assert list(result.formats.values()) == ["Q4_0"] * (1 if tied else 2)
    assert result.estimate == pytest.approx(kl_of(tmp_path / "a.gguf", (folder, model)), rel=0.25)


def test_the_estimate_for_a_head_with_feedback_is_its_measured_harm(tmp_path):
    """A trained model's last hidden state has a few large channels, which move together."""
    folder = tmp_path / "model"
    model = tiny(folder, "llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight[:, [3, 40]] = 1.0
    model.model.norm.weight[[3, 40]] = 6.0
    model.save_pretrained(folder)
    keep = ["layers", "embed_tokens"]
    result = ns.quantize(folder, tmp_path / "a.gguf", "Q4_0,Q8_0", bits=4.5, keep=keep, inputs=TOKENS)
    assert result.estimate == pytest.approx(kl_of(tmp_path / "a.gguf", (folder, model)), rel=0.25)


def test_stacked_experts_are_quantised_to_a_kl_budget(tmp_path):
    tiny(tmp_path / "model", "qwen3_moe")
    result = ns.quantize(tmp_path / "model", tmp_path / "a.gguf", max_kl=0.02, inputs=TOKENS)
    types = types_in(tmp_path / "a.gguf")
    assert (result.met, types["blk.0.ffn_gate_inp.weight"]) == (True, "F32")
    assert types["blk.0.ffn_gate_exps.weight"] == result.formats["model.layers.0.mlp.experts.gate_up_proj"]
    assert ns.diff(tmp_path / "model", tmp_path / "a.gguf", TOKENS[3::4]).details["output"]["kl"] < 0.02


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0}}, "beta_fast"),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma3", {"query_pre_attn_scalar": 100}, "query_pre_attn_scalar"),
        ("gemma3", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_setting_that_llama_cpp_would_not_follow_is_refused(tmp_path, kind, settings, cause):
    tiny(tmp_path / "model", kind, **settings)
    with pytest.raises(ns.NumstabError, match=f"its {cause} would not be the original's"):
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(tmp_path):
    tiny(tmp_path / "model", "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(ns.NumstabError, match="its tokenizer would not be the original's"):
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a")


def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    tiny(tmp_path / "model", "mistral", sliding_window=256)
    assert "context is 256 tokens" in ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a b").text()
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["llama.context_length"].contents() == 256


def test_a_weight_past_fp16_is_refused_or_kept(tmp_path):
    model = tiny(tmp_path / "model", "llama")
    model.model.layers[0].self_attn.q_proj.weight[0, 0] = 1e5
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(ns.NumstabError, match="1 tensor would overflow"):
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp16", inputs="a b")
    ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp16", overflow="keep", inputs="a b")
    assert [types_in(tmp_path / "a.gguf")[f"blk.{block}.attn_q.weight"] for block in (0, 1)] == ["F32", "F16"]


def test_another_architecture_is_refused_before_its_weights_are_read_and_written_by_a_template(tmp_path):
    _, template = faithful_file(tmp_path / "model", "phi3")
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare/config.json").write_bytes((tmp_path / "model/config.json").read_bytes())
    assert "--template" in numstab("quantize", tmp_path / "bare", tmp_path / "a.gguf", "--bits", "5").stderr
    done = numstab(
        "convert", tmp_path / "model", tmp_path / "a.gguf", "--format", "Q8_0", "--template", template, "--json"
    )
    assert 0 < json.loads(done.stdout)["output"]["kl"] < 0.005
    assert types_in(tmp_path / "a.gguf").keys() == types_in(template).keys()


@pytest.mark.parametrize(
    "tensors", [{"blk.1.attn_qkv.weight": np.flipud}, {"blk.0.ffn_norm.weight": lambda values: values + 1}]
)
def test_a_template_whose_converter_changed_a_tensor_in_an_unknown_way_is_refused(tmp_path, tensors):
    _, faithful = faithful_file(tmp_path / "model", "phi3")
    template = altered(faithful, tmp_path / "changed.gguf", tensors=tensors)
    with pytest.raises(ns.NumstabError, match=f"its {next(iter(tensors))} is not the model's"):
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "Q8_0", template=template, inputs="a b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", "out", "--formats", "Q4_K"], "End the destination's name in .gguf"),
        (["quantize", "out", "--size", "Q4_K_M"], "End the destination's name in .gguf"),
        (["quantize", "out.gguf", "--formats", "int4:group64"], "A GGUF file cannot hold int4:group64"),
        (["quantize", "out.gguf", "--bits", "5", "--activations", "int8"], "takes no format for them"),
        (["quantize", "out.gguf", "--size", "1kB"], "No mix of these formats fits"),
        (["convert", "out", "--format", "Q8_0"], "End the destination's name in .gguf"),
        (["convert", "out.gguf", "--format", "fp8_e4m3"], "cannot write a GGUF file in fp8_e4m3"),
    ],
)
def test_formats_and_destinations_that_do_not_belong_together_are_refused(llama, tmp_path, arguments, message):
    command, destination, *options = arguments
    done = numstab(command, llama[0], tmp_path / destination, *options)
    assert (done.exit_code, message in done.stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_trace_rounds_the_layers_as_a_cast_does(llama):
    rounded = transformers.AutoModelForCausalLM.from_pretrained(llama[0]).requires_grad_(False)
    for weight in rounded.model.layers.parameters():
        if weight.dim() > 1:
            weight.copy_(torch.from_numpy(ns.cast(weight, "Q4_K")))
    run = ns.trace(llama[0], TOKENS[0], "Q4_K")
    expected = kl(llama[1](**TOKENS[0]).logits, rounded(**TOKENS[0]).logits)
    assert run.details["output"]["kl"] == pytest.approx(expected, rel=1e-3)
    assert "Q5_0 is used there" in run.evidence


def test_a_token_that_llama_cpp_would_take_for_the_end_is_refused(tmp_path):
    tiny(tmp_path / "model", "llama")
    with_tokenizer_changed(tmp_path / "model", lambda tokenizer: tokenizer.add_tokens(["<|end|>"]))
    with pytest.raises(ns.NumstabError, match=r"llama.cpp would stop at <\|end\|>"):
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a")


def test_a_template_with_other_merges_is_refused(llama, tmp_path):
    ns.convert(llama[0], tmp_path / "a.gguf", "fp32", inputs="a")
    merges = gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.ggml.merges"].contents()
    template = altered(tmp_path / "a.gguf", tmp_path / "b.gguf", settings={"tokenizer.ggml.merges": merges[:-1]})
    with pytest.raises(ns.NumstabError, match="its list of merges would not be the original's"):
        ns.convert(llama[0], tmp_path / "c.gguf", "fp32", template=template, inputs="a")


def test_a_name_limits_the_time_too_and_a_size_in_bytes_does_not():
    sizes, times = {"IQ4_NL": 18, "Q5_0": 22, "Q8_0": 34}, {"IQ4_NL": 1.0, "Q5_0": 1.8, "Q8_0": 1.4}
    harms = {"IQ4_NL": 1.0, "Q5_0": 0.25, "Q8_0": 0.0}
    groups = {
        str(weight): LayerGroup(32, sizes | {"keep": 64}, {name: weight * harms[name] for name in harms}, times=times)
        for weight in (1, 2, 3, 4)
    }
    settings = parse_quantize_settings(list(sizes), None, "gptq", (), FileKind.GGUF)
    scores = LayerScores(settings, groups, 0, 256, "fp32", "fp16", named_sizes={"Q4_0": 88}, named_times={"Q4_0": 4.5})
    search = scores.search(settings.formats)
    assert list(scores.formats_in(scores.within(search, Budget(size=88))).values()) == ["Q5_0"] * 4
    fast = scores.within(search, Budget(like="Q4_0"))
    assert (list(scores.formats_in(fast).values()), fast.error) == (["IQ4_NL", "IQ4_NL", "IQ4_NL", "Q8_0"], 1 + 2 + 3)


def test_a_format_that_is_too_slow_for_one_large_layer_is_still_given_to_small_ones():
    """The large layer would gain the most for its time, but only the small one fits the limit."""
    groups = {
        name: LayerGroup(
            32 * size,
            sizes={"keep": 64 * size, "IQ4_NL": 18 * size, "Q5_0": 22 * size},
            harms={"IQ4_NL": harm, "Q5_0": harm / 4},
            times={"IQ4_NL": 1.0 * size, "Q5_0": 1.8 * size},
        )
        for name, size, harm in (("large", 10, 100.0), ("small", 1, 1.0))
    }
    settings = parse_quantize_settings("IQ4_NL,Q5_0", None, "gptq", (), FileKind.GGUF)
    scores = LayerScores(settings, groups, 0, 704, "fp32", "fp16", named_sizes={"Q4_0": 242}, named_times={"Q4_0": 12})
    mix = scores.within(scores.search(settings.formats), Budget(like="Q4_0"))
    assert scores.formats_in(mix) == {"large": "IQ4_NL", "small": "Q5_0"}


def test_the_pre_tokenizer_is_that_of_tokenizer_json_where_the_class_has_another(tmp_path):
    tiny(tmp_path / "model", "llama")
    settings = tmp_path / "model/tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a")
    assert gguf.GGUFReader(tmp_path / "a.gguf").fields["tokenizer.ggml.pre"].contents() == "smollm"
    assert ns.diff(tmp_path / "model", tmp_path / "a.gguf", TEXTS[:4]).verdict == "safe"
