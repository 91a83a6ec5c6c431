"""A candidate runs with its own tokenizer, template, processor, pooling and settings."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import nn

import numstab_core as ns
from tests.models import tiny

TEXTS = tiny.words(3)
TEMPLATE = "{% for message in messages %}[CLS] {{ message.content }} [SEP]{% endfor %}"


def parts(run):
    """The part that each finding on the candidate's files names."""
    messages = [finding.message for finding in run.findings if finding.kind in ("processing", "setting")]
    return [message.removeprefix("The candidate's ").partition(" is not ")[0] for message in messages]


def change(folder, name, **settings):
    path = folder / name
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def copied(folder):
    return shutil.copytree(folder, folder.with_name("candidate"))


def with_steps(folder, pooling="mean_tokens", further=("Normalize",)):
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), *((f"2_{kind}", kind) for kind in further)]
    listing = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in steps]
    (folder / "modules.json").write_text(json.dumps(listing))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    change(folder, "sentence_bert_config.json", max_seq_length=64)


def with_vocabulary(folder, vocabulary):
    transformers.BertTokenizer(str(tiny.lines(folder.with_name("vocab.txt"), vocabulary))).save_pretrained(folder)


@pytest.fixture
def encoder(tmp_path):
    model = tiny.saved(tmp_path / "reference", transformers.BertModel, **tiny.FOR_TEXT)
    with_steps(tmp_path / "reference")
    return model, tmp_path / "reference", copied(tmp_path / "reference")


@pytest.fixture
def writer(tmp_path):
    tiny.saved(tmp_path / "reference", transformers.LlamaForCausalLM, **tiny.FOR_TEXT, max_position_embeddings=64)
    (tmp_path / "reference/chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "reference", copied(tmp_path / "reference")


def lowest_cosine(run):
    return run.details["output"]["metrics"]["lowest_cosine"]


def cls_against_mean(model):
    states = [model(**tiny.tokenizer()(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    return min(float(F.cosine_similarity(tokens[0], tokens.mean(0), 0)) for tokens in states)


def test_another_pooling_is_run_and_named(encoder):
    model, reference, candidate = encoder
    with_steps(candidate, "cls_token")
    run = ns.diff(reference, candidate, TEXTS)
    assert (run.verdict, parts(run), len(run.findings)) == ("unsafe", ["pooling"], 1)
    assert lowest_cosine(run) == pytest.approx(cls_against_mean(model), abs=1e-5)


@pytest.mark.parametrize(
    ("further", "verdict", "words"),
    [((), "unsafe", "mean without Normalize"), (("Dense", "Normalize"), "risky", "The candidate's Dense step")],
)
def test_the_steps_after_pooling_count(encoder, further, verdict, words):
    _, reference, candidate = encoder
    with_steps(candidate, further=further)
    run = ns.diff(reference, candidate, TEXTS)
    assert (run.verdict, words in run.findings[0].message) == (verdict, True)


@pytest.mark.parametrize(("cut_at", "verdict"), [(4, "unsafe"), (32, "risky")])
def test_another_max_seq_length_is_named_whether_or_not_an_input_reaches_it(encoder, cut_at, verdict):
    _, reference, candidate = encoder
    change(candidate, "sentence_bert_config.json", max_seq_length=cut_at)
    run = ns.diff(reference, candidate, TEXTS)
    assert (run.verdict, parts(run)) == (verdict, ["max_seq_length"])


def test_another_tokenizer_is_run_and_no_module_is_blamed_for_it(encoder):
    model, reference, candidate = encoder
    with_vocabulary(candidate, tiny.VOCABULARY[:5] + tiny.VOCABULARY[:4:-1])
    run = ns.diff(reference, candidate, TEXTS[0])
    assert (run.verdict, parts(run), len(run.findings)) == ("unsafe", ["tokenizer"], 1)
    tokenizers = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (reference, candidate))
    x, y = (model(**tokenizer(TEXTS[0], return_tensors="pt")).last_hidden_state.mean(1) for tokenizer in tokenizers)
    assert lowest_cosine(run) == pytest.approx(float(F.cosine_similarity(x, y)), abs=1e-5)


def test_a_tokenizer_that_the_given_ids_pass_by_is_still_compared(encoder):
    _, reference, candidate = encoder
    ids = {"input_ids": torch.arange(5, 25)[None]}
    assert ns.diff(reference, candidate, ids).verdict == "safe"
    with_vocabulary(candidate, tiny.VOCABULARY[:5] + tiny.VOCABULARY[:4:-1])
    run = ns.diff(reference, candidate, ids)
    assert (run.verdict, parts(run)) == ("risky", ["tokenizer"])


def test_a_damaged_tokenizer_holds_the_verdict(encoder):
    _, reference, candidate = encoder
    (candidate / "tokenizer.json").write_text("{}")
    run = ns.diff(reference, candidate, TEXTS)
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["The candidate's tokenizer"])


def test_a_candidate_without_files_uses_the_references_and_says_so(encoder):
    model, reference, _ = encoder
    model.save_pretrained(reference.with_name("bare"))
    run = ns.diff(reference, reference.with_name("bare"), TEXTS)
    assert (run.verdict, run.findings) == ("safe", ())
    assert "the candidate used the reference's tokenizer and pooling." in run.evidence


@pytest.mark.parametrize("output_kind", [None, "logits"])
def test_files_that_differ_only_in_bytes_raise_no_alarm(writer, output_kind):
    reference, candidate = writer
    (candidate / "chat_template.jinja").write_text(
        "{# the same #}" + TEMPLATE.replace("message ", "turn ").replace("message.", "turn.")
    )
    change(candidate, "tokenizer.json")
    change(
        candidate, "generation_config.json", eos_token_id=[2], temperature=0.5, do_sample=True, repetition_penalty=1.0
    )
    run = ns.diff(reference, candidate, TEXTS[0], output_kind=output_kind)
    assert (run.verdict, run.findings) == ("safe", ())


def test_a_template_that_gives_other_token_counts_says_why_nothing_lines_up(writer):
    reference, candidate = writer
    (candidate / "chat_template.jinja").write_text(TEMPLATE.replace("[CLS]", "[CLS] [CLS]"))
    run = ns.diff(reference, candidate, "abc def")
    assert (run.verdict, parts(run), len(run.findings)) == ("unsafe", ["chat template"], 1)
    assert "9 tokens for the reference's 8. So the two outputs cannot be lined up" in run.findings[0].message


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("generation_config.json", {"eos_token_id": [2, 3]}),
        ("generation_config.json", {"repetition_penalty": 1.3}),
        ("config.json", {"max_position_embeddings": 48}),
        ("config.json", {"eos_token_id": 3}),
        ("tokenizer_config.json", {"padding_side": "left"}),
        ("tokenizer_config.json", {"model_max_length": 48}),
    ],
)
def test_a_setting_that_no_logit_shows_holds_the_verdict(writer, file, settings):
    reference, candidate = writer
    change(candidate, file, **settings)
    if file == "config.json":
        (candidate / "generation_config.json").unlink()
    run = ns.diff(reference, candidate, "abc def")
    assert (run.verdict, parts(run)) == ("risky", list(settings))
    assert any(check.status != "passed" for check in run.checks)


def test_a_token_that_is_only_ever_written_must_be_the_same(writer):
    reference, candidate = writer
    with_vocabulary(candidate, [*tiny.VOCABULARY, "extra"])
    assert parts(ns.diff(reference, candidate, "abc def")) == []
    with_vocabulary(reference, [*tiny.VOCABULARY, "unusual"])
    assert "vocabulary" in parts(ns.diff(reference, candidate, "abc def"))


@pytest.mark.parametrize(
    ("labels", "verdict", "named"),
    [(["YES", "NO"], "safe", []), (["no", "yes"], "unsafe", ["id2label"]), (["cat", "dog"], "risky", ["id2label"])],
)
def test_logits_are_compared_by_the_names_of_their_labels(tmp_path, labels, verdict, named):
    def decided(model):
        model.classifier.bias[0] += 20

    reference = tmp_path / "reference"
    settings = tiny.FOR_TEXT | {"id2label": {0: "yes", 1: "no"}}
    tiny.saved(reference, transformers.BertForSequenceClassification, decided, **settings)
    change(copied(reference), "config.json", id2label=dict(enumerate(labels)), label2id=None)
    run = ns.diff(reference, tmp_path / "candidate", TEXTS)
    assert (run.verdict, parts(run)) == (verdict, named)


def test_another_image_processor_is_run_and_named(tmp_path):
    reference = tmp_path / "reference"
    settings = tiny.SMALL | {"image_size": 16, "patch_size": 8, "initializer_range": 0.4, "num_labels": 5}
    model = tiny.saved(reference, transformers.ViTForImageClassification, **settings)
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    change(reference, "preprocessor_config.json", **processor)
    pixels = torch.randint(256, (16, 16, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    Image.fromarray(pixels.numpy()).save(picture := tmp_path / "picture.png")

    change(candidate := copied(reference), "preprocessor_config.json", do_normalize=True)
    assert ns.diff(reference, candidate, data=picture).findings == ()
    change(candidate, "preprocessor_config.json", do_normalize=False)
    run = ns.diff(reference, candidate, data=picture)
    plain = pixels.permute(2, 0, 1)[None] / 255
    expected, given = (model(values).logits.log_softmax(-1) for values in (2 * plain - 1, plain))
    assert (run.verdict, parts(run)) == ("unsafe", ["image processor"])
    assert run.details["output"]["kl"] == pytest.approx(float((expected.exp() * (expected - given)).sum()), rel=1e-3)


class Export(nn.Module):
    """An encoder as it is exported. With `pools`, it gives its first token as the text's embedding too."""

    def __init__(self, model, pools):
        super().__init__()
        self.model, self.pools = model, pools

    def forward(self, input_ids, attention_mask):
        states = self.model(input_ids, attention_mask).last_hidden_state
        return (states, F.normalize(states[:, 0])) if self.pools else states


def export(model, path, pools=False):
    names = ["input_ids", "attention_mask"]
    outputs = ["token_embeddings", "sentence_embedding"] if pools else ["last_hidden_state"]
    inputs = tiny.tokenizer()(["abc", "abc def"], return_tensors="pt", padding=True)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Export(model, pools).eval(),
            tuple(inputs[name] for name in names),
            path,
            input_names=names,
            output_names=outputs,
            dynamic_axes={name: {0: "batch", 1: "tokens"} for name in names},
            dynamo=False,
        )
    return path


def test_a_graph_runs_with_the_files_beside_it(encoder):
    model, reference, candidate = encoder
    graph = export(model, candidate / "model.onnx")
    reference_graph = shutil.copy(graph, reference)
    for original in (reference, reference_graph):
        with_steps(candidate)
        tiny.tokenizer().save_pretrained(candidate)
        assert ns.diff(original, graph, TEXTS).verdict == "safe"
        with_steps(candidate, "cls_token")
        with_vocabulary(candidate, tiny.VOCABULARY[:5] + tiny.VOCABULARY[:4:-1])
        run = ns.diff(original, graph, TEXTS)
        assert (run.verdict, parts(run), len(run.findings)) == ("unsafe", ["tokenizer", "pooling"], 2)


def test_a_graph_that_pools_by_itself_is_judged_by_that(encoder):
    model, reference, candidate = encoder
    run = ns.diff(reference, export(model, candidate / "model.onnx", pools=True), TEXTS)
    assert run.verdict == "unsafe"
    assert lowest_cosine(run) == pytest.approx(cls_against_mean(model), abs=1e-4)


def test_an_adapter_that_is_not_applied_holds_the_verdict(writer):
    reference, candidate = writer
    change(candidate, "adapter_config.json", peft_type="LORA")
    run = ns.diff(reference, candidate, "abc def")
    assert (run.verdict, [entry.name for entry in run.skipped]) == ("risky", ["The candidate's adapter"])


@pytest.mark.parametrize("has_config", [True, False])
def test_files_that_were_converted_to_fp16_are_run_in_it(tmp_path, has_config):
    def loud(model):
        model.model.layers[0].mlp.up_proj.weight *= 300
        model.model.layers[0].mlp.down_proj.weight *= 300

    reference, candidate = tmp_path / "reference", tmp_path / "candidate"
    model = tiny.saved(reference, transformers.LlamaForCausalLM, loud, **tiny.FOR_TEXT).half()
    model.save_pretrained(candidate)
    if not has_config:
        (candidate / "config.json").unlink()
    ids = {"input_ids": torch.arange(5, 25)[None]}
    assert not model(**ids).logits.isfinite().all()
    assert ns.diff(reference, candidate, ids).verdicts == {"fp16": "unsafe"}
    assert ns.diff(reference, candidate, ids, format="fp32").verdicts == {"fp32": "safe"}


def test_another_audio_processor_is_run_and_named(tmp_path):
    reference = tmp_path / "reference"
    convolutions = {"conv_dim": (8, 8), "conv_stride": (40, 8), "conv_kernel": (40, 8), "conv_bias": True}
    settings = tiny.SMALL | convolutions | {"feat_extract_norm": "layer", "vocab_size": 12, "initializer_range": 0.4}
    tiny.saved(reference, transformers.Wav2Vec2ForCTC, **settings)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(reference)
    change(copied(reference), "preprocessor_config.json", do_normalize=False)
    clip = Path(ns.__path__[0], "models/inputs/speech/1_weather.ogg")
    run = ns.diff(reference, tmp_path / "candidate", data=clip)
    assert (run.verdict, parts(run), len(run.findings)) == ("unsafe", ["audio processor"], 1)
