"""Each fix's code is run here by plain torch, on inputs that the plan never saw."""

import copy
import math
import re

import pytest
import torch
import transformers
from torch import nn

import numstab_core as ns
from numstab_core.backends.torch.precision.python_code import python_code
from numstab_core.examples.transformer import load_example
from numstab_core.models.inputs.built_in_texts import SOURCES_AND_TARGETS


def applied(code, model):
    exec(code, namespace := {})  # noqa: S102
    return namespace["apply"](copy.deepcopy(model))


@torch.no_grad()
def kl_between(model, fixed, **inputs):
    p, q = (each(**inputs)["logits"].double().log_softmax(-1) for each in (model, fixed))
    return float((p.exp() * (p - q)).sum(-1).mean())


def size(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def test_flan_t5_is_fixed_in_fp16_at_little_more_than_half_its_size(hub_model, tmp_path):
    texts = ["translate English to German: The train leaves at noon.", "What is the capital of France?"]
    plan = ns.plan(folder := hub_model("google/flan-t5-small"), texts, "fp16", max_kl=1e-4)
    model = transformers.T5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    text, target = "Which planet is nearest to the sun, and how long is its year?", "Mercury, whose year has 88 days."
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, text_target=target, return_tensors="pt")
    working = [fix for fix in plan.fixes if fix.met and fix.format == "fp16"]
    assert {fix.kind for fix in working} == {"rescale", "keep"}
    assert plan.fixes[0] is working[0]
    written = model.generate(inputs.input_ids, max_new_tokens=6).tolist()
    for fix in working:
        fixed = applied(fix.code, model)
        assert max(fix.held_out.kl, kl_between(model, fixed, **inputs)) <= 1e-4
        assert fix.bytes == size(fixed) <= 0.56 * size(model)
        assert fixed.generate(inputs.input_ids, max_new_tokens=6).tolist() == written
    applied(next(fix for fix in working if fix.kind == "rescale").code, model).save_pretrained(tmp_path)
    loaded = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path).half()
    assert kl_between(model, loaded, **inputs) <= 1e-4


def test_a_rescale_has_room_where_a_peak_in_bf16_is_just_under_a_power_of_two(hub_model):
    folder = hub_model("google/flan-t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = SOURCES_AND_TARGETS[:6]
    batches = [dict(tokenizer(pair.text, text_target=pair.target, return_tensors="pt")) for pair in pairs]
    plan = ns.plan(folder, batches, "fp16")
    assert (plan.met, plan.fixes[0].kind) == (True, "rescale")


def test_distilgpt2_is_fixed_in_bf16_by_its_head(hub_model):
    texts = ["The committee will meet again on Friday to vote.", "In 1905, Einstein wrote four papers."]
    plan = ns.plan(folder := hub_model("distilbert/distilgpt2"), texts, "bf16")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        "Rain is due by noon, so take a coat.", return_tensors="pt"
    )
    assert (plan.met, plan.fixes[0].format) == (True, "bf16")
    assert "lm_head" in plan.fixes[0].modules
    assert (
        kl_between(model, applied(plan.code, model), **inputs)
        <= 1e-3
        < kl_between(model, copy.deepcopy(model).bfloat16(), **inputs)
    )


@pytest.fixture(scope="module")
def example():
    subject = load_example(several_batches=True)
    model, batches = subject.module, [batch.args for batch in subject.batches]
    before, calls = copy.deepcopy(model.state_dict()), []
    hook = model.register_forward_pre_hook(lambda _, args: calls.append(str(args[0].tolist())))
    plan = ns.plan(model, batches)
    hook.remove()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return model, plan, calls


def test_a_batch_is_run_at_most_40_times(example):
    *_, calls = example
    assert max(map(calls.count, calls)) <= 40


def test_the_search_never_sees_the_held_out_batches(example):
    model, plan, _ = example
    batches = [batch.args for batch in load_example(several_batches=True).batches]
    batches[1::2] = [(tokens.flip(1),) for (tokens,) in batches[1::2]]
    other = ns.plan(model, batches)
    assert {fix.code: fix.searched.kl for fix in other.fixes if fix.met} == {
        fix.code: fix.searched.kl for fix in plan.fixes if fix.met
    }
    assert other.held_out.kl != plan.held_out.kl


def test_every_fix_that_passes_needs_only_torch_and_holds_on_new_input(example):
    model, plan, _ = example
    tokens = torch.tensor([list(b"None of the plan's batches had this.")])
    assert not next(fix for fix in plan.fixes if (fix.kind, fix.format) == ("cast", "fp16")).met
    assert plan.met
    for fix in (fix for fix in plan.fixes if fix.met):
        assert re.findall(r"import (\w+)", fix.code) == ["torch"]
        assert kl_between(model, applied(fix.code, model), tokens=tokens) <= 1e-3


def test_a_plan_saves_and_loads_and_replaces_only_a_plan(example, tmp_path):
    plan, path = example[1], tmp_path / "plan.json"
    plan.save(path)
    plan.save(path)
    assert ns.Plan.load(path).to_json() == plan.to_json()
    path.write_text("{}")
    for act, cause in ((plan.save, "left alone"), (ns.Plan.load, "not a plan")):
        with pytest.raises(ns.NumstabError, match=cause):
            act(path)


def test_a_fix_is_saved_as_the_precision_that_its_code_is_written_from(example, tmp_path):
    example[1].save(tmp_path / "plan.json")
    fixes = ns.Plan.load(tmp_path / "plan.json").fixes
    assert {fix.kind for fix in fixes} >= {"cast", "keep"}
    assert [fix.precision for fix in fixes] == [fix.precision for fix in example[1].fixes]
    assert [python_code(fix.precision) for fix in fixes] == [fix.code for fix in fixes]


def test_a_fixed_model_holds_each_weight_in_the_format_that_its_precision_names(example):
    model, plan, _ = example
    for fix in plan.fixes:
        wide = tuple(f"{name}." for name, formats in fix.precision.modules.items() if formats.weights == "fp32")
        narrow = {"fp16": torch.float16, "bf16": torch.bfloat16}[fix.precision.model.weights]
        for name, parameter in applied(fix.code, model).named_parameters():
            assert parameter.dtype == (torch.float32 if name.startswith(wide) else narrow)


def healthy():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)), [torch.randn(8, 16) for _ in range(2)]


def test_a_healthy_model_is_simply_cast_and_one_batch_holds_nothing_out():
    model, batches = healthy()
    plan = ns.plan(model, batches[0])
    assert (plan.met, plan.fixes[0].kind, plan.bytes, plan.held_out) == (True, "cast", size(model) // 2, None)
    assert "nothing was held out" in plan.evidence


def test_a_budget_out_of_reach_is_said_to_be_so():
    plan = ns.plan(*healthy(), min_sqnr_db=200)
    assert not plan.met
    assert plan.held_out.sqnr_db == max(fix.held_out.sqnr_db for fix in plan.fixes)
    assert "No fix meets the budget" in repr(plan)


def test_a_fix_that_only_suits_the_searched_batch_fails():
    model, batches = healthy()
    plan = ns.plan(model, [batches[0], 1e6 * batches[1]])
    plain = next(fix for fix in plan.fixes if (fix.kind, fix.format) == ("cast", "fp16"))
    assert (plain.met, plain.searched.sqnr_db > 60, math.isnan(plain.held_out.sqnr_db)) == (False, True, True)
    assert (plan.met, plan.fixes[0].format) == (True, "bf16")


def test_an_activation_that_fits_without_headroom_is_still_fixed_and_names_stay_text():
    (model, batches), name = healthy(), "x'\"\n]; raise SystemExit #\\"
    model = nn.Sequential(*model[:2], nn.Linear(32, 4, bias=False))
    model.add_module(name, model._modules.pop("2"))
    with torch.no_grad():
        factor = 5e4 / model[0](batches[0]).abs().max()
        model[0].weight *= factor
        model[2].weight /= 16
    plan = ns.plan(model, batches[0])
    assert (plan.met, plan.fixes[0].format) == (True, "fp16")
    assert plan.fixes[0].kind != "cast"
    torch.testing.assert_close(applied(plan.code, model)(batches[0]).float(), model(batches[0]), rtol=0.01, atol=2)


@pytest.mark.parametrize("budget", [0, -1, math.nan, "small"])
def test_a_budget_must_be_a_positive_number(budget):
    with pytest.raises(ns.NumstabError, match="max_kl must be"):
        ns.plan(*healthy(), max_kl=budget)
