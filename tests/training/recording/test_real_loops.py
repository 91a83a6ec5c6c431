"""The recorder among other recorders, scalers, compilers, ranks and Hugging Face's Trainer; and over several runs."""

import copy
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import numstab_core as ns
from numstab_core.training.analysis.what_if import MixedPrecision, forecast
from tests.training.loops import Net, train


def norm_of(model):
    return float(torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).norm())


def one_step(model, recorder, scaler=None, running=None):
    """Gives the true norm, which is then clipped."""
    loss = (model if running is None else running)(torch.randn(4, 8)).square().mean()
    (scaler.scale(loss) if scaler else loss).backward()
    true = norm_of(model) / (scaler.get_scale() if scaler else 1)
    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    recorder.step(loss)
    model.zero_grad()
    return true


def norms(path):
    return ns.load(path).details["curves"]["grad_norm"]


def test_closing_one_recorder_leaves_another_working_and_the_last_takes_its_patches_off(tmp_path):
    originals, model = (torch.amp.GradScaler.scale, torch.autograd.backward), Net()
    first, second = ns.record(Net(), tmp_path / "a.numstab"), ns.record(model, tmp_path / "b.numstab")
    first.close()
    true = one_step(model, second, torch.amp.GradScaler("cpu"))
    second.close()
    assert norms(tmp_path / "b.numstab") == pytest.approx([true])
    assert (torch.amp.GradScaler.scale, torch.autograd.backward) == originals


def test_a_sharded_scaler_is_noticed(tmp_path):
    with ns.record(model := Net(), path := tmp_path / "a.numstab") as recorder:
        true = one_step(model, recorder, ShardedGradScaler("cpu"))
    assert (norms(path), ns.load(path).verdict) == (pytest.approx([true]), "safe")


@pytest.mark.parametrize("given", ["the original", "the compiled one"])
def test_under_compile_the_norm_is_taken_before_clipping(tmp_path, given):
    compiled = torch.compile(model := Net(), backend="aot_eager")
    with ns.record(model if given == "the original" else compiled, path := tmp_path / "a.numstab") as recorder:
        true = [one_step(model, recorder, running=compiled) for _ in range(3)]
    assert norms(path) == pytest.approx(true)


def spoil(step, model):
    model.second.weight *= math.nan if step == 4 else 1


def test_a_script_that_is_run_again_is_a_new_run_and_both_are_kept(tmp_path):
    train(path := tmp_path / "train.numstab", before=spoil)
    train(path, steps=3)
    latest, first = ns.load(path), ns.load(path, run=1)
    assert (latest.verdict, latest.details["curves"]["step"], first.findings[0].step) == ("safe", [0, 1, 2], 4)
    assert "run 2 of the 2 in the file" in latest.evidence
    assert "The run before it broke at step 4" in latest.evidence
    with pytest.raises(ns.NumstabError, match="holds 2 runs"):
        ns.load(path, run=3)


def test_a_run_goes_on_from_the_step_whose_weights_it_has(tmp_path):
    saved = {}

    def save_and_spoil(step, model):
        saved[step] = copy.deepcopy(model)
        spoil(step, model)

    train(path := tmp_path / "train.numstab", before=save_and_spoil)
    model, _ = train(path, steps=4, model=saved[3])
    train(path, steps=1, model=model)
    run = ns.load(path)
    assert (run.verdict, run.details["curves"]["step"], "in the file" in run.evidence) == (
        "safe",
        list(range(8)),
        False,
    )


def classifier_run(path, dtype=None):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)), torch.randn(64, 16)
    optimizer, labels, peaks = torch.optim.Adam(model.parameters(), 2e-2), x[:, :4].argmax(1), []
    with ns.record(model, path, optimizer) as recorder:
        for _ in range(100):
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            peaks.append(max(float(weight.grad.abs().max()) for weight in model.parameters()))
            optimizer.step()
            recorder.step(loss)
            optimizer.zero_grad()
    return ns.load(path), peaks


def test_the_advised_loss_scale_holds_for_every_step(tmp_path):
    run, peaks = classifier_run(tmp_path / "train.numstab")
    window = forecast(run, MixedPrecision()).window
    assert max(peaks) > 1000 * peaks[-1]
    assert window.recommended <= window.max < 65504 / max(peaks)


def test_no_fixed_scale_is_advised_for_a_run_that_spans_too_much(tmp_path):
    with ns.record(model := nn.Linear(64, 64), path := tmp_path / "train.numstab", every=1) as recorder:
        for step in range(12):
            (loss := model(torch.randn(8, 64)).square().mean() * 10.0**-step).backward()
            recorder.step(loss)
            model.zero_grad()
    window = forecast(ns.load(path), MixedPrecision()).window
    assert (window.recommended, window.advice.startswith("No fixed loss scale")) == (None, True)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_healthy_run_is_not_judged_by_an_fp16_that_it_does_not_use(tmp_path, dtype):
    run, _ = classifier_run(tmp_path / "train.numstab", dtype)
    assert (run.verdict, run.verdicts["fp16"]) == ("safe", "safe"), "in fp16 it would have a scaler"
    assert not any("bf16" in finding.advice for finding in run.findings if finding.format == "fp16")
    run.save(tmp_path / "saved.numstab")
    assert ns.load(tmp_path / "saved.numstab").verdict == "safe"


@pytest.mark.parametrize(
    ("ending", "verdict"),
    [([1, math.inf], "safe"), ([math.nan, 1, math.nan], "safe"), ([1, math.nan], "risky"), ([math.nan] * 2, "unsafe")],
)
def test_a_trainer_s_log_that_ends_on_a_bad_norm(tmp_path, ending, verdict):
    history = [{"step": step, "loss": 2.0, "grad_norm": norm} for step, norm in enumerate([1] * 20 + ending, 1)]
    (path := tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": history}))
    assert ns.load(path).verdict == verdict


def test_the_callback_records_what_the_trainer_logs_with_accumulation_and_lora(tmp_path):
    def trainer():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(task_type="CAUSAL_LM"))
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (36, 8))]
        steps = {"max_steps": 6, "logging_steps": 1, "save_steps": 3, "gradient_accumulation_steps": 3}
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path, 2, max_grad_norm=1e-3, learning_rate=1e-2, **steps, **quiet
        )
        return transformers.Trainer(
            model, arguments, train_dataset=data, callbacks=[ns.RecorderCallback(path, every=2)]
        )

    path = tmp_path / "train.numstab"
    (first := trainer()).train()
    run, logged = ns.load(path), first.state.log_history[:6]
    for key in ("loss", "grad_norm", "learning_rate"):
        assert run.details["curves"][key] == pytest.approx([entry[key] for entry in logged], rel=1e-3)
    assert (run.verdict, run.table["name"].str.contains(r"lora_B.*\.weight\.grad").any()) == ("safe", True)
    trainer().train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert (ns.load(path).details["curves"]["step"], "resumed" in ns.load(path).evidence) == ([*range(1, 7)], True)


def test_two_ranks_give_one_run_and_one_of_them_finds_its_op_alone(tmp_path):
    command, loopback = (
        [sys.executable, "-m", "tests.training.ranks", tmp_path],
        os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    ranks = [subprocess.Popen([*command, rank], cwd=Path(__file__).parents[3], env=loopback) for rank in "01"]
    assert [rank.wait(300) for rank in ranks] == [0, 0]
    run, true = ns.load(tmp_path / "train.numstab"), [json.loads((tmp_path / f"{n}.json").read_text()) for n in (0, 1)]
    curves = run.details["curves"]
    assert curves["loss"][:3] == pytest.approx(
        [(a + b) / 2 for a, b in zip(true[0]["loss"], true[1]["loss"], strict=True)][:3]
    )
    assert curves["grad_norm"][:3] == pytest.approx(true[0]["norm"][:3])
    assert (run.findings[0].step, run.findings[0].op, set(run.table["rank"])) == (3, "exp", {0, 1})
    assert "the output of the model is the first" in ns.load(tmp_path / "gathering.numstab").findings[0].message
