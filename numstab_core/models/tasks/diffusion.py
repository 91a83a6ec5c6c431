"""The task of a model that draws: a VAE, a denoiser, or a pipeline of both."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numstab_core.backends.torch.diffusion.autoencoder import LATENTS, PICTURE
from numstab_core.backends.torch.diffusion.pipeline import ComponentCall
from numstab_core.backends.torch.workload import Batch
from numstab_core.engine.batch_metrics import BatchMetrics
from numstab_core.engine.executable import Generated
from numstab_core.engine.scorer import InputAxis
from numstab_core.engine.slices.of_pictures import psnr_db
from numstab_core.models.tasks.task import Metrics, ValuesTask
from numstab_core.results.outputs.outcome import (
    DRIFT,
    LOWEST_LATENT_SQNR,
    LOWEST_PSNR,
    LOWEST_REGION_PSNR,
    NAN_IN_PICTURE,
    Metric,
)
from numstab_core.rules.running.ops import UNLIMITED_GROWTH

_MAIN_INPUTS = ("pixels", "sample", "hidden_states")  # of a VAE, a UNet and a transformer
_PIXELS_IN_A_POSITION = 64  # which cost about as much to trace as a token does
_LAST_TIMESTEP = 1000  # Flux counts it as 1


class DiffusionTask(ValuesTask):
    """Scores pictures by PSNR and their worst region, and all else by SQNR.

    A pipeline's batches are single calls from the reference's sampling loop. Each side then also runs that loop by
    itself, from the same noise, and the two pictures are compared.
    """

    picture_outputs = frozenset([PICTURE])
    latent_outputs = frozenset([LATENTS])

    def __init__(self, native_side: int, compression: int, is_pipeline: bool, has_force_upcast: bool) -> None:
        """In pixels, `native_side` is that of the model's usual pictures, and `compression` that of one latent."""
        super().__init__()
        self.has_force_upcast = has_force_upcast
        self.generated_batches = None if is_pipeline else 0
        self._native_side = native_side
        self._compression = compression

    def metrics(self, batch_metrics: Sequence[BatchMetrics]) -> Metrics:
        parts = [part for batch in batch_metrics for part in batch.slices]
        of_pictures = [part for part in parts if part.output == PICTURE]
        if not of_pictures:
            return {}
        latent_error = max(part.error for part in parts if part.output == LATENTS and part.is_example)
        return {
            LOWEST_PSNR: Metric(min(psnr_db(part) for part in of_pictures if part.is_example)),
            LOWEST_REGION_PSNR: Metric(min(map(psnr_db, of_pictures))),
            LOWEST_LATENT_SQNR: Metric(-10 * math.log10(latent_error) if latent_error else math.inf),
        }

    def generate(self, model: Any, batch: Batch) -> Generated:
        """The picture of a sampling loop, for the last of its calls. For any other, None."""
        call = call_of(batch)
        return model.generate(call.sampling) if call and call.is_last else None

    def generation_metrics(self, reference: list[Generated], candidate: list[Generated]) -> Metrics:
        pairs = [pictures for pictures in zip(reference, candidate, strict=True) if pictures[0] is not None]
        nan_share = max((float(np.isnan(picture).mean()) for _, picture in pairs), default=0.0)
        if nan_share:
            return {NAN_IN_PICTURE: Metric(nan_share)}
        return {DRIFT: Metric(max(drift(*pictures) for pictures in pairs))} if pairs else {}

    def for_any_model(self) -> "DiffusionTask":
        return self

    def part_of(self, batch: Batch) -> str:
        call = call_of(batch)
        return call.component if call else ""

    def origin_of(self, batch: Batch) -> Hashable:
        call = call_of(batch)
        return call.sampling.seed if call else id(batch)

    def side_of(self, batch: Batch) -> int:
        """The longer side of the picture that a batch is for, in pixels."""
        call, main = call_of(batch), _main_input(batch)
        if call:
            return call.side
        if main is None:
            return 0
        if main.dim() == 3:  # each token is 2 by 2 latents
            return 2 * math.isqrt(main.shape[1]) * self._compression
        return max(main.shape[-2:]) * (1 if "pixels" in batch.kwargs else self._compression)

    def size_of(self, batch: Batch) -> int:
        if _main_input(batch) is None:
            return super().size_of(batch)
        return self.side_of(batch) ** 2 // _PIXELS_IN_A_POSITION

    def largest_of(self, batches: Sequence[Batch]) -> Batch:
        return max(batches, key=self.side_of)

    def size_text(self, batch: Batch) -> str:
        side = self.side_of(batch)
        return f"{side:,} pixels on a side" if side else super().size_text(batch)

    def axes_of(self, batch: Batch) -> list[InputAxis]:
        call, main, side = call_of(batch), _main_input(batch), self.side_of(batch)
        if main is None or (call and "height" not in call.sampling.arguments):
            return []
        limit = max(self._native_side, UNLIMITED_GROWTH * side)
        return [InputAxis(side, "pixels on a side", limit, 2, lambda size: _resized(batch, main, size / side))]


def call_of(batch: Batch) -> ComponentCall | None:
    """The call that a pipeline's batch repeats."""
    return batch.args[0] if batch.args and isinstance(batch.args[0], ComponentCall) else None


def timestep_of(batch: Batch) -> float | None:
    """The timestep of a denoiser's batch, which falls from about 1,000 to 0."""
    call = call_of(batch)
    timestep = (batch.kwargs | (call.scalars if call else {})).get("timestep")
    if timestep is None:
        return None
    value = float(torch.as_tensor(timestep).max())
    return value * _LAST_TIMESTEP if "img_ids" in batch.kwargs else value


def drift(reference: Any, candidate: Any) -> float:
    """The root mean square difference of two pictures that run from 0 to 1. A NaN is as far off as can be."""
    if reference.shape != candidate.shape:
        return 1.0
    return float(np.sqrt(np.square(np.nan_to_num(candidate - reference, nan=1)).mean()))


def _main_input(batch: Batch) -> Tensor | None:
    """The batch's pixels or latents. A text encoder's has none."""
    return next((batch.kwargs[name] for name in _MAIN_INPUTS if name in batch.kwargs), None)


def _resized(batch: Batch, main: Tensor, ratio: float) -> Batch:
    """The batch for a picture whose sides are cut or repeated by this ratio."""

    def along(tensor: Tensor, axis: int, ratio: float) -> Tensor:
        length = tensor.shape[axis]
        return tensor.index_select(axis, torch.arange(math.ceil(length * ratio)) % length)

    def resized(tensor: Tensor) -> Tensor:
        if tensor.dim() == 4:
            return along(along(tensor, -1, ratio), -2, ratio)
        has_a_row_for_each_token = main.dim() == 3 and tensor.dim() > 1 and tensor.shape[-2] == main.shape[1]
        return along(tensor, -2, ratio**2) if has_a_row_for_each_token else tensor

    return batch.mapped(resized)
