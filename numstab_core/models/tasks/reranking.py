"""Models that give one score to a pair of texts, by which passages are put in order."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, ratio_of
from numstab_core.models.inputs.built_in_texts import QUERIES
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.task import Metrics, ValuesTask, class_ends_with, sides
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outcome import Metric

_FEWEST_PAIRS = 1000  # within queries. With fewer, all scores are compared with each other.
_MOST_SCORES = 10_000  # that are compared in one group


class RerankingTask(ValuesTask):
    style = TextStyle(QUERIES, takes_pairs=True)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForSequenceClassification") and model.config.num_labels == 1

    def observe(self, output: Any, batch: Batch) -> list[tuple[Hashable, float]]:
        """Each score, with its query: the tokens before the first separator."""
        scores = as_array(self.pick([output], [batch])[0][1].detach().double()).ravel().tolist()
        ids, separator = batch.kwargs.get("input_ids"), getattr(self.companions.tokenizer, "sep_token_id", None)
        if ids is None or len(ids) != len(scores):
            return [(None, score) for score in scores]
        queries = [tuple(row[: row.index(separator)]) if separator in row else None for row in ids.tolist()]
        return list(zip(queries, scores, strict=True))

    def metrics(self, tallies: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = ([each for batch in side for each in batch] for side in sides(tallies))
        x, y = (np.array([score for _, score in side]) for side in (reference, candidate))
        by_query = defaultdict(list)
        for index, (query, _) in enumerate(reference):
            by_query[query].append(index)
        groups = list(by_query.values())
        if sum(len(group) * (len(group) - 1) // 2 for group in groups) < _FEWEST_PAIRS:
            groups = [list(range(len(x)))]
        ordered, reversed_, tied = np.hstack([_pairs(x[g[:_MOST_SCORES]], y[g[:_MOST_SCORES]]) for g in groups])
        if not ordered.any():
            return {}
        return {
            "rank_agreement": _share(ordered - reversed_, ordered),
            "new_ties": _share(tied, ordered),
            "distinct_scores": Metric(len(np.unique(y))),
            "reference_distinct_scores": Metric(len(np.unique(x))),
        }


def _pairs(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.int64]:
    """For each score: how many others differ from it in the reference, and how many of those are reversed, and tied."""
    counts = []
    for x, y in zip(reference, candidate, strict=True):
        below, above = reference < x, reference > x
        swapped = below & (candidate > y) | above & (candidate < y)
        counts.append(((below | above).sum(), swapped.sum(), ((below | above) & (candidate == y)).sum()))
    return np.array(counts).T


def _share(some: NDArray[Any], ordered: NDArray[Any]) -> Metric:
    """Each pair is counted from both of its ends, which doubles the error that single scores would give."""
    found = ratio_of(some, ordered)
    return Metric(found.value, found.error and 2 * found.error, int(ordered.sum()) // 2)
