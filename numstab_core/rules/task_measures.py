"""The limits of each task's own measures. A measure that is not listed here, such as perplexity, is only reported."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.phrases import counted
from numstab_core.results.outcome import CHANGED_INTEGERS, KL_P99, WORST_ERROR, Metric, Outcome, OutputFigures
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


LIMITS = {
    "changed_labels": _of_answers("{:.1%} of the labels change."),
    CHANGED_INTEGERS: _of_answers("{:.1%} of the integer outputs change."),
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
    "lowest_cosine": Limit(
        "The worst embedding has a cosine of {:.4f} with its reference.",
        risky=0.002,
        unsafe=0.05,
        basis="The limits of SQNR, for a single embedding: 24 and 10 dB.",
        ideal=1,
    ),
    "changed_neighbours": Limit(
        "{:.1%} of the nearest neighbours change.",
        risky=0.05,
        unsafe=0.25,
        basis="The two nearest are often as good as equal, so more may change than of labels.",
    ),
    "rank_agreement": _of_answers("{:.1%} of the pairs of scores are not reversed.", ideal=1),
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
    """Return a measure's limit, or None if it is only reported. Some limits follow the user's thresholds."""
    if metric.ideal is not None:
        return Limit(
            f"Your metric is {{:.4g}}, where the reference scores {metric.ideal:.4g} against itself.",
            risky=thresholds.risky_metric,
            unsafe=thresholds.unsafe_metric,
            basis="risky_metric and unsafe_metric.",
            ideal=metric.ideal,
        )
    if name == KL_P99:
        return Limit(
            "One token in a hundred moves by a KL of {:.2g} or more.",
            risky=thresholds.unsafe_kl,
            unsafe=math.inf,
            basis="One token in a hundred may not move by what would be unsafe for the mean.",
        )
    if name == WORST_ERROR:
        return Limit(
            "On the worst input, the error is {:.0%} of the output, or of one part of it.",
            risky=10 ** (-thresholds.risky_sqnr_db / 20),
            unsafe=10 ** (-thresholds.unsafe_sqnr_db / 20),
            basis="The limits of SQNR, so that an input gets the same verdict among others as it does alone.",
        )
    return LIMITS.get(name)


def _limited(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[tuple[str, Metric, Limit]]:
    """Yield each measure that has a limit, with its name and that limit."""
    for name, metric in metrics.items():
        limit = _limit_for(name, metric, thresholds)
        if limit:
            yield name, metric, limit


def _interval(metric: Metric, limit: Limit) -> tuple[float, float]:
    """Return the confidence interval of a measure's distance from its ideal.

    For a share it is Wilson's interval, which also holds for few cases and for none.
    """
    distance = abs(metric.value - limit.ideal)
    if not metric.cases or not distance <= 1:
        return distance - CONFIDENT_STANDARD_ERRORS * (metric.error or 0), distance + CONFIDENT_STANDARD_ERRORS * (
            metric.error or 0
        )
    pull = CONFIDENT_STANDARD_ERRORS**2 / metric.cases
    reach = math.sqrt(pull * distance * (1 - distance) + pull**2 / 4)
    return (distance + pull / 2 - reach) / (1 + pull), (distance + pull / 2 + reach) / (1 + pull)


def _severity(metric: Metric, limit: Limit) -> Severity:
    """Judge one measure. A share is unsafe only with confidence, so one changed label in five is just risky."""
    distance = abs(metric.value - limit.ideal)
    least_distance = _interval(metric, limit)[0] if metric.cases else distance
    if math.isnan(least_distance) or least_distance > limit.unsafe:
        return Severity.UNSAFE
    return Severity.RISKY if distance > limit.risky else Severity.INFO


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
    """Yield a clause for each measure whose confidence interval spans its risky limit."""
    for name, metric, limit in _limited(metrics, thresholds):
        low, high = _interval(metric, limit)
        if low <= limit.risky < high:
            words = name.replace("_", " ")
            if metric.cases and not limit.ideal:
                cases = counted(metric.cases, "case")
                share = f"{max(low, 0):.1%} to {high:.1%}"
                yield f"with only {cases}, the true share of {words} may be {share}"
            else:
                yield f"{words} is too close to a limit to be sure"


def main_figures(outcome: Outcome, thresholds: Thresholds) -> OutputFigures:
    """The outcome's main figures, with a sentence for each of its task's measures that is beyond its limit."""
    shortfall = " ".join(measure.sentence for measure in beyond_limits(outcome.metrics, thresholds))
    return OutputFigures(outcome.sqnr_db, outcome.kl, outcome.top1, outcome.status, shortfall)
