"""Traces a model under every recipe and format that applies to it, with the text that each would write."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.emulation import LowPrecision, Recipe, is_pretrained, lowered, parse_recipe
from numstab_core.backends.torch.workload import Subject
from numstab_core.base.errors import one_line
from numstab_core.base.progress import Progress, part_of
from numstab_core.models.loading.pretrained import quietly
from numstab_core.models.tracing.trace import prepare, trace_recipe
from numstab_core.numerics.formats import MODEL_FORMATS
from numstab_core.results import vocabulary
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Thresholds

_NEW_TOKENS = 16


def survey(subject: Subject, device: str, backward: bool, progress: Progress) -> dict[str, Run]:
    """Runs by names such as "cast fp16", the worst first. They share one reference run."""
    names = [name for name in vocabulary.Recipe if name != "load" or is_pretrained(subject.model)]
    recipes = [parse_recipe(name, format, device) for format, name in product(MODEL_FORMATS, names)]
    runs = {}
    with isolated(parse_device(device)):
        prepared = prepare(subject, parse_device(device), progress=progress)
        expected = _written(prepared.subject, None)
        for index, recipe in enumerate(recipes):
            stage = part_of(progress, index / len(recipes), (index + 1) / len(recipes))
            run = trace_recipe(prepared, recipe, Thresholds(), backward, stage)
            if expected is not None:
                generated = {"reference": expected, "candidate": _written(prepared.subject, recipe)}
                run = replace(run, details=run.details | {"generated": generated})
            runs[f"{recipe.name} {recipe.format.name}"] = run
    return dict(sorted(runs.items(), key=lambda item: -item[1].verdict.rank))


def _written(subject: Subject, recipe: Recipe | None) -> str | None:
    """The greedy continuation of the first prompt, if the model writes text."""
    model: Any = subject.model
    if subject.tokenizer is None or not model.can_generate():
        return None
    model = lowered(subject, recipe).model if recipe else model
    inputs = subject.batches[0].kwargs
    prompt = (
        inputs["input_ids"][:1, inputs["attention_mask"][0].bool()]
        if "attention_mask" in inputs
        else inputs["input_ids"][:1]
    )
    # One token at a time, half-precision kernels are faster than widening every weight again.
    interceptor = LowPrecision(recipe, emulate_matmuls=False) if recipe else Interceptor()
    try:
        with quietly(), interceptor.watching(model):
            tokens = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=_NEW_TOKENS,
                do_sample=False,
                num_beams=1,
                use_cache=True,
            )
    except Exception as error:
        return f"({one_line(error)})"
    start = 0 if model.config.is_encoder_decoder else prompt.shape[1]
    return str(subject.tokenizer.decode(tokens[0, start:], skip_special_tokens=True))
