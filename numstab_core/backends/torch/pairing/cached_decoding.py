"""Runs a Hugging Face model as it generates: a prompt in one call, and then one token at a time with its cache."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numstab_core.backends.torch.pairing.execution_modes import AlignTensors
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import check_versions

_DECODED_TOKENS = 16  # at the end of each text, and again round the end of each attention window
_BEFORE_THE_WINDOW_ENDS = 4  # of those. The cache fills up with them, and the others push tokens out of it.
# By how many tokens a text must outlast a window, for its last tokens to follow a prompt that has overfilled it.
TOKENS_PAST_A_WINDOW = 2 * _DECODED_TOKENS
_CACHE_OUTPUTS = ("cache", "past_key_values", "cache_params")
_WINDOW_SETTINGS = (
    "sliding_window",
    "sliding_window_size",
    "attention_chunk_size",
    "attention_window_size",
    "window_size",
)


def attention_windows(config: Any) -> list[int]:
    """The numbers of tokens after which some layer of a text model stops attending to the first, the least first."""
    config = config.get_text_config(decoder=True)
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return []
    context = getattr(config, "max_position_embeddings", None)
    sizes = [getattr(config, name, None) for name in _WINDOW_SETTINGS]
    windows = {size for size in sizes if isinstance(size, int) and size > 0}
    return sorted(window for window in windows if not context or window < context)


@dataclass(frozen=True)
class DecoderInputs:
    """A batch, with the tokens that go to the model's decoder set apart."""

    ids: Tensor
    is_real: Tensor  # which of them are no padding
    ids_name: str
    masks: dict[str, Tensor]  # the decoder's attention mask under its name, if it hides any token
    others: dict[str, Any]  # the arguments that every call gets whole

    @staticmethod
    def of(model: Any, batch: Batch) -> "DecoderInputs":
        """Raises NumstabError if the model or the batch is not one for decoding."""
        if not hasattr(model, "can_generate") or not model.can_generate():
            raise NumstabError("Decoding with a cache needs a Hugging Face model that generates text.")
        check_versions("Decoding with a cache", "transformers")  # older state-space models must be told their position
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        ids_name, mask_name = f"{prefix}input_ids", f"{prefix}attention_mask"
        inputs = dict(zip((model.main_input_name, "attention_mask"), batch.args, strict=False)) | batch.kwargs
        labels = inputs.pop("labels", None)
        mask = inputs.pop(mask_name, None)
        if ids_name in inputs:
            ids = inputs.pop(ids_name)
            is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        elif labels is not None:
            ids, is_real = _shifted_right(labels, model.config), labels >= 0
        else:
            raise NumstabError(f"Decoding with a cache needs {ids_name} among the inputs.")
        masks = {} if mask is None or mask.all() else {mask_name: mask}
        return DecoderInputs(ids, is_real, ids_name, masks, inputs)

    def decoded_positions(self, windows: list[int]) -> Tensor:
        """Which positions are fed one at a time: the last of each text, and those round the end of each window."""
        length = self.ids.shape[1]
        is_decoded = self.ids.new_zeros(length, dtype=torch.bool)
        for end in (self.is_real.cpu() * torch.arange(1, length + 1)).amax(1).tolist():
            is_decoded[end - min(_DECODED_TOKENS, end // 2) : end] = True
        for window in windows:
            start = max(window - _BEFORE_THE_WINDOW_ENDS, 1)
            is_decoded[start : start + _DECODED_TOKENS] = True
        return is_decoded


def run_cached(model: Any, batch: Batch, line_up: Callable[[AlignTensors], None]) -> Any:
    """Decode each stretch of the batch's `decoded_positions` after a prompt of all the tokens before it.

    The logits at the other positions are those of a prompt, or zeros after the last stretch.
    """
    inputs = DecoderInputs.of(model, batch)
    rows, length = inputs.ids.shape
    logits = None
    # The last stretch comes first, since its prompt covers the positions of the earlier ones.
    for stretch in reversed(_stretches(inputs.decoded_positions(attention_windows(model.config)))):
        for start, end, step_logits in _decode(model, inputs, stretch, line_up):
            if logits is None:
                logits = step_logits.new_zeros(rows, length, step_logits.shape[-1])
            elif start == 0:
                continue
            logits[:, start:end] = step_logits
    return {"logits": logits}


def _stretches(is_decoded: Tensor) -> list[range]:
    """The runs of consecutive positions that are set."""
    stretches: list[range] = []
    for position in is_decoded.nonzero().flatten().tolist():
        start = stretches.pop().start if stretches and stretches[-1].stop == position else position
        stretches.append(range(start, position + 1))
    return stretches


def _decode(
    model: Any, inputs: DecoderInputs, stretch: range, line_up: Callable[[AlignTensors], None]
) -> Iterator[tuple[int, int, Tensor]]:
    """Run the prompt and then each token of the stretch. Yields each call's first position, its end and its logits."""
    attends = hasattr(model.config.get_text_config(decoder=True), "num_attention_heads")
    start = 0
    carried: dict[str, Any] = {}  # what one call hands to the next
    for end in range(stretch.start, stretch.stop + 1):
        first_seen = 0 if attends else start  # a state-space model sees only the new tokens
        masks = {name: mask[:, first_seen:end] for name, mask in inputs.masks.items()}
        tokens = {inputs.ids_name: inputs.ids[:, start:end], "use_cache": True}
        line_up(_token_window(start, end, inputs.ids.shape[1]))
        output = model(**inputs.others | masks | carried | tokens)
        carried = {name: value for name, value in output.items() if name in _CACHE_OUTPUTS}
        if not carried:
            raise NumstabError("The model returns no cache, so it cannot decode with one.")
        if model.config.is_encoder_decoder:
            carried["encoder_outputs"] = (output.encoder_last_hidden_state,)
        yield start, end, output.logits
        start = end


def _shifted_right(labels: Tensor, config: Any) -> Tensor:
    """The labels behind the token that starts the decoder."""
    first = torch.full_like(labels[:, :1], config.decoder_start_token_id)
    previous = labels[:, :-1]
    return torch.cat([first, previous.masked_fill(previous < 0, config.pad_token_id)], 1)


def _token_window(start: int, end: int, length: int) -> AlignTensors:
    """The window for a call that gets only the tokens from `start` to `end`, of `length` in all."""

    def window(reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor] | None:
        part = reference[:, start:end] if reference.dim() > 1 and reference.shape[1] == length else reference
        return (part, candidate) if part.shape == candidate.shape else None

    return window
