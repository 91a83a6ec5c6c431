"""The rules of the stability suite, a table for each of its tests. Their bounds are the user's settings."""

import math
from dataclasses import dataclass

from numstab_core.base.phrases import counted
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable

_INVALID_VALUES = "invalid_values"  # the kind of finding for NaN and infinities, in every test


@dataclass(frozen=True)
class StabilityMeasure:
    """One figure of one layer on one input, with its bounds. It is the case that every table here is asked about."""

    subject: str  # what was measured, in the words that a sentence about it begins with
    value: float
    low: float = 0.0
    high: float = math.inf
    layer: str = ""
    op: str = ""
    nan: int = 0  # how many of its values are NaN
    inf: int = 0  # how many are infinite, without those that mask
    size: int = 1  # of a gradient, in elements

    @property
    def location(self) -> Location:
        return Location(self.layer, self.layer, self.op)

    @property
    def invalid(self) -> int:
        return self.nan + self.inf

    @property
    def per_element(self) -> float:
        """The root mean square of a gradient whose norm is `value`."""
        return self.value / math.sqrt(self.size)

    def figure(self, kind: str) -> float:
        """The figure that is out of bounds, for a finding of this kind."""
        if kind == _INVALID_VALUES and self.invalid:
            return self.invalid
        return self.per_element if kind == gradient_overflow.kind else self.value


_GUARD_ADVICE = "Find where the NaN or infinity first arises, and guard that op's domain or reload the weights."
_INVALID_BASIS = "Nothing that follows a NaN or an infinity can be trusted."
_OVERFLOW_BASIS = "overflow_threshold. At its default of a million, fp32's own steps are a sixteenth apart."

# For a parameter or a buffer, whose peak is `value`. Only the first rule that fires counts.
PARAMETER: RuleTable[StabilityMeasure] = RuleTable()


@PARAMETER.rule(_INVALID_VALUES, Severity.UNSAFE, when=lambda tensor: tensor.invalid, basis=_INVALID_BASIS)
def invalid_parameter(tensor: StabilityMeasure) -> FindingText:
    return FindingText(
        f"{tensor.subject} holds {tensor.nan:,} NaN and {counted(tensor.inf, 'infinite value')}.", _GUARD_ADVICE
    )


@PARAMETER.rule(
    "extreme_parameters", Severity.RISKY, when=lambda tensor: tensor.value > tensor.high, basis=_OVERFLOW_BASIS
)
def extreme_parameter(tensor: StabilityMeasure) -> FindingText:
    advice = "Check the initialisation and the learning rate, or add weight decay."
    return FindingText(f"{tensor.subject} reaches {tensor.value:.3g}.", advice)


# For a test that raised. `subject` says which, and what it raised.
RAISED: RuleTable[StabilityMeasure] = RuleTable()


@RAISED.rule("exception", Severity.UNSAFE, when=lambda _: True, basis="A test that cannot run has not passed.")
def exception(test: StabilityMeasure) -> FindingText:
    return FindingText(f"{test.subject}.", "Check the inputs' shapes and types against what the model takes.")


# For the model's output.
FORWARD: RuleTable[StabilityMeasure] = RuleTable()


@FORWARD.rule(_INVALID_VALUES, Severity.UNSAFE, when=lambda output: output.invalid, basis=_INVALID_BASIS)
def invalid_output(output: StabilityMeasure) -> FindingText:
    return FindingText(f"{output.subject} holds {counted(output.invalid, 'NaN or infinite value')}.", _GUARD_ADVICE)


# For an op's result, whose peak is `value`.
ACTIVATION: RuleTable[StabilityMeasure] = RuleTable()


@ACTIVATION.rule(_INVALID_VALUES, Severity.UNSAFE, when=lambda op: op.invalid, basis=_INVALID_BASIS)
def invalid_activation(op: StabilityMeasure) -> FindingText:
    return FindingText(f"{op.subject} gives {counted(op.invalid, 'NaN or infinite value')}.", _GUARD_ADVICE)


@ACTIVATION.rule("activation_overflow", Severity.UNSAFE, when=lambda op: op.value > op.high, basis=_OVERFLOW_BASIS)
def activation_overflow(op: StabilityMeasure) -> FindingText:
    advice = "Normalise before this layer, or scale its weights down."
    return FindingText(f"{op.subject} reaches {op.value:.3g}, above {op.high:g}.", advice)


@ACTIVATION.rule(
    "activation_underflow",
    Severity.RISKY,
    when=lambda op: 0 < op.value < op.low,
    basis="underflow_threshold. Its default of 1e-10 vanishes in fp32 beside any value above 0.002.",
)
def activation_underflow(op: StabilityMeasure) -> FindingText:
    advice = "Scale this layer's weights up, or work with logarithms."
    return FindingText(f"{op.subject} peaks at {op.value:.3g}, below {op.low:g}.", advice)


# On a constant input, the tolerance is at least this many times what a few roundings before each norm do to the output.
# No fp32 model could avoid that error, and the estimate of it rests on one random draw.
UNAVOIDABLE_ERROR_MARGIN = 4

# For fp32 against fp64. `value` is the output's relative error, and `subject` is the op at which that starts.
PRECISION: RuleTable[StabilityMeasure] = RuleTable()


@PRECISION.rule(
    "precision_loss",
    Severity.UNSAFE,
    when=lambda error: not error.value <= error.high,
    basis="precision_tolerance. At its default of 1e-4, some 11 of fp32's 24 bits are lost.",
)
def precision_loss(error: StabilityMeasure) -> FindingText:
    return FindingText(
        f"The fp32 output differs from float64 by {error.value:.3g} of its norm, starting at {error.subject}.",
        "Avoid adding and subtracting values of very different sizes, or compute this step in float64.",
    )


PERTURBATION = 1e-4  # of each input, relative

# For the loss. `value` is its relative variation under the perturbations, or the loss itself if that is not finite.
LOSS: RuleTable[StabilityMeasure] = RuleTable()


@LOSS.rule(_INVALID_VALUES, Severity.UNSAFE, when=lambda loss: not math.isfinite(loss.value), basis=_INVALID_BASIS)
def invalid_loss(loss: StabilityMeasure) -> FindingText:
    return FindingText(f"{loss.subject} is not finite.", _GUARD_ADVICE)


@LOSS.rule(
    "loss_instability",
    Severity.RISKY,
    when=lambda loss: loss.high < loss.value < math.inf,
    basis="max_loss_variation. Its default of 1% is a hundred times the perturbation.",
)
def loss_instability(loss: StabilityMeasure) -> FindingText:
    return FindingText(
        f"Moving the input by {PERTURBATION:.2%} moves the loss by {loss.value:.1%}.",
        "Look for steep or discontinuous steps, such as a division by a small number.",
    )


# For a layer's gradient, whose norm is `value`. Only the first rule that fires counts.
GRADIENT: RuleTable[StabilityMeasure] = RuleTable()


@GRADIENT.rule(
    _INVALID_VALUES, Severity.UNSAFE, when=lambda layer: not math.isfinite(layer.value), basis=_INVALID_BASIS
)
def invalid_gradient(layer: StabilityMeasure) -> FindingText:
    return FindingText(f"{layer.subject} is not finite.", _GUARD_ADVICE)


@GRADIENT.rule(
    "gradient_overflow",
    Severity.UNSAFE,
    when=lambda layer: layer.per_element > layer.high,
    basis="max_gradient_norm. At its default of 100, a step at a learning rate of 0.01 moves each weight by 1.",
)
def gradient_overflow(layer: StabilityMeasure) -> FindingText:
    advice = "Clip the gradients, lower the initial scale, or add normalisation."
    return FindingText(f"{layer.subject} is {layer.per_element:.3g} per element, above {layer.high:g}.", advice)


@GRADIENT.rule(
    "gradient_underflow",
    Severity.RISKY,
    when=lambda layer: layer.value < layer.low,
    basis="min_gradient_norm. Below its default of 1e-8, which is Adam's usual eps, updates shrink with the gradient.",
)
def gradient_underflow(layer: StabilityMeasure) -> FindingText:
    return FindingText(
        f"{layer.subject} has a norm of {layer.value:.3g}, below {layer.low:g}.",
        "Add residual connections or normalisation, or use activations that do not saturate. "
        "A norm of 0 before a zero-initialised layer, as in a fresh adapter, is harmless.",
    )
