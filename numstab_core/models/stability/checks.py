"""The six tests of the stability suite, each on one input. See docs/stability.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from numstab_core.backends.torch.float64 import DrawsInFloat32, InFloat64
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Subject, forward, fresh
from numstab_core.models.stability.activations import Activation
from numstab_core.models.stability.report import CheckResult, LayerFinding, StabilitySettings
from numstab_core.models.tasks.scoring import field, flattened
from numstab_core.models.tracing.findings import where
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.masks import shared_fill
from numstab_core.results.sites import Site

CPU = torch.device("cpu")
_PERTURBATION = 1e-4  # relative

_KINDS = {
    "invalid_values": (
        "unsafe",
        "Find where the NaN or infinity first arises, and guard that op's domain or reload the weights.",
    ),
    "extreme_parameters": ("risky", "Check the initialisation and the learning rate, or add weight decay."),
    "exception": ("unsafe", "Check the inputs' shapes and types against what the model takes."),
    "activation_overflow": ("unsafe", "Normalise before this layer, or scale its weights down."),
    "activation_underflow": ("risky", "Scale this layer's weights up, or work with logarithms."),
    "precision_loss": (
        "unsafe",
        "Avoid adding and subtracting values of very different sizes, or compute this step in float64.",
    ),
    "loss_instability": ("risky", "Look for steep or discontinuous steps, such as a division by a small number."),
    "gradient_overflow": ("unsafe", "Clip the gradients, lower the initial scale, or add normalisation."),
    "gradient_underflow": (
        "risky",
        "Add residual connections or normalisation, or use activations that do not saturate. "
        "A norm of 0 before a zero-initialised layer, as in a fresh adapter, is harmless.",
    ),
}


def finding(kind: str, layer: str, value: float, message: str, op: str = "") -> LayerFinding:
    severity, advice = _KINDS[kind]
    return LayerFinding(kind, severity, message, advice, layer, layer, op, value=value)


@dataclass(frozen=True)
class StabilityCase:
    """A private fp32 copy of the model in eval mode, with one batch."""

    subject: Subject
    settings: StabilitySettings
    loss: Callable[[Any], Tensor] | None
    magnitude: float = 1.0  # of a pathological input; bounds move with it

    def values(self, outputs: list[Any]) -> Tensor:
        return torch.cat(flattened(outputs, self.subject.batches))


def _is_invalid(values: Tensor) -> Tensor:
    """A negative infinity among finite values masks a choice."""
    return values.isnan() | values.isposinf() | (values.isneginf() & ~values.isfinite().any())


def parameters(model: nn.Module, settings: StabilitySettings) -> CheckResult:
    totals, findings, sound = dict.fromkeys(("total", "nan", "inf", "extreme"), 0.0), [], []
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if not is_real(tensor):
            continue
        is_parameter = isinstance(tensor, nn.Parameter)
        values = tensor if is_parameter else tensor.clamp(min=0)  # a buffer's large negative values are a mask
        nan, inf = int(values.isnan().sum()), int(values.isinf().sum())
        extreme = int((values.abs() > settings.overflow_threshold).sum()) - inf
        for key, count in (("total", tensor.numel() * is_parameter), ("nan", nan), ("inf", inf), ("extreme", extreme)):
            totals[key] += count
        layer = name.rpartition(".")[0]
        if nan or inf:
            findings.append(
                finding("invalid_values", layer, nan + inf, f"{name} holds {nan:,} NaN and {inf:,} infinite values.")
            )
        elif extreme:
            peak = float(values.abs().max())
            findings.append(finding("extreme_parameters", layer, peak, f"{name} reaches {peak:.3g}."))
        sound.append(not (nan or inf or extreme))
    return CheckResult(float(np.mean(sound or [True])), totals, findings)


def forward_pass(case: StabilityCase, outputs: list[Any]) -> CheckResult:
    values = case.values(outputs)
    invalid = int(_is_invalid(values).sum())
    finite = values[values.isfinite()]
    metrics = {
        "successful_passes": float(not invalid),
        "output_variance": float(finite.var(correction=0)) if len(finite) else math.nan,
    }
    found = (
        [finding("invalid_values", "", invalid, f"The output holds {invalid:,} NaN or infinite values.")]
        if invalid
        else []
    )
    return CheckResult(float(not invalid), metrics, found)


def activations(case: StabilityCase, layers: list[Activation]) -> CheckResult:
    # Squared, since gates and attention multiply two functions of the input.
    high = case.settings.overflow_threshold * max(case.magnitude, 1) ** 2
    low = case.settings.underflow_threshold * min(case.magnitude, 1) ** 2
    faults: dict[str, list[tuple[Activation, float, str]]] = {
        "invalid_values": [(a, a.invalid, f"gives {a.invalid:,} NaN or infinite values") for a in layers if a.invalid],
        "activation_overflow": [(a, a.peak, f"reaches {a.peak:.3g}, above {high:g}") for a in layers if a.peak > high],
        "activation_underflow": [
            (a, a.peak, f"peaks at {a.peak:.3g}, below {low:g}") for a in layers if 0 < a.peak < low
        ],
    }
    findings = [
        finding(kind, layer.site.module, value, f"{where(layer.site)} {text}.", layer.site.op)
        for kind, found in faults.items()
        for layer, value, text in found
    ]
    metrics = {
        "layers": float(len(layers)),
        "overflow": float(len(faults["activation_overflow"])),
        "underflow": float(len(faults["activation_underflow"])),
        "mean_variance": float(np.mean([layer.variance for layer in layers] or [0])),
        "peak": float(np.max([layer.peak for layer in layers] or [0])),
    }
    faulty = {id(layer) for found in faults.values() for layer, _, _ in found}
    return CheckResult(1 - len(faulty) / max(len(layers), 1), metrics, findings)


def _relative_error(value: Tensor, reference: Tensor) -> float:
    kept = torch.from_numpy(~shared_fill(as_array(reference).ravel(), as_array(value).ravel()))
    value, reference = value.reshape(-1)[kept], reference.reshape(-1)[kept]
    differ = (value != reference) & ((value > -1e30) | (reference > -1e30) | value.isnan())  # masks agree
    error = float((value.double() - reference)[differ].norm())
    return error / (float(reference[reference > -1e30].norm()) or math.ulp(0)) if error else 0.0


class _Keeper(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Any, Tensor] = {}

    def handle(self, call: Call) -> Any:
        result = call.run()
        if (value := call.value(result)) is not None and not call.is_view(value):
            self.values[call.key] = value.clone()
        return result


def precision(case: StabilityCase, outputs: list[Any], wide: Subject) -> CheckResult:
    def in_float64(interceptor: Interceptor | None = None) -> list[Any]:
        with DrawsInFloat32(), InFloat64():
            return forward(fresh(wide), CPU, interceptor)

    def worst_error(found: list[Any], reference: list[Any]) -> float:
        pairs = zip(*(flattened(each, case.subject.batches) for each in (found, reference)), strict=True)
        return float(np.max([_relative_error(*pair) for pair in pairs]))

    error, tolerance = worst_error(outputs, in_float64()), case.settings.precision_tolerance
    # With the random state moved on, unlike every other run.
    again, batch = fresh(case.subject), case.subject.batches[0].mapped(torch.clone)
    torch.rand(1)
    drift = worst_error([again.model(*batch.args, **batch.kwargs)], outputs)
    metrics = {"mean_relative_error": error, "max_relative_error": error, "repeat_error": drift}
    if error <= tolerance:
        return CheckResult(1.0, metrics)
    narrow, exact, site = _Keeper(), _Keeper(), Site("", "forward", "")
    forward(fresh(case.subject), CPU, narrow)
    in_float64(exact)
    for key, value in narrow.values.items():
        reference = exact.values.get(key, value)
        if reference.shape == value.shape and not _relative_error(value, reference) <= tolerance:
            site = key.site
            break
    message = f"The fp32 output differs from float64 by {error:.3g} of its norm, from {where(site)} on."
    return CheckResult(
        tolerance / error if error > 0 else 0.0,
        metrics,
        [finding("precision_loss", site.module, error, message, site.op)],
    )


def loss(case: StabilityCase) -> CheckResult:
    generator, losses = torch.Generator().manual_seed(case.settings.seed), []

    def perturbed(tensor: Tensor) -> Tensor:
        return tensor * (1 + _PERTURBATION * torch.randn(tensor.shape, generator=generator))

    for _ in range(case.settings.iterations):
        copy = fresh(case.subject)
        if (first := next(filter(is_real, tensors_in(copy.batches)), None)) is not None:
            first.copy_(perturbed(first))
        elif embedding := next((m for m in copy.model.modules() if isinstance(m, nn.Embedding)), None):
            embedding.register_forward_hook(
                lambda _module, _inputs, output: perturbed(output)
            )  # tokens cannot be nudged
        (output,) = forward(copy, CPU)
        own = case.loss(output) if case.loss else field(output, "loss")
        if own is None:
            values = case.values([output])
            own = values[~(values <= -1e30)].square()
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
    if not math.isfinite(mean):
        return CheckResult(0.0, metrics, [finding("invalid_values", "", mean, "The loss is not finite.")])
    if variation <= (limit := case.settings.max_loss_variation):
        return CheckResult(1.0, metrics)
    message = f"Moving the input by {_PERTURBATION:.2%} moves the loss by {variation:.1%}."
    return CheckResult(limit / variation, metrics, [finding("loss_instability", "", variation, message)])


def gradients(case: StabilityCase, norms: dict[str, tuple[float, int]], unreached: int) -> CheckResult:
    """`norms` holds each layer's gradient norm and its number of elements. `unreached` layers get no gradient."""
    # On a pathological input, size says nothing: saturation is right, and each norm of a constant gains 1 / sqrt(eps).
    settings = case.settings
    low, high = (settings.min_gradient_norm, settings.max_gradient_norm) if case.magnitude == 1 else (0, math.inf)
    findings = []
    for layer, (norm, size) in norms.items():
        name, typical = f"The gradient of {layer or 'the model itself'}", norm / math.sqrt(size)
        if not math.isfinite(norm):
            findings.append(finding("invalid_values", layer, norm, f"{name} is not finite."))
        elif typical > high:
            findings.append(
                finding("gradient_overflow", layer, typical, f"{name} is {typical:.3g} per element, above {high:g}.")
            )
        elif norm < low:
            findings.append(
                finding("gradient_underflow", layer, norm, f"{name} has a norm of {norm:.3g}, below {low:g}.")
            )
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
