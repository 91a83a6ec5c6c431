"""The limits of each task's own measures. A measure that is not listed here, such as perplexity, is only reported."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.phrases import counted
from numstab_core.numerics.intervals import wilson_interval
from numstab_core.results.outputs.outcome import CHANGED_DECISIONS, CHANGED_INTEGERS, DRIFT, NAN_IN_PICTURE, Metric
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity

CONFIDENT_STANDARD_ERRORS = 2.0  # standard errors, for about 95%
NEW_TIES = "new_ties"

_FIND_A_FIX = "Run `numstab plan`, or use the Fix page, to find what must stay in fp32."
_OF_ANSWERS = "One answer in a hundred is the most that a benchmark would not show. One in ten is another model."


@dataclass(frozen=True)
class Limit:
    """When one measure becomes risky and unsafe. Both are distances from `ideal`."""

    sentence: str  # with a place for the value
    risky: float
    unsafe: float
    basis: str
    ideal: float = 0.0
    advice: str = _FIND_A_FIX


def _of_answers(sentence: str, ideal: float = 0.0) -> Limit:
    """Return the limit for a share of a model's answers."""
    return Limit(sentence, risky=0.01, unsafe=0.1, basis=_OF_ANSWERS, ideal=ideal)


def _of_cosine(vector: str) -> Limit:
    """Return the limit for the lowest cosine between such a vector and its reference."""
    return Limit(
        f"The worst {vector} has a cosine of {{:.4f}} with its reference.",
        risky=0.002,
        unsafe=0.05,
        basis="The limits of SQNR, for a single embedding: 24 and 10 dB.",
        ideal=1,
    )


LIMITS = {
    "changed_labels": _of_answers("{:.1%} of the labels change."),
    CHANGED_INTEGERS: _of_answers("{:.1%} of the integer outputs change."),
    CHANGED_DECISIONS: _of_answers("Read as independent scores, {:.1%} of the logits' positive decisions flip."),
    "changed_best_texts": _of_answers("{:.1%} of the pictures match another text best."),
    "changed_best_pictures": _of_answers("{:.1%} of the texts match another picture best."),
    "changed_spans": _of_answers("{:.1%} of the answers' spans change."),
    "word_error": _of_answers("{:.1%} of the transcripts' words change."),
    "lost_boxes": _of_answers("{:.1%} of the boxes are lost."),
    "new_boxes": _of_answers("{:.1%} of the boxes are new."),
    "box_iou": Limit(
        "Matched boxes overlap by an IoU of {:.3f}.",
        risky=0.05,
        unsafe=0.25,
        basis="COCO's strictest IoU is 0.95, and its strict 0.75.",
        ideal=1,
    ),
    "lowest_cosine": _of_cosine("embedding"),
    "lowest_image_cosine": _of_cosine("row of image_embeds"),
    "lowest_text_cosine": _of_cosine("row of text_embeds"),
    "changed_neighbours": Limit(
        "{:.1%} of the nearest neighbours change.",
        risky=0.05,
        unsafe=0.25,
        basis="The two nearest are often as good as equal, so more may change than of labels.",
    ),
    "rank_agreement": _of_answers("Only {:.1%} of the pairs of scores stay in order.", ideal=1),
    NAN_IN_PICTURE: Limit(
        "Each call to a model holds, but after the pipeline's own loop, {:.0%} of the picture is NaN.",
        risky=1e-9,
        unsafe=1e-9,
        basis="A single NaN is a black pixel, and the next step spreads it.",
        advice="Something between the calls overflows, most often in the scheduler. Try another one, or bf16.",
    ),
    DRIFT: Limit(
        "Sampled from the same noise, the picture differs by {:.1%} of its range.",
        risky=0.1,
        unsafe=0.25,
        basis="A PSNR of 20 and 12 dB. Sampling magnifies any rounding into other details, which is harmless. By 20 dB "
        "the composition changes, and by 12 dB the pictures are unrelated.",
    ),
    NEW_TIES: Limit(
        "{:.1%} of the pairs of scores that differed are now equal, so their order is lost.",
        risky=0.03,
        unsafe=0.25,
        basis="A tie is put in the wrong order half the time. And a reranker's rejects crowd together, so that fp16 "
        "ties up to 2% of them, which does no harm.",
        advice="Keep the last layer, and the scores that it gives, in fp32.",
    ),
}


class ExceededLimit(NamedTuple):
    """A measure that is risky or unsafe, in words."""

    severity: Severity
    sentence: str
    advice: str


def _limit_for(name: str, metric: Metric, thresholds: Thresholds) -> Limit | None:
    """Return a measure's limit, or None if it is only reported. The caller's metric has the user's thresholds."""
    if metric.ideal is not None:
        return Limit(
            f"Your metric is {{:.4g}}, where the reference scores {metric.ideal:.4g} against itself.",
            risky=thresholds.risky_metric,
            unsafe=thresholds.unsafe_metric,
            basis="risky_metric and unsafe_metric.",
            ideal=metric.ideal,
        )
    return LIMITS.get(name)


def _limited(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[tuple[str, Metric, Limit]]:
    """Yield each measure that has a limit, with its name and that limit."""
    for name, metric in metrics.items():
        limit = _limit_for(name, metric, thresholds)
        if limit:
            yield name, metric, limit


def _interval(metric: Metric, limit: Limit) -> tuple[float, float]:
    """Return the confidence interval of a measure's distance from its ideal, by its standard error.

    That error is taken between inputs, since one near tie can change all the words of a transcript after it.
    """
    distance = abs(metric.value - limit.ideal)
    margin = CONFIDENT_STANDARD_ERRORS * (metric.error or 0)
    return distance - margin, distance + margin


def _least_distance(metric: Metric, limit: Limit) -> float:
    """Return how far a measure surely is from its ideal. A share of a few cases is not sure even if they all agree."""
    distance = abs(metric.value - limit.ideal)
    if not metric.cases:
        return distance
    by_cases, _ = wilson_interval(min(distance, 1), metric.cases, CONFIDENT_STANDARD_ERRORS)
    return min(by_cases, _interval(metric, limit)[0])


def _severity(metric: Metric, limit: Limit) -> Severity:
    """Judge one measure. A share is unsafe only with confidence, so one changed label in five is just risky."""
    if math.isnan(metric.value) or _least_distance(metric, limit) > limit.unsafe:
        return Severity.UNSAFE
    return Severity.RISKY if abs(metric.value - limit.ideal) > limit.risky else Severity.INFO


def judged_measures(metrics: Mapping[str, Metric], thresholds: Thresholds) -> list[str]:
    """Return a sentence for each measure that has a limit."""
    return [limit.sentence.format(metric.value) for _, metric, limit in _limited(metrics, thresholds)]


def beyond_limits(metrics: Mapping[str, Metric], thresholds: Thresholds) -> list[ExceededLimit]:
    """List the measures that are risky or unsafe, the worst first."""
    exceeded = []
    for _, metric, limit in _limited(metrics, thresholds):
        severity = _severity(metric, limit)
        if severity is not Severity.INFO:
            exceeded.append(ExceededLimit(severity, limit.sentence.format(metric.value), limit.advice))
    return sorted(exceeded, key=lambda entry: -entry.severity.rank)


def share_of_limits(metrics: Mapping[str, Metric], thresholds: Thresholds) -> float:
    """Return the worst measure as a share of its risky limit. Above 1, it is risky."""
    shares = (abs(metric.value - limit.ideal) / limit.risky for _, metric, limit in _limited(metrics, thresholds))
    return max((math.inf if math.isnan(share) else share for share in shares), default=0.0)


def unsure(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[str]:
    """Yield a clause for each measure that is within its risky limit, but whose confidence interval is not."""
    for name, metric, limit in _limited(metrics, thresholds):
        _, farthest = _interval(metric, limit)
        if abs(metric.value - limit.ideal) <= limit.risky < farthest:
            yield f"{name.replace('_', ' ')} of {metric.value:.3g} is too close to its limit to be sure"


def too_few_cases(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[str]:
    """Yield a clause for each share that has too few cases to show a change as rare as its limit."""
    for name, metric, limit in _limited(metrics, thresholds):
        if metric.cases and not limit.ideal and metric.value <= 1:
            low, high = wilson_interval(metric.value, metric.cases, CONFIDENT_STANDARD_ERRORS)
            if low <= limit.risky < high:
                cases = counted(metric.cases, "case")
                yield f"with only {cases}, the true share of {name.replace('_', ' ')} may be {low:.1%} to {high:.1%}"
