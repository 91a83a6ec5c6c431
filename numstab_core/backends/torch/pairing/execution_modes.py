"""The ways to run a model on a batch that should all give the same: plainly, padded among others, and with a cache."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import check_versions

# From a tensor of the plain run and one of this run, to the parts of each that stand for the same, if any do.
Window = Callable[[Tensor, Tensor], tuple[Tensor, Tensor] | None]
# Calls the model, once or several times. Before each call, it says how that call's tensors line up.
ExecutionMode = Callable[[nn.Module, Batch, Callable[[Window], None]], Any]

_PADDING, _DECODED = 7, 4  # tokens


def whole(reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor] | None:
    """Axes of one may come and go, and the tokens of a batch may be flattened."""
    first, second = ([size for size in each.shape if size > 1] for each in (reference, candidate))
    flattened = min(reference.dim(), candidate.dim()) == 2 and first[-1:] == second[-1:]
    fits = reference.numel() == candidate.numel() and (first == second or flattened)
    return (reference.reshape(candidate.shape), candidate) if fits else None


def plainly(model: nn.Module, batch: Batch, line_up: Callable[[Window], None]) -> Any:
    """Call the model once, on the batch as it is."""
    line_up(whole)
    return model(*batch.args, **batch.kwargs)


def batched(model: Any, batch: Batch, line_up: Callable[[Window], None]) -> Any:
    """Beside a longer input. A model that continues text is padded on the left, as it is for `generate`."""
    given, rows = dict(batch.kwargs), len(next(iter((*batch.args, *batch.kwargs.values()))))
    length = given["input_ids"].shape[1] if "input_ids" in given else 0
    config = getattr(model, "config", None)
    room = getattr(config, "max_position_embeddings", None) or length + _PADDING + 2
    padding = max(min(_PADDING, room - length - 2), 0) if length and config else 0
    on_the_left = bool(padding) and model.can_generate() and not model.config.is_encoder_decoder
    given |= (
        {"attention_mask": torch.ones(rows, length, dtype=torch.long)}
        if padding and "attention_mask" not in given
        else {}
    )

    def joined(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim():
            return value
        if not padding or name not in ("input_ids", "attention_mask", "token_type_ids"):
            return torch.cat([value, value.flip(-1) if value.is_floating_point() else value])
        fill = (getattr(config, "pad_token_id", None) or 0) if name == "input_ids" else 0
        own = nn.functional.pad(value, (padding, 0) if on_the_left else (0, padding), value=fill)
        return torch.cat([own, value.repeat(1, 1 + -(-padding // length))[:, : length + padding]])

    def own_part(reference: Tensor, candidate: Tensor) -> tuple[Tensor, Tensor] | None:
        part = candidate[:rows] if candidate.dim() and len(candidate) == 2 * rows else candidate
        if padding and part.dim() > 1 and part.shape[1] == length + padding and part.shape != reference.shape:
            part = part.narrow(1, padding * on_the_left, length)
        return (reference, part) if part.shape == reference.shape else None

    kwargs = {name: joined(name, value) for name, value in given.items()}
    if on_the_left and "position_ids" in inspect.signature(model.forward).parameters:
        kwargs["position_ids"] = (kwargs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    line_up(own_part)
    output = model(*(joined("", value) for value in batch.args), **kwargs)

    def cut(value: Tensor) -> Tensor:
        part = value[:rows] if value.dim() and len(value) == 2 * rows else value
        is_padded = padding and part.dim() > 1 and part.shape[1] == length + padding and "labels" not in given
        return part.narrow(1, padding * on_the_left, length) if is_padded else part

    return Batch((output,), {}).mapped(cut).args[0]


def cached(model: Any, batch: Batch, line_up: Callable[[Window], None]) -> Any:
    """All but the last few tokens in one call, and then one at a time."""
    if not hasattr(model, "can_generate") or not model.can_generate():
        raise NumstabError("Decoding with a cache needs a Hugging Face model that generates text.")
    check_versions("Decoding with a cache", "transformers")  # older state-space models need to be told their position
    given, name = dict(batch.kwargs), "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    if (labels := given.pop("labels", None)) is not None and name not in given:
        start = torch.full_like(labels[:, :1], model.config.decoder_start_token_id)
        given[name] = torch.cat([start, labels[:, :-1].masked_fill(labels[:, :-1] < 0, model.config.pad_token_id)], 1)
    ids, logits, state = given.pop(name), [], dict[str, Any]()
    length, mask = ids.shape[1], given.pop("attention_mask", None) if name == "input_ids" else None
    ends = range(max(length - _DECODED, 1), length + 1)
    for first, end in zip((0, *ends), ends, strict=False):

        def these_tokens(reference: Tensor, candidate: Tensor, first: int = first, end: int = end) -> Any:
            part = reference[:, first:end] if reference.dim() > 1 and reference.shape[1] == length else reference
            return (part, candidate) if part.shape == candidate.shape else None

        own = {"attention_mask": mask[:, :end]} if mask is not None and not mask.all() else {}
        line_up(these_tokens)
        output = model(**given | own | state | {name: ids[:, first:end], "use_cache": True})
        state = {key: output[key] for key in ("cache", "past_key_values", "cache_params") if key in output}
        state |= {"encoder_outputs": (output.encoder_last_hidden_state,)} if name != "input_ids" else {}
        if not state.keys() - {"encoder_outputs"}:
            raise NumstabError("The model returns no cache, so it cannot decode with one.")
        logits.append(output.logits)
    return {"logits": torch.cat(logits, 1)}
