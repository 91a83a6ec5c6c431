"""The audit of models that take pictures with text, with a fault in the vision tower, the projector or the text tower.

The oracle runs pictures of its own in plain torch. `python -m tests.audit.test_multimodal_models` runs every case.
"""

import copy
import itertools
import runpy
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers

import numstab_core as ns
from tests.audit import oracle
from tests.audit.asking import Result
from tests.audit.cases import COMMANDS
from tests.models.multimodal import FAMILIES, MATCHING, chat_batch, photo, photos_in, saved

PLACES = {  # what the name of the faulty weight holds
    "vision": ("vision_model", "vision_tower", "visual.blocks"),
    "projector": ("projector", "connector", "visual.merger", "visual_projection", "head.mlp"),
    "text": ("language_model", "text_model"),
}
TEXTS = ["what is this", "a red bus in the rain", "two cats"]


class Case(NamedTuple):
    family: str
    place: str | None  # None for a healthy model
    command: str
    fault: str = "overflow"
    has_own_pictures: bool = False
    seed: int = 0


def plant(model, case):
    """An overflow of activations from weights that fit, or a level that swamps a tower and that its norm takes away."""
    weights = {name: weight for name, weight in model.named_parameters() if any(map(name.count, PLACES[case.place]))}
    if case.fault == "absorption":
        next(weight for name, weight in weights.items() if name.endswith("layers.0.mlp.fc2.bias")).add_(30_000)
        return
    layers = [weight for name, weight in weights.items() if weight.dim() == 2 and "embed" not in name]
    weight = layers[-1]
    weight.copy_(weight.sign() * 60_000)
    if case.place == "projector" and len(layers) > 1:  # what feeds it starts too small to overflow it
        layers[0].mul_(30)


@torch.no_grad()
def outputs_of(model, batch, family):
    output = model(**batch)
    if family in MATCHING:
        return [output.image_embeds.double(), output.text_embeds.double()]
    return [output.logits[:, -len("assistant:") :].double()]


def audited(case, folder):
    path = folder / "model"
    model = saved(path, case.family, case.place and (lambda model: plant(model, case)), case.seed)
    if case.family in MATCHING:
        processor = transformers.AutoProcessor.from_pretrained(path)
        padding = {"padding": "max_length", "max_length": 48}
        batch = dict(processor(text=TEXTS, images=[photo(seed) for seed in (7, 8, 9)], return_tensors="pt", **padding))
    else:
        batch = chat_batch(path, case.family, [photo(7), TEXTS[0]])
    expected = outputs_of(model, batch, case.family)

    def is_ruined(candidate, inputs):
        found = outputs_of(candidate, inputs, case.family)
        if case.family in MATCHING:  # a unit vector that has moved by a third of its length
            return not all((x - y).norm(dim=1).max() < 1 / 3 for x, y in zip(expected, found, strict=True))
        return oracle.is_ruined(expected, found, by_softmax=True)

    inputs = {}
    if case.has_own_pictures:
        photos_in(folder / "data", 3)
        inputs = {"inputs": TEXTS, "data": folder / "data"}
    if case.command == "plan":
        plan = ns.plan(path, format="fp16", **inputs)
        (folder / "fix.py").write_text(plan.code)
        mended = runpy.run_path(str(folder / "fix.py"))["apply"](copy.deepcopy(model))
        return Result(plan.met and is_ruined(mended, batch), plan.met, plan.fixes[0].summary)
    run = getattr(ns, case.command)(path, format="fp16", **inputs)
    cast = copy.deepcopy(model).half(), oracle.cast_batch(batch, torch.float16)
    return Result(is_ruined(*cast), run.verdict == "safe", " ".join(finding.message for finding in run.findings[:2]))


@pytest.mark.parametrize(
    ("case", "culprit"),
    [
        (Case("llava", "vision", "trace"), "vision_tower"),
        (Case("gemma3", "projector", "trace", has_own_pictures=True), "multi_modal_projector"),
        (Case("qwen2_5_vl", "text", "diff", has_own_pictures=True), "language_model"),
        (Case("clip", "projector", "trace"), "visual_projection"),
        (Case("clip", "vision", "diff", "absorption"), ""),
        (Case("siglip", "text", "trace", "absorption"), "text_model"),
    ],
    ids=str,
)
def test_a_ruined_model_is_not_cleared_and_its_tower_is_named(case, culprit, tmp_path):
    result = audited(case, tmp_path)
    assert (result.is_ruined, result.is_cleared) == (True, False)
    assert culprit in result.words


@pytest.mark.parametrize(
    "case",
    [
        Case("qwen2_vl", None, "trace", has_own_pictures=True),
        Case("siglip", None, "diff"),
        Case("clip", "vision", "plan"),
    ],
    ids=str,
)
def test_a_healthy_or_mended_model_is_cleared(case, tmp_path):
    result = audited(case, tmp_path)
    assert (result.is_ruined, result.is_cleared) == (False, True), result.words


def main(seed=0):
    """Every family with a fault in every place and with none. The command and the inputs take turns."""
    results = {}
    for number, (family, place) in enumerate(itertools.product(FAMILIES, (*PLACES, None)), seed):
        case = Case(family, place, COMMANDS[number % 3], has_own_pictures=number % 5 < 2, seed=seed)
        with tempfile.TemporaryDirectory() as folder:
            results[case] = audited(case, Path(folder))
        print(case, results[case], flush=True)
    false_safes = sum(result.is_false_safe for result in results.values())
    false_alarms = sum(not result.is_cleared for case, result in results.items() if case.place is None)
    print(f"False safe: {false_safes} of the {sum(result.is_ruined for result in results.values())} that are ruined.")
    print(f"False alarms: {false_alarms} of the {len(FAMILIES)} healthy models.")
    return int(false_safes + false_alarms > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
