"""Picks what counts of a model's output, and measures another run's against it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from numstab_core.backends.torch.tree import is_real, tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import MILDEST_FILL, shared_fill
from numstab_core.numerics.measures import sqnr_db
from numstab_core.results.verdicts import Thresholds, worst_verdict

_BLOCK_ELEMENTS = 1 << 18  # float64 copies of this many logits stay in the cache
_BY_PRODUCT = re.compile("hidden_state|attentions|past_key_values|router_logits|loss")  # as transformers names them

Item = TypeVar("Item")


@dataclass(frozen=True)
class Outcome:
    finite: bool
    sqnr_db: float
    kl: float | None = None
    top1: float | None = None
    noise: float = 0.0  # the error's energy over the signal's, summed over the outputs that are not logits

    @property
    def harm(self) -> float:
        """Independent errors add up in it."""
        return (self.kl or 0.0) + self.noise if self.finite else math.inf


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


def _named(output: Any) -> dict[Any, Any]:
    """The separate outputs in what a model returns. The items of a list count as one."""
    if isinstance(output, Mapping):
        named = dict(output)
    elif isinstance(output, tuple):
        named = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        named = vars(output) if is_dataclass(output) else {0: output}
    for main in ("logits", "last_hidden_state"):
        if (value := field(output, main)) is not None:
            return {main: value} | {name: item for name, item in named.items() if not _BY_PRODUCT.search(str(name))}
    return named


def _labelled(outputs: list[Any], batches: tuple[Batch, ...]) -> list[tuple[Any, Tensor]]:
    return [
        (name, _unpadded(value, batch))
        for output, batch in zip(outputs, batches, strict=True)
        for name, item in _named(output).items()
        for value in tensors_in(item)
        if is_real(value) and value.numel()
    ]


def picked(outputs: list[Any], batches: tuple[Batch, ...]) -> list[Tensor]:
    """The floating-point tensors that count as output, without padded tokens."""
    return [value for _, value in _labelled(outputs, batches)]


def flattened(outputs: list[Any], batches: tuple[Batch, ...]) -> list[Tensor]:
    """The same values in float64, as one vector for each separate output."""
    parts: dict[Any, list[Tensor]] = {}
    for name, value in _labelled(outputs, batches):
        parts.setdefault(name, []).append(value.detach().reshape(-1).double())
    return [torch.cat(values) for values in parts.values()]


class Scorer:
    """Holds the reference's output. Logits are judged by KL, and each other output by its own SQNR."""

    def __init__(self, outputs: list[Any], batches: tuple[Batch, ...]) -> None:
        self._batches, labelled = batches, _labelled(outputs, batches)
        if not labelled:
            raise NumstabError("The model returns no floating-point tensor, so there is nothing to compare.")
        self._names, self.values = [name for name, _ in labelled], [value.detach() for _, value in labelled]
        self._loss_is_finite = _losses_are_finite(outputs)
        self.logits = all(map(_has_logits, outputs))
        self.others = [name for name in dict.fromkeys(self._names) if not (self.logits and name == "logits")]
        logits = self._of("logits", self.values)
        self.tokens = sum(value.numel() // value.shape[-1] for value in logits) if self.logits else None
        self.unit = "token" if self.logits and getattr(field(outputs[0], "logits"), "ndim", 0) > 2 else "prediction"
        # An infinite logit that is negative masks a choice; any other value that is not finite is a fault.
        self.finite = all(float(value.max()) < math.inf for value in self.values)

    def _of(self, name: Any, items: list[Item]) -> list[Item]:
        return [item for own, item in zip(self._names, items, strict=True) if own == name]

    @property
    def extent(self) -> str:
        if self.tokens:
            return counted(self.tokens, self.unit)
        return counted(sum(map(torch.numel, self.values)), "output value")

    @property
    def notes(self) -> tuple[str, ...]:
        which = f"the worst of {len(self.others):,} outputs" if len(self.others) > 1 else "that of the output"
        return (f"The SQNR is {which}{' beside the logits' * self.logits}.",) * (len(self.others) + self.logits > 1)

    def probe(self, seed: int = 0, kl_alone: bool = False) -> list[Tensor]:
        """Random gradients for the output, scaled so that the mean of (gradient . error)**2 is the error's harm."""
        generator, probes = torch.Generator().manual_seed(seed), []
        norms = {
            name: math.hypot(*(_norm(value) for value in self._of(name, self.values))) or 1 for name in self.others
        }
        for name, value in zip(self._names, self.values, strict=True):
            noise = torch.randn(value.shape, generator=generator).to(value)
            if self.tokens and name == "logits":  # its covariance is the Hessian of KL
                p = value.softmax(-1)
                noise *= p.sqrt()
                noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1).div_(math.sqrt(2 * self.tokens))
            else:
                noise.div_(math.inf if kl_alone else norms[name])
            probes.append(noise)
        return probes

    def outcome(self, outputs: list[Any]) -> Outcome:
        values = [value.detach() for value in picked(outputs, self._batches)]
        failed = Outcome(False, math.nan, *([math.nan] * 2 if self.logits else []))
        if [value.shape for value in values] != [value.shape for value in self.values]:
            return failed
        if self._loss_is_finite and not _losses_are_finite(outputs):
            return failed
        pairs = list(zip(self.values, values, strict=True))
        found = [difference(as_array(x), as_array(y.to(x.dtype)), FP32, _not_fill(x, y)) for x, y in pairs]
        if any(f.mismatched for f in found) or not self.finite or not all(float(y.max()) < math.inf for y in values):
            return failed
        totals = (sum(self._of(name, found), Difference()) for name in self.others or ["logits"])
        sqnrs = [sqnr_db(total.signal, total.noise) for total in totals]
        noise = sum(10 ** min(-sqnr / 10, 300) for sqnr in sqnrs) if self.others else 0.0
        if not self.tokens:
            return Outcome(True, min(sqnrs), noise=noise)
        divergences = (_divergence(x, y) for x, y in self._of("logits", pairs))
        kl, agreed = (sum(column) for column in zip(*divergences, strict=True))
        return Outcome(True, min(sqnrs), max(kl / self.tokens, 0.0), agreed / self.tokens, noise)

    def verdict(self, outcome: Outcome, thresholds: Thresholds) -> str:
        by_kl = [thresholds.output_verdict(outcome.sqnr_db, outcome.kl)] * self.logits
        return worst_verdict(by_kl + [thresholds.output_verdict(outcome.sqnr_db, None)] * bool(self.others))


def _norm(value: Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).double().norm())


def _not_fill(reference: Tensor, candidate: Tensor) -> NDArray[np.bool_] | None:
    """Leaves out a mask's fill, and values set to finfo.min, which is another number in each dtype."""
    if not float(reference.min()) <= MILDEST_FILL:
        return None
    return np.asarray(as_array(reference > -1e30) & ~shared_fill(as_array(reference), as_array(candidate)))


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
