"""Models that take text: causal, encoder and seq2seq."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from numstab_core.backends.torch.precision.hugging_face import quietly
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.models.tasks.sentences import PAIRS, TEXTS
from numstab_core.models.tasks.task import Inputs, PretrainedTask, Prompt

MOST_TOKENS = 2048
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
_RANDOM_TOKENS, _ANSWER_TOKENS, _SHOWN_TOKENS = 32, 32, 16


class TextTask(PretrainedTask):
    input_name = "input_ids"

    def __init__(self, model: Any, folder: Path, label: str) -> None:
        super().__init__(model, folder, label)
        self._tokenizer: Any = None
        if any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=model.config, trust_remote_code=False
            )
            self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._seq2seq = model.config.is_encoder_decoder and model.can_generate()
        self.writes_text = self._tokenizer is not None and model.can_generate()

    def inputs(self, model: Any, prompt: Prompt) -> Inputs:
        if prompt.image or (prompt.target and not model.config.is_encoder_decoder):
            raise NumstabError(f"{self.label} takes no {'image' if prompt.image else 'target'}, only text.")
        if self._tokenizer is None:
            batch, note = self._random_ids(model, prompt)
        elif prompt.apart:
            return self._apart(model, prompt)
        else:
            batch, note = self._batch(model, prompt.texts, prompt.target)
        if prompt.with_loss and model.can_generate():
            padding = batch.get("attention_mask", torch.ones(1)) == 0
            batch.setdefault("labels", batch["input_ids"].masked_fill(padding, -100))
        return Inputs([batch], note)

    def _random_ids(self, model: Any, prompt: Prompt) -> tuple[dict[str, Any], str]:
        if prompt.texts or prompt.target:
            raise NumstabError(f"{self.label} has no tokenizer files, so it cannot take text. Add tokenizer.json.")
        ids = torch.randint(model.config.vocab_size, (1, _RANDOM_TOKENS), generator=torch.Generator().manual_seed(0))
        note = "There was no tokenizer, so the input is random token ids, which may hide what real text would show."
        return {"input_ids": ids} | ({"labels": ids} if model.config.is_encoder_decoder else {}), note

    def _apart(self, model: Any, prompt: Prompt) -> Inputs:
        texts = prompt.texts
        pairs = [] if texts is None else [(text, prompt.target) for text in texts or [""]]
        if texts is None or prompt.with_built_in:
            target = None if texts else prompt.target
            pairs += (
                [(text, target or answer) for text, answer in PAIRS] if self._seq2seq else [(t, None) for t in TEXTS]
            )
        batches, notes = zip(*(self._batch(model, [text], answer) for text, answer in pairs), strict=True)
        note = "The inputs are your text, then built-in sentences." if prompt.with_built_in else notes[0]
        return Inputs(list(batches), note if texts else "The inputs are built-in sentences; your own would say more.")

    def _batch(self, model: Any, texts: list[str] | None, target: str | None) -> tuple[dict[str, Any], str]:
        if texts is not None and not (texts and all(map(str.strip, texts))):
            raise NumstabError("The text is empty.")
        limit = min(getattr(model.config, "max_position_embeddings", None) or MOST_TOKENS, MOST_TOKENS)
        count = len(texts) if texts else 1

        def encoded(what: str, **text: Any) -> Mapping[str, Any]:
            found: Mapping[str, Any] = self._tokenizer(**text, return_tensors="pt", padding=count > 1)
            if (length := found["input_ids"].shape[1]) > limit:
                raise NumstabError(f"The {what} has {length:,} tokens, and the limit for this model is {limit:,}.")
            return found

        batch = dict(encoded("text", text=texts or [PAIRS[0][0] if self._seq2seq else TEXTS[0]]))
        if self._seq2seq and texts and not target:
            labels = model.generate(**batch, max_new_tokens=_ANSWER_TOKENS, do_sample=False, num_beams=1)[:, 1:]
            batch["labels"] = labels.masked_fill(labels == self._tokenizer.pad_token_id, -100)
            return batch, "The target is the model's own greedy answer."
        if self._seq2seq:
            batch["labels"] = encoded("target", text_target=[target or PAIRS[0][1]] * count)["input_ids"]
        return batch, "" if texts else "The input is a built-in sentence."

    def write_text(self, model: Any, batch: Batch) -> str:
        ids, mask = batch.kwargs["input_ids"][:1], batch.kwargs.get("attention_mask")
        prompt = ids if mask is None else ids[:, mask[0].bool()]
        with quietly():
            tokens = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=_SHOWN_TOKENS,
                do_sample=False,
                num_beams=1,
                use_cache=True,
            )
        start = 0 if model.config.is_encoder_decoder else prompt.shape[1]
        return str(self._tokenizer.decode(tokens[0, start:], skip_special_tokens=True))
