"""Models that mark the answer to a question within a passage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics, share_of
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.built_in_texts import QUESTIONS
from numstab_core.models.inputs.text_inputs import TextStyle
from numstab_core.models.tasks.outputs.picking import NamedTensors, output_field, token_mask
from numstab_core.models.tasks.outputs.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, observations_by_side

_ENDS = ("start_logits", "end_logits")
_LONGEST_ANSWER = 30  # tokens, as in BERT's own script for SQuAD


class QuestionAnsweringTask(Task):
    """Measures how many of the answers that a model marks get another start or end."""

    style = TextStyle(QUESTIONS, takes_pairs=True, needs_pairs=True)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForQuestionAnswering") and model.main_input_name == "input_ids"

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
        """Two rows of logits for each example, over its unpadded tokens."""
        if any(output_field(output, name) is None for output in outputs for name in _ENDS):
            return super().pick(outputs, batches)
        return [
            ("logits", ends) for output, batch in zip(outputs, batches, strict=True) for ends in _ends(output, batch)
        ]

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return LogitsSpec(super().logits_spec(picked).names, unit="prediction")

    def observe(self, output: Any, batch: Batch) -> list[int] | None:
        """Each example's best span, as one number."""
        if any(output_field(output, name) is None for name in _ENDS):
            return None
        return [_best_span(ends) for ends in _ends(output, batch)]

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        changed = [
            [before != after for before, after in zip(reference, candidate, strict=False)]
            for reference, candidate in zip(*observations_by_side(batch_metrics), strict=True)
        ]
        return {"changed_spans": share_of(changed)} if changed else {}


def _ends(output: Any, batch: Batch) -> list[Tensor]:
    """For each example, its logits for the start and for the end as two rows, without the padded tokens."""
    stacked = torch.stack([output[name] for name in _ENDS], 1)
    mask = token_mask(batch)
    if mask is None:
        return list(stacked)
    return [ends[:, is_real] for ends, is_real in zip(stacked, mask, strict=True)]


def _best_span(ends: Tensor) -> int:
    """The index of the best answer in the flattened table of all starts by all ends."""
    start_logits, end_logits = ends
    scores = start_logits[:, None].double() + end_logits
    is_allowed = torch.ones_like(scores, dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)
    return int(scores.masked_fill(~is_allowed, -torch.inf).argmax())
