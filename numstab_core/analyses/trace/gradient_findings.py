"""Puts the gradients of a backward pass before the rules."""

from collections.abc import Callable

from numstab_core.engine.op_findings import Explainer
from numstab_core.engine.op_records import GradientKey, GradientRecord, OpRecord, gradient_name, leaf_difference
from numstab_core.numerics.difference import Difference
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summary import ValueStatistics
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.running import backward_rules as rules

FindTrigger = Callable[[GradientKey], OpRecord | None]  # the op whose rounding makes a gradient NaN or infinite


def gradient_finding(
    gradients: list[GradientRecord], explainer: Explainer, thresholds: Thresholds, find_trigger: FindTrigger
) -> Finding | None:
    """The first thing that goes wrong on the way back, if it reaches a parameter or an input."""
    leaves = [gradient for gradient in gradients if gradient.is_leaf]
    in_reference = not all(_is_finite(leaf.reference) for leaf in leaves)
    if in_reference or not all(_is_finite(leaf.values) for leaf in leaves):
        return _broken(gradients, in_reference, explainer, find_trigger)
    return _noisy(gradients, explainer, thresholds)


def _is_finite(values: ValueStatistics) -> bool:
    return not (values.nan or values.positive_inf or values.negative_inf)


def _broken(
    gradients: list[GradientRecord], in_reference: bool, explainer: Explainer, find_trigger: FindTrigger
) -> Finding:
    index = next(
        i for i, each in enumerate(gradients) if not _is_finite(each.reference if in_reference else each.values)
    )
    first = gradients[index]
    # The backward step that made it is that of the last op to use the value, or else of the one just before.
    users = [op.site for op in explainer.run.ops if any(each.key == first.key for each in op.inputs)]
    made_by = (users or [each.site for each in gradients[:index] if not each.is_leaf] or [first.site])[-1]
    about = explainer.about(gradient_name(first, explainer.names), first.site)
    case = rules.BrokenGradient(*about, made_by, in_reference, first.reference.peak)
    if not in_reference and not rules.gradient_overflow.when(case) and (trigger := find_trigger(first.key)):
        effect = f"That alone makes the gradient NaN or infinite, in {made_by}."
        return explainer.cause(trigger, Severity.UNSAFE, effect)
    return rules.BROKEN_GRADIENT.choose(case)


def _noisy(gradients: list[GradientRecord], explainer: Explainer, thresholds: Thresholds) -> Finding | None:
    def decibels(found: Difference) -> float:
        return sqnr_db(found.signal, found.noise)

    def counts(decibels: float) -> bool:
        return rules.gradient_severity(decibels, thresholds) is not Severity.INFO

    # One matrix can lose its gradient while the others hide it. A bias's may rightly be rounding noise.
    matrices = (gradient for gradient in gradients if gradient.is_leaf and len(gradient.shape) > 1)
    starved = [each.accumulated for each in matrices if each.reference.peak < explainer.format.smallest_normal]
    if not counts(lowest := min(map(decibels, (leaf_difference(gradients), *starved)))):
        return None
    first = next(gradient for gradient in gradients if counts(decibels(gradient.accumulated)))
    about = explainer.about(gradient_name(first, explainer.names), first.site)
    return rules.NOISY_GRADIENT.choose(rules.NoisyGradient(*about, lowest, first.reference.peak, thresholds))
