"""The audit of VAEs and pipelines, with a fault of random size at a random place.

The oracle draws other pictures in plain torch. `python -m tests.audit.test_diffusion_models [SEED]` runs sixty cases.
"""

import copy
import random
import sys
from typing import NamedTuple

import numpy as np
import pytest
import torch

import numstab_core as ns
from numstab_core.models.inputs.diffusion import pipeline_inputs
from tests.audit.asking import Result
from tests.audit.cases import COMMANDS
from tests.diffusion import tiny

FAULTS = ("overflow", "offset", "underflow", "timestep")
STEPS = 6
TIMESTEPS = (831, 665, 499, 333, 167, 1)  # of those
RUINED_DB = 20  # of PSNR


class Case(NamedTuple):
    part: str  # "encoder" or "decoder" of a lone VAE, or "unet" or "vae" of a pipeline
    fault: str | None  # None for a healthy model
    command: str
    format: str = "fp16"
    seed: int = 0


@torch.no_grad()
def plant(case, part):
    """Each fault is in a convolution that a norm follows, so the model stays sound in fp32."""
    chance = random.Random(case.seed)
    block = chance.choice([module for module in part.modules() if type(module).__name__ == "ResnetBlock2D"])
    if case.fault == "timestep" and case.part == "unet":
        tiny.plant_overflow_at(part, chance.choice(TIMESTEPS), peak=10 ** chance.uniform(4.9, 5.5))
    elif case.fault == "offset":
        block.conv1.bias += 10 ** chance.uniform(3.5, 4.4)
        block.conv2.weight *= 4
    elif case.fault == "underflow":
        block.conv1.weight *= 1e-8
        block.conv1.bias *= 0
        block.norm2.eps = 1e-24
        block.conv2.weight *= 4
    elif case.fault:
        block.conv1.weight *= 10 ** chance.uniform(4.7, 5.6)


def model_of(case):
    is_pipeline = case.part in ("unet", "vae")
    model = tiny.seeded(tiny.stable_diffusion if is_pipeline else tiny.vae, case.seed)
    plant(case, model.vae.decoder if case.part == "vae" else getattr(model, case.part))
    return model


@torch.no_grad()
def picture_of(model, dtype):
    """From 0 to 1."""
    generator = torch.Generator().manual_seed(99)
    if isinstance(model, torch.nn.Module):
        pixels = torch.nn.functional.interpolate(torch.rand(1, 3, 6, 6, generator=generator), size=48, mode="bilinear")
        return model((2 * pixels - 1).to(dtype)).sample.float().numpy() / 2 + 0.5
    model.set_progress_bar_config(disable=True)
    noise = torch.randn(1, 4, 16, 16, generator=generator).to(dtype)
    return model("a boat", num_inference_steps=STEPS, latents=noise, output_type="np").images[0]


def audited(case):
    model, dtype = model_of(case), {"fp16": torch.float16, "bf16": torch.bfloat16}[case.format]
    narrow = copy.deepcopy(model).to(dtype)
    if case.command == "plan":
        plan = ns.plan(model, format=case.format)
        code = {}
        exec(plan.code, code)  # noqa: S102
        narrow, dtype = code["apply"](copy.deepcopy(model)), code["DTYPE"]
        is_cleared, words = plan.met, str(plan)
    else:
        run = ns.trace(model, format=case.format) if case.command == "trace" else ns.diff(model, narrow)
        is_cleared, words = run.verdict == "safe", str(run)
    error = np.square(picture_of(model, torch.float32) - picture_of(narrow, dtype)).mean()
    return Result(not error < 10 ** (-RUINED_DB / 10), is_cleared, words)


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(pipeline_inputs, "_MOST_STEPS", STEPS)
    monkeypatch.setattr(pipeline_inputs, "_FEWER_STEPS", 2)


@pytest.mark.parametrize(
    "case",
    [
        Case("encoder", "offset", "trace", "bf16"),
        Case("decoder", "underflow", "trace"),
        Case("decoder", "overflow", "diff", seed=1),
        Case("unet", "timestep", "diff"),
    ],
    ids=str,
)
def test_a_ruined_model_is_not_cleared(case):
    result = audited(case)
    assert (result.is_ruined, result.is_cleared) == (True, False), result.words


@pytest.mark.parametrize("case", [Case("vae", None, "diff", "bf16"), Case("decoder", "offset", "plan")], ids=str)
def test_a_healthy_or_mended_model_is_cleared(case):
    result = audited(case)
    assert (result.is_ruined, result.is_cleared) == (False, True), result.words


def main(seed=0):
    """Every part with every fault and with none, by every command. The formats take turns."""
    pipeline_inputs._MOST_STEPS = STEPS
    parts = ("encoder", "decoder", "unet", "vae")
    kinds = [(part, fault, command) for part in parts for fault in (*FAULTS, None) for command in COMMANDS]
    results = {}
    for number, kind in enumerate(kinds, seed):
        case = Case(*kind, format="bf16" if kind[1] in (None, "offset") and number % 2 else "fp16", seed=number)
        results[case] = audited(case)
        print(case, *results[case][:2], flush=True)
    healthy = [result for case, result in results.items() if case.fault is None]
    false_safes = sum(result.is_false_safe for result in results.values())
    false_alarms = sum(not result.is_cleared for result in healthy)
    print(f"False safe: {false_safes} of the {sum(result.is_ruined for result in results.values())} that are ruined.")
    print(f"False alarms: {false_alarms} of the {len(healthy)} healthy models.")
    return int(false_safes + false_alarms > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
