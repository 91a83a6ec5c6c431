"""vLLM loads what `convert` and `quantize` write, with each layer in its format, or else a note said it would not."""

import re

import pytest

import numstab_core as ns
from tests.analyses.quantize import families
from tests.analyses.quantize.library import token_batches
from tests.vllm.worker import RefusedError

INT4, INT8, FP8 = "int4:group64", "int8:channel", "fp8_e4m3:channel"
FUSED_AS = {
    "q_proj|k_proj|v_proj|query|key|value": "qkv_proj",
    "gate_proj|up_proj": "gate_up_proj",
    "in_proj_qkv|in_proj_z": "in_proj_qkvz",
    "in_proj_b|in_proj_a": "in_proj_ba",
}


def place(name):
    """Which layer this is, in the same words whether the files name it or vLLM does."""
    tower = "vision" if "vis" in name else "text"
    within_tower = re.search(r"\d+\..*|merger.*|pooler.*", name.removesuffix(".weight"))[0]
    if ".experts." in within_tower:
        return tower, within_tower.split(".")[0], "experts"
    parent, _, last = within_tower.rpartition(".")
    return tower, parent, next((fused for parts, fused in FUSED_AS.items() if last in parts.split("|")), last)


def warnings_of(result):
    return [note for note in result.notes if "vLLM" in note and not note.startswith("Left unquantised")]


def by_place(formats):
    return {place(name): format for name, format in formats.items()}


@pytest.mark.parametrize(
    ("family", "formats"),
    [
        ("llama", INT4),
        ("llama", {"*.0.mlp.*": INT8, "*.1.*_proj.*": INT4}),
        ("qwen3_moe", INT4),
        ("qwen3_moe", {"*.experts.*": INT4, "*.0.self_attn.*_proj.*": INT8}),
        ("qwen3_moe", {"*.self_attn.*_proj.*": INT4}),
        ("mixtral", INT4),
        ("mixtral", {"*.experts.*": INT8, "*.self_attn.*": INT4}),
        ("qwen3_5", INT4),
        ("qwen3_5", {"*language_model*_proj*": INT4}),
        ("qwen3_5", {"*.mlp.*.weight": INT4, "*attn.*proj*.weight": INT8}),
        ("gemma3", FP8),
        ("gemma3", INT4),
        ("gemma3", {"language_model*_proj.*": INT4}),
        ("gemma3", {"language_model*.0.*_proj.*": INT4, "vision_tower*_proj.weight": FP8}),
        ("bert", {"encoder.*.weight": INT4}),
        ("bert", {"*.0.attention.self.*.weight": INT8, "*.1.*.dense.weight": INT4}),
        ("bert", {"*.dense.weight": INT4}),
        ("bert_classifier", INT4),
        ("bert_classifier", {"*.attention.self.*.weight": INT8, "*.output.dense.weight": INT4}),
        ("roberta_classifier", INT4),
        ("roberta_classifier", {"*.attention.self.*.weight": INT8, "*.output.dense.weight": INT4}),
    ],
    ids=str,
)
def test_each_layer_gets_the_format_that_it_was_written_in(tmp_path, loaded_by_vllm, family, formats):
    families.saved(family, tmp_path / "model")
    done = ns.convert(tmp_path / "model", tmp_path / "out", formats)
    written = {name: format for name, format in done.formats.items() if ":" in format}
    written.pop("pooler.dense.weight", None)  # which vLLM's embedding model does not have
    loaded = {name: weights for name, (weights, _) in loaded_by_vllm(tmp_path / "out").items()}
    assert written
    assert by_place(loaded) == by_place(
        {name: format.replace("fp8_e4m3", "float8") for name, format in written.items()}
    )
    assert not warnings_of(done)


def quantized(family, folder, formats, **options):
    """Quantise the family's model into `folder`/out, and return the result."""
    families.saved(family, folder / "model")
    inputs = token_batches(2, length=8)
    return ns.quantize(folder / "model", folder / "out", formats, rounding="nearest", inputs=inputs, **options)


@pytest.mark.parametrize(
    ("family", "keep"), [("llama", ()), ("qwen3_moe", ()), ("qwen3_moe", "experts"), ("bert_classifier", ())]
)
def test_the_mix_that_quantize_chooses_loads(tmp_path, loaded_by_vllm, family, keep):
    done = quantized(family, tmp_path, f"{INT4},{INT8}", bits=6, keep=keep)
    loaded = {name: weights for name, (weights, _) in loaded_by_vllm(tmp_path / "out").items()}
    assert set(loaded.values()) == {INT4, INT8}
    assert by_place(loaded) == by_place(done.formats)
    assert not warnings_of(done)


@pytest.mark.parametrize(
    ("scheme", "weights", "inputs"),
    [
        ("W8A16", "int8:group128", None),
        ("W4A16_ASYM", "int4:group128:asym", None),
        ("W8A8", "int8:channel", "int8:token"),
        ("FP8", "float8:tensor", "float8:tensor"),
        ("FP8_DYNAMIC", "float8:channel", "float8:token"),
        ("FP8_BLOCK", "float8:block128x128", "float8:group128"),
        ("fp8_e4m3:block128x128", "float8:block128x128", None),
        ("NVFP4", "float4:tensor_group16", "float4:tensor_group16"),
        ("NVFP4A16", "float4:tensor_group16", None),
        ("MXFP4", "float4:group32", "float4:group32"),
    ],
)
def test_each_scheme_loads(tmp_path, loaded_by_vllm, scheme, weights, inputs):
    done = quantized("llama", tmp_path, scheme)
    assert by_place(loaded_by_vllm(tmp_path / "out")) == dict.fromkeys(by_place(done.formats), (weights, inputs))
    assert not warnings_of(done)


@pytest.mark.parametrize(
    ("family", "weights", "activations", "cause"),
    [
        ("llama", "int4:tensor", None, "No compressed-tensors compatible scheme"),
        ("llama", "int8:tensor", None, "No compressed-tensors compatible scheme"),
        ("llama", "fp8_e4m3:block32", None, "_get_scheme_from_parts"),
        ("llama", "int8:group32", "int8:token", "No compressed-tensors compatible scheme"),
        ("llama", "int4:group32", "int8:tensor", "No compressed-tensors compatible scheme"),
        ("llama", "nvfp4", "int8:token", "must also be NVFP4"),
        ("llama", "mxfp4", "fp8_e4m3:tensor", "input_scale"),
        ("mixtral", FP8, None, "For Fused MoE layers"),
        ("mixtral", "nvfp4", None, "no module or parameter named 'layers.0.mlp'"),
    ],
)
def test_what_a_note_warns_of_is_refused(tmp_path, loaded_by_vllm, family, weights, activations, cause):
    done = quantized(family, tmp_path, weights, activations=activations)
    with pytest.raises(RefusedError, match=cause):
        loaded_by_vllm(tmp_path / "out")
    assert warnings_of(done)
