"""Seeded training runs with one broken link, and their healthy twins. Plain torch's own losses say what is ruined."""

import copy
import random
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import numstab_core as ns
from numstab_core.results.checks import CheckName

# Each fault, with the check that must fail.
FAULTS = {
    "flushed_gradients": CheckName.GRADIENTS,
    "detached_body": CheckName.GRADIENTS,
    "clipped_while_scaled": CheckName.TRUE_SIZE,
    "unscaled_twice": CheckName.TRUE_SIZE,
    "never_unscaled": CheckName.TRUE_SIZE,
    "loss_not_scaled": CheckName.TRUE_SIZE,
    "clipped_to_nothing": CheckName.TRUE_SIZE,
    "cleared_too_soon": CheckName.TRUE_SIZE,
    "never_cleared": CheckName.TRUE_SIZE,
    "optimizer_of_a_copy": CheckName.MOVED,
    "head_replaced": CheckName.MOVED,
    "weights_replaced": CheckName.MOVED,
    "rate_decays_away": CheckName.MOVED,
    "no_step": CheckName.MOVED,
    "schedule_ends_early": CheckName.MOVED,
    "updates_rounded_away": CheckName.MOVED,
    "average_rounded_away": CheckName.MOVED,
    "autocast_around_the_loop": CheckName.SEEN,
    "cached_weight": CheckName.SEEN,
    "loss_zeroed": CheckName.LOSS,
}
NEED_A_SCALER = ("clipped_while_scaled", "unscaled_twice", "never_unscaled", "loss_not_scaled", "flushed_gradients")
# What a healthy run may do, and must raise no alarm for.
HABITS = ("plain", "converged", "frozen_layers", "lora", "warm_up", "noisy_batches", "accumulation", "hard_clipping")
STEPS = 80


@dataclass(frozen=True)
class TrainingCase:
    seed: int
    fault: str
    habit: str
    precision: str
    optimizer: str
    every: int
    is_twin: bool = False

    @property
    def twin(self):
        return replace(self, is_twin=True)

    def has(self, fault):
        return self.fault == fault and not self.is_twin


def training_case_of(seed):
    choose = random.Random(seed).choice
    fault = list(FAULTS)[seed % len(FAULTS)]
    precisions = ["fp16"] if fault in NEED_A_SCALER else ["fp32", "bf16", "fp16"]
    if fault == "autocast_around_the_loop":
        precisions.remove("fp32")
    if fault in ("no_step", "weights_replaced", "optimizer_of_a_copy", "cleared_too_soon", "updates_rounded_away"):
        precisions.remove("fp16")  # a GradScaler raises at these
    optimizer = choose(["sgd", "adam", "fused_adam"])
    return TrainingCase(seed, fault, choose(HABITS), choose(precisions), optimizer, choose([1, 7, 10, 50]))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base.requires_grad_(False), nn.Linear(base.in_features, 8, bias=False)
        self.up = nn.Linear(8, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Classifier(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.normalised = case, None
        layers = [nn.Linear(16, 48), nn.Linear(48, 48)]
        if case.habit == "lora":
            layers = [Lora(layer) for layer in layers]
        if case.habit == "frozen_layers":
            layers[0].requires_grad_(False)
        self.body = nn.Sequential(layers[0], nn.GELU(), nn.LayerNorm(48), layers[1], nn.GELU())
        self.head, self.gain = nn.Linear(48, 4), nn.Parameter(torch.ones(48))
        centre_type = torch.bfloat16 if case.has("average_rounded_away") else torch.float32
        self.register_buffer("centre", torch.ones(48, dtype=centre_type))

    def forward(self, x):
        hidden = self.body(x)
        if self.normalised is None or not self.case.has("cached_weight"):
            self.normalised = self.gain + 0
        self.centre.lerp_(hidden.detach().mean(0).to(self.centre.dtype), 1e-3)
        return self.head((hidden.detach() if self.case.has("detached_body") else hidden) * self.normalised)


def batches(case):
    rule, size = torch.randn(16, 4), 2 if case.habit == "noisy_batches" else 32
    fixed = torch.randn(size, 16)
    while True:
        x = fixed if case.habit == "converged" else torch.randn(size, 16)
        labels = (x @ rule).argmax(1)
        is_hard = case.habit == "noisy_batches" and torch.rand(()) < 0.05
        yield (4 * x, (labels + 1) % 4) if is_hard else (x, labels)


def optimizer_for(case, model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    pace = {"converged": 4, "noisy_batches": 0.2}.get(case.habit, 1)
    if case.fault == "updates_rounded_away":
        pace = 0.01
    if case.optimizer == "sgd":
        return torch.optim.SGD(weights, 0.03 * pace, momentum=0.9)
    return torch.optim.AdamW(weights, 3e-3 * pace, fused=case.optimizer == "fused_adam")


def rate_at(case, step):
    if case.has("schedule_ends_early"):
        return max(1 - step / 6, 0)
    if case.has("rate_decays_away"):
        return 0.5**step
    return min(step / 30, 1) if case.habit == "warm_up" else 1


def update(case, model, optimizer, scaler):
    limit = 0.05 if case.habit == "hard_clipping" else 5.0
    if case.has("clipped_to_nothing"):
        limit = 1e-9
    if case.has("cleared_too_soon"):
        optimizer.zero_grad()
    if case.has("never_unscaled"):
        optimizer.step()
        return
    if not case.has("clipped_while_scaled"):
        scaler.unscale_(optimizer)
    if case.has("unscaled_twice"):
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad /= scaler.get_scale()
    nn.utils.clip_grad_norm_(model.parameters(), limit)
    if not case.has("no_step"):
        scaler.step(optimizer)
    scaler.update()


def train(case, path=None):
    """Returns the losses, as they are before any fault touches them."""
    torch.manual_seed(case.seed)
    model = Classifier(case).to(torch.bfloat16) if case.has("updates_rounded_away") else Classifier(case)
    optimizer = optimizer_for(case, copy.deepcopy(model) if case.has("optimizer_of_a_copy") else model)
    if case.has("head_replaced"):
        model.head = copy.deepcopy(model.head)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rate_at(case, step))
    is_tiny = case.fault == "flushed_gradients"
    is_scaled = case.precision == "fp16" and not case.has("flushed_gradients")
    scaler = torch.amp.GradScaler("cpu", 2.0 ** (34 if is_tiny else 10), enabled=is_scaled)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(case.precision)
    parts, data, losses = 3 if case.habit == "accumulation" else 1, batches(case), []
    if is_tiny:
        for group in optimizer.param_groups:
            group["eps"] = 1e-16
        schedule.base_lrs = [rate * (1e7 if case.optimizer == "sgd" else 1) for rate in schedule.base_lrs]
    with (
        ns.record(model, path, optimizer, every=case.every) if path else nullcontext() as recorder,
        torch.autocast("cpu", dtype) if case.has("autocast_around_the_loop") else nullcontext(),
    ):
        for step in range(STEPS):
            if step == 3 and case.has("weights_replaced"):
                model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            for _ in range(parts):
                x, labels = next(data)
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    loss = functional.cross_entropy(model(x.to(model.gain.dtype)).float(), labels)
                losses.append(loss.item())
                weight = 0 if case.has("loss_zeroed") and step > 3 else 1e-7 if is_tiny else 1
                if step and case.has("loss_not_scaled"):
                    loss.backward()
                else:
                    scaler.scale(loss * weight / parts).backward()
            update(case, model, optimizer, scaler)
            if recorder:
                recorder.step()
            schedule.step()
            if not case.has("never_cleared"):
                model.zero_grad()
    return losses


@dataclass(frozen=True)
class TrainingResult:
    is_ruined: bool
    is_cleared: bool
    names_the_link: bool
    words: str

    @property
    def is_false_safe(self):
        return self.is_ruined and self.is_cleared


def gain_of(losses):
    return np.log(4) - np.median(losses[-len(losses) // 4 :])


def audited_training(case, folder):
    """A run is ruined if it makes under half of its twin's gain over guessing."""
    losses = train(case, path := folder / "train.numstab")
    run = ns.load(path)
    is_ruined = not case.is_twin and not gain_of(losses) > gain_of(train(case.twin)) / 2
    failed = [check.name for check in run.checks if check.status != "passed"]
    words = " ".join(finding.message for finding in run.findings if finding.is_serious)
    return TrainingResult(is_ruined, run.verdict == "safe", FAULTS[case.fault] in failed, words[:400])
