"""Written files in the real llama.cpp, against plain transformers and llama.cpp's own programs."""

import ast
import re
import subprocess

import gguf
import pytest
import torch
import transformers

import numstab_core as ns
from numstab_core.analyses.quantize.containers.gguf_file import GgufContainer
from numstab_core.analyses.quantize.quantize_options import FileKind, parse_quantize_settings
from numstab_core.backends.llama_cpp.library import required_library
from numstab_core.backends.llama_cpp.llama_model import LlamaCppModel
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import silent
from numstab_core.files.readers.gguf_model import read_metadata
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.gguf.text_differences import PLAIN_TEXTS
from numstab_core.models.sources.gguf.tokenising import PRE_TOKENIZERS, tokenise
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.scaled.targets import GGML_FORMATS
from tests.gguf_files.other_architectures import OTHERS, faithful_file
from tests.gguf_files.tiny_models import GEMMA, HELD_OUT, KINDS, TEXTS, altered, config_of, kl, saved, tiny

TOKENS = torch.randint(5, 700, (1, 100), generator=torch.Generator().manual_seed(0))
SAME = 2e-5  # a KL, from llama.cpp's KV cache in fp16


def logits_of(file, tokens=TOKENS):
    (execution,) = LlamaCppModel(required_library(), file, "it").run([Batch((), {"input_ids": tokens})])
    return execution.outputs[0]["logits"]


def run(program, *arguments):
    return subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace", check=True
    ).stdout


@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_tokens_and_in_fp32_the_logits_of_transformers(llama_cpp, tmp_path, kind):
    model, file = tiny(tmp_path / "model", kind), tmp_path / "model.gguf"
    result = ns.convert(tmp_path / "model", file, "fp32", inputs=TEXTS[:8])
    assert (result.verdict, "ran it in llama.cpp" in result.text()) == ("safe", True), result.text(verbose=True)
    assert kl(model(TOKENS).logits, logits_of(file)) < SAME
    text = "Twelve<|im_end|>\n  is 12, isn't it?  駅 🙂"
    printed = run(llama_cpp / "llama-tokenize", "-m", file, "-p", text, "--ids", "--log-disable", "--no-escape")
    assert ast.literal_eval(printed) == transformers.AutoTokenizer.from_pretrained(tmp_path / "model")(text).input_ids


def test_the_language_model_of_a_multimodal_gemma_is_written(llama_cpp, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=config_of("gemma3_text", **GEMMA).to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    model = saved(tmp_path / "model", config, "gemma", transformers.AutoModelForImageTextToText)
    result = ns.convert(tmp_path / "model", tmp_path / "model.gguf", "fp32", inputs=TEXTS[:4])
    assert "Only the language model is written" in result.text()
    assert kl(model(TOKENS).logits, logits_of(tmp_path / "model.gguf")) < SAME
    assert ns.diff(tmp_path / "model", tmp_path / "model.gguf", TEXTS[:4]).details["output"]["kl"] < 1e-9


@pytest.mark.parametrize("model_type", OTHERS)
def test_a_template_gives_a_faithful_file_of_another_architecture(llama_cpp, tmp_path, model_type):
    model, template = faithful_file(tmp_path / "model", model_type)
    assert kl(model(TOKENS).logits, logits_of(template)) < SAME
    ns.convert(tmp_path / "model", tmp_path / "new.gguf", "Q8_0", template=template, inputs=TEXTS[:4])
    assert SAME < kl(model(TOKENS).logits, logits_of(tmp_path / "new.gguf")) < 0.01


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "sentencepiece"])
def test_numstab_tokenises_a_file_as_llama_cpp_does(llama_cpp, tmp_path, name):
    tiny(tmp_path / "model", "mistral" if name == "sentencepiece" else "gpt2")
    ns.convert(tmp_path / "model", tmp_path / "model.gguf", "fp32", inputs=TEXTS[:2])
    pre = None if name in ("default", "sentencepiece") else name
    file = altered(tmp_path / "model.gguf", tmp_path / "other.gguf", settings={"tokenizer.ggml.pre": pre})
    texts = [*PLAIN_TEXTS, " a<s>b</s> c<|im_start|>"]
    assert tokenise(read_metadata(file), texts) == LlamaCppModel(required_library(), file, "it").tokenise(texts)


@pytest.mark.parametrize(
    ("kind", "settings", "tensors"),
    [
        ("llama", {".rope.freq_base": 100.0}, {}),
        ("llama", {".rope.freq_base": None}, {}),
        ("llama", {".rope.scaling.type": "linear", ".rope.scaling.factor": 2.0}, {}),
        ("llama", {".attention.layer_norm_rms_epsilon": 0.01}, {}),
        ("llama3", {}, {"rope_freqs.weight": None}),
        ("llama3", {}, {"rope_freqs.weight": lambda factors: factors[::-1]}),
        ("qwen2", {".rope.scaling.type": "none"}, {}),
        ("qwen3", {}, {"output.weight": None}),
        ("qwen3_moe", {".expert_used_count": 1}, {}),
        ("gemma3", {".attention.sliding_window": 3}, {}),
        ("gemma3", {".attention.sliding_window_pattern": 3}, {}),
        ("gemma3", {".rope.freq_base_swa": None, ".final_logit_softcapping": 2.0}, {}),
    ],
)
def test_a_file_runs_in_torch_by_its_own_settings_as_it_does_in_llama_cpp(llama_cpp, tmp_path, kind, settings, tensors):
    model = tiny(tmp_path / "model", kind)
    ns.convert(tmp_path / "model", tmp_path / "model.gguf", "fp32", inputs=TEXTS[:2])
    file = altered(tmp_path / "model.gguf", tmp_path / "wrong.gguf", settings=settings, tensors=tensors)
    expected = kl(model(TOKENS).logits, logits_of(file))
    assert expected > 20 * SAME
    for runtime in (None, "llama.cpp"):
        result = ns.diff(tmp_path / "model", file, {"input_ids": TOKENS}, runtime=runtime)
        assert result.details["output"]["kl"] == pytest.approx(expected, rel=0.05)
        assert result.verdict != "safe"


@pytest.mark.parametrize("name", GGML_FORMATS)
def test_llama_cpp_computes_with_the_values_that_a_cast_gives(llama_cpp, tmp_path, name):
    model = tiny(tmp_path / "model", "mistral", hidden_size=256, intermediate_size=256, head_dim=64)
    ns.convert(tmp_path / "model", tmp_path / "model.gguf", {"*.weight": name}, inputs=TEXTS[:2])
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors} == {name, "F32"}
    exact = model(TOKENS).logits
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.copy_(torch.from_numpy(ns.cast(weight, name)))
    rounded = model(TOKENS).logits
    assert kl(rounded, logits_of(tmp_path / "model.gguf")) < 1e-3 + kl(exact, rounded) / 20


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 16, "num_key_value_heads": 1}),
        ("llama", {"intermediate_size": 256, "num_hidden_layers": 9}),
        ("gpt2", {"n_embd": 256, "n_inner": 256, "n_layer": 12}),
        ("qwen3_moe", {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 8, "head_dim": 64}),
    ],
)
def test_a_named_size_is_that_of_llama_quantizes_file(llama_cpp, tmp_path, kind, settings):
    tiny(tmp_path / "model", kind, **settings)
    wide, importance, text = tmp_path / "wide.gguf", tmp_path / "imatrix.gguf", tmp_path / "text.txt"
    ns.convert(tmp_path / "model", wide, "fp16", inputs=TEXTS[:1])
    text.write_text(" ".join(TEXTS))
    run(llama_cpp / "llama-imatrix", "-m", wide, "-f", text, "-o", importance, "-c", 128, "--chunks", 1, "-t", 1)
    loaded = open_model(ModelSource.of(tmp_path / "model"), InputOptions("a"), OutputOptions(), RunOptions(), silent)
    sizes = GgufContainer(loaded, parse_quantize_settings(None, None, "gptq", (), FileKind.GGUF), None).sizes()
    for name, size in sizes.named_sizes.items():
        run(llama_cpp / "llama-quantize", "--imatrix", importance, wide, tmp_path / "theirs.gguf", name, 1)
        assert 0 <= (tmp_path / "theirs.gguf").stat().st_size - size < 1000, name  # it adds a few keys


def test_a_file_that_llama_cpp_cannot_load_is_refused_with_its_reason(llama_cpp, tmp_path):
    tiny(tmp_path / "model", "llama")
    ns.convert(tmp_path / "model", tmp_path / "model.gguf", "fp32", inputs=TEXTS[:2])
    file = altered(tmp_path / "model.gguf", tmp_path / "cut.gguf", tensors={"blk.1.ffn_up.weight": None})
    with pytest.raises(ns.NumstabError, match=r"llama.cpp cannot run cut.gguf: .*blk.1.ffn_up.weight"):
        ns.diff(tmp_path / "model", file, TEXTS[:2], runtime="llama.cpp")


def test_a_template_that_makes_llama_cpp_compute_something_else_writes_nothing(llama_cpp, tmp_path):
    _, faithful = faithful_file(tmp_path / "model", "phi3")
    template = altered(faithful, tmp_path / "wrong.gguf", settings={".rope.dimension_count": 4})
    with pytest.raises(ns.NumstabError, match=r"Nothing was written, since llama.cpp computes something else"):
        ns.convert(tmp_path / "model", tmp_path / "new.gguf", "Q8_0", template=template, inputs=TEXTS[:8])
    assert not (tmp_path / "new.gguf").exists()


def test_llama_perplexity_finds_the_kl_that_quantize_reports(llama_cpp, hub_model, tmp_path):
    model = hub_model("distilbert/distilgpt2")
    wide, ours, theirs, text, logits = (
        tmp_path / name for name in ("wide.gguf", "a.gguf", "b.gguf", "t.txt", "logits")
    )
    result = ns.quantize(model, ours, size="Q4_K_M")
    ns.convert(model, wide, "fp16", inputs=TEXTS[:1])
    run(llama_cpp / "llama-quantize", wide, theirs, "Q4_K_M", 1)
    text.write_text("\n\n".join(HELD_OUT))
    options = ("-c", 64, "-b", 64, "-t", 1, "--kl-divergence-base", logits)
    run(llama_cpp / "llama-perplexity", "-m", wide, "-f", text, *options)
    printed = (run(llama_cpp / "llama-perplexity", "-m", file, *options, "--kl-divergence") for file in (ours, theirs))
    our_kl, their_kl = (float(re.search(r"Mean\s+KLD:\s+(\S+)", output)[1]) for output in printed)
    assert (result.runtime, result.met, ours.stat().st_size <= theirs.stat().st_size) == ("llama.cpp", True, True)
    assert our_kl == pytest.approx(result.held_out.kl, rel=0.5)
    assert our_kl < 0.7 * their_kl


@pytest.mark.parametrize(
    ("template", "verdict"),
    [
        ("{% for m in messages %}{{ m.content }}{{ unk_token }}\n{% endfor %}", "safe"),  # which the file now defines
        ("{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}", "safe"),
        ("{% for m in messages %}{{ '%s: %s' % (m.role, m.content) }}{% endfor %}", "risky"),
    ],
)
def test_the_chat_template_is_run_by_llama_cpps_own_engine(llama_cpp, tmp_path, template, verdict):
    tiny(tmp_path / "model", "llama3")
    (tmp_path / "model/chat_template.jinja").write_text(template)
    result = ns.convert(tmp_path / "model", tmp_path / "a.gguf", "fp32", inputs=TEXTS[:4])
    run = ns.diff(tmp_path / "model", tmp_path / "a.gguf", TEXTS[:4], runtime="llama.cpp")
    assert (result.verdict, run.verdict) == (verdict, verdict), run.text()
    assert ("chat template in llama.cpp" in run.text()) == (verdict == "risky")


@pytest.mark.parametrize("runtime", [None, "llama.cpp"])
def test_a_split_file_is_one_candidate_with_the_size_of_all_its_parts(llama_cpp, tmp_path, runtime):
    tiny(tmp_path / "model", "llama")
    ns.convert(tmp_path / "model", tmp_path / "whole.gguf", "Q8_0", inputs="a b")
    run(llama_cpp / "llama-gguf-split", "--split-max-tensors", 8, tmp_path / "whole.gguf", tmp_path / "part")
    ranking = ns.diff(tmp_path / "model", sorted(tmp_path.glob("*.gguf")), TEXTS[:4], runtime=runtime)
    table = ranking.table.set_index("name")
    assert (ranking.failures, table["kl"].nunique(), len(table)) == ({}, 1, 2)
    assert table.loc["part-00001-of-00003.gguf", "bytes"] == sum(part.stat().st_size for part in tmp_path.glob("part*"))
