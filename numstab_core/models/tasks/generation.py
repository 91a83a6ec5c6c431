"""Models that write text: causal ones, and those with an encoder."""

import math
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, worst_choices
from numstab_core.models.inputs.built_in_texts import SOURCES_AND_TARGETS
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle, context_length
from numstab_core.models.tasks.logits import token_losses
from numstab_core.models.tasks.picking import field, token_mask
from numstab_core.models.tasks.task import Metrics, Task, sides
from numstab_core.results.outcome import KL_P99, PERPLEXITY, REFERENCE_PERPLEXITY, Metric

GENERATED_TOKENS = 24
_ANSWER_TOKENS = 32
_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}


class GenerationTask(Task):
    def __init__(self, processors: Processors) -> None:
        super().__init__(processors)
        self._has_encoder = processors.config.is_encoder_decoder
        self.style = TextStyle(SOURCES_AND_TARGETS, answers=True) if self._has_encoder else TextStyle(continues=True)
        self.generated_batches = int(processors.tokenizer is not None)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return bool(model.can_generate())

    def completed(self, model: Any, batch: dict[str, Any], with_loss: bool) -> dict[str, Any]:
        if batch.keys() & {"labels", "decoder_input_ids"}:
            return batch
        if self._has_encoder:
            labels = self._answer(model, batch)[:, 1:]
            return batch | {"labels": labels.masked_fill(_after_the_end(labels, model.generation_config), -100)}
        padding = batch.get("attention_mask", torch.ones(1)) == 0
        return batch | {"labels": batch["input_ids"].masked_fill(padding, -100)} if with_loss else batch

    def _answer(self, model: Any, batch: dict[str, Any]) -> Any:
        """With the tokens that start the decoder."""
        return greedy(model, batch, _ANSWER_TOKENS)

    def observe(self, output: Any, batch: Batch) -> NDArray[np.float64] | None:
        """The negative log-probability of each token that is known to come next."""
        given: Any = batch.kwargs.get("labels" if self._has_encoder else "input_ids", next(iter(batch.args), None))
        if (logits := field(output, "logits")) is None or getattr(given, "shape", None) != logits.shape[:-1]:
            return None
        known: Any = given >= 0 if (mask := token_mask(batch)) is None else mask & (given >= 0)
        if not self._has_encoder:
            given, known = given.roll(-1, -1), known & known.roll(-1, -1)
            known[..., -1] = False
        return token_losses(logits.flatten(0, -2), given.clamp(min=0).flatten()).compress(known.flatten().tolist())

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        found = {}
        if kls := [choices.kl for choices in worst_choices(batch_metrics) if choices]:
            found[KL_P99] = Metric(float(np.quantile(np.concatenate(kls), 0.99)))
        reference, candidate = sides(batch_metrics)
        if sum(map(len, reference)):
            before, after = (math.exp(min(mean_of(side).value, 700)) for side in (reference, candidate))
            change = mean_of(list(map(np.subtract, candidate, reference))).error  # both sides saw the same text
            found |= {REFERENCE_PERPLEXITY: Metric(before), PERPLEXITY: Metric(after, change and change * after)}
        return found

    def generate(self, model: Any, batch: Batch) -> list[int]:
        first = {
            name: value[:1] for name, value in batch.kwargs.items() if "labels" not in name and "decoder" not in name
        }
        if self._has_encoder:
            return list(greedy(model, first, GENERATED_TOKENS)[0, 1:].tolist())
        ids, mask = first["input_ids"], first.get("attention_mask")
        prompt = (ids if mask is None else ids[:, mask[0].bool()])[
            :, : max(context_length(self.processors) - GENERATED_TOKENS, 1)
        ]
        # Without a template, a prompt that ends in a full stop would often end the text.
        fewest = 0 if self.processors.tokenizer.chat_template else GENERATED_TOKENS
        given = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "min_new_tokens": fewest}
        written = greedy(model, given, GENERATED_TOKENS)
        return list(written[0, prompt.shape[1] :].tolist())

    def generation_metrics(self, reference: list[list[int]], candidate: list[list[int]]) -> Metrics:
        """Two near-equal choices part sound texts too, so this is only reported."""
        pairs = enumerate(zip_longest(reference[0], candidate[0]), 1)
        parting = next((number for number, (expected, found) in pairs if expected != found), None)
        return {"greedy_tokens": Metric(len(reference[0]))} | ({"greedy_parts_at": Metric(parting)} if parting else {})


def greedy(model: Any, inputs: dict[str, Any], most_tokens: int) -> Any:
    with transformers_silenced():
        return model.generate(**inputs, max_new_tokens=most_tokens, return_dict_in_generate=True, **_GREEDY).sequences


def _after_the_end(tokens: torch.Tensor, settings: Any) -> torch.Tensor:
    ends = torch.isin(tokens, torch.tensor(-1 if settings.eos_token_id is None else settings.eos_token_id)).long()
    return ends.cumsum(1) - ends > 0
