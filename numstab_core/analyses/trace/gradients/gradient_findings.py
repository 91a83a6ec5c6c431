"""Finds what goes wrong in a backward pass: a gradient that is not finite, or one that is too noisy."""

from collections.abc import Callable

from numstab_core.engine.ops.op_records import GradientKey, GradientRecord, OpRecord, gradient_name, leaf_difference
from numstab_core.engine.tracing.cause_findings import CauseExplainer
from numstab_core.numerics.difference import Difference
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summary import ValueStatistics
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.running import backward_rules as rules

FindTrigger = Callable[[GradientKey], OpRecord | None]  # the op whose rounding makes a gradient NaN or infinite


def gradient_finding(
    gradients: list[GradientRecord], explainer: CauseExplainer, thresholds: Thresholds, find_trigger: FindTrigger
) -> Finding | None:
    """The first thing that goes wrong on the way back, if it reaches a parameter or an input."""
    leaves = [gradient for gradient in gradients if gradient.is_leaf]
    in_reference = not all(_is_finite(leaf.reference) for leaf in leaves)
    if in_reference or not all(_is_finite(leaf.values) for leaf in leaves):
        return _non_finite_gradient(gradients, in_reference, explainer, find_trigger)
    return _noisy_gradient(gradients, explainer, thresholds)


def _is_finite(values: ValueStatistics) -> bool:
    return not (values.nan or values.positive_inf or values.negative_inf)


def _non_finite_gradient(
    gradients: list[GradientRecord], in_reference: bool, explainer: CauseExplainer, find_trigger: FindTrigger
) -> Finding:
    """The finding for the first gradient that is NaN or infinite, in the reference or else in the candidate."""
    statistics = [gradient.reference if in_reference else gradient.values for gradient in gradients]
    index = next(index for index, values in enumerate(statistics) if not _is_finite(values))
    gradient = gradients[index]
    # The backward step that made it is that of the last op to use the value, or else of the one just before.
    users = [op.site for op in explainer.run.ops if any(operand.key == gradient.key for operand in op.inputs)]
    earlier_steps = [earlier.site for earlier in gradients[:index] if not earlier.is_leaf]
    made_by = (users or earlier_steps or [gradient.site])[-1]
    case = rules.BrokenGradient(
        **explainer.case_fields(gradient_name(gradient, explainer.names), gradient.site),
        made_by=made_by,
        in_reference=in_reference,
        reference_peak=gradient.reference.peak,
    )
    if not in_reference and not rules.gradient_overflow.when(case):
        trigger = find_trigger(gradient.key)
        if trigger:
            effect = f"That alone makes the gradient NaN or infinite, in {made_by}."
            return explainer.cause(trigger, Severity.UNSAFE, effect)
    return rules.BROKEN_GRADIENT.choose(case)


def _noisy_gradient(
    gradients: list[GradientRecord], explainer: CauseExplainer, thresholds: Thresholds
) -> Finding | None:
    """The finding for the first gradient that is too noisy, if those of the parameters and inputs are."""

    def decibels(difference: Difference) -> float:
        return sqnr_db(difference.signal, difference.noise)

    def is_too_noisy(gradient_db: float) -> bool:
        return rules.gradient_severity(gradient_db, thresholds) is not Severity.INFO

    # One matrix can lose its gradient while the others hide it. A bias's may rightly be rounding noise.
    matrices = (gradient for gradient in gradients if gradient.is_leaf and len(gradient.shape) > 1)
    underflowing = [
        matrix.accumulated for matrix in matrices if matrix.reference.peak < explainer.format.smallest_normal
    ]
    lowest_db = min(map(decibels, [leaf_difference(gradients), *underflowing]))
    if not is_too_noisy(lowest_db):
        return None
    first = next(gradient for gradient in gradients if is_too_noisy(decibels(gradient.accumulated)))
    case = rules.NoisyGradient(
        **explainer.case_fields(gradient_name(first, explainer.names), first.site),
        lowest_sqnr_db=lowest_db,
        reference_peak=first.reference.peak,
        thresholds=thresholds,
    )
    return rules.NOISY_GRADIENT.choose(case)
