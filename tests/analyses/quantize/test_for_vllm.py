"""What vLLM needs of a folder, checked without it. tests/vllm loads such folders with vLLM itself."""

import json

import pytest
from compressed_tensors.utils.match import match_name
from safetensors.torch import load_file

import numstab_core as ns
from numstab_core.engine.precision import WeightLayout
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind
from numstab_core.engine.quantising.schemes import PRESETS, parse_scheme
from numstab_core.exporters.compressed_tensors.module_patterns import module_patterns
from numstab_core.exporters.compressed_tensors.vllm_limits import vllm_notes
from tests.analyses.quantize import families
from tests.analyses.quantize.library import token_batches
from tests.cli.driving import numstab

INT4, INT8 = "int4:group64", "int8:channel"
LINEAR = Layer("model.layers.0.mlp.down_proj.weight", "Linear", LayerKind.LINEAR, WeightLayout.ROWS, (128, 256))


def bits_by_config(folder, name):
    """The bits that the folder's config gives a linear layer of this name, or None if it stays as it is."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    if any(match_name(name, pattern) for pattern in config["ignore"]):
        return None
    (bits,) = (
        group["weights"]["num_bits"]
        for group in config["config_groups"].values()
        if any(target == "Linear" or match_name(name, target) for target in group["targets"])
    )
    return bits


@pytest.mark.parametrize(
    ("family", "formats", "bits_by_name_in_vllm"),
    [
        ("qwen3_moe", INT4, {"model.layers.0.mlp.gate": None, "model.layers.0.mlp.experts.0.up_proj": 4}),
        (
            "qwen3_moe",
            {"*.self_attn.*_proj.*": INT4},
            {"model.layers.0.mlp.experts.0.up_proj": None, "model.layers.0.self_attn.q_proj": 4},
        ),
        ("mixtral", INT4, {"model.layers.1.block_sparse_moe.gate": None, "lm_head": None}),
        (
            "qwen3_5",
            {"*.mlp.*.weight": INT4, "*attn.*proj*.weight": INT8},
            {
                "language_model.model.layers.0.linear_attn.in_proj_z": 8,
                "language_model.model.layers.1.mlp.up_proj": 4,
                "language_model.lm_head": None,
                "visual.blocks.0.attn.qkv": None,
                "visual.blocks.0.attn.proj": 8,
            },
        ),
        (
            "gemma3",
            {"language_model*.0.*_proj.*": INT4, "vision_tower*_proj.weight": "fp8_e4m3:channel"},
            {
                "language_model.model.layers.0.self_attn.q_proj": 4,
                "language_model.model.layers.1.self_attn.q_proj": None,
                "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj": 8,
                "vision_tower.vision_model.encoder.layers.0.mlp.fc1": None,
            },
        ),
        (
            "bert",
            {"*.0.attention.self.*.weight": INT8, "*.dense.weight": INT4},
            {
                "model.encoder.layer.0.attention.output.query": 8,
                "model.encoder.layer.0.attention.output.dense": 4,
                "model.encoder.layer.1.attention.output.query": None,
            },
        ),
        (
            "roberta_classifier",
            {"*.0.*.dense.weight": INT8, "*.1.*.dense.weight": INT4},
            {"bert.encoder.layer.1.output.dense": 4},
        ),
    ],
)
def test_the_config_covers_each_layer_under_the_name_that_vllm_has_for_it(
    tmp_path, family, formats, bits_by_name_in_vllm
):
    families.saved(family, tmp_path / "model")
    ns.convert(tmp_path / "model", tmp_path / "out", formats)
    assert {name: bits_by_config(tmp_path / "out", name) for name in bits_by_name_in_vllm} == bits_by_name_in_vllm


def test_a_pattern_matches_no_other_module():
    names = ["proj", "model.proj", "model.layers.1.fc", "model.layers.11.fc", "model.layers.1.fc2", "mtp.layers.1.fc"]
    patterns = module_patterns({name: name for name in names}, "model")
    for name in names:
        assert [other for other in names if match_name(other, patterns[name])] == [name]


@pytest.mark.parametrize("preset", sorted(PRESETS.keys() - {"MXFP4A16"}))
def test_a_preset_needs_no_note(preset):
    assert vllm_notes([(LINEAR, parse_scheme(preset))], []) == []


@pytest.mark.parametrize(
    ("weights", "activations", "words"),
    [
        ("int4:tensor", None, "no scheme for int4:tensor weights,"),
        ("fp8_e4m3:block32", None, "no scheme for fp8_e4m3:block32 weights,"),
        ("MXFP4A16", None, "On Blackwell"),
        ("int8:group32", "int8:token", "no scheme for int8:group32 weights with int8:token"),
        ("int4:group32", "int8:tensor", "no scheme"),
        ("int4:group128", "fp8_e4m3:token", "only on Hopper"),
        ("fp8_e4m3:channel", "int8:token", "no scheme"),
        ("fp8_e4m3:block128x128", "fp8_e4m3:tensor", "no scheme"),
        ("nvfp4", "mxfp4", "no scheme"),
        ("mxfp4", "int8:token", "no scheme"),
    ],
)
def test_a_scheme_that_vllm_lacks_gets_one_note(weights, activations, words):
    (note,) = vllm_notes([(LINEAR, parse_scheme(weights, activations))] * 2, [])
    assert words in note


@pytest.mark.parametrize(
    ("family", "pattern", "format", "words"),
    [
        ("llama", "*_proj.*", "int4:tensor", "vLLM has no scheme for int4:tensor weights"),
        ("mixtral", "*.experts.*", "fp8_e4m3:channel", "vLLM cannot load experts in fp8_e4m3:channel"),
        ("mixtral", "*.self_attn.*", "nvfp4", "vLLM cannot load this model with its experts unquantised"),
    ],
)
def test_quantize_and_convert_both_say_what_vllm_cannot_load(tmp_path, family, pattern, format, words):
    families.saved(family, tmp_path / "model")
    inputs = token_batches(2, length=8)
    quantised = ns.quantize(tmp_path / "model", tmp_path / "out", format, rounding="nearest", inputs=inputs)
    announced = []
    converted = ns.convert(tmp_path / "model", tmp_path / "converted", {pattern: format}, announce=announced.append)
    for notes in (quantised.notes, converted.notes, announced):
        assert words in " ".join(notes)


def test_the_convert_command_says_so_even_if_it_then_writes_nothing(tmp_path):
    model = families.saved("llama", tmp_path / "model")
    model.model.norm.weight.data[0] = 1e6  # which the first pass over the weights refuses
    model.save_pretrained(tmp_path / "model")
    done = numstab("convert", tmp_path / "model", tmp_path / "out", "--format", "fp16", "--set", "*_proj.*=int4:tensor")
    assert "vLLM has no scheme for int4:tensor" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_named", [False, True])
def test_a_classifiers_pooler_stays_unquantised_unless_it_is_named(tmp_path, is_named):
    families.saved("bert_classifier", tmp_path / "model")
    formats = {"bert.pooler.dense.weight": INT4, "*": INT4} if is_named else INT4
    options = {"rounding": "nearest", "inputs": token_batches(2, length=8), "keep": "!pooler" if is_named else ()}
    results = {
        "converted": ns.convert(tmp_path / "model", tmp_path / "converted", formats),
        "quantised": ns.quantize(tmp_path / "model", tmp_path / "quantised", INT4, **options),
    }
    for folder, result in results.items():
        stored = load_file(tmp_path / folder / "model.safetensors")
        assert ("bert.pooler.dense.weight_packed" in stored) == is_named
        assert ("so that vLLM can load the folder: bert.pooler.dense" in " ".join(result.notes)) != is_named
