"""Models that give one score to a pair of texts, by which passages are put in order."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, ratio_of
from numstab_core.models.inputs.built_in_texts import QUERIES
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.task import Metrics, ValuesTask, class_ends_with, observations_by_side
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outputs.outcome import Metric

_FEWEST_PAIRS = 1000  # within queries. With fewer, all scores are compared with each other.
_MOST_SCORES = 10_000  # that are compared in one group


class RerankingTask(ValuesTask):
    """Measures how many pairs of passages a reranker puts in the other order, or can no longer tell apart."""

    style = TextStyle(QUERIES, takes_pairs=True)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForSequenceClassification") and model.config.num_labels == 1

    def observe(self, output: Any, batch: Batch) -> list[tuple[Hashable, float]]:
        """Each score, with its query: the tokens before the first separator."""
        _, first_output = self.pick([output], [batch])[0]
        scores = as_array(first_output.detach().double()).ravel().tolist()
        ids = batch.kwargs.get("input_ids")
        separator = getattr(self.processors.tokenizer, "sep_token_id", None)
        if ids is None or len(ids) != len(scores):
            return [(None, score) for score in scores]
        queries = [tuple(row[: row.index(separator)]) if separator in row else None for row in ids.tolist()]
        return list(zip(queries, scores, strict=True))

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = (
            [scored for batch in side for scored in batch] for side in observations_by_side(batch_metrics)
        )
        x = np.array([score for _, score in reference])
        y = np.array([score for _, score in candidate])
        groups = _compared_groups([query for query, _ in reference])
        ordered, swapped, tied = np.hstack([_pair_counts(x[group], y[group]) for group in groups])
        if not ordered.any():
            return {}
        return {
            "rank_agreement": _share_of_pairs(ordered - swapped, ordered),
            "new_ties": _share_of_pairs(tied, ordered),
            "distinct_scores": Metric(len(np.unique(y))),
            "reference_distinct_scores": Metric(len(np.unique(x))),
        }


def _compared_groups(queries: Sequence[Hashable]) -> list[list[int]]:
    """The indices of the scores that are ranked against each other: by query, or all at once if that gives too few."""
    by_query = defaultdict(list)
    for index, query in enumerate(queries):
        by_query[query].append(index)
    groups = list(by_query.values())
    if sum(math.comb(len(group), 2) for group in groups) < _FEWEST_PAIRS:
        groups = [list(range(len(queries)))]
    return [group[:_MOST_SCORES] for group in groups]


def _pair_counts(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.int64]:
    """Counts the pairs that each score is in, as three rows.

    They are the pairs that the reference puts in order, and of those, the ones that the candidate swaps, and ties.
    """
    counts = []
    for x, y in zip(reference, candidate, strict=True):
        below, above = reference < x, reference > x
        ordered = below | above
        swapped = (below & (candidate > y)) | (above & (candidate < y))
        tied = ordered & (candidate == y)
        counts.append((ordered.sum(), swapped.sum(), tied.sum()))
    return np.array(counts).T


def _share_of_pairs(counts: NDArray[Any], ordered: NDArray[Any]) -> Metric:
    """The share of the ordered pairs that `counts` make up. Both have a count for each score.

    Each pair is counted from both of its ends, which doubles the error that single scores would give.
    """
    share = ratio_of(counts, ordered)
    error = None if share.error is None else 2 * share.error
    return Metric(share.value, error, int(ordered.sum()) // 2)
