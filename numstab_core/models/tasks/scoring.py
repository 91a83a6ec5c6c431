"""Scores a candidate's output against the reference's: logits by KL, and each other output by its own SQNR."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.execution.runner import Outputs
from numstab_core.models.tasks.picking import Picked, field, losses_in
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import fill_of, is_finite_or_masked, shared_fill
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.rounding import widen
from numstab_core.results.outcome import Outcome
from numstab_core.results.vocabulary import Status

_BLOCK_ELEMENTS = 1 << 18  # float64 copies of this many logits stay in the cache
Item = TypeVar("Item")


class OutputScorer:
    """The engine's `Scorer` for tensors. Raises NumstabError if the reference's outputs hold none to score."""

    def __init__(self, outputs: Outputs, pick: Callable[[Outputs], Picked]) -> None:
        if not (picked := pick(outputs)):
            raise NumstabError("The model returns no floating-point tensor, so there is nothing to compare.")
        self._pick, self._loss_is_finite = pick, _losses_are_finite(outputs)
        self._names, self._values = [name for name, _ in picked], [value.detach() for _, value in picked]
        has_logits = all(map(_has_logits, outputs))
        self._others = [name for name in dict.fromkeys(self._names) if not (has_logits and name == "logits")]
        logits = self._of("logits", self._values)
        self.tokens = sum(value.numel() // value.shape[-1] for value in logits) if has_logits else None
        self._unit = "token" if getattr(field(outputs[0], "logits"), "ndim", 0) > 2 else "prediction"
        self.finite = _are_finite(self._values)

    def _of(self, name: Any, items: list[Item]) -> list[Item]:
        return [item for own, item in zip(self._names, items, strict=True) if own == name]

    @property
    def scores_by_sqnr(self) -> bool:
        return bool(self._others)

    @property
    def extent(self) -> str:
        if self.tokens:
            return counted(self.tokens, self._unit)
        return counted(sum(map(torch.numel, self._values)), "output value")

    @property
    def notes(self) -> tuple[str, ...]:
        if len(self._others) + bool(self.tokens) < 2:
            return ()
        which = f"the worst of {len(self._others):,} outputs" if len(self._others) > 1 else "that of the output"
        return (f"The SQNR is {which}{' beside the logits' if self.tokens else ''}.",)

    def probe(self, outputs: Outputs, seed: int = 0, kl_alone: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Random gradients for the outputs, scaled so that the mean of (gradient . error)**2 is the error's harm."""
        generator, probes = torch.Generator().manual_seed(seed), []
        norms = {name: math.hypot(*map(_norm, self._of(name, self._values))) or 1 for name in self._others}
        for name, value in zip(self._names, self._values, strict=True):
            noise = torch.randn(value.shape, generator=generator).to(value)
            if self.tokens and name == "logits":  # its covariance is the Hessian of KL
                p = value.softmax(-1)
                noise *= p.sqrt()
                noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1).div_(math.sqrt(2 * self.tokens))
            else:
                noise.div_(math.inf if kl_alone else norms[name])
            probes.append(noise)
        return [(value, probe) for (_, value), probe in zip(self._pick(outputs), probes, strict=True)]

    def unscored(self, status: Status) -> Outcome:
        of_logits = math.nan if self.tokens else None
        return Outcome(status, math.nan, of_logits, of_logits)

    def _other_shapes(self, picked: Picked) -> tuple[str, str] | None:
        """The candidate's and the reference's, for the first output in which they differ."""
        for name in dict.fromkeys([*self._names, *(name for name, _ in picked)]):
            sides = [value for own, value in picked if own == name], self._of(name, self._values)
            for found, expected in zip_longest(
                *([str(list(v.shape)) for v in side] for side in sides), fillvalue="empty"
            ):
                if found != expected:
                    return found, expected
        return None

    def score(self, outputs: Outputs) -> Outcome:
        picked = self._pick(outputs)
        if not _are_finite([value.detach() for _, value in picked]) or (
            self._loss_is_finite and not _losses_are_finite(outputs)
        ):
            return self.unscored(Status.NOT_FINITE)
        if shapes := self._other_shapes(picked):
            return replace(self.unscored(Status.OTHER_SHAPE), shapes=shapes)
        by_name = {name: iter([value.detach() for own, value in picked if own == name]) for name in set(self._names)}
        pairs = [(x, next(by_name[name])) for name, x in zip(self._names, self._values, strict=True)]
        found = [_difference(*pair, name not in self._others) for name, pair in zip(self._names, pairs, strict=True)]
        # By now, only a -inf on one side can be a mismatch.
        if mismatched := [x for (x, _), each in zip(pairs, found, strict=True) if each.mismatched]:
            masks = any(x.isneginf().any() for x in mismatched)
            return self.unscored(Status.OTHER_MASK if masks else Status.NOT_FINITE)
        totals = (sum(self._of(name, found), Difference()) for name in self._others or ["logits"])
        sqnrs = [sqnr_db(total.signal, total.noise) for total in totals]
        noise = sum(10 ** min(-sqnr / 10, 300) for sqnr in sqnrs) if self._others else None
        if not self.tokens:
            return Outcome(Status.SCORED, min(sqnrs), noise=noise)
        divergences = (_divergence(x, y) for x, y in self._of("logits", pairs))
        kl, agreed = (sum(column) for column in zip(*divergences, strict=True))
        return Outcome(Status.SCORED, min(sqnrs), max(kl / self.tokens, 0.0), agreed / self.tokens, noise)


def _are_finite(values: list[Tensor]) -> bool:
    return not values or is_finite_or_masked(float(np.max([float(value.max()) for value in values])))


def _losses_are_finite(outputs: Outputs) -> bool:
    return all(bool(loss.isfinite().all()) for loss in losses_in(outputs))


def _difference(reference: Tensor, candidate: Tensor, are_logits: bool) -> Difference:
    x, y = widen(as_array(reference)), as_array(candidate.to(reference.dtype))
    if (fill := shared_fill(x, y, (FP32, format_of_dtype(candidate.dtype)))) is None:
        return difference(x, y, FP32)
    # KL says how much a choice matters that only the reference masks.
    return difference(x, y, FP32, ~(fill | fill_of(x) if are_logits else fill))


def _has_logits(output: Any) -> bool:
    logits = field(output, "logits")
    return logits is not None and logits.dim() > 0 and logits.shape[-1] > 1


def _norm(value: Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).double().norm())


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
