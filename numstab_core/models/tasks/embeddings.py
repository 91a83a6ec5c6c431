"""Models that give a vector for each text or picture."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, share_of
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.picking import Picked, field, numbers_in, token_mask
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, sides
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outcome import Metric
from numstab_core.results.run import Skipped

_MOST_NEIGHBOURS = 10_000  # embeddings among which the nearest are found
_SAME_COSINE = 1e-6  # as between two copies of one text


def _by_place(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1).to(states)
    return weights @ states / weights.sum()


# By sentence-transformers' names. Each takes one text's unpadded tokens.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _by_place,
    "lasttoken": lambda states: states[-1],
}


class EmbeddingTask(Task):
    """A sentence-transformers model's output is its pooled vector. Of any other, all outputs count too."""

    def __init__(self, companions: Processors) -> None:
        super().__init__(companions)
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in companions.settings("modules.json") or ()}
        pooling = (
            companions.settings(f"{PurePosixPath(steps['Pooling']).name}/config.json") if "Pooling" in steps else None
        )
        self._poolings, self._normalises = _modes(pooling or {}), "Normalize" in steps
        self.style = TextStyle(cut_at=(companions.settings("sentence_bert_config.json") or {}).get("max_seq_length"))
        known = {"Transformer", "Normalize", *["Pooling"] * bool(self._poolings)}
        self.unread = tuple(
            Skipped(f"The model's {step} step", f"numstab could not run it from {path or 'its folder'}", unread=1)
            for step, path in steps.items()
            if step not in known
        )

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "Model", "ModelWithProjection") and not model.config.is_encoder_decoder

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> Picked:
        if not self._poolings:
            return super().pick(outputs, batches)
        return [("embedding", self._embeddings(*pair)) for pair in zip(outputs, batches, strict=True)]

    def reading(self, picked: Picked) -> LogitsSpec:
        return super().reading([(name, value) for name, value in picked if "logits" in name])

    def _embeddings(self, output: Any, batch: Batch) -> Tensor:
        own = (field(output, name) for name in ("text_embeds", "image_embeds", "pooler_output"))
        # BERT's pooler was trained to tell whether two sentences follow each other, and is nobody's embedding.
        is_pooled_here = self._poolings or ("input_ids" in batch.kwargs and field(output, "text_embeds") is None)
        values = None if is_pooled_here else next((value for value in own if value is not None), None)
        values = numbers_in(output)[0][1] if values is None else values
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if values.dim() != 3:
            return values.flatten(1) if values.dim() > 1 else values.reshape(1, -1)
        mask = token_mask(batch)
        texts = (
            [row[kept] for row, kept in zip(values, mask, strict=True)]
            if mask is not None and mask.shape == values.shape[:2]
            else values
        )
        pooled = torch.stack(
            [torch.cat([_POOLINGS[mode](text) for mode in self._poolings or ["mean"]]) for text in texts]
        )
        return torch.nn.functional.normalize(pooled) if self._normalises else pooled

    def observe(self, output: Any, batch: Batch) -> NDArray[Any]:
        return as_array(self._embeddings(output, batch)).copy()

    def metrics(self, tallies: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = ([_unit(vectors) for vectors in side] for side in sides(tallies))
        cosines = [1 - np.square(x - y).sum(1) / 2 for x, y in zip(reference, candidate, strict=True)]
        found = {"cosine": mean_of(cosines), "lowest_cosine": Metric(float(np.concatenate(cosines).min()))}
        if len({vectors.shape[1] for vectors in reference}) == 1 and sum(map(len, reference)) > 2:
            x, y = (np.concatenate(side)[:_MOST_NEIGHBOURS] for side in (reference, candidate))
            found["changed_neighbours"] = share_of([_changed_neighbours(x, y)])
        return found


def _modes(settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode") or [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, chosen in settings.items()
        if key.startswith("pooling_mode_") and chosen
    ]
    return [mode for mode in _POOLINGS if mode in ([named] if isinstance(named, str) else named)]


def _unit(vectors: NDArray[Any]) -> NDArray[np.float64]:
    wide = np.nan_to_num(vectors.astype(np.float64), neginf=0)
    return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True).clip(1e-300))


def _changed_neighbours(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.bool_]:
    """For each, whether the candidate's nearest is one that the reference has further away than its own."""
    changed = []
    for rows in np.array_split(np.arange(len(reference)), len(reference) // 500 + 1):
        expected, found, each = reference[rows] @ reference.T, candidate[rows] @ candidate.T, np.arange(len(rows))
        expected[each, rows] = found[each, rows] = -np.inf
        changed.append(expected[each, found.argmax(1)] < expected.max(1) - _SAME_COSINE)
    return np.concatenate(changed)
