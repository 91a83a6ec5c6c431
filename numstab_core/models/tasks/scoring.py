"""Scores a candidate's output against the reference's: logits by KL, and each other output by its own SQNR."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.batch_metrics import FEWEST_VALUES, BatchMetrics, Choices
from numstab_core.engine.executable import Outputs
from numstab_core.models.tasks import logits
from numstab_core.models.tasks.picking import Picked, classes_last, losses_in, positions_of, whole_numbers_in
from numstab_core.models.tasks.small_parts import small_columns
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import fill_of, is_finite_or_masked, shared_fill
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.rounding import widen
from numstab_core.results.outcome import SampleCount
from numstab_core.results.vocabulary import Status

OwnMetric = Callable[[Any, Any], Any]  # the caller's: from the reference's and the candidate's output to a number
_FIRST_SEED = 0x5EED_0000  # with a usual one, a probe could be the very numbers that a weight was drawn from
_KL_IS_STRICTER = 10.0  # from here on, KL condemns an even error long before SQNR does, so the blame follows it


@dataclass(frozen=True)
class LogitsSpec:
    """Which of a batch's outputs are read as logits."""

    names: frozenset[str] = frozenset()
    guessed: bool = False  # they only could be, so their SQNR counts too
    unit: str | None = None  # what a row is, unless its shape tells


class Reader(Protocol):
    """What scoring needs of a task."""

    metric: OwnMetric | None
    has_float_indices: bool

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> Picked: ...

    def logits_spec(self, picked: Picked) -> LogitsSpec: ...

    def observe(self, output: Any, batch: Batch) -> Any: ...


class OutputScorer:
    """The engine's `Scorer` for tensors."""

    def __init__(self, outputs: Outputs, batches: Sequence[Batch], task: Reader) -> None:
        self._parts = [_Expected(output, batch, task) for output, batch in zip(outputs, batches, strict=True)]
        self.extent = sum((part.extent for part in self._parts), SampleCount())

    @cached_property
    def finite(self) -> bool:
        return all(_are_finite([value for _, value in part.picked]) for part in self._parts)

    @cached_property
    def _kl_is_harm(self) -> bool:
        guesses = (value for part in self._parts for name, value in part.picked if name in part.reading.names)
        return not self.extent.guessed or any(
            logits.kl_per_unit_noise(classes_last(value)) > _KL_IS_STRICTER for value in guesses
        )

    def probe(self, outputs: Outputs, seed: int = 0, kl_alone: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Random gradients for the outputs, scaled so that the mean of (gradient . error)**2 is the error's harm."""
        generator, ends = torch.Generator().manual_seed(_FIRST_SEED + seed), []
        norms: defaultdict[str, float] = defaultdict(float)
        for part in self._parts:
            for name, value in part.picked:
                norms[name] = 0.0 if name in part.logits else math.hypot(norms[name], _norm(value))
        for part, output in zip(self._parts, outputs, strict=True):
            for (name, value), (_, live) in zip(part.picked, part.pick(output), strict=True):
                if name not in part.logits and not kl_alone:
                    ends.append((live, _noise(value, generator).div_(norms[name] or 1)))
                if name in part.reading.names and (kl_alone or self._kl_is_harm):
                    rows = classes_last(value)
                    ends.append(
                        (classes_last(live), logits.shape_as_kl(_noise(rows, generator), rows, self.extent.rows))
                    )
        return ends

    def unscored(self, status: Status) -> list[BatchMetrics]:
        return [BatchMetrics(status, part.extent) for part in self._parts]

    def score(self, outputs: Outputs, for_metrics: bool = True) -> list[BatchMetrics]:
        pairs = zip(self._parts, outputs, strict=True)
        return [part.score(output, self._kl_is_harm, for_metrics) for part, output in pairs]


class _Expected:
    """The reference's output for one batch."""

    def __init__(self, output: Any, batch: Batch, task: Reader) -> None:
        self._output, self._batch, self._task = output, batch, task
        self.picked = [(name, value.detach()) for name, value in self.pick(output)]
        self.reading = task.logits_spec(self.picked)
        self.logits = frozenset() if self.reading.guessed else self.reading.names
        read = next((_named(self.picked, name) for name, _ in self.picked if name in self.reading.names), [])
        are_tokens = bool(read) and positions_of(read[0], batch) is not None
        self.extent = SampleCount(
            sum(value.numel() for _, value in self.picked),
            sum(classes_last(value).shape[:-1].numel() for value in read),
            self.reading.unit or ("token" if are_tokens else "prediction"),
            self.reading.guessed,
            len({name for name, _ in self.picked} - self.logits),
        )

    def pick(self, output: Any) -> Picked:
        return self._task.pick([output], [self._batch])

    @cached_property
    def _seen(self) -> Any:
        return self._task.observe(self._output, self._batch)

    def score(self, output: Any, kl_is_harm: bool, for_metrics: bool) -> BatchMetrics:
        picked = [(name, value.detach()) for name, value in self.pick(output)]
        loss_breaks = _losses_are_finite(self._output) and not _losses_are_finite(output)
        if loss_breaks or not _are_finite([value for _, value in picked]):
            return BatchMetrics(Status.NOT_FINITE, self.extent)
        whole, found = whole_numbers_in(self._output, output, self._task.has_float_indices)
        if shapes := _other_shapes(picked, self.picked) or _other_shapes(found, whole):
            return BatchMetrics(Status.OTHER_SHAPE, self.extent, shapes)
        differences, choices, small = {}, {}, list[float]()
        for name in dict.fromkeys(name for name, _ in picked):
            pairs = list(zip(_named(self.picked, name), _named(picked, name), strict=True))
            # An experiment wants only the harm, and the KL is that of logits, unless one side masks a choice.
            if (
                for_metrics
                or name not in self.logits
                or any(side.min() == -math.inf for pair in pairs for side in pair)
            ):
                differences[name] = sum((_difference(x, y, name in self.logits) for x, y in pairs), Difference())
            if differences.get(name, Difference()).mismatched:  # by now, only a -inf on one side can be a mismatch
                masks = any(x.isneginf().any() for x, _ in pairs)
                return BatchMetrics(Status.OTHER_MASK if masks else Status.NOT_FINITE, self.extent)
            if for_metrics and name not in self.logits:
                small += _sqnrs_of_parts(pairs)
            if name in self.reading.names:
                kl, first, second = map(
                    np.concatenate,
                    zip(*(logits.compare_logits(*map(classes_last, pair)) for pair in pairs), strict=True),
                )
                by_token = len(pairs) == 1 and self.extent.unit == "token"
                choices[name] = Choices(kl, first, second, positions_of(pairs[0][0], self._batch) if by_token else None)
        seen = (self._seen, self._task.observe(output, self._batch)) if for_metrics else None
        own = self._own_metric(self._task.metric, output) if for_metrics and self._task.metric else None
        parts = [(int((x != y).sum()), x.numel()) for (_, x), (_, y) in zip(whole, found, strict=True) if x.numel()]
        counts = max(parts, key=lambda part: (part[0] / part[1], -part[1]), default=(0, 0))  # a mask must not dilute it
        rest = self.logits, kl_is_harm, seen, own, counts, min(small, default=None)
        return BatchMetrics(Status.SCORED, self.extent, None, differences, choices, *rest)

    def _own_metric(self, metric: OwnMetric, output: Any) -> tuple[float, float]:
        """It gets copies in one type, so that it neither rounds by itself nor changes what is kept."""

        def copy(value: Any) -> Any:
            return Batch((value,), {}).mapped(lambda t: t.detach().to(_wide(t), copy=True)).args[0]

        try:
            ideal, found = (float(metric(copy(self._output), copy(side))) for side in (self._output, output))
        except Exception as error:
            raise NumstabError(
                f"metric(reference_output, candidate_output) must give one number, but: {one_line(error)}"
            ) from error
        if not math.isfinite(ideal):
            raise NumstabError(
                f"metric gives {ideal} for the reference against itself. Use one that stays finite there."
            )
        return ideal, found


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def _named(picked: Picked, name: str) -> list[Tensor]:
    return [value for own, value in picked if own == name]


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator).to(like.device, like.dtype)


def _other_shapes(picked: Picked, expected: Picked) -> tuple[str, str] | None:
    """The candidate's and the reference's, for the first output in which they differ."""
    for name in dict.fromkeys(name for name, _ in (*expected, *picked)):
        sides = ([str(list(value.shape)) for value in _named(side, name)] for side in (picked, expected))
        for found, wanted in zip_longest(*sides, fillvalue="empty"):
            if found != wanted:
                return found, wanted
    return None


def _are_finite(values: list[Tensor]) -> bool:
    return not values or is_finite_or_masked(float(np.max([float(value.max()) for value in values])))


def _losses_are_finite(output: Any) -> bool:
    return all(bool(loss.isfinite().all()) for loss in losses_in([output]))


def _difference(reference: Tensor, candidate: Tensor, are_logits: bool) -> Difference:
    x, y = widen(as_array(reference)), as_array(candidate.to(reference.dtype))
    if (fill := shared_fill(x, y, (FP32, format_of_dtype(candidate.dtype)))) is None:
        return difference(x, y, FP32)
    # KL says how much a choice matters that only the reference masks.
    return difference(x, y, FP32, ~(fill | fill_of(x) if are_logits else fill))


def _sqnrs_of_parts(pairs: list[tuple[Tensor, Tensor]]) -> list[float]:
    """Of each item of one output, if it is a list, and of each item's small columns."""
    parts = [*(pairs if len(pairs) > 1 else ()), *(part for pair in pairs for part in small_columns(*pair))]
    apart = (_difference(x, y, are_logits=False) for x, y in parts if x.numel() >= FEWEST_VALUES)
    return [sqnr_db(each.signal, each.noise) for each in apart if each.signal]


def _norm(value: Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).double().norm())
