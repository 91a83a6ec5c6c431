"""The limits of each task's own measures. A measure that is not listed here, such as perplexity, is only reported."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numstab_core.base.phrases import counted
from numstab_core.results.outcome import CHANGED_WHOLE, KL_P99, WORST_ERROR, Metric
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity

SURE = 2.0  # standard errors, for about 95%
NEW_TIES = "new_ties"

_FIND_A_FIX = "Run `numstab plan`, or use the Fix page, to find what must stay in fp32."
_OF_ANSWERS = "One answer in a hundred is the most that a benchmark would not show. One in ten is another model."


@dataclass(frozen=True)
class Limit:
    """`risky` and `unsafe` are distances from `ideal`."""

    sentence: str  # with a place for the value
    risky: float
    unsafe: float
    basis: str
    ideal: float = 0.0
    advice: str = _FIND_A_FIX


LIMITS = {
    "changed_labels": Limit("{:.1%} of the labels change.", 0.01, 0.1, _OF_ANSWERS),
    CHANGED_WHOLE: Limit("{:.1%} of the integer outputs change.", 0.01, 0.1, _OF_ANSWERS),
    "changed_spans": Limit("{:.1%} of the answers' spans change.", 0.01, 0.1, _OF_ANSWERS),
    "word_error": Limit("{:.1%} of the transcripts' words change.", 0.01, 0.1, _OF_ANSWERS),
    "lost_boxes": Limit("{:.1%} of the boxes are lost.", 0.01, 0.1, _OF_ANSWERS),
    "new_boxes": Limit("{:.1%} of the boxes are new.", 0.01, 0.1, _OF_ANSWERS),
    "box_iou": Limit(
        "Matched boxes overlap by an IoU of {:.3f}.",
        0.05,
        0.25,
        "COCO's strictest IoU is 0.95, and its strict 0.75.",
        1,
    ),
    "lowest_cosine": Limit(
        "The worst embedding has a cosine of {:.4f} with its reference.",
        0.002,
        0.05,
        "The limits of SQNR, for a single embedding: 24 and 10 dB.",
        1,
    ),
    "changed_neighbours": Limit(
        "{:.1%} of the nearest neighbours change.",
        0.05,
        0.25,
        "The two nearest are often as good as equal, so more may change than of labels.",
    ),
    "rank_agreement": Limit("{:.1%} of the pairs of scores are not reversed.", 0.01, 0.1, _OF_ANSWERS, 1),
    NEW_TIES: Limit(
        "{:.1%} of the pairs of scores that differed are now equal, so their order is lost.",
        0.03,
        0.25,
        "A tie is put in the wrong order half the time. And a reranker's rejects crowd together, so that fp16 ties up "
        "to 2% of them, which does no harm.",
        advice="Keep the last layer, and the scores that it gives, in fp32.",
    ),
}


class Beyond(NamedTuple):
    severity: Severity
    sentence: str
    advice: str


def _limited(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[tuple[str, Metric, Limit]]:
    for name, metric in metrics.items():
        if metric.ideal is not None:
            sentence = f"Your metric is {{:.4g}}, where the reference scores {metric.ideal:.4g} against itself."
            limits = thresholds.risky_metric, thresholds.unsafe_metric
            yield name, metric, Limit(sentence, *limits, "risky_metric and unsafe_metric.", metric.ideal)
        elif name == KL_P99:
            basis = "One token in a hundred may not move by what would be unsafe for the mean."
            sentence = "One token in a hundred moves by a KL of {:.2g} or more."
            yield name, metric, Limit(sentence, thresholds.unsafe_kl, math.inf, basis)
        elif name == WORST_ERROR:
            basis = "The limits of SQNR, so that an input gets the same verdict among others as it does alone."
            risky, unsafe = (10 ** (-limit / 20) for limit in (thresholds.risky_sqnr_db, thresholds.unsafe_sqnr_db))
            sentence = "On the worst input, the error is {:.0%} of the output, or of one part of it."
            yield name, metric, Limit(sentence, risky, unsafe, basis)
        elif name in LIMITS:
            yield name, metric, LIMITS[name]


def _interval(metric: Metric, limit: Limit) -> tuple[float, float]:
    """Of its distance from the ideal. For a share that is Wilson's, which also holds for few cases and for none."""
    distance = abs(metric.value - limit.ideal)
    if not metric.cases or not distance <= 1:
        return distance - SURE * (metric.error or 0), distance + SURE * (metric.error or 0)
    pull = SURE**2 / metric.cases
    reach = math.sqrt(pull * distance * (1 - distance) + pull**2 / 4)
    return (distance + pull / 2 - reach) / (1 + pull), (distance + pull / 2 + reach) / (1 + pull)


def _severity(metric: Metric, limit: Limit) -> Severity:
    """One changed label in five is a warning. It takes more cases to condemn."""
    distance = abs(metric.value - limit.ideal)
    if not (_interval(metric, limit)[0] if metric.cases else distance) <= limit.unsafe:
        return Severity.UNSAFE
    return Severity.RISKY if distance > limit.risky else Severity.INFO


def beyond_limits(metrics: Mapping[str, Metric], thresholds: Thresholds) -> list[Beyond]:
    """The worst first."""
    found = (
        Beyond(_severity(metric, limit), limit.sentence.format(metric.value), limit.advice)
        for _, metric, limit in _limited(metrics, thresholds)
    )
    return sorted((each for each in found if each.severity is not Severity.INFO), key=lambda each: -each.severity.rank)


def share_of_limits(metrics: Mapping[str, Metric], thresholds: Thresholds) -> float:
    """How near the worst measure comes to being risky, which it is above 1."""
    shares = (abs(m.value - limit.ideal) / limit.risky for _, m, limit in _limited(metrics, thresholds))
    return max((math.inf if math.isnan(share) else share for share in shares), default=0.0)


def unsure(metrics: Mapping[str, Metric], thresholds: Thresholds) -> Iterator[str]:
    for name, metric, limit in _limited(metrics, thresholds):
        low, high = _interval(metric, limit)
        if low <= limit.risky < high:
            words = name.replace("_", " ")
            if metric.cases and not limit.ideal:
                cases, share = counted(metric.cases, "case"), f"{max(low, 0):.1%} to {high:.1%}"
                yield f"with only {cases}, the true share of {words} may be {share}"
            else:
                yield f"{words} is too close to a limit to be sure"
