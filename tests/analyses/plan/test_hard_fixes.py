"""Every known forward failure gets a fix in its own format, which plain torch bears out."""

import copy

import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.examples.gallery import GALLERY
from tests.analyses.plan.test_plan import applied, kl_between, size
from tests.models import failures, reports

CASES = {
    case.name: (lambda case=case: case.build(False), case.format)
    for case in reports.CASES
    if case.name in ("moe_selection_bias", "reranker_ties", "graph_sum_stalls", "alibi_from_zero")
}
CASES |= {
    name: (case, "bf16" if "Format: bfloat16" in case.__doc__ else "fp16")
    for name, case in vars(failures).items()
    if callable(case) and "Pass: forward" in str(case.__doc__)
}
CASES |= {
    name: (
        lambda own=exhibit: (own.load().module, (own.inputs(),)),
        "bf16" if name in ("positions", "sum", "variance") else "fp16",
    )
    for name, exhibit in GALLERY.items()
}


@torch.no_grad()
def sqnr(model, fixed, inputs):
    true = model(*inputs).double()
    return float(10 * torch.log10(true.square().sum() / (true - fixed(*inputs)).square().sum()))


@pytest.mark.parametrize("name", CASES)
def test_it_is_fixed_in_its_own_format(name):
    build, format = CASES[name]
    model, inputs = build()
    fix = next(fix for fix in ns.plan(model, inputs, format).fixes if fix.format == format)
    assert (fix.met, len(fix.modules) <= 2) == (True, True)
    assert sqnr(model, applied(fix.code, model), inputs) >= 30


def test_a_router_keeps_its_bias_wide_and_its_matrices_narrow():
    model, inputs = CASES["moe_selection_bias"][0]()
    fixed = applied(ns.plan(model, inputs, "bf16").code, model)
    assert (fixed.router.offset.dtype, fixed.router.experts.dtype) == (torch.float32, torch.bfloat16)
    assert size(fixed) < 0.52 * size(model)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.query, self.key, self.value, self.out = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        scores = (self.query(x) * 300) @ (self.key(x) * 300).T
        return self.out((scores / 720_000).softmax(-1) @ self.value(x))


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: nn.Sequential(nn.Linear(64, 64), inner)])
def test_only_the_ops_between_the_layers_are_widened(wrap):
    model, x = wrap(Attention()), 3 * torch.randn(16, 64)
    assert not copy.deepcopy(model).half()(x.half()).isfinite().all()
    plan = ns.plan(model, x)
    assert (plan.met, plan.fixes[0].format, plan.bytes) == (True, "fp16", size(model) // 2)
    assert sqnr(model, applied(plan.code, model), (x,)) > 50


def test_where_nothing_can_stay_narrow_the_plan_says_so():
    plan = ns.plan(failures.Chain(wave=torch.sin), 1e4 + torch.arange(64) / 7, "fp16")
    assert (plan.met, "nothing that the search then took back to fp16" in plan.evidence) == (False, True)


def overflowing_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, tie_word_embeddings=False, **sizes))
    for weight in (model.model.embed_tokens.weight, *(layer.mlp.down_proj.weight for layer in model.model.layers)):
        weight.data *= 1e6 if weight.shape[0] == 50 else 3e5
    return model.eval(), [{"input_ids": torch.randint(50, (1, 12))} for _ in range(2)]


def test_a_rescaled_model_is_the_same_after_saving(tmp_path):
    model, batches = overflowing_llama()
    fix = next(fix for fix in ns.plan(model, batches).fixes if fix.kind == "rescale")
    (fixed := applied(fix.code, model)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert loaded.model.norm.variance_epsilon == fixed.model.norm.variance_epsilon < 1e-6
    assert kl_between(model, loaded, **batches[1]) < 1e-5


def test_a_rescale_that_is_not_all_in_the_weights_refuses_to_be_saved(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    model[0].weight.data *= 2e4
    fix = next(fix for fix in ns.plan(model, 3 * torch.randn(16, 8)).fixes if fix.kind == "rescale")
    assert "cannot be saved" in fix.summary
    with pytest.raises(RuntimeError, match="apply it after each load"):
        torch.save(applied(fix.code, model).state_dict(), tmp_path / "weights.pt")
