"""Models that write text: causal ones, and those with an encoder."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine import name_guesses
from numstab_core.engine.batch_metrics import BatchMetrics, mean_of, worst_choices
from numstab_core.models.inputs.built_in_texts import SOURCES_AND_TARGETS
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.text_inputs import TextStyle, context_length
from numstab_core.models.tasks.outputs.logits import token_losses
from numstab_core.models.tasks.outputs.picking import IGNORED_LABEL, NamedTensors, output_field, token_mask
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, observations_by_side
from numstab_core.results.outputs.outcome import KL_P99, PERPLEXITY, REFERENCE_PERPLEXITY, Metric

GENERATED_TOKENS = 24  # that each side writes, to show where their texts part
_ANSWER_TOKENS = 32  # of the target that a model with an encoder writes for itself, if none is given
_LARGEST_EXPONENT = 700  # math.exp overflows soon after
_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}


class GenerationTask(Task):
    """The task of a language model. It adds perplexity, the 99th percentile of KL and a greedy continuation."""

    def __init__(self, processors: Processors) -> None:
        super().__init__(processors)
        self._has_encoder = processors.config.is_encoder_decoder
        self.style = TextStyle(SOURCES_AND_TARGETS, answers=True) if self._has_encoder else TextStyle(continues=True)
        self.generated_batches = int(processors.tokenizer is not None)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return bool(model.can_generate())

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        spec = super().logits_spec(picked)
        return replace(spec, softmax=not spec.guessed)

    def completed(self, model: Any, batch: dict[str, Any], with_loss: bool) -> dict[str, Any]:
        if batch.keys() & {"labels", "decoder_input_ids"}:
            return batch
        if self._has_encoder:
            answer = self._answer(model, batch)[:, 1:]
            is_padding = _after_the_end(answer, model.generation_config)
            return batch | {"labels": answer.masked_fill(is_padding, IGNORED_LABEL)}
        if not with_loss:
            return batch
        is_padding = batch.get("attention_mask", torch.ones(1)) == 0
        return batch | {"labels": batch["input_ids"].masked_fill(is_padding, IGNORED_LABEL)}

    def _answer(self, model: Any, batch: dict[str, Any]) -> Any:
        """The model's own greedy answer, including the tokens that start its decoder."""
        return generate_greedily(model, batch, _ANSWER_TOKENS)

    def observe(self, output: Any, batch: Batch) -> NDArray[np.float64] | None:
        """The negative log-probability of each token that is known to come next."""
        target_name = "labels" if self._has_encoder else "input_ids"
        targets: Any = batch.kwargs.get(target_name, next(iter(batch.args), None))
        logits = output_field(output, "logits")
        if logits is None or getattr(targets, "shape", None) != logits.shape[:-1]:
            return None
        is_known = targets >= 0
        mask = self._text_mask(batch)
        if mask is not None:
            is_known = mask & is_known
        if not self._has_encoder:  # each position predicts the next one's token
            targets = targets.roll(-1, -1)
            is_known = is_known & is_known.roll(-1, -1)
            is_known[..., -1] = False
        losses = token_losses(logits.flatten(0, -2), targets.masked_fill(~is_known, 0).flatten())
        return losses.compress(is_known.flatten().tolist())

    def _text_mask(self, batch: Batch) -> torch.Tensor | None:
        """Which of the output's positions hold text, if the batch says."""
        return token_mask(batch)

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        metrics = {}
        kls = [choices.kl for choices in worst_choices(batch_metrics) if choices]
        if kls:
            metrics[KL_P99] = Metric(float(np.quantile(np.concatenate(kls), 0.99)))
        reference_losses, candidate_losses = observations_by_side(batch_metrics)
        if sum(map(len, reference_losses)):
            perplexity = _perplexity(candidate_losses)
            # Both sides saw the same text, so the error is that of the paired differences.
            loss_error = mean_of(list(map(np.subtract, candidate_losses, reference_losses))).error
            metrics[REFERENCE_PERPLEXITY] = Metric(_perplexity(reference_losses))
            metrics[PERPLEXITY] = Metric(perplexity, error=loss_error and loss_error * perplexity)
        return metrics

    def generate(self, model: Any, batch: Batch) -> list[int]:
        example = {
            name: value[:1]
            for name, value in batch.kwargs.items()
            if "labels" not in name and not name_guesses.is_decoder_input(name)
        }
        if self._has_encoder:
            return list(generate_greedily(model, example, GENERATED_TOKENS)[0, 1:].tolist())
        prompt = example["input_ids"]
        mask = example.get("attention_mask")
        if mask is not None:
            prompt = prompt[:, mask[0].bool()]
        longest_prompt = max(context_length(self.processors) - GENERATED_TOKENS, 1)
        prompt = prompt[:, :longest_prompt]
        # Without a template, a prompt that ends in a full stop would often end the text.
        fewest_tokens = 0 if self.processors.tokenizer.chat_template else GENERATED_TOKENS
        inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt), "min_new_tokens": fewest_tokens}
        sequences = generate_greedily(model, inputs, GENERATED_TOKENS)
        return list(sequences[0, prompt.shape[1] :].tolist())

    def generation_metrics(self, reference: list[list[int]], candidate: list[list[int]]) -> Metrics:
        """Say at which token the two texts part. It is not judged, since a near tie parts sound texts too."""
        metrics = {"greedy_tokens": Metric(len(reference[0]))}
        for number, (expected, actual) in enumerate(zip_longest(reference[0], candidate[0]), 1):
            if expected != actual:
                metrics["greedy_parts_at"] = Metric(number)
                break
        return metrics


def generate_greedily(model: Any, inputs: dict[str, Any], most_tokens: int) -> Any:
    """Generate by always taking the likeliest token. A causal model's sequences start with their prompts."""
    with transformers_silenced():
        return model.generate(**inputs, max_new_tokens=most_tokens, return_dict_in_generate=True, **_GREEDY).sequences


def _perplexity(losses: list[NDArray[np.float64]]) -> float:
    return math.exp(min(mean_of(losses).value, _LARGEST_EXPONENT))


def _after_the_end(tokens: torch.Tensor, generation_config: Any) -> torch.Tensor:
    """A mask of the positions that follow their sequence's first end token."""
    end_ids = -1 if generation_config.eos_token_id is None else generation_config.eos_token_id
    is_end = torch.isin(tokens, torch.tensor(end_ids)).long()
    return is_end.cumsum(1) - is_end > 0
