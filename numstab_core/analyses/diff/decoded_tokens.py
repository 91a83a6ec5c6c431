"""Prepares a model for `itself="cached"`: its inputs cross its attention windows, and only decoded tokens count."""

import math
from dataclasses import replace
from typing import Any

import torch

from numstab_core.analyses.diff.other_inputs import with_other_inputs
from numstab_core.backends.torch.pairing.cached_decoding import TOKENS_PAST_A_WINDOW, DecoderInputs, attention_windows
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.models.inputs.text_inputs import LONG_TEXT_TOKENS
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.results.skipped import Skipped


def judged_by_decoded_tokens(model: LoadedModel) -> LoadedModel:
    """The model with batches whose masks leave only the decoded tokens to be scored. It still runs the whole ones.

    A prompt is run alike with and without a cache, so its tokens would only dilute the error.
    """
    module = model.module
    inputs = [DecoderInputs.of(module, batch) for batch in model.batches]
    windows = attention_windows(module.config)
    model = _crossing_windows(model, inputs, windows)
    kept, scored = [], []
    for index, batch in enumerate(model.batches):
        tokens = DecoderInputs.of(module, batch)
        is_scored = tokens.is_real & tokens.decoded_positions(windows)
        if is_scored.any():
            kept.append(index)
            scored.append(Batch(batch.args, batch.kwargs | {"decoder_attention_mask": is_scored}))
    if not scored:
        raise NumstabError("Decoding with a cache needs an input of at least two tokens.")
    return replace(
        model,
        executable=with_other_inputs(model.executable, scored, [model.batches[index] for index in kept]),
        batches=tuple(scored),
        batch_labels=tuple(map(model.label_of, kept)),
        notes=("Only tokens decoded one at a time were scored, and positions are counted among those.", *model.notes),
    )


def _crossing_windows(model: LoadedModel, inputs: list[DecoderInputs], windows: list[int]) -> LoadedModel:
    """The model with one more input, if none outlasts its windows. A window that is too long for that is unread."""
    texts = [ids[is_real] for tokens in inputs for ids, is_real in zip(tokens.ids, tokens.is_real, strict=True)]
    longest = max(texts, key=len)
    config: Any = model.module.config
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or math.inf
    made_length = 0
    for window in windows:
        length = int(min(window + TOKENS_PAST_A_WINDOW, context))
        if length <= len(longest):
            continue
        if length <= LONG_TEXT_TOKENS and not config.is_encoder_decoder:
            made_length = length
        else:
            reason = f"the longest input has {len(longest):,} tokens. Give one of {length:,} or more"
            unread = Skipped(f"Decoding past the attention window of {window:,} tokens", reason, unread=1)
            model = replace(model, unread=(*model.unread, unread))
    if not made_length:
        return model
    ids = longest.repeat(math.ceil(made_length / len(longest)))[None, :made_length]
    labels = tuple(map(model.label_of, range(len(model.batches))))
    return replace(
        model,
        batches=(*model.batches, Batch((), {"input_ids": ids, "attention_mask": torch.ones_like(ids)})),
        batch_labels=(*labels, "the longest input, repeated"),
        notes=(*model.notes, f"One input was repeated to {made_length:,} tokens, to cross the attention window."),
    )
