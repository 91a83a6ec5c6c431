"""The rules for the links from a gradient to the optimizer, the weights and the next forward pass."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from numstab_core.base.phrases import counted, power_text
from numstab_core.numerics.formats import FP16
from numstab_core.results.training.update_links import Handover, Links, SomeWeights
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, Location, RuleTable

_STRETCH = 6  # of the steps that were followed, at the start of a run and at its end
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class Handovers:
    """How the gradients reached the optimizers over a stretch of steps."""

    handovers: list[Handover]
    location: Location

    def often(self, is_wrong: Callable[[Handover], bool]) -> Handover | None:
        """Return the last handover that is wrong in this way, if a third are. A loop may drop an odd step."""
        wrong = [handover for handover in self.handovers if is_wrong(handover)]
        return wrong[-1] if wrong and 3 * len(wrong) >= len(self.handovers) else None

    def sizes(self, is_wrong: Callable[[Handover], bool]) -> str:
        handover = self.often(is_wrong)
        assert handover
        scale = f", at a loss scale of {power_text(handover.scale)}" if handover.scale else ""
        return f"Their norm is {handover.computed:.3g}, and the optimizer gets {handover.applied:.3g}{scale}."


HANDOVER: RuleTable[Handovers] = RuleTable()


def _is_cleared(handover: Handover) -> bool:
    return handover.applied == 0


@HANDOVER.rule("gradient_size", Severity.UNSAFE, when=lambda run: run.often(_is_cleared), basis="Nothing is left.")
def cleared(run: Handovers) -> FindingText:
    return FindingText(
        "The gradients are cleared, or clipped to zero, between the backward pass and the optimizer's step. "
        f"{run.sizes(_is_cleared)}",
        "Call zero_grad after the optimizer's step, or before the backward pass.",
    )


def _is_shrunk_while_scaled(handover: Handover) -> bool:
    scale = handover.scale or 1.0
    unscaled = handover.applied if handover.before_unscaling is None else handover.before_unscaling
    is_shrunk = 0 < unscaled < min(handover.computed / 16, 1 / math.sqrt(scale))
    return scale > 1 and is_shrunk and not _is_unscaled_twice(handover)


@HANDOVER.rule(
    "gradient_size",
    Severity.UNSAFE,
    when=lambda run: run.often(_is_shrunk_while_scaled),
    basis="Scaled gradients may rightly be clipped to the scale times a limit. Limits lie near 1, so the loop's was "
    "not scaled if the norm that is left is nearer to 1 / scale than to 1.",
)
def clipped_while_scaled(run: Handovers) -> FindingText:
    return FindingText(
        "The gradients are clipped before the scaler unscales them, so every update is far too small. "
        f"{run.sizes(_is_shrunk_while_scaled)}",
        "Call scaler.unscale_(optimizer) before you clip.",
    )


def _is_unscaled_twice(handover: Handover) -> bool:
    scale = handover.scale or 1.0
    return scale > 16 and math.isclose(handover.applied * scale, handover.computed, rel_tol=0.01)


@HANDOVER.rule(
    "gradient_size",
    Severity.UNSAFE,
    when=lambda run: run.often(_is_unscaled_twice),
    basis="No clipping lands on exactly one over the scale, step after step.",
)
def unscaled_twice(run: Handovers) -> FindingText:
    return FindingText(
        "The gradients are divided by the loss scale once too often, so every update is far too small. "
        f"{run.sizes(_is_unscaled_twice)}",
        "Make sure that the loss is scaled, and leave all unscaling to the scaler.",
    )


def _is_still_scaled(handover: Handover) -> bool:
    was_never_unscaled = (handover.scale or 1.0) > 1 and handover.before_unscaling is None
    return was_never_unscaled and handover.applied > 1.5 * handover.computed


@HANDOVER.rule(
    "gradient_size",
    Severity.UNSAFE,
    when=lambda run: run.often(_is_still_scaled),
    basis="Unscaling gives the true norm, and clipping can only lower it.",
)
def never_unscaled(run: Handovers) -> FindingText:
    return FindingText(
        f"The gradients are never unscaled, and reach the optimizer too large. {run.sizes(_is_still_scaled)}",
        "Call scaler.step(optimizer) in place of optimizer.step().",
    )


def _is_clipped_away(handover: Handover) -> bool:
    is_tiny = 0 < handover.applied < 1e-3 * min(handover.computed, 1)
    return is_tiny and not _is_unscaled_twice(handover) and not _is_shrunk_while_scaled(handover)


@HANDOVER.rule(
    "gradient_size",
    Severity.RISKY,
    when=lambda run: run.often(_is_clipped_away),
    basis="Limits for clipping lie within a hundred of 1. Adam hides a smaller one only until its eps takes over.",
)
def clipped_away(run: Handovers) -> FindingText:
    return FindingText(
        f"The gradients are clipped or divided to almost nothing. {run.sizes(_is_clipped_away)}",
        "Check the limit that they are clipped to.",
    )


@HANDOVER.rule(
    "gradient_size",
    Severity.UNSAFE,
    when=lambda run: run.often(lambda handover: handover.is_carried_over),
    basis="A gradient that an update has used is counted again in every later one.",
)
def never_cleared(run: Handovers) -> FindingText:
    return FindingText(
        "The gradients are not cleared after an update, so each step adds to those of all the steps before it.",
        "Call zero_grad once for each step of the optimizer.",
    )


@dataclass(frozen=True)
class FollowedWeights:
    """The links of the last step that was followed."""

    links: Links
    step: int
    is_at_rest: bool  # whether the run has converged
    location = Location()

    def words(self, weights: SomeWeights | None, what: str, advice: str) -> FindingText:
        assert weights
        more = f" and {counted(weights.tensors - 1, 'other')}" if weights.tensors > 1 else ""
        message = f"{what}: {weights.name}{more}, with {weights.share:.0%} of the trained values."
        return FindingText(message, advice, Location(weights.name, weights.module, step=self.step))


def _share(weights: SomeWeights | None) -> float:
    return weights.share if weights else 0.0


def _unsafe_if_all(weights: SomeWeights | None) -> Severity:
    return Severity.UNSAFE if _share(weights) >= _NEARLY_ALL else Severity.RISKY


WEIGHTS: RuleTable[FollowedWeights] = RuleTable()


@WEIGHTS.rule(
    "no_gradient",
    lambda run: _unsafe_if_all(run.links.without_gradient),
    when=lambda run: _share(run.links.without_gradient) >= 0.1,
    basis="Many models run a small head whose result the loss does not use, such as BERT's pooler. A tenth is no head.",
)
def no_gradient(run: FollowedWeights) -> FindingText:
    return run.words(
        run.links.without_gradient,
        "No gradient ever reaches weights that run and that the optimizer holds",
        "Look for a detach, a no_grad, or a reentrant checkpoint whose inputs need no gradient. If they are meant to "
        "be frozen, set requires_grad to False.",
    )


@WEIGHTS.rule(
    "not_updated",
    lambda run: _unsafe_if_all(run.links.without_optimizer),
    when=lambda run: run.links.without_optimizer,
    basis="A weight that was forgotten looks just like one that was left out on purpose, and unknown is never fine.",
)
def without_optimizer(run: FollowedWeights) -> FindingText:
    return run.words(
        run.links.without_optimizer,
        "No optimizer updates weights that get gradients",
        "Make the optimizer from this very model, after its layers are replaced or added, and copy any master weights "
        "back. If they are meant to be frozen, set requires_grad to False.",
    )


@WEIGHTS.rule(
    "not_updated",
    lambda run: _unsafe_if_all(run.links.unmoved),
    when=lambda run: _share(run.links.unmoved) >= 0.5 and not run.is_at_rest,
    basis="A few weights, such as a bias before a softmax, have only noise for a gradient. Half of them do not.",
)
def unmoved(run: FollowedWeights) -> FindingText:
    return run.words(
        run.links.unmoved,
        "The optimizer no longer moves weights that get gradients",
        "Check that its step is called, and that no schedule or group has a learning rate too small to change them.",
    )


@WEIGHTS.rule(
    "stale_weights",
    Severity.UNSAFE,
    when=lambda run: run.links.stale,
    basis="The same node of autograd's graph made the copy in two steps, between which the weight moved.",
)
def stale_weights(run: FollowedWeights) -> FindingText:
    if run.links.is_cast_stale:
        return run.words(
            run.links.stale,
            "The forward pass never sees the updates, since it reuses cached casts of the weights, as autocast does "
            "while one region lasts",
            "Enter autocast for each forward pass, and leave it before the optimizer's step. No region may enclose "
            "the loop.",
        )
    return run.words(
        run.links.stale,
        "The forward pass never sees the updates, since it reuses a cached result of old weights",
        "Compute that result again after each update.",
    )


@dataclass(frozen=True)
class LargeProduct:
    """The largest product of two activations in a run, which is no module's output."""

    peak: float
    location: Location


PRODUCT: RuleTable[LargeProduct] = RuleTable()


@PRODUCT.rule("overflow", Severity.UNSAFE, when=lambda product: product.peak > FP16.largest, basis="fp16's largest.")
def product_overflows(product: LargeProduct) -> FindingText:
    return FindingText(
        f"A product of two activations, such as attention's scores, reaches {product.peak:.3g}, and fp16 ends at "
        f"{FP16.largest:.6g}.",
        "Use bf16, or a fused attention kernel.",
    )


def link_findings(followed: list[tuple[int, Links]], is_at_rest: bool, forecasts_fp16: bool) -> Iterator[Finding]:
    """Judge the steps that one rank followed, each given with its number."""
    if not followed:
        return
    step, links = followed[-1]
    handovers = [(step, links.handovers) for step, links in followed if links.handovers]
    for stretch in (handovers[:_STRETCH], handovers[-_STRETCH:]) if handovers else ():
        of_stretch = [handover for _, of_step in stretch for handover in of_step]
        findings = list(HANDOVER.findings(Handovers(of_stretch, Location(step=stretch[0][0]))))
        yield from findings
        if findings:
            break
    yield from WEIGHTS.findings(FollowedWeights(links, step, is_at_rest))
    if forecasts_fp16:
        step, links = max(followed, key=lambda item: item[1].product_peak)
        yield from PRODUCT.findings(LargeProduct(links.product_peak, Location(format=FP16.name, step=step)))
