"""`diff` on other people's GGUF files, one at a time and ranked."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from tokenizers import pre_tokenizers

import numstab_core as ns
from numstab_core.backends.torch import torch_model
from numstab_core.charts.tensors.ranking_chart import ranking_chart
from numstab_core.files.sources.variants import gguf_models, with_its_parts
from numstab_core.results.verdicts import Thresholds
from tests.cli.driving import numstab
from tests.gguf_files.other_architectures import faithful_file
from tests.gguf_files.tiny_models import CHAT, TEXTS, altered, kl, tiny, with_tokenizer_changed, with_vocabulary_cut

TOKENS = {"input_ids": torch.randint(5, 700, (4, 100), generator=torch.manual_seed(1))}
VOCABULARY = "tokenizer.ggml."


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("judging")
    tiny(folder / "model", "llama")
    for format in ("fp32", "fp16", "Q8_0", "Q4_0", "Q5_1"):
        ns.convert(folder / "model", folder / f"m-{format}.gguf", format, inputs="a b")
    return folder


def diff_altered(files, tmp_path, inputs=TEXTS[:6], **changes):
    return ns.diff(files / "model", altered(files / "m-fp32.gguf", tmp_path / "other.gguf", **changes), inputs)


@pytest.mark.parametrize("format", ["fp16", "Q8_0"])
def test_a_faithful_file_is_safe(files, format):
    run = ns.diff(files / "model", files / f"m-{format}.gguf", TEXTS[:8])
    assert run.verdicts == {format: "safe"}, run.text(verbose=True)
    assert "llama.cpp was not run" in run.evidence


def test_a_wrong_rope_base_is_run_and_named(files, tmp_path):
    run = diff_altered(files, tmp_path, TOKENS, settings={".rope.freq_base": 100.0})
    load = transformers.AutoModelForCausalLM.from_pretrained
    right, wrong = (
        load(files / "model"),
        load(files / "model", rope_parameters={"rope_type": "default", "rope_theta": 100.0}),
    )
    with torch.no_grad():
        assert run.details["output"]["kl"] == pytest.approx(
            kl(right(**TOKENS).logits, wrong(**TOKENS).logits), rel=1e-3
        )
    assert run.verdict == "unsafe"
    assert "rope_theta is not the reference's: llama.cpp takes it as 100, and the original's is 100,000" in run.text(
        True
    )


def test_short_inputs_cannot_clear_a_wrong_rope_base(files, tmp_path):
    run = diff_altered(files, tmp_path, {"input_ids": TOKENS["input_ids"][:, :1]}, settings={".rope.freq_base": 100.0})
    assert (run.details["output"]["kl"] < 1e-9, run.verdict != "safe") == (True, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({f"{VOCABULARY}pre": "llama-bpe", f"{VOCABULARY}add_bos_token": False}, "tokenizer is not the reference's"),
        ({f"{VOCABULARY}pre": None}, "tokenizer is not the reference's"),
        ({f"{VOCABULARY}pre": "tomorrow"}, "its pre-tokenizer, tomorrow, is not known"),
        ({f"{VOCABULARY}tokens": ["a", "b"] * 400}, "its token 0 is 'a'"),
        ({f"{VOCABULARY}add_bos_token": True}, "it puts <s> before a prompt, and the original puts nothing"),
        ({f"{VOCABULARY}fim_pad_token_id": 20}, "would stop at"),
        ({f"{VOCABULARY}merges": ["Ġ t"]}, "list of merges is not the reference's: it has 1,"),
        ({f"{VOCABULARY}token_type": [3] * 5 + [1] * 700 + [3] * 95}, "is a special token in the file"),
        ({f"{VOCABULARY}token_type": [3] * 3 + [1] * 797}, "'<|im_start|>' is an ordinary token in the file"),
        ({f"{VOCABULARY}eot_token_id": 3}, "would stop at <|im_start|>"),
        ({"tokenizer.chat_template": None}, "the file has none"),
        ({"tokenizer.chat_template": CHAT.replace("m.role", "m.role | upper")}, "it writes '<|im_start|>USER"),
        ({"tokenizer.chat_template": "{{ 1 / 0 }}"}, "it fails on a conversation"),
        ({".context_length": 64}, "max_position_embeddings is not the reference's"),
        ({".attention.clamp_kqv": 1.0}, "does not know what llama.cpp does with attention.clamp_kqv"),
        ({".attention.layer_norm_rms_epsilon": None}, "the file lacks attention.layer_norm_rms_epsilon"),
    ],
)
def test_what_else_differs_in_a_file_keeps_it_from_being_safe_and_is_named(files, tmp_path, settings, message):
    run = diff_altered(files, tmp_path, settings=settings)
    assert run.verdict == "risky"
    assert message in run.text(verbose=True)


def test_a_template_that_is_only_written_differently_is_the_same(files, tmp_path):
    assert diff_altered(files, tmp_path, settings={"tokenizer.chat_template": "{# mended #}" + CHAT}).verdict == "safe"


def test_queries_that_were_not_interleaved_are_named_in_a_known_architecture(files, tmp_path):
    run = diff_altered(files, tmp_path, tensors={"blk.1.attn_q.weight": np.flipud})
    assert (run.verdict != "safe", run.details["first_divergence"]) == (True, "model.layers.1.self_attn.q_proj")


def test_an_unknown_layout_is_not_known_and_neither_safe_nor_unsafe(files, tmp_path):
    run = diff_altered(files, tmp_path, architecture="xverse")
    assert (run.verdict, "how llama.cpp lays out xverse is not known" in run.text(verbose=True)) == ("risky", True)
    compared = ns.compare(files / "model", tmp_path / "other.gguf")
    assert compared.verdict == "risky"
    not_known = (entry["name"] for entry in compared.details["unmatched"] if "is not known" in entry["reason"])
    assert {name.split(".")[-2] for name in not_known} == {"q_proj", "k_proj"}


@pytest.mark.parametrize("model_type", ["ministral3", "qwen3_5_text", "mixtral"])
def test_a_faithful_file_of_another_architecture_has_the_originals_weights(tmp_path, model_type):
    _, file = faithful_file(tmp_path / "model", model_type)
    run = ns.diff(tmp_path / "model", file, TEXTS[:4])
    assert (run.details["output"]["kl"] < 1e-9, run.details["first_divergence"]) == (True, None)
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["The file's metadata"])
    compared = ns.compare(tmp_path / "model", file)
    assert (compared.details["unmatched"], compared.verdict) == ([], "safe")


def test_a_file_without_rows_that_only_pad_the_vocabulary_is_safe(tmp_path):
    model = tiny(tmp_path / "model", "llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight[:, 0] = 8  # so that one column of the head acts as a bias
    model.lm_head.weight[790:, 0] = -20
    model.save_pretrained(tmp_path / "model")
    assert model(**TOKENS).logits.softmax(-1)[..., 790:].max() < 1e-9
    ns.convert(tmp_path / "model", tmp_path / "whole.gguf", "fp32", inputs="a b")
    cut = with_vocabulary_cut(tmp_path / "whole.gguf", tmp_path / "cut.gguf", 790)
    assert ns.diff(tmp_path / "model", cut, TEXTS[:6]).verdict == "safe"


def test_the_probability_of_tokens_that_a_file_lacks_counts_in_its_kl(files, tmp_path):
    run = ns.diff(files / "model", with_vocabulary_cut(files / "m-fp32.gguf", tmp_path / "cut.gguf", 790), TOKENS)
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(files / "model")(**TOKENS).logits
    p = logits.double().softmax(-1)
    q = torch.cat([logits[..., :790].double().softmax(-1), torch.full_like(p[..., 790:], 1e-9)], -1)
    assert run.details["output"]["kl"] == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=1e-3)
    assert run.verdict == "unsafe"


def test_a_file_with_more_tokens_than_rows_is_refused(files, tmp_path):
    with pytest.raises(ns.NumstabError, match="has 790 rows for 800 tokens"):
        diff_altered(files, tmp_path, tensors={"token_embd.weight": lambda rows: rows[:790]})


def test_a_file_of_another_model_is_refused(files, tmp_path):
    with pytest.raises(ns.NumstabError, match="of another model: its num_hidden_layers is 3"):
        diff_altered(files, tmp_path, settings={".block_count": 3})


def test_the_runtime_must_be_there(files):
    assert (
        "NUMSTAB_LLAMA_CPP" in numstab("diff", files / "model", files / "m-Q8_0.gguf", "--runtime", "llama.cpp").stderr
    )


def test_several_candidates_are_ranked_by_their_own_figures_with_one_run_of_the_reference(files, tmp_path, monkeypatch):
    wrong = altered(files / "m-Q8_0.gguf", tmp_path / "m-wrong.gguf", settings={".rope.freq_base": 100.0})
    ns.convert(files / "model", tmp_path / "m-int4", "int4:group32")
    (tmp_path / "m-cut.gguf").write_bytes(wrong.read_bytes()[:5000])
    candidates = [files / f"m-{name}.gguf" for name in ("Q4_0", "fp16", "Q8_0")] + [wrong, tmp_path / "m-int4"]
    alone = {path.name: ns.diff(files / "model", path, TOKENS) for path in candidates}
    runs, infer = [], torch_model.infer
    monkeypatch.setattr(torch_model, "infer", lambda *arguments: runs.append(1) or infer(*arguments))
    ranking = ns.diff(files / "model", [*candidates, tmp_path / "m-cut.gguf"], TOKENS)

    assert len(runs) == 1
    table = ranking.table.set_index("name")
    assert list(table.index) == sorted(alone, key=lambda name: alone[name].details["output"]["kl"])
    assert table["kl"].to_dict() == pytest.approx({name: run.details["output"]["kl"] for name, run in alone.items()})
    assert table["verdict"].to_dict() == {name: run.verdict for name, run in alone.items()}
    assert table.loc["m-Q8_0.gguf", "bytes"] == (files / "m-Q8_0.gguf").stat().st_size
    assert (table.loc["m-wrong.gguf", "beaten_by"], list(table.index[table["fault"] != ""])) == (
        "m-Q8_0.gguf",
        ["m-wrong.gguf"],
    )
    assert ranking.headline.startswith("The smallest safe candidate is m-Q8_0.gguf")
    assert (list(ranking.failures), ranking.verdict) == (["m-cut.gguf"], "unsafe")
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        floor = kl(load(files / "model")(**TOKENS).logits, load(files / "model", dtype="bfloat16")(**TOKENS).logits)
    assert ranking.floor.output.kl == pytest.approx(floor, rel=0.3)

    traces = {trace.name: trace for trace in ranking_chart(ranking, Thresholds()).data}
    assert (traces["safe"].text, traces["safe"].y[0]) == ((" Q8_0", " fp16"), table.loc["m-Q8_0.gguf", "kl"])
    assert traces["the reference in bf16"].y[0] == ranking.floor.output.kl


def test_the_command_ranks_and_exits_by_the_worst(files):
    arguments = ["diff", files / "model", files / "m-Q4_0.gguf", files / "m-Q8_0.gguf", "--text", TEXTS[0]]
    done = numstab(*arguments, "--json", "--fail-on", "risky")
    assert [row["name"] for row in json.loads(done.stdout)["candidates"]] == ["m-Q8_0.gguf", "m-Q4_0.gguf"]
    assert done.exit_code == 1
    assert "The reference itself has a KL of" in numstab(*arguments).stdout


def test_a_split_file_counts_once_and_is_fetched_whole():
    parts = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    names = ["README.md", "m-Q4_0.gguf", "mmproj-m-f16.gguf", "m.imatrix.gguf", *parts]
    assert gguf_models(names) == {"m-Q4_0.gguf": ["m-Q4_0.gguf"], parts[0]: parts}
    assert with_its_parts(parts[0], names) == parts


@pytest.mark.parametrize("value", [0.0, np.nan])
@pytest.mark.parametrize("as_gguf", [True, False])
def test_ruined_rows_of_an_embedding_are_found_though_no_input_reaches_them(tmp_path, as_gguf, value):
    model = tiny(tmp_path / "model", "qwen3")
    model.model.embed_tokens.weight[780:783] = value
    model.save_pretrained(candidate := tmp_path / "damaged")
    if as_gguf:
        ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a b")
        damaged = model.model.embed_tokens.weight.numpy()
        candidate = altered(tmp_path / "a.gguf", tmp_path / "b.gguf", tensors={"token_embd.weight": lambda _: damaged})
    run = ns.diff(tmp_path / "model", candidate, TOKENS)
    assert (run.details["output"]["kl"] < 1e-9, run.verdict != "safe") == (True, True)
    assert "it has 3 rows of NaN, zeros or other values, the first being row 780" in run.text(verbose=True)


def test_a_norm_that_llama_cpp_cannot_run_is_refused(files, tmp_path):
    with pytest.raises(ns.NumstabError, match=r"llama.cpp cannot run other.gguf, since output_norm.weight is in fp16"):
        diff_altered(files, tmp_path, tensors={"output_norm.weight": lambda values: values.astype(np.float16)})


def test_a_file_that_would_write_on_past_the_originals_end_is_named(tmp_path):
    tiny(tmp_path / "model", "llama", eos_token_id=[2, 3])
    ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a b")
    assert ns.diff(tmp_path / "model", tmp_path / "a.gguf", TEXTS[:4]).verdict == "safe"
    file = altered(tmp_path / "a.gguf", tmp_path / "b.gguf", settings={f"{VOCABULARY}eot_token_id": None})
    assert "would write on past <|im_start|>" in ns.diff(tmp_path / "model", file, TEXTS[:4]).text()


def test_an_added_token_that_takes_the_spaces_beside_it_is_named(tmp_path):
    tiny(tmp_path / "model", "llama")
    token = transformers.AddedToken("<tool>", lstrip=True, rstrip=True)
    with_tokenizer_changed(tmp_path / "model", lambda tokenizer: tokenizer.add_tokens([token]))
    assert "its tokenizer" in ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a b").text()
    assert "tokenizer is not the reference's" in ns.diff(tmp_path / "model", tmp_path / "a.gguf", TEXTS[:4]).text()


def test_a_sentencepiece_file_with_a_bos_and_no_chat_template_is_safe(tmp_path):
    tiny(tmp_path / "model", "mistral")

    def as_in_llama_2(tokenizer):
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.normalizer = None
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)

    (tmp_path / "model/chat_template.jinja").rename(tmp_path / "unused")
    with_tokenizer_changed(tmp_path / "model", as_in_llama_2)
    ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs="a b")
    assert ns.diff(tmp_path / "model", tmp_path / "a.gguf", TEXTS[:4]).verdict == "safe"


def test_a_reference_with_an_adapter_or_in_a_gguf_is_refused(files, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(files / "model")
    peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "lora")
    with pytest.raises(ns.NumstabError, match="has an adapter"):
        ns.diff(tmp_path / "lora", files / "m-fp32.gguf", "a b")
    with pytest.raises(ns.NumstabError, match="runs only as a candidate"):
        ns.diff(files / "m-fp32.gguf", files / "m-Q8_0.gguf", "a b")
