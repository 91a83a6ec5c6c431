"""The six tests of the stability suite, each on one input. See docs/stability.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability.activation_sizes import ActivationSize
from numstab_core.analyses.stability.stability_report import CheckResult, LayerFinding
from numstab_core.backends.torch.interception.full_precision import DrawsInFloat32, HeldWide
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.memory import CPU, RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Workload, forward, fresh
from numstab_core.base.progress import silent
from numstab_core.engine import op_names
from numstab_core.engine.op_trace import Baseline
from numstab_core.engine.precision import IN_FP32
from numstab_core.models.tasks.picking import field
from numstab_core.models.tasks.task import Task
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP64
from numstab_core.numerics.masks import (
    could_be_fill,
    fill_of,
    is_finite_or_masked,
    shared_fill,
)
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import OpType
from numstab_core.results.wording import module_text
from numstab_core.rules import stability_tests as rules
from numstab_core.rules.rule import RuleTable
from numstab_core.rules.stability_tests import StabilityMeasure

_FEW_ROUNDINGS = 2.0**-22  # of fp32, relative
_SMALLER = 2.0**-14


@dataclass(frozen=True)
class StabilityCase:
    """A private fp32 copy of the model in eval mode, with one batch."""

    workload: Workload
    task: Task
    settings: StabilitySettings
    loss: Callable[[Any], Tensor] | None
    magnitude: float = 1.0  # of a pathological input; bounds move with it

    def vectors(self, outputs: list[Any]) -> list[Tensor]:
        """The values that count as output, in float64, as one vector for each separate output."""
        parts: dict[Any, list[Tensor]] = {}
        for name, value in self.task.pick(outputs, self.workload.batches):
            parts.setdefault(name, []).append(value.detach().reshape(-1).double())
        return [torch.cat(values) for values in parts.values()]

    def values(self, outputs: list[Any]) -> Tensor:
        return torch.cat(self.vectors(outputs))


def judged(table: RuleTable[StabilityMeasure], reading: StabilityMeasure) -> list[LayerFinding]:
    return [LayerFinding(**vars(found), value=reading.figure(found.kind)) for found in table.findings(reading)]


def parameters(model: nn.Module, settings: StabilitySettings) -> CheckResult:
    totals, findings, sound = dict.fromkeys(("total", "nan", "inf", "extreme"), 0.0), list[LayerFinding](), []
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not is_real(tensor):
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        values = tensor if is_parameter else tensor[~could_be_fill(tensor)]
        nan, inf = int(values.isnan().sum()), int(values.isinf().sum())
        extreme = int((values.abs() > settings.overflow_threshold).sum()) - inf
        for key, count in (("total", tensor.numel() * is_parameter), ("nan", nan), ("inf", inf), ("extreme", extreme)):
            totals[key] += count
        peak, layer = float(values.abs().max()) if values.numel() else 0.0, name.rpartition(".")[0]
        found = judged(
            rules.PARAMETER, StabilityMeasure(name, peak, 0, settings.overflow_threshold, layer, nan=nan, inf=inf)
        )
        findings += found[:1]
        sound.append(not found)
    return CheckResult(float(np.mean(sound or [True])), totals, findings)


def forward_pass(case: StabilityCase, outputs: list[Any]) -> CheckResult:
    values = case.values(outputs)
    invalid = 0 if is_finite_or_masked(float(values.max())) else int((~values.isfinite()).sum())
    finite = values[values.isfinite()]
    metrics = {
        "successful_passes": float(not invalid),
        "output_variance": float(finite.var(correction=0)) if len(finite) else math.nan,
    }
    return CheckResult(
        float(not invalid), metrics, judged(rules.FORWARD, StabilityMeasure("The output", 0, nan=invalid))
    )


def activations(case: StabilityCase, layers: list[ActivationSize]) -> CheckResult:
    # Squared, since gates and attention multiply two functions of the input.
    high = case.settings.overflow_threshold * max(case.magnitude, 1) ** 2
    low = case.settings.underflow_threshold * min(case.magnitude, 1) ** 2
    readings = (
        StabilityMeasure(str(a.site), a.peak, low, high, a.site.module, a.site.op, nan=a.invalid) for a in layers
    )
    by_layer = [judged(rules.ACTIVATION, reading) for reading in readings]
    findings = [
        found for rule in rules.ACTIVATION.rules for own in by_layer for found in own if found.kind == rule.kind
    ]
    kinds = [found.kind for found in findings]
    metrics = {
        "layers": float(len(layers)),
        "overflow": float(kinds.count(rules.activation_overflow.kind)),
        "underflow": float(kinds.count(rules.activation_underflow.kind)),
        "mean_variance": float(np.mean([layer.variance for layer in layers] or [0])),
        "peak": float(np.max([layer.peak for layer in layers] or [0])),
    }
    return CheckResult(1 - sum(map(bool, by_layer)) / max(len(layers), 1), metrics, findings)


def _relative_error(value: Tensor, reference: Tensor) -> float:
    value, reference = value.reshape(-1).double(), reference.reshape(-1).double()
    if (fill := shared_fill(as_array(reference), as_array(value))) is not None:
        value, reference = (each[torch.from_numpy(~fill)] for each in (value, reference))
    error = float((value - reference)[value != reference].norm())
    return error / (float(reference[reference.isfinite()].norm()) or math.ulp(0)) if error else 0.0


class _NudgingNorms(Interceptor):
    """Moves what enters each of torch's own norms by a few roundings of fp32.

    The effect of a far smaller move is scaled up, since a kernel's own roundings do not enter the variance.
    """

    def handle(self, call: Call) -> Any:
        if op_names.op_type(call.op, "") is not OpType.NORM:
            return call.run()
        x = call.operands[0]
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
        moved = call.mapped(lambda each: x * (1 + _FEW_ROUNDINGS * _SMALLER * noise) if each is x else each).run()
        return (plain := call.run()) + (moved - plain) / _SMALLER


def precision(case: StabilityCase, outputs: list[Any], wide: Workload) -> CheckResult:
    def in_float64(interceptor: Interceptor | None = None) -> list[Any]:
        with DrawsInFloat32(), HeldWide():
            return forward(fresh(wide), CPU, interceptor)

    def worst_error(found: list[Any], reference: list[Any]) -> float:
        pairs = zip(case.vectors(found), case.vectors(reference), strict=True)
        return float(np.max([_relative_error(*pair) for pair in pairs]))

    error, tolerance = worst_error(outputs, true := in_float64()), case.settings.precision_tolerance
    if case.magnitude != 1 and error > tolerance:  # a norm of a constant is all noise, in any arithmetic
        tolerance = max(tolerance, 4 * worst_error(in_float64(_NudgingNorms()), true))
    # With the random state moved on, unlike every other run.
    again, batch = fresh(case.workload), case.workload.batches[0].mapped(torch.clone)
    torch.rand(1)
    drift = worst_error([again.model(*batch.args, **batch.kwargs)], outputs)
    metrics = {"mean_relative_error": error, "max_relative_error": error, "repeat_error": drift}
    if not rules.precision_loss.when(StabilityMeasure("", error, high=tolerance)):
        return CheckResult(1.0, metrics)
    site = _first_imprecise_op(case, tolerance)
    found = judged(rules.PRECISION, StabilityMeasure(str(site), error, high=tolerance, layer=site.module, op=site.op))
    return CheckResult(tolerance / error if error > 0 else 0.0, metrics, found)


def _first_imprecise_op(case: StabilityCase, tolerance: float) -> Site:
    """The first op whose relative error is past the tolerance, in a trace of fp32 against fp64."""
    reference = TorchModel(case.workload.model, options=RunOptions(reference=FP64))
    run = Baseline(reference, case.task, case.workload.batches).trace(IN_FP32, silent)
    least_db = -20 * math.log10(tolerance) if tolerance else math.inf
    return next((op.site for op in run.ops if op.counterpart and not op.sqnr_db >= least_db), Site("", "forward", ""))


def loss(case: StabilityCase) -> CheckResult:
    generator, losses = torch.Generator().manual_seed(case.settings.seed), []

    def perturbed(tensor: Tensor) -> Tensor:
        return tensor * (1 + rules.PERTURBATION * torch.randn(tensor.shape, generator=generator))

    for _ in range(case.settings.iterations):
        copy = fresh(case.workload)
        if (first := next(filter(is_real, tensors_in(copy.batches)), None)) is not None:
            first.copy_(perturbed(first))
        elif embedding := next((m for m in copy.model.modules() if isinstance(m, nn.Embedding)), None):
            embedding.register_forward_hook(
                lambda _module, _inputs, output: perturbed(output)
            )  # tokens cannot be nudged
        (output,) = forward(copy, CPU)
        own = case.loss(output) if case.loss else field(output, "loss")
        if own is None:
            own = torch.cat([v[torch.from_numpy(~fill_of(as_array(v)))] for v in case.vectors([output])]).square()
        losses.append(float(torch.as_tensor(own).double().mean()))
    with np.errstate(all="ignore"):
        mean, spread = float(np.mean(losses)), float(np.std(losses))
    variation = spread / (abs(mean) or math.ulp(0)) if spread else 0.0
    metrics = {
        "finite": float(math.isfinite(mean)),
        "mean": mean,
        "variance": spread * spread,
        "coefficient_of_variation": variation,
    }
    # A pathological input is constant, and a perturbation is then all that a norm sees of it.
    limit, finite = case.settings.max_loss_variation if case.magnitude == 1 else math.inf, math.isfinite(mean)
    found = judged(rules.LOSS, StabilityMeasure("The loss", variation if finite else mean, high=limit))
    return CheckResult(0.0 if not finite else limit / variation if found else 1.0, metrics, found)


def gradients(case: StabilityCase, norms: dict[str, tuple[float, int]], unreached: int) -> CheckResult:
    """`norms` holds each layer's gradient norm and its number of elements. `unreached` layers get no gradient."""
    # On a pathological input, size says nothing: saturation is right, and each norm of a constant gains 1 / sqrt(eps).
    settings = case.settings
    low, high = (settings.min_gradient_norm, settings.max_gradient_norm) if case.magnitude == 1 else (0, math.inf)
    findings: list[LayerFinding] = []
    for layer, (norm, size) in norms.items():
        reading = StabilityMeasure(f"The gradient of {module_text(layer)}", norm, low, high, layer, size=size)
        findings += judged(rules.GRADIENT, reading)[:1]
    kinds, values = [found.kind for found in findings], [norm for norm, _ in norms.values()] or [0.0]
    metrics = {"layers": float(len(norms)), "min_norm": float(np.min(values)), "max_norm": float(np.max(values))}
    metrics["unreached"] = unreached
    for key, kind in (
        ("exploding", "gradient_overflow"),
        ("vanishing", "gradient_underflow"),
        ("non_finite", "invalid_values"),
    ):
        metrics[key] = kinds.count(kind)
    return CheckResult(1 - len(findings) / max(len(norms), 1), metrics, findings)


def on_input(outcome: CheckResult, label: str) -> list[LayerFinding]:
    return [replace(found, message=f"{found.message} Input: {label}.") for found in outcome.findings]
