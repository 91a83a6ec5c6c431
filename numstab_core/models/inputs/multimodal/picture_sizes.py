"""The ways in which a batch of pictures with text can grow, with each picture still matching its tokens."""

import math
from functools import partial

import torch
from torch import Tensor

from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.scorer import InputAxis
from numstab_core.models.inputs.processors import Processors

_GRID = "image_grid_thw"  # each picture's frames, rows and columns of patches, in Qwen-VL and its kin


def has_pictures_and_text(batch: Batch) -> bool:
    return all(isinstance(batch.kwargs.get(name), Tensor) for name in ("input_ids", "pixel_values"))


def picture_tokens(batch: Batch, processors: Processors) -> Tensor:
    """A mask of the tokens that stand for pieces of a picture."""
    ids: Tensor = batch.kwargs["input_ids"]
    token_id = processors.picture_token_id
    return torch.zeros_like(ids, dtype=torch.bool) if token_id is None else ids == token_id


def axes_of(batch: Batch, processors: Processors, token_limit: int | None) -> list[InputAxis]:
    """The text after the last picture can grow. So can the pictures, if the vision tower takes them at any size."""
    is_picture = picture_tokens(batch, processors)
    length = is_picture.shape[-1]
    kept = int(is_picture.nonzero()[:, -1].max()) + 1 if is_picture.any() else 0
    axes = []
    if kept < length:
        axes.append(InputAxis(length, "tokens", token_limit, 1, partial(_with_length, batch, kept), smallest=kept))
    grids = batch.kwargs.get(_GRID)
    vision = getattr(processors.config, "vision_config", None)
    patch, merged = getattr(vision, "patch_size", None), getattr(vision, "spatial_merge_size", None)
    if grids is not None and patch and merged and len(is_picture) == 1 and kept:
        side = round(patch * math.sqrt(grids[:, 1:].prod(1).max()))
        resized = partial(_with_side, batch, is_picture[0], merged, side)
        limit = _largest_side(processors, patch * merged, token_limit)
        axes.append(InputAxis(side, "pixels on a side", limit, 2, resized))
    return axes


def _largest_side(processors: Processors, pixels_in_a_token: int, token_limit: int | None) -> int | None:
    """The side of the largest square that both the processor and the context allow."""
    sides = [pixels_in_a_token * math.isqrt(token_limit)] if token_limit else []
    for name in ("preprocessor_config.json", "processor_config.json"):
        settings = processors.settings(name) or {}
        settings = settings.get("image_processor", settings)
        most_pixels = settings.get("max_pixels") or (settings.get("size") or {}).get("longest_edge")
        if most_pixels:
            sides.append(math.isqrt(most_pixels))
    return min(sides, default=None)


def _with_length(batch: Batch, kept: int, length: int) -> Batch:
    """Cut or repeat what follows the first `kept` tokens."""
    following = batch.kwargs["input_ids"].shape[-1] - kept
    return _with_tokens(batch, torch.cat([torch.arange(kept), kept + torch.arange(length - kept) % following]))


def _with_side(batch: Batch, is_picture: Tensor, merged: int, side: int, new_side: int) -> Batch:
    """Crop or tile every picture. Its patches come in squares of `merged` on a side, and each square is one token."""
    grids = batch.kwargs[_GRID]
    picture_positions = is_picture.nonzero()[:, 0]
    repeats = (~is_picture).long()
    pictures, new_grids, tokens_before = [], [], 0
    for patches, grid in zip(batch.kwargs["pixel_values"].split(grids.prod(1).tolist()), grids.tolist(), strict=True):
        frames, rows, columns = grid[0], grid[1] // merged, grid[2] // merged
        new_rows, new_columns = (max(round(count * new_side / side), 1) for count in (rows, columns))
        squares = patches.reshape(frames, rows, columns, -1)
        squares = squares[:, torch.arange(new_rows) % rows][:, :, torch.arange(new_columns) % columns]
        pictures.append(squares.reshape(-1, patches.shape[-1]))
        new_grids.append([frames, new_rows * merged, new_columns * merged])
        repeats[picture_positions[tokens_before]] = frames * new_rows * new_columns
        tokens_before += frames * rows * columns
    resized = _with_tokens(batch, torch.repeat_interleave(repeats))
    return Batch(batch.args, resized.kwargs | {"pixel_values": torch.cat(pictures), _GRID: grids.new_tensor(new_grids)})


def _with_tokens(batch: Batch, positions: Tensor) -> Batch:
    """The batch with the tokens at these positions, and with the same of its masks and labels."""
    shape = batch.kwargs["input_ids"].shape
    by_token = {
        name: value[:, positions.to(value.device)]
        for name, value in batch.kwargs.items()
        if isinstance(value, Tensor) and value.shape[:2] == shape and not name.startswith(("pixel", "image"))
    }
    return Batch(batch.args, batch.kwargs | by_token)
