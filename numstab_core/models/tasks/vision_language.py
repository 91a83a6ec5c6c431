"""Models that write text about pictures."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.executable import Outputs
from numstab_core.models.inputs.multimodal.picture_sizes import has_pictures_and_text, picture_tokens
from numstab_core.models.inputs.pretrained_inputs import reads_pictures_in_text
from numstab_core.models.tasks.generation import GENERATED_TOKENS, GenerationTask, generate_greedily
from numstab_core.models.tasks.outputs.picking import IGNORED_LABEL, NamedTensors, output_field, token_mask


class VisionLanguageTask(GenerationTask):
    """The task of a language model that also sees pictures. It is scored at the tokens of its text alone.

    The logits at a picture's tokens were never trained and are never read. They would raise false alarms, and their
    great number would dilute the error in the text.
    """

    @classmethod
    def serves(cls, model: Any) -> bool:
        return super().serves(model) and reads_pictures_in_text(model)

    def completed(self, model: Any, batch: dict[str, Any], with_loss: bool) -> dict[str, Any]:
        completed = super().completed(model, batch, with_loss)
        if completed is batch:
            return batch
        is_picture = picture_tokens(Batch((), batch), self.processors)
        return completed | {"labels": completed["labels"].masked_fill(is_picture, IGNORED_LABEL)}

    def _text_mask(self, batch: Batch) -> Tensor | None:
        mask = token_mask(batch)
        if not has_pictures_and_text(batch):
            return mask
        is_text = ~picture_tokens(batch, self.processors)
        return is_text if mask is None else is_text & mask

    def _scored_tokens(self, batch: Batch) -> Tensor | None:
        """The mask of a batch's text, if it has pictures and as much text in every row. Else all tokens are scored."""
        mask = self._text_mask(batch) if has_pictures_and_text(batch) else None
        return mask if mask is not None and mask.any() and len(mask.sum(1).unique()) == 1 else None

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors:
        picked = []
        for output, batch in zip(outputs, batches, strict=True):
            mask, logits = self._scored_tokens(batch), output_field(output, "logits")
            for name, value in super().pick([output], [batch]):
                if name == "logits" and mask is not None and logits is not None and logits.shape[:-1] == mask.shape:
                    value = logits[mask.to(logits.device)].unflatten(0, (len(mask), -1))
                picked.append((name, value))
        return picked

    def tokens_of(self, batch: Batch) -> list[int]:
        mask = self._scored_tokens(batch)
        return super().tokens_of(batch) if mask is None else list(batch.kwargs["input_ids"][mask].tolist())

    def generate(self, model: Any, batch: Batch) -> list[int]:
        if not has_pictures_and_text(batch):
            return super().generate(model, batch)
        inputs = {name: value for name, value in batch.kwargs.items() if name != "labels"}
        sequences = generate_greedily(model, inputs, GENERATED_TOKENS)
        return list(sequences[0, inputs["input_ids"].shape[1] :].tolist())
