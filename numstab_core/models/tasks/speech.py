"""Models that turn speech into text: by CTC, or with a decoder."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, ratio_of
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.sounds import SOUND_INPUTS
from numstab_core.models.tasks.generation import GenerationTask, greedy
from numstab_core.models.tasks.picking import Picked
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, sides

_MOST_TOKENS = 200  # for half a minute of speech


class CtcTask(Task):
    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForCTC")

    def logits_spec(self, picked: Picked) -> LogitsSpec:
        return LogitsSpec(frozenset(["logits"]), unit="frame")

    def observe(self, output: Any, batch: Batch) -> str | None:
        tokenizer = self.processors.tokenizer
        return None if tokenizer is None else " ".join(tokenizer.batch_decode(output["logits"].argmax(-1)))

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        return word_error(*sides(batch_metrics))


class TranscriptionTask(GenerationTask):
    """Each side writes its own transcript of every clip, since one wrong word can lead a decoder astray."""

    def __init__(self, processors: Processors) -> None:
        super().__init__(processors)
        self.generated_batches = 0 if processors.tokenizer is None else None

    @classmethod
    def serves(cls, model: Any) -> bool:
        return super().serves(model) and model.main_input_name in SOUND_INPUTS

    def _answer(self, model: Any, batch: dict[str, Any]) -> Any:
        places = getattr(model.config, "max_target_positions", None) or 2 * _MOST_TOKENS
        return greedy(model, batch, min(_MOST_TOKENS, places // 2))

    def generate(self, model: Any, batch: Batch) -> list[int]:
        heard = {name: value[:1] for name, value in batch.kwargs.items() if name in (*SOUND_INPUTS, "attention_mask")}
        return list(self._answer(model, heard)[0].tolist())

    def generation_metrics(self, reference: list[list[int]], candidate: list[list[int]]) -> Metrics:
        decode = self.processors.tokenizer.batch_decode
        return word_error(*(decode(side, skip_special_tokens=True) for side in (reference, candidate)))


def word_error(reference: Sequence[str], candidate: Sequence[str]) -> Metrics:
    """Words changed, dropped or added, over the reference's words. Case and punctuation do not count."""
    expected, found = ([re.findall(r"[\w']+", text.casefold()) for text in side] for side in (reference, candidate))
    edits, words = list(map(_edits, expected, found)), list(map(len, expected))
    if not edits:
        return {}
    error = ratio_of(edits, words if any(words) else [1] * len(words))
    return {"word_error": replace(error, cases=max(sum(words), 1))}


def _edits(expected: list[str], found: list[str]) -> int:
    """Levenshtein's distance."""
    row = places = np.arange(len(found) + 1)
    for done, word in enumerate(expected, 1):
        row = np.append(done, np.minimum(row[1:] + 1, row[:-1] + [word != other for other in found]))
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])
