"""Models that give a vector for each text or picture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.base.phrases import listed
from numstab_core.engine import name_guesses
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, share_of
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.outputs.picking import NamedTensors, output_field, real_tensors_in, token_mask
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, observations_by_side
from numstab_core.numerics.arrays import as_array
from numstab_core.results.outputs.outcome import Metric
from numstab_core.results.skipped import Skipped

_MOST_NEIGHBOURS = 10_000  # embeddings among which the nearest are found
_ROWS_AT_ONCE = 500  # of the table of their cosines
_SAME_COSINE = 1e-6  # as between two copies of one text


def _mean_weighted_by_position(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1).to(states)
    return weights @ states / weights.sum()


# By sentence-transformers' names. Each takes one text's unpadded tokens.
_POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _mean_weighted_by_position,
    "lasttoken": lambda states: states[-1],
}


@dataclass(frozen=True)
class Pooling:
    """How a sentence-transformers model makes one vector of a text's tokens."""

    modes: tuple[str, ...]  # whose vectors are joined, in this order
    normalises: bool = False

    def __str__(self) -> str:
        return f"{listed(self.modes)} {'with' if self.normalises else 'without'} Normalize"


class EmbeddingTask(Task):
    """Measures how far a model's vectors turn, and how many get another nearest neighbour.

    A sentence-transformers model's output is its pooled vector. Of any other, all outputs count too.
    """

    def __init__(self, processors: Processors) -> None:
        super().__init__(processors)
        steps = {step["type"].rpartition(".")[2]: step["path"] for step in processors.settings("modules.json") or ()}
        pooling_settings = None
        if "Pooling" in steps:
            pooling_settings = processors.settings(f"{PurePosixPath(steps['Pooling']).name}/config.json")
        modes = _pooling_modes(pooling_settings or {})
        self._normalises = "Normalize" in steps
        self.pooling = Pooling(modes, self._normalises) if modes else None
        self.style = TextStyle(cut_at=text_settings_of(processors).get("max_seq_length"))
        known = {"Transformer", "Normalize"}
        if self.pooling:
            known.add("Pooling")
        self._other_steps = {step: path for step, path in steps.items() if step not in known}
        self.unread = self.steps_not_run("model")

    def steps_not_run(self, owner: str) -> tuple[Skipped, ...]:
        """The steps of sentence-transformers that numstab cannot run. `owner` is what to call the model."""
        return tuple(
            Skipped(f"The {owner}'s {step} step", f"numstab could not run it from {path or 'its folder'}", unread=1)
            for step, path in self._other_steps.items()
        )

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "Model", "ModelWithProjection") and not model.config.is_encoder_decoder

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
        if not self.pooling:
            return super().pick(outputs, batches)
        return [("embedding", self.embeddings(output, batch)) for output, batch in zip(outputs, batches, strict=True)]

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return super().logits_spec([(name, value) for name, value in picked if name_guesses.is_logits_output(name)])

    def embeddings(self, output: Any, batch: Batch) -> Tensor:
        """A row for each text or picture in the batch. Tokens are pooled as the model's settings say, or by mean."""
        values = self._pooled_by_model(output, batch)
        if values is None:
            _, values = real_tensors_in(output)[0]
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if values.dim() != 3:
            return values.flatten(1) if values.dim() > 1 else values.reshape(1, -1)
        texts = list(values)
        mask = token_mask(batch)
        if mask is not None and mask.shape == values.shape[:2]:
            texts = [tokens[is_real] for tokens, is_real in zip(texts, mask, strict=True)]
        modes = self.pooling.modes if self.pooling else ("mean",)
        pooled = torch.stack([torch.cat([_POOLINGS[mode](text) for mode in modes]) for text in texts])
        return torch.nn.functional.normalize(pooled) if self._normalises else pooled

    def _pooled_by_model(self, output: Any, batch: Batch) -> Tensor | None:
        """The vectors that the model itself has pooled, if those are its embeddings."""
        exported = output_field(output, "sentence_embedding")  # by a graph that has sentence-transformers' steps in it
        if exported is not None:
            return exported
        # BERT's pooler was trained to tell whether two sentences follow each other, and is nobody's embedding.
        if self.pooling or ("input_ids" in batch.kwargs and output_field(output, "text_embeds") is None):
            return None
        fields = (output_field(output, name) for name in ("text_embeds", "image_embeds", "pooler_output"))
        return next((value for value in fields if value is not None), None)

    def observe(self, output: Any, batch: Batch) -> NDArray[Any]:
        return as_array(self.embeddings(output, batch)).copy()

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        reference, candidate = (
            [unit_vectors(vectors) for vectors in side] for side in observations_by_side(batch_metrics)
        )
        cosines = list(map(cosines_between, reference, candidate))
        metrics = {"cosine": mean_of(cosines), "lowest_cosine": Metric(float(np.concatenate(cosines).min()))}
        has_one_width = len({vectors.shape[1] for vectors in reference}) == 1
        if has_one_width and sum(map(len, reference)) > 2:
            x, y = (np.concatenate(side)[:_MOST_NEIGHBOURS] for side in (reference, candidate))
            metrics["changed_neighbours"] = share_of([_changed_neighbours(x, y)])
        return metrics


def text_settings_of(processors: Processors) -> dict[str, Any]:
    """How sentence-transformers prepares a model's texts. It is empty for any other model."""
    return processors.settings("sentence_bert_config.json") or {}


def _pooling_modes(settings: dict[str, Any]) -> tuple[str, ...]:
    """The poolings that a sentence-transformers config asks for, by name or with a flag for each.

    There are none if any of them is unknown.
    """
    flagged = [
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, is_on in settings.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    named = settings.get("pooling_mode")
    if isinstance(named, str):
        named = [named]
    if not all(mode in _POOLINGS for mode in named or flagged):
        return ()
    return tuple(named or (mode for mode in _POOLINGS if mode in flagged))


def cosines_between(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.float64]:
    """The cosine between each row of one matrix of unit vectors and the same row of the other."""
    return np.asarray(1 - np.square(reference - candidate).sum(1) / 2)


def unit_vectors(vectors: NDArray[Any]) -> NDArray[np.float64]:
    wide = np.nan_to_num(vectors.astype(np.float64), neginf=0)
    return np.asarray(wide / np.linalg.norm(wide, axis=1, keepdims=True).clip(1e-300))


def _changed_neighbours(reference: NDArray[Any], candidate: NDArray[Any]) -> NDArray[np.bool_]:
    """For each unit vector, whether the candidate's nearest neighbour is not among the nearest in the reference."""
    changed = []
    for rows in np.array_split(np.arange(len(reference)), len(reference) // _ROWS_AT_ONCE + 1):
        reference_cosines = reference[rows] @ reference.T
        candidate_cosines = candidate[rows] @ candidate.T
        within = np.arange(len(rows))
        reference_cosines[within, rows] = candidate_cosines[within, rows] = -np.inf  # none is its own neighbour
        chosen_cosines = reference_cosines[within, candidate_cosines.argmax(1)]
        changed.append(chosen_cosines < reference_cosines.max(1) - _SAME_COSINE)
    return np.concatenate(changed)
