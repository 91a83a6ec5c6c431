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
from numstab_core.models.tasks.generation import GenerationTask, generate_greedily
from numstab_core.models.tasks.outputs.picking import NamedTensors
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, observations_by_side

_MOST_TOKENS = 200  # for half a minute of speech


class CtcTask(Task):
    """The task of a speech model with a CTC head, such as wav2vec2. It adds the word error between the two sides."""

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForCTC")

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return LogitsSpec(frozenset(["logits"]), unit="frame")

    def observe(self, output: Any, batch: Batch) -> str:
        """The transcript. Without a tokenizer, each letter's number stands for a word."""
        choices = output["logits"].argmax(-1)
        if self.processors.tokenizer is not None:
            return " ".join(self.processors.tokenizer.batch_decode(choices))
        blank = self.processors.config.pad_token_id
        return " ".join(str(token) for token in choices.flatten().unique_consecutive().tolist() if token != blank)

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        return word_error(*observations_by_side(batch_metrics))


class TranscriptionTask(GenerationTask):
    """The task of a speech model with a decoder, such as Whisper. It adds the word error between the two sides.

    Each side writes its own transcript of every clip, since one wrong word can lead a decoder astray.
    """

    def __init__(self, processors: Processors) -> None:
        super().__init__(processors)
        self.generated_batches = None

    @classmethod
    def serves(cls, model: Any) -> bool:
        return super().serves(model) and model.main_input_name in SOUND_INPUTS

    def _answer(self, model: Any, batch: dict[str, Any]) -> Any:
        positions = getattr(model.config, "max_target_positions", None) or 2 * _MOST_TOKENS
        return generate_greedily(model, batch, min(_MOST_TOKENS, positions // 2))

    def generate(self, model: Any, batch: Batch) -> list[int]:
        audio_inputs = {
            name: value[:1] for name, value in batch.kwargs.items() if name in (*SOUND_INPUTS, "attention_mask")
        }
        return list(self._answer(model, audio_inputs)[0].tolist())

    def generation_metrics(self, reference: list[list[int]], candidate: list[list[int]]) -> Metrics:
        return word_error(
            [self.text_of(tokens) for tokens in reference], [self.text_of(tokens) for tokens in candidate]
        )


def word_error(reference: Sequence[str], candidate: Sequence[str]) -> Metrics:
    """Words changed, dropped or added, over the reference's words. Case and punctuation do not count."""
    reference_words = [_words(text) for text in reference]
    candidate_words = [_words(text) for text in candidate]
    edits = list(map(_edit_distance, reference_words, candidate_words))
    if not edits:
        return {}
    lengths = [len(words) for words in reference_words]
    rate = ratio_of(edits, lengths if any(lengths) else [1] * len(lengths))
    # One near tie can change all of a transcript, so a lone one leaves the rate as uncertain as it is large.
    error = rate.value if rate.error is None else rate.error
    return {"word_error": replace(rate, error=error, cases=max(sum(lengths), 1))}


def _words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.casefold())


def _edit_distance(expected: list[str], actual: list[str]) -> int:
    """Levenshtein's distance between two lists of words, computed a row of its table at a time."""
    columns = np.arange(len(actual) + 1)
    row = columns
    for row_number, word in enumerate(expected, 1):
        by_deletion = row[1:] + 1
        by_substitution = row[:-1] + [word != other for other in actual]
        row = np.append(row_number, np.minimum(by_deletion, by_substitution))
        row = np.minimum.accumulate(row - columns) + columns  # by insertions
    return int(row[-1])
