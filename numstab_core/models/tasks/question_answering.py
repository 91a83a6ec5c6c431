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
from numstab_core.models.tasks.picking import Picked, field, token_mask
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Metrics, Task, class_ends_with, sides

_ENDS = ("start_logits", "end_logits")
_LONGEST_ANSWER = 30  # tokens, as in BERT's own script for SQuAD


class QuestionAnsweringTask(Task):
    style = TextStyle(QUESTIONS, takes_pairs=True, needs_pairs=True)

    @classmethod
    def serves(cls, model: Any) -> bool:
        return class_ends_with(model, "ForQuestionAnswering") and model.main_input_name == "input_ids"

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> Picked:
        """Two rows of logits for each example, over its unpadded tokens."""
        if any(field(output, name) is None for output in outputs for name in _ENDS):
            return super().pick(outputs, batches)
        return [("logits", ends) for pair in zip(outputs, batches, strict=True) for ends in _ends(*pair)]

    def reading(self, picked: Picked) -> LogitsSpec:
        return LogitsSpec(super().reading(picked).names, unit="prediction")

    def observe(self, output: Any, batch: Batch) -> list[int] | None:
        """Each example's best span, as one number."""
        if any(field(output, name) is None for name in _ENDS):
            return None
        spans = (ends[0, :, None].double() + ends[1] for ends in _ends(output, batch))
        allowed = ((each, torch.ones_like(each, dtype=torch.bool).triu().tril(_LONGEST_ANSWER - 1)) for each in spans)
        return [int(each.masked_fill(~mask, -torch.inf).argmax()) for each, mask in allowed]

    def metrics(self, tallies: Sequence[BatchMetrics]) -> Metrics:
        changed = [list(map(int.__ne__, *pair)) for pair in zip(*sides(tallies), strict=True)]
        return {"changed_spans": share_of(changed)} if changed else {}


def _ends(output: Any, batch: Batch) -> list[Tensor]:
    both, mask = torch.stack([output[name] for name in _ENDS], 1), token_mask(batch)
    return list(both) if mask is None else [ends[:, kept] for ends, kept in zip(both, mask, strict=True)]
