"""Models that match pictures with texts, as CLIP and SigLIP do."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, share_of
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.multimodal.picture_sizes import has_pictures_and_text
from numstab_core.models.inputs.pretrained_inputs import matches_pictures_with_texts
from numstab_core.models.tasks.embeddings import cosines_between, unit_vectors
from numstab_core.models.tasks.outputs.picking import NamedTensors, output_field, token_mask
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, observations_by_side
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outputs.outcome import Metric

_LOGITS = ("logits_per_image", "logits_per_text")
_EMBEDDINGS = ("image_embeds", "text_embeds")
_NEAR_TIE = 0.001  # between two cosines. At CLIP's scale of 100, that is a tenth of a logit.
_ROWS_AT_ONCE = 500  # of the table of cosines

_Vectors = list[tuple[bytes, NDArray[np.float64]]]  # each with a digest of its input, so that a repeat counts once


class MatchingTask(Task):
    """Measures how many pictures get another best text, and how many texts another best picture.

    The matches are sought among the pictures and the texts of all batches.
    """

    @classmethod
    def serves(cls, model: Any) -> bool:
        return matches_pictures_with_texts(model)

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
        """The logits and the embeddings. The towers' own states are only steps on the way to those."""
        fields = ((name, output_field(output, name)) for output in outputs for name in (*_LOGITS, *_EMBEDDINGS))
        return [(name, value) for name, value in fields if value is not None] or super().pick(outputs, batches)

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        """SigLIP's logits go through a sigmoid, so each is a score of its own too."""
        names = frozenset(name for name, value in picked if name in _LOGITS and value.shape[-1] > 1)
        return LogitsSpec(names, softmax=not self.processors.config.model_type.startswith("siglip"))

    def observe(self, output: Any, batch: Batch) -> tuple[_Vectors, _Vectors] | None:
        """The unit vectors of the batch's pictures, and those of its texts."""
        pictures, texts = (output_field(output, name) for name in _EMBEDDINGS)
        if pictures is None or texts is None:
            return None
        if not has_pictures_and_text(batch):  # they were passed by position, so only their results tell them apart
            return _by_input(pictures, list(pictures)), _by_input(texts, list(texts))
        ids, mask = batch.kwargs["input_ids"], token_mask(batch)
        tokens = list(ids) if mask is None else [row[is_real] for row, is_real in zip(ids, mask, strict=True)]
        return _by_input(pictures, list(batch.kwargs["pixel_values"])), _by_input(texts, tokens)

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = observations_by_side(batch_metrics)
        if not reference:
            return {}
        pictures, texts = (_distinct(reference, candidate, tower) for tower in (0, 1))
        metrics = {}
        if len(texts[0]) > 1:
            metrics["changed_best_texts"] = share_of([_changed_matches(pictures, texts)])
        if len(pictures[0]) > 1:
            metrics["changed_best_pictures"] = share_of([_changed_matches(texts, pictures)])
        for tower, (expected, actual) in {"image": pictures, "text": texts}.items():
            metrics[f"lowest_{tower}_cosine"] = Metric(float(cosines_between(expected, actual).min()))
        for name in _LOGITS:
            kls = [batch.choices[name].kl.clip(0) for batch in batch_metrics if name in batch.choices]
            if kls:
                metrics[f"{name}_kl"] = mean_of(kls)
        return metrics


def _by_input(embeddings: Tensor, inputs: Sequence[Tensor]) -> _Vectors:
    digests = [hashlib.sha256(as_array(tensor.detach()).tobytes()).digest() for tensor in inputs]
    return list(zip(digests, unit_vectors(as_array(embeddings.detach().flatten(1).double())), strict=True))


def _distinct(reference: Sequence[Any], candidate: Sequence[Any], tower: int) -> NDArray[np.float64]:
    """One tower's vectors for each distinct input: the reference's, and stacked on those the candidate's."""
    pairs = {}
    for expected, actual in zip(reference, candidate, strict=True):
        for (digest, vector), (_, other) in zip(expected[tower], actual[tower], strict=True):
            pairs[digest] = vector, other
    return np.stack(list(pairs.values()), axis=1)


def _changed_matches(queries: NDArray[np.float64], choices: NDArray[np.float64]) -> NDArray[np.bool_]:
    """For each query, whether the candidate's best choice is clearly not the best in the reference."""
    changed = []
    for start in range(0, queries.shape[1], _ROWS_AT_ONCE):
        reference, candidate = queries[:, start : start + _ROWS_AT_ONCE] @ choices.transpose(0, 2, 1)
        chosen = reference[np.arange(len(reference)), candidate.argmax(1)]
        changed.append(chosen < reference.max(1) - _NEAR_TIE)
    return np.concatenate(changed)
