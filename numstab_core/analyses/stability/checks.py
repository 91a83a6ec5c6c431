"""The six tests of the stability suite, each on one input. See docs/stability.md."""

import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.analyses.defaults import StabilitySettings
from numstab_core.analyses.stability.activation_sizes import ActivationSize
from numstab_core.analyses.stability.layer_gradients import GradientNorm
from numstab_core.analyses.stability.stability_case import StabilityCase
from numstab_core.analyses.stability.stability_report import CheckResult, LayerFinding
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.interception.full_precision import DrawsInFloat32, HeldWide
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Workload, forward, fresh
from numstab_core.base.progress import silent
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import IN_FP32
from numstab_core.engine.tracing.op_trace import Baseline
from numstab_core.models.tasks.outputs.picking import output_field
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP64
from numstab_core.numerics.masks import could_be_fill, fill_of, is_finite_or_masked, shared_fill
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import OpType
from numstab_core.results.wording import module_text
from numstab_core.rules import stability_tests as rules
from numstab_core.rules.rule import RuleTable
from numstab_core.rules.stability_tests import StabilityMeasure

_FEW_ROUNDINGS = 2.0**-22  # of fp32, relative
_NUDGE_SCALE = 2.0**-14  # a norm's input is moved by this share of a few roundings, and the effect is scaled back up


def layer_findings(table: RuleTable[StabilityMeasure], measure: StabilityMeasure) -> list[LayerFinding]:
    """What a table of rules says of one measure. Each finding carries the figure that is out of bounds."""
    return [LayerFinding(**vars(finding), value=measure.figure(finding.kind)) for finding in table.findings(measure)]


def check_parameters(model: nn.Module, settings: StabilitySettings) -> CheckResult:
    """Look for NaN, infinities and extreme values in each parameter and buffer. The score is the share without any."""
    metrics = dict.fromkeys(("total", "nan", "inf", "extreme"), 0.0)
    findings: list[LayerFinding] = []
    tensors = [
        (name, tensor) for name, tensor in (*model.named_parameters(), *model.named_buffers()) if is_real(tensor)
    ]
    for name, tensor in tensors:
        if isinstance(tensor, nn.Parameter):
            metrics["total"] += tensor.numel()
            values: Tensor = tensor
        else:
            values = tensor[~could_be_fill(tensor)]  # a buffer may be a mask
        measure = StabilityMeasure(
            subject=name,
            value=float(values.abs().max()) if values.numel() else 0.0,
            high=settings.overflow_threshold,
            layer=name.rpartition(".")[0],
            nan=int(values.isnan().sum()),
            inf=int(values.isinf().sum()),
        )
        metrics["nan"] += measure.nan
        metrics["inf"] += measure.inf
        metrics["extreme"] += int((values.abs() > settings.overflow_threshold).sum()) - measure.inf
        findings += layer_findings(rules.PARAMETER, measure)[:1]
    score = (len(tensors) - len(findings)) / len(tensors) if tensors else 1.0
    return CheckResult(score, metrics, findings)


def check_forward_pass(case: StabilityCase, outputs: list[Any]) -> CheckResult:
    """Check that the output is finite, apart from a -inf that masks a choice."""
    values = torch.cat(case.output_vectors(outputs))
    invalid = 0 if is_finite_or_masked(float(values.max())) else int((~values.isfinite()).sum())
    finite = values[values.isfinite()]
    score = 0.0 if invalid else 1.0
    metrics = {
        "successful_passes": score,
        "output_variance": float(finite.var(correction=0)) if len(finite) else math.nan,
    }
    findings = layer_findings(rules.FORWARD, StabilityMeasure("The output", value=0, nan=invalid))
    return CheckResult(score, metrics, findings)


def check_activations(case: StabilityCase, activations: list[ActivationSize]) -> CheckResult:
    """Check that each op's result is finite and neither huge nor tiny. The score is the share of ops that pass."""
    # Squared, since gates and attention multiply two functions of the input.
    high = case.settings.overflow_threshold * max(case.magnitude, 1) ** 2
    low = case.settings.underflow_threshold * min(case.magnitude, 1) ** 2
    findings: list[LayerFinding] = []
    failed_ops = 0
    for activation in activations:
        measure = StabilityMeasure(
            subject=str(activation.site),
            value=activation.peak,
            low=low,
            high=high,
            layer=activation.site.module,
            op=activation.site.op,
            nan=activation.invalid,
        )
        op_findings = layer_findings(rules.ACTIVATION, measure)
        if op_findings:
            failed_ops += 1
            findings += op_findings

    kinds_in_rule_order = [rule.kind for rule in rules.ACTIVATION.rules]
    findings.sort(key=lambda finding: kinds_in_rule_order.index(finding.kind))
    kind_counts = Counter(finding.kind for finding in findings)
    metrics = {
        "layers": float(len(activations)),
        "overflow": float(kind_counts[rules.activation_overflow.kind]),
        "underflow": float(kind_counts[rules.activation_underflow.kind]),
        "mean_variance": float(np.mean([activation.variance for activation in activations] or [0])),
        "peak": float(np.max([activation.peak for activation in activations] or [0])),
    }
    return CheckResult(1 - failed_ops / max(len(activations), 1), metrics, findings)


def check_precision(case: StabilityCase, outputs: list[Any], in_fp64: Workload) -> CheckResult:
    """Compare the fp32 output with that of the same model and batch in fp64, and with a second run of its own."""
    reference = _run_in_fp64(in_fp64)
    error = _worst_relative_error(case, outputs, reference)
    tolerance = case.settings.precision_tolerance
    if case.is_pathological and error > tolerance:  # a norm of a constant is all noise, in any arithmetic
        unavoidable_error = _worst_relative_error(case, _run_in_fp64(in_fp64, _NudgingNorms()), reference)
        tolerance = max(tolerance, rules.UNAVOIDABLE_ERROR_MARGIN * unavoidable_error)

    repeat_error = _worst_relative_error(case, _run_with_other_random_state(case), outputs)
    metrics = {"mean_relative_error": error, "max_relative_error": error, "repeat_error": repeat_error}
    if not rules.precision_loss.when(StabilityMeasure("", value=error, high=tolerance)):
        return CheckResult(1.0, metrics)
    site = _first_imprecise_op(case, tolerance)
    measure = StabilityMeasure(str(site), value=error, high=tolerance, layer=site.module, op=site.op)
    score = tolerance / error if error > 0 else 0.0  # the error may be NaN
    return CheckResult(score, metrics, layer_findings(rules.PRECISION, measure))


def _run_in_fp64(workload: Workload, interceptor: Interceptor | None = None) -> list[Any]:
    with DrawsInFloat32(), HeldWide():
        return forward(fresh(workload), CPU, interceptor)


def _run_with_other_random_state(case: StabilityCase) -> list[Any]:
    """Run the model after one more random draw. Every other run starts from the same random state."""
    model = fresh(case.workload).model
    batch = case.workload.batches[0].mapped(torch.clone)
    torch.rand(1)
    return [model(*batch.args, **batch.kwargs)]


def _worst_relative_error(case: StabilityCase, outputs: list[Any], reference: list[Any]) -> float:
    pairs = zip(case.output_vectors(outputs), case.output_vectors(reference), strict=True)
    return float(np.max([_relative_error(values, reference_values) for values, reference_values in pairs]))


def _relative_error(values: Tensor, reference: Tensor) -> float:
    """The norm of the difference of two vectors over that of the reference, without the elements that both mask."""
    is_fill = shared_fill(as_array(reference), as_array(values))
    if is_fill is not None:
        unmasked = torch.from_numpy(~is_fill)
        values = values[unmasked]
        reference = reference[unmasked]
    error = float((values - reference)[values != reference].norm())  # equal infinities are no error
    if not error:
        return 0.0
    return error / (float(reference[reference.isfinite()].norm()) or math.ulp(0))


class _NudgingNorms(Interceptor):
    """Moves what enters each of torch's own norms by a few roundings of fp32.

    The effect of a far smaller move is scaled up, since a kernel's own roundings do not enter the variance.
    """

    def handle(self, call: Call) -> Any:
        if op_names.op_type(call.op, "") is not OpType.NORM:
            return call.run()
        norm_input = call.operands[0]
        noise = torch.randn(norm_input.shape, generator=torch.Generator().manual_seed(0), dtype=norm_input.dtype)

        def nudge(operand: Tensor) -> Tensor:
            return operand * (1 + _FEW_ROUNDINGS * _NUDGE_SCALE * noise) if operand is norm_input else operand

        nudged = call.mapped(nudge).run()
        plain = call.run()
        return plain + (nudged - plain) / _NUDGE_SCALE


def _first_imprecise_op(case: StabilityCase, tolerance: float) -> Site:
    """The first op whose relative error is past the tolerance, in a trace of fp32 against fp64."""
    reference = TorchModel(case.workload.model, options=RunOptions(reference=FP64))
    run = Baseline(reference, case.task, case.workload.batches).trace(IN_FP32, silent)
    least_db = -20 * math.log10(tolerance) if tolerance else math.inf
    for op in run.ops:
        if op.counterpart and not op.sqnr_db >= least_db:  # NaN too
            return op.site
    return Site(module="", op="forward")


def check_loss(case: StabilityCase) -> CheckResult:
    """Check that the loss is finite, and hardly moves when the input is perturbed a little."""
    generator = torch.Generator().manual_seed(case.settings.seed)
    losses = [_perturbed_loss(case, generator) for _ in range(case.settings.iterations)]
    with np.errstate(all="ignore"):
        mean = float(np.mean(losses))
        deviation = float(np.std(losses))
    variation = deviation / (abs(mean) or math.ulp(0)) if deviation else 0.0
    metrics = {
        "finite": float(math.isfinite(mean)),
        "mean": mean,
        "variance": deviation * deviation,
        "coefficient_of_variation": variation,
    }
    # A pathological input is constant, and a perturbation is then all that a norm sees of it.
    limit = math.inf if case.is_pathological else case.settings.max_loss_variation
    if not math.isfinite(mean):
        return CheckResult(0.0, metrics, layer_findings(rules.LOSS, StabilityMeasure("The loss", mean, high=limit)))
    findings = layer_findings(rules.LOSS, StabilityMeasure("The loss", variation, high=limit))
    return CheckResult(limit / variation if findings else 1.0, metrics, findings)


def _perturbed_loss(case: StabilityCase, generator: torch.Generator) -> float:
    """The loss with noise on the first floating-point input, or for tokens on the first embedding's output."""

    def perturbed(tensor: Tensor) -> Tensor:
        return tensor * (1 + rules.PERTURBATION * torch.randn(tensor.shape, generator=generator))

    workload = fresh(case.workload)
    first_input = next(filter(is_real, tensors_in(workload.batches)), None)
    if first_input is not None:
        first_input.copy_(perturbed(first_input))
    else:
        embedding = next((module for module in workload.model.modules() if isinstance(module, nn.Embedding)), None)
        if embedding is not None:
            embedding.register_forward_hook(lambda _module, _inputs, output: perturbed(output))
    (output,) = forward(workload, CPU)
    return _loss_of(case, output)


def _loss_of(case: StabilityCase, output: Any) -> float:
    """The user's loss, or else the model's own, or else the mean square of the output without its masked elements."""
    loss = case.loss(output) if case.loss else output_field(output, "loss")
    if loss is None:
        unmasked = [values[torch.from_numpy(~fill_of(as_array(values)))] for values in case.output_vectors([output])]
        loss = torch.cat(unmasked).square()
    return float(torch.as_tensor(loss).double().mean())


def check_gradients(case: StabilityCase, gradients: dict[str, GradientNorm], unreached: int) -> CheckResult:
    """Check that each layer's gradient is finite, and neither explodes nor vanishes. `unreached` layers get none."""
    low, high = case.settings.min_gradient_norm, case.settings.max_gradient_norm
    if case.is_pathological:  # saturation is then right, and each norm of a constant gains 1 / sqrt(eps)
        low, high = 0, math.inf
    findings: list[LayerFinding] = []
    for layer, gradient in gradients.items():
        measure = StabilityMeasure(
            subject=f"The gradient of {module_text(layer)}",
            value=gradient.norm,
            low=low,
            high=high,
            layer=layer,
            size=gradient.elements,
        )
        findings += layer_findings(rules.GRADIENT, measure)[:1]

    norms = [gradient.norm for gradient in gradients.values()] or [0.0]
    kind_counts = Counter(finding.kind for finding in findings)
    metrics = {
        "layers": float(len(gradients)),
        "min_norm": float(np.min(norms)),
        "max_norm": float(np.max(norms)),
        "unreached": unreached,
        "exploding": kind_counts[rules.gradient_overflow.kind],
        "vanishing": kind_counts[rules.gradient_underflow.kind],
        "non_finite": kind_counts[rules.invalid_gradient.kind],
    }
    return CheckResult(1 - len(findings) / max(len(gradients), 1), metrics, findings)
