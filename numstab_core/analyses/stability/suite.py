"""The stability suite: six tests of a model in fp32, on its own inputs or on made ones."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability import checks as tests
from numstab_core.analyses.stability.activation_sizes import Activations
from numstab_core.analyses.stability.checks import StabilityCase
from numstab_core.analyses.stability.made_inputs import PATHOLOGICAL, made_inputs
from numstab_core.analyses.stability.stability_report import MODES, TESTS, CheckResult, StabilityReport, TestResult
from numstab_core.backends.torch.interception.backward import leaf_behind
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, RunOptions, checked_forecast
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Workload, converter, copied, forward, fresh
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent
from numstab_core.base.settings import with_changes
from numstab_core.engine.batch_metrics import check_scorable
from numstab_core.models.inputs.prompt import InputOptions, Place
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.open_model import open_model
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.numerics.formats import FP64
from numstab_core.numerics.masks import is_additive_mask, names_a_mask
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.stability_tests import RAISED, StabilityMeasure

STABILITY_RUN_OPTIONS = RunOptions(reference=FP64, candidates=8, traces=0, whole_copies=2)
MOST_BUILT_IN = 3  # inputs, since each is run some fifteen times

# How a metric is combined over the inputs. Any other is the maximum.
_COMBINED: dict[str, Callable[[Any], Any]] = {
    "successful_passes": np.sum,
    **dict.fromkeys(("min_norm", "finite"), np.min),
    **dict.fromkeys(("output_variance", "mean_variance", "mean_relative_error", "mean"), np.mean),
}
_SUMMARIES = {
    "parameters": "Parameters: {total:,.0f}, with {nan:,.0f} NaN, {inf:,.0f} infinite and {extreme:,.0f} extreme.",
    "forward": "Passes with a finite output: {successful_passes:.0f}. The output's variance is {output_variance:.3g}.",
    "activations": "The peak is {peak:.3g}. Ops that overflow: {overflow:.0f}. Ops that underflow: {underflow:.0f}.",
    "precision": "fp32 is within {max_relative_error:.2g} of float64, and repeats to within {repeat_error:.2g}.",
    "loss": "Under small perturbations the loss varies by {coefficient_of_variation:.2g} of itself.",
    "gradients": "The layers' gradient norms run from {min_norm:.3g} to {max_norm:.3g}.",
}


def check_stability(
    model: Any,
    inputs: Any = None,
    *,
    mode: str = "given",
    loss: Callable[[Any], Tensor] | None = None,
    data: Place | Sequence[Place] | None = None,
    target: str | None = None,
    image: Place | None = None,
    progress: Progress = silent,
    **settings: Any,
) -> StabilityReport:
    """Test a model's parameters, outputs, activations, precision, loss and gradients, on a copy in eval mode.

    The model and its inputs are given as for `trace`. `mode` "quick" or "comprehensive" adds made inputs of the same
    shape. `loss` takes the model's output. See docs/stability.md for the settings.
    """
    if mode not in MODES:
        raise NumstabError(f"mode must be one of {', '.join(MODES)}, not {mode!r}.")
    chosen = with_changes(StabilitySettings(), MODES[mode] | settings)
    prompt = InputOptions(inputs, target, image, with_loss=True, data=data, most_built_in=MOST_BUILT_IN)
    loaded = open_model(ModelSource.of(model), prompt, OutputOptions(), STABILITY_RUN_OPTIONS, progress)
    return run_suite(loaded, chosen, loss, progress)


@isolated(CPU)
def run_suite(
    loaded: LoadedModel, settings: StabilitySettings, loss: Callable[[Any], Tensor] | None, progress: Progress
) -> StabilityReport:
    loaded.check_whole()
    checked_forecast(loaded.label, loaded.module, loaded.batches, STABILITY_RUN_OPTIONS)
    narrow, wide = converter(torch.float32, CPU), converter(torch.float64, CPU)
    model, model64 = (copied(loaded.module, convert).eval() for convert in (narrow, wide))
    batches = {f"given {number}": batch.mapped(narrow) for number, batch in enumerate(loaded.batches, 1)}
    batches |= made_inputs(batches["given 1"], settings)

    of_parameters = tests.parameters(model, settings)
    outcomes: dict[str, dict[str, CheckResult]] = {}
    layers: list[tuple[str, str, str, float]] = []
    for label, batch in batches.items():
        progress(len(outcomes) / len(batches), f"Testing on input {label}")
        case = StabilityCase(Workload(model, (batch,)), loaded.task, settings, loss, abs(PATHOLOGICAL.get(label, 1.0)))
        outcomes[label], sizes = _run_tests(case, Workload(model64, (batch.mapped(wide),)))
        outcomes[label]["parameters"] = of_parameters
        layers += [(label, *size) for size in sizes]

    results = {name: _combined(name, [by_test[name] for by_test in outcomes.values()]) for name in TESTS}
    if settings.verbose:
        for name, result in results.items():
            logging.getLogger("numstab").info(
                "%s: %s. %s", name, "passed" if result.passed else "failed", result.message
            )
    found = [*of_parameters.findings]
    found += [
        f for name in TESTS[1:] for label, by_test in outcomes.items() for f in tests.on_input(by_test[name], label)
    ]
    firsts = {(f.kind, f.module, f.message.split()[0]): f for f in reversed(found)}.values()
    findings = sorted(
        firsts, key=lambda f: (-Severity(f.severity).rank, next(i for i, g in enumerate(found) if g is f))
    )
    grid = pd.DataFrame(
        {"test": name, "input": label, "passed": by_test[name].passed, "score": by_test[name].score}
        for name in TESTS
        for label, by_test in outcomes.items()
    )
    table = pd.DataFrame(layers, columns=["input", "layer", "measure", "value"])
    return StabilityReport(loaded.label, results, tuple(findings), grid, table, settings)


def _raised(what: str, error: Exception, module: str | None = None) -> CheckResult:
    reading = StabilityMeasure(f"{what} raised {one_line(error).rstrip('.')}", math.nan, layer=module or "")
    return CheckResult(0.0, {}, tests.judged(RAISED, reading))


Leaves = list[tuple[str, Tensor]]  # each with its layer


def _forward_with_graph(copy: Workload, watcher: Activations | None) -> tuple[list[Any], Leaves]:
    leaves: Leaves = [
        (name.rpartition(".")[0], p.requires_grad_()) for name, p in copy.model.named_parameters() if is_real(p)
    ]
    masks = {id(value) for name, value in copy.batches[0].kwargs.items() if names_a_mask(name)}
    inputs = [t for t in tensors_in(copy.batches) if is_real(t) and id(t) not in masks and not is_additive_mask(t)]
    with torch.enable_grad():
        leaves += [("input", leaf_behind(tensor)) for tensor in inputs]
        return forward(copy, CPU, watcher), leaves


def _gradient_norms(case: StabilityCase, outputs: list[Any], leaves: Leaves) -> dict[str, tuple[float, int]]:
    with torch.enable_grad():
        total = case.loss(outputs[0]).mean() if case.loss else case.task.objective(outputs, case.workload.batches)
    found, norms = (
        torch.autograd.grad(total, [leaf for _, leaf in leaves], allow_unused=True),
        dict[str, tuple[float, int]](),
    )
    for (layer, leaf), gradient in zip(leaves, found, strict=True):
        if gradient is not None:
            norm, size = norms.get(layer, (0.0, 0))
            norms[layer] = (
                math.hypot(norm, float(gradient.to_dense().norm(dtype=torch.float64))),
                size + max(leaf.numel(), 1),
            )
    return norms


def _move_zero_weights(copy: Workload, norms: dict[str, tuple[float, int]]) -> bool:
    """A weight that starts at zero, as LoRA's B does, hides what is before it only until its first update."""
    named = copy.model.named_parameters()
    zero = [
        p for name, p in named if not p.any() and "bias" not in name and norms.get(name.rpartition(".")[0], (0,))[0]
    ]
    for weight in zero:
        weight.data = 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    return bool(zero)


def _run_tests(case: StabilityCase, wide: Workload) -> tuple[dict[str, CheckResult], list[tuple[str, str, float]]]:
    """The five tests that need an input; and each layer's peak activation and gradient norm."""
    watcher = Activations()
    try:
        outputs, leaves = _forward_with_graph(copy := fresh(case.workload), watcher)
    except Exception as error:
        failed = _raised("The forward pass", error, watcher.failed_module)
        return dict.fromkeys(TESTS, CheckResult(0.0, {}, ran=False)) | {"forward": failed}, []
    check_scorable(case.task.scorer(outputs, copy.batches).extent)
    norms: dict[str, tuple[float, int]] = {}

    def backward() -> CheckResult:
        norms.update(_gradient_norms(case, outputs, leaves))
        starved = [layer for layer, (norm, _) in norms.items() if not norm]
        if starved and _move_zero_weights(later := fresh(case.workload), norms):
            after_a_step = _gradient_norms(case, *_forward_with_graph(later, None))
            norms.update({layer: after_a_step.get(layer, norms[layer]) for layer in starved})
        return tests.gradients(case, norms, len({layer for layer, _ in leaves} - norms.keys()))

    work: dict[str, Callable[[], CheckResult]] = {
        "forward": lambda: tests.forward_pass(case, outputs),
        "activations": lambda: tests.activations(case, list(watcher.found.values())),
        "precision": lambda: tests.precision(case, outputs, wide),
        "loss": lambda: tests.loss(case),
        "gradients": backward,
    }
    outcomes = {}
    for name, test in work.items():
        try:
            outcomes[name] = test()
        except Exception as error:
            outcomes[name] = _raised(f"The {name} test", error)
    sizes = [(layer.site.module, "activation", layer.peak) for layer in watcher.found.values()]
    return outcomes, sizes + [(layer, "gradient", norm) for layer, (norm, _) in norms.items()]


def _combined(name: str, outcomes: list[CheckResult]) -> TestResult:
    measured = [outcome.metrics for outcome in outcomes if outcome.metrics]
    with np.errstate(all="ignore"):
        metrics = {
            key: float(_COMBINED.get(key, np.max)([each[key] for each in measured])) for key in next(iter(measured), {})
        }
    failed = [outcome for outcome in outcomes if not outcome.passed]
    summary = _SUMMARIES[name]  # which is left out if it would show a NaN, since the finding says that
    is_finite = all(math.isfinite(value) for key, value in metrics.items() if f"{{{key}:" in summary)
    sentences = [summary.format(**metrics)] if metrics and (is_finite or not failed) else []
    if unreached := int(metrics.get("unreached", 0)):
        sentences.append(f"No gradient at all reaches {counted(unreached, 'layer')}: unused, or behind a detach.")
    if failed:
        cause = failed[0].findings[0].message if failed[0].findings else "It could not run, as the forward pass raised."
        sentences.append(
            cause if name == "parameters" else f"Fails on {len(failed)} of {counted(len(outcomes), 'input')}: {cause}"
        )
    score = float(np.mean([outcome.score for outcome in outcomes]))
    return TestResult(not failed, score, " ".join(sentences), metrics)
