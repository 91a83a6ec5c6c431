"""Picks what counts of a model's output, and measures another run's against it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from numstab_core.models.intercept import is_real, tensors_in
from numstab_core.models.subject import Batch
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.errors import NumstabError
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.measures import sqnr_db
from numstab_core.results.phrases import counted

_BLOCK_ELEMENTS = 1 << 18  # float64 copies of this many logits stay in the cache


@dataclass(frozen=True)
class Outcome:
    finite: bool
    sqnr_db: float
    kl: float | None = None
    top1: float | None = None

    @property
    def harm(self) -> float:
        """KL for logits, else the error's energy over the output's. Independent errors add up in either."""
        if not self.finite:
            return math.inf
        return 10 ** min(-self.sqnr_db / 10, 300) if self.kl is None else self.kl


def field(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if is_real(value) else None


def _has_logits(output: Any) -> bool:
    logits = field(output, "logits")
    return logits is not None and logits.dim() > 0 and logits.shape[-1] > 1


def _losses_are_finite(outputs: list[Any]) -> bool:
    return all(bool(loss.isfinite().all()) for output in outputs if (loss := field(output, "loss")) is not None)


def _unpadded(value: Tensor, batch: Batch) -> Tensor:
    inputs = batch.kwargs
    if "decoder_input_ids" in inputs or "decoder_attention_mask" in inputs:
        mask = inputs.get("decoder_attention_mask")
    else:
        mask = inputs.get("attention_mask")
    if isinstance(labels := inputs.get("labels"), Tensor) and (mask is None or labels.shape != mask.shape):
        mask = labels != -100
    fits = isinstance(mask, Tensor) and mask.dim() == 2 and value.dim() == 3 and value.shape[:2] == mask.shape
    return value[mask.bool()] if isinstance(mask, Tensor) and fits and mask.any() and not mask.all() else value


def picked(outputs: list[Any], batches: tuple[Batch, ...]) -> list[Tensor]:
    """The logits, else the last hidden state, else every floating-point tensor; without padded tokens."""
    values = []
    for output, batch in zip(outputs, batches, strict=True):
        main = [value for name in ("logits", "last_hidden_state") if (value := field(output, name)) is not None]
        values += [
            _unpadded(value, batch) for value in main[:1] or filter(is_real, tensors_in(output)) if value.numel()
        ]
    return values


class Judge:
    """Holds the reference's output."""

    def __init__(self, outputs: list[Any], batches: tuple[Batch, ...]) -> None:
        self._batches = batches
        self.values = [value.detach() for value in picked(outputs, batches)]
        if not self.values:
            raise NumstabError("The model returns no floating-point tensor, so there is nothing to compare.")
        self._loss_is_finite = _losses_are_finite(outputs)
        self.logits = all(map(_has_logits, outputs))
        self.tokens = sum(value.numel() // value.shape[-1] for value in self.values) if self.logits else None
        self.unit = "token" if self.logits and getattr(field(outputs[0], "logits"), "ndim", 0) > 2 else "prediction"
        # An infinite logit that is negative masks a choice; any other value that is not finite is a fault.
        self.finite = all(float(value.max()) < math.inf for value in self.values)

    @property
    def extent(self) -> str:
        if self.tokens:
            return counted(self.tokens, self.unit)
        return counted(sum(map(torch.numel, self.values)), "output value")

    def probe(self, seed: int = 0) -> list[Tensor]:
        """Random gradients for the output, scaled so that the mean of (gradient . error)**2 is the error's harm."""
        generator, probes = torch.Generator().manual_seed(seed), []
        norm = math.hypot(
            *(float(value.nan_to_num(0, 0, 0).double().norm()) for value in self.values if not self.logits)
        )
        for value in self.values:
            noise = torch.randn(value.shape, generator=generator).to(value)
            if self.tokens:  # its covariance is the Hessian of KL
                p = value.softmax(-1)
                noise *= p.sqrt()
                noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
            probes.append(noise.div_(math.sqrt(2 * self.tokens) if self.tokens else norm or 1))
        return probes

    def outcome(self, outputs: list[Any]) -> Outcome:
        values = [value.detach() for value in picked(outputs, self._batches)]
        failed = Outcome(False, math.nan, *([math.nan] * 2 if self.logits else []))
        if [value.shape for value in values] != [value.shape for value in self.values]:
            return failed
        if self._loss_is_finite and not _losses_are_finite(outputs):
            return failed
        pairs = list(zip(self.values, values, strict=True))
        found = sum(
            (difference(as_array(x), as_array(y.to(x.dtype)), FP32, _not_fill(x)) for x, y in pairs), Difference()
        )
        if found.mismatched or not self.finite or not all(float(y.max()) < math.inf for y in values):
            return failed
        if not self.tokens:
            return Outcome(True, sqnr_db(found.signal, found.noise))
        kl, agreed = (sum(column) for column in zip(*(_divergence(x, y) for x, y in pairs), strict=True))
        return Outcome(True, sqnr_db(found.signal, found.noise), max(kl / self.tokens, 0.0), agreed / self.tokens)


def _not_fill(reference: Tensor) -> Any:
    """Leaves out values set to finfo.min, which is another number in each dtype."""
    return as_array(reference > -1e30) if float(reference.min()) <= -1e30 else None


def _divergence(reference: Tensor, candidate: Tensor) -> tuple[float, int]:
    """KL summed over the rows, and the number of rows with the same top choice."""
    classes = reference.shape[-1]
    blocks = (
        logits.reshape(-1, classes).split(max(_BLOCK_ELEMENTS // classes, 1)) for logits in (reference, candidate)
    )
    total, agreed = 0.0, 0
    for x, y in zip(*blocks, strict=True):
        log_p, log_q = x.log_softmax(-1, torch.float64), y.log_softmax(-1, torch.float64)
        agreed += int((as_array(log_p).argmax(-1) == as_array(log_q).argmax(-1)).sum())
        p = log_p.exp()
        total += float(log_p.sub_(log_q).mul_(p).nansum())  # a masked choice gives 0 * NaN
    return total, agreed
