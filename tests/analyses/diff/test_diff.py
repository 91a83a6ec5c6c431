import copy
import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from tests.analyses.diff import ports
from tests.analyses.diff.ports import INPUTS, Rewritten, planted
from tests.analyses.quantize.library import kl, token_batches
from tests.cli.driving import numstab
from tests.models import tiny

LLAMA = ports.llama()
LAYERS = "model.layers"


def faulty(run):
    return [finding.name for finding in run.findings if finding.kind in ("divergence", "precision")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("fault", "module", "words"),
    [
        (ports.activation, f"{LAYERS}.1.mlp.act_fn", "first op that differs is gelu"),
        (ports.eps, f"{LAYERS}.2.input_layernorm", "add with 0.0001 (modeling_llama.py:"),
        (ports.rope_base, "model.rotary_emb", "The weights differ, in inv_freq"),
        (ports.rope_interleaving, f"{LAYERS}.1.self_attn", "(ports.py:"),
        (ports.missing_scale, f"{LAYERS}.0.self_attn", "scaled_dot_product_attention with 1 "),
        (ports.missing_bias, f"{LAYERS}.1.self_attn.v_proj", "the candidate has no bias"),
        (ports.transposed, f"{LAYERS}.2.self_attn.o_proj", "It is the reference transposed"),
        (ports.swapped_weights, f"{LAYERS}.0.mlp.gate_proj", "The weights differ"),
        (ports.swapped_in_code, f"{LAYERS}.2.mlp", "passes to model.layers.2.mlp.act_fn"),
        (ports.mask_off_by_one, f"{LAYERS}.2.self_attn", "is right only at index 23 of 24"),
        (ports.scaled_result, f"{LAYERS}.1.mlp", "times 0.5"),
    ],
)
def test_a_planted_fault_is_named_first_and_alone_in_any_format(fault, module, words, dtype):
    run = ns.diff(LLAMA, planted(LLAMA, fault).to(dtype), INPUTS)
    assert run.details["first_divergence"] == module
    assert faulty(run) == [module, *[module.replace("gate", "up")] * (fault is ports.swapped_weights)]
    assert words in run.findings[0].message
    assert run.verdict != "safe"


def test_a_forgotten_upcast_is_rounding_and_not_mathematics():
    def large(model):
        model.model.layers[2].mlp.down_proj.weight *= 3000

    reference = planted(LLAMA, large)
    assert faulty(ns.diff(reference, copy.deepcopy(reference).half(), INPUTS)) == []
    run = ns.diff(reference, planted(reference, ports.no_upcast).half(), INPUTS)
    assert (run.findings[0].kind, run.details["first_divergence"], run.verdict) == ("precision", "model.norm", "unsafe")


def test_a_massive_activation_is_not_taken_for_a_mask():
    def massive(model):
        model.model.layers[0].mlp.down_proj.weight[7] *= 2.0**21

    assert faulty(ns.diff(planted(LLAMA, massive), inputs=INPUTS, format="bf16")) == []


def test_a_cast_to_16_bits_hidden_in_an_fp32_model_is_rounding_too():
    port = copy.deepcopy(LLAMA)
    port.model.layers[1].mlp.register_forward_hook(lambda module, args, result: result.bfloat16().float())
    assert [(f.kind, f.name) for f in ns.diff(LLAMA, port, INPUTS).findings] == [("precision", f"{LAYERS}.1.mlp")]


def test_several_faults_are_all_named_innermost_first_and_the_kl_is_plain_torchs():
    port = planted(LLAMA, ports.scaled_result, ports.activation, ports.eps)
    run = ns.diff(LLAMA, port, INPUTS)
    assert faulty(run) == [f"{LAYERS}.1.mlp.act_fn", f"{LAYERS}.1.mlp", f"{LAYERS}.2.input_layernorm"]
    assert run.details["output"]["kl"] == pytest.approx(kl(LLAMA, port, [INPUTS]), rel=1e-3)


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + self.eps)


@pytest.mark.parametrize(("ours", "theirs"), [(1e-6, 1e-3), (1e-3, 1e-6)])
def test_an_eps_is_set_against_the_other_eps_however_small_that_is(ours, theirs):
    run = ns.diff(Norm(ours), Norm(theirs), torch.randn(8, 32, generator=torch.manual_seed(0)))
    assert re.search(f"is add with {theirs:g} .* the reference has add with {ours:g} ", run.findings[0].message)


def test_an_eps_that_the_output_hides_is_still_risky():
    run = ns.diff(LLAMA, planted(LLAMA, ports.eps).half(), INPUTS)
    assert (run.details["output"]["kl"] < 1e-4, run.verdict) == (True, "risky")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_rewritten_model_is_lined_up_by_its_values(dtype):
    port = Rewritten(LLAMA).to(dtype)
    run = ns.diff(LLAMA, port, INPUTS)
    assert (run.verdict, faulty(run)) == ("safe", [])
    assert {"name": "stack.0.mix.qkv", "reason": "only in the candidate"} in run.details["unmatched"]
    port.stack[0].n2.eps, port.stack[1].mix.interleaved, port.stack[2].ff.act = 1e-2, True, torch.relu
    run = ns.diff(LLAMA, port, INPUTS)
    assert faulty(run) == [f"{LAYERS}.0.post_attention_layernorm", f"{LAYERS}.1.self_attn", f"{LAYERS}.2.mlp"]
    assert "the candidate's stack.2.ff" in run.findings[2].message
    assert "relu (ports.py:" in run.findings[2].message


def test_differences_that_cancel_are_no_fault_and_hide_none():
    def permuted(model):
        mlp, order = model.model.layers[0].mlp, torch.randperm(48)
        mlp.gate_proj.weight.data, mlp.up_proj.weight.data = mlp.gate_proj.weight[order], mlp.up_proj.weight[order]
        mlp.down_proj.weight.data = mlp.down_proj.weight[:, order]

    assert ns.diff(LLAMA, planted(LLAMA, permuted).half(), INPUTS).findings == ()
    assert faulty(ns.diff(LLAMA, planted(LLAMA, permuted, ports.activation), INPUTS)) == [f"{LAYERS}.1.mlp.act_fn"]


def test_a_map_pairs_names_and_the_models_are_left_alone():
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8))
    port = nn.Sequential()
    for name, module in zip(("m0", "m1", "m2"), copy.deepcopy(reference), strict=True):
        port.add_module(name, module)
    port.m0.bias.data += 1
    before = copy.deepcopy(port.state_dict())
    run = ns.diff(reference, port, torch.randn(16, 8), map=["m="])
    assert (faulty(run), run.details["unmatched"]) == (["0"], [])
    assert "plus 1" in run.findings[0].message
    assert all(torch.equal(tensor, before[name]) for name, tensor in port.state_dict().items())
    assert not port.m0._forward_hooks


def test_a_candidate_that_raises_or_gives_another_shape_is_unsafe():
    reference = nn.Sequential(nn.Linear(8, 8))
    for port, words in ((nn.Linear(4, 8), "it raises"), (nn.Linear(8, 4), "another shape")):
        run = ns.diff(reference, nn.Sequential(port), torch.ones(2, 8))
        assert (run.verdict, words in run.findings[0].message) == ("unsafe", True)


@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2", "google-t5/t5-small"]
)
@pytest.mark.parametrize(
    "how", [{"format": "fp16"}, {"format": "bf16"}, {"itself": "attention"}, {"itself": "batched"}]
)
def test_real_models_raise_no_alarm(hub_model, model, how):
    text = "translate English to German: The weather turned cold in the night, and by morning the pond was frozen."
    run = ns.diff(hub_model(model), inputs=text, **how)
    assert (faulty(run), run.details["first_divergence"], run.coverage.complete) == ([], None, True)
    assert run.verdict == "safe" or (how == {"format": "bf16"} and run.findings[0].kind == "rounding")
    assert len(run.table) > 50


def test_a_cache_agrees_and_a_module_that_looks_ahead_or_at_its_batch_does_not():
    def across(axis):
        def plant(model):
            model.model.layers[1].mlp.register_forward_hook(
                lambda m, args, result: result - result.mean(axis, keepdim=True) / 9
            )

        return planted(LLAMA, plant)

    for itself, axis in (("cached", 1), ("batched", 0)):
        assert ns.diff(LLAMA, inputs=INPUTS, itself=itself).verdict == "safe"
        assert faulty(ns.diff(across(axis), inputs=INPUTS, itself=itself)) == [f"{LAYERS}.1.mlp"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    def plant(model):
        model.model.layers[1].mlp.down_proj.weight[:, ::32] *= 30
        model.model.layers[1].mlp.up_proj.weight[::32] /= 30

    folder, sizes = (
        tmp_path_factory.mktemp("llama"),
        {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.1},
    )
    return folder, tiny.saved(
        folder, transformers.LlamaForCausalLM, plant, **tiny.FOR_TEXT | sizes | {"num_key_value_heads": 1}
    )


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8", "NVFP4"])
def test_a_quantised_folder_has_the_kl_that_its_own_loader_gives(stored, tmp_path, scheme):
    ns.quantize(stored[0], tmp_path, scheme, rounding="nearest", inputs=token_batches(4))
    batches = token_batches(3, seed=1)
    run = ns.diff(stored[0], tmp_path, batches)
    expected = kl(stored[1], transformers.AutoModelForCausalLM.from_pretrained(tmp_path), batches)
    assert run.details["output"]["kl"] == pytest.approx(expected, rel=0.1)
    assert (run.details["first_divergence"], run.coverage.complete) == (None, True)
    assert "perplexity" in run.details["output"]
    if scheme == "W4A16":
        assert (run.findings[0].kind, run.findings[0].name) == ("quantisation", f"{LAYERS}.1.mlp.down_proj")


def test_activations_that_a_config_declares_are_rounded_or_hold_the_verdict(stored, tmp_path):
    ns.convert(stored[0], tmp_path, "fp8_e4m3:channel")
    config = json.loads((tmp_path / "config.json").read_text())

    def diff_with(settings):
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        return ns.diff(stored[0], tmp_path, INPUTS, risky_kl=1, unsafe_kl=2)

    def modelopt(module):
        layers = {module: {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}

    settings = config["quantization_config"]
    weights_alone = diff_with(settings)
    by_a_parent = diff_with(modelopt(LAYERS))
    assert "the activations in fp8_e4m3:token that it declares" in by_a_parent.evidence
    assert by_a_parent.details["output"]["kl"] > weights_alone.details["output"]["kl"]
    settings["config_groups"]["group_0"]["output_activations"] = {"num_bits": 4, "type": "int", "strategy": "token"}
    assert (weights_alone.verdict, diff_with(settings).verdict) == ("safe", "risky")


def test_wrong_weights_in_a_quantised_folder_are_no_quantisation_but_folded_scales_are(stored, tmp_path):
    def wrong(model):
        model.model.layers[0].mlp.up_proj.weight *= 1.1
        model.model.layers[1].input_layernorm.weight += 1

    def folded(model):
        block, scales = model.model.layers[0], torch.linspace(0.5, 2, 64)
        block.post_attention_layernorm.weight /= scales
        block.mlp.up_proj.weight *= scales
        block.mlp.gate_proj.weight *= scales

    for change, expected in ((wrong, [f"{LAYERS}.0.mlp.up_proj", f"{LAYERS}.1.input_layernorm"]), (folded, [])):
        planted(stored[1], change).save_pretrained(tmp_path / change.__name__)
        ns.convert(tmp_path / change.__name__, folder := tmp_path / f"{change.__name__}-int8", "int8:group32")
        assert faulty(ns.diff(stored[0], folder, INPUTS)) == expected


class Outputs(nn.Linear):
    def __init__(self, make):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.make = make

    def forward(self, x):
        return self.make(super().forward(x))


@pytest.mark.parametrize(
    ("make", "verdict"),
    [
        (lambda y: {"logits": y, "bbox": y * 2, "index": y.argmax(-1)}, "safe"),
        (lambda y: {"logits": y, "bbox": y * -2, "index": y.argmax(-1)}, "unsafe"),
        (lambda y: {"logits": y, "index": y.argmax(-1)}, "risky"),
        (lambda y: {"logits": y, "boxes": y * 2}, "risky"),
        (lambda y: {"logits": y, "boxes": y * 2, "label": y.argmin(-1)}, "unsafe"),
        (lambda y: {"logits": y, "boxes": y * 2, "index": y.argmin(-1)}, "unsafe"),
    ],
)
def test_every_output_counts(make, verdict):
    reference = Outputs(lambda y: {"logits": y, "boxes": y * 2, "index": y.argmax(-1)})
    run = ns.diff(reference, Outputs(make), torch.randn(16, 8))
    assert (run.verdict, "rounding" in [finding.kind for finding in run.findings]) == (verdict, False)


def test_a_norm_folded_into_its_convolution_is_sound_in_fp16_and_training_mode_is_named():
    torch.manual_seed(0)
    reference, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval(), torch.randn(2, 3, 8, 8)
    reference[1].running_var.uniform_(0.5, 2)
    fused = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference[:2]), nn.Identity(), nn.ReLU()).half()
    assert faulty(ns.diff(reference, fused, x)) == []
    assert "in training mode" in ns.diff(reference, copy.deepcopy(reference).train(), x).findings[0].message


def test_a_model_that_turns_autocast_on_is_held_to_the_reference_under_it():
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = LLAMA

        def forward(self, input_ids):
            with torch.autocast("cpu", torch.bfloat16):
                return self.inner(input_ids)

    assert faulty(ns.diff(LLAMA, Wrapped(), INPUTS)) == []


def test_a_state_space_model_decodes_with_its_cache():
    model = transformers.MambaForCausalLM(transformers.MambaConfig(vocab_size=80, hidden_size=16, num_hidden_layers=2))
    inputs = INPUTS | {"attention_mask": torch.ones(1, 24, dtype=torch.long)}
    assert ns.diff(model.eval(), inputs=inputs, itself="cached").verdict == "safe"


def test_a_gguf_file_is_compared_and_run_in_the_layout_of_transformers(stored, tmp_path):
    model, names = copy.deepcopy(stored[1]), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    writer, kind = gguf.GGUFWriter(tmp_path / "model.gguf", "llama"), gguf.GGMLQuantizationType.Q8_0
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    for name, weight in model.named_parameters():
        values = weight.numpy().copy()
        if heads := {"q_proj": 2, "k_proj": 1}.get(name.split(".")[-2]):
            values = values.reshape(heads, 2, -1, 64).swapaxes(1, 2).reshape(values.shape)
        if weight.dim() > 1:
            values, weight.data = (
                gguf.quantize(values, kind),
                torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)),
            )
        writer.add_tensor(
            names.get_name(name, (".weight",)),
            np.ascontiguousarray(values),
            raw_dtype=kind if weight.dim() > 1 else None,
        )
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    run = ns.diff(stored[0], tmp_path / "model.gguf", INPUTS)
    of_the_weights = kl(stored[1], model, [INPUTS])
    assert of_the_weights < run.details["output"]["kl"] < 3 * of_the_weights  # its activations have 8 bits too
    assert run.verdicts == {"Q8_0": "risky"}
    assert [entry.name for entry in run.skipped] == ["The file's metadata"]
    compared = ns.compare(stored[0], tmp_path / "model.gguf")
    assert (compared.details["unmatched"], compared.table["sqnr_db"].min() > 30) == ([], True)


def test_the_command_finds_a_changed_config_and_its_result_opens_again(stored, tmp_path):
    ns.convert(stored[0], tmp_path / "port", "bf16")
    config = json.loads((tmp_path / "port/config.json").read_text())
    (tmp_path / "port/config.json").write_text(json.dumps(config | {"hidden_act": "gelu"}))
    done = numstab(
        "diff",
        stored[0],
        tmp_path / "port",
        "--text",
        "abc def ghi",
        "-o",
        tmp_path / "d.numstab",
        "--fail-on",
        "risky",
    )
    assert (done.exit_code, f"They first diverge at {LAYERS}.0.mlp.act_fn." in done.stdout) == (1, True)
    assert faulty(ns.load(tmp_path / "d.numstab")) == [f"{LAYERS}.{n}.mlp.act_fn" for n in (0, 1)]
    assert "Give a candidate" in numstab("diff", stored[0]).stderr
