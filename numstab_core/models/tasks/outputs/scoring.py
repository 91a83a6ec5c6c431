"""Scores a candidate's output against the reference's: logits by KL, other values by SQNR, and the slices of both."""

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

from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.engine.batch_metrics import BatchMetrics, LogitChoices
from numstab_core.engine.executable import Outputs
from numstab_core.engine.slices.of_pictures import latent_slices, picture_slices
from numstab_core.models.tasks.outputs import logits
from numstab_core.models.tasks.outputs.focus import Focus
from numstab_core.models.tasks.outputs.picking import (
    NamedTensors,
    classes_last,
    integer_outputs,
    losses_in,
    positions_of,
    predicts_tokens,
    tensors_named,
)
from numstab_core.models.tasks.outputs.slicing import Slicer, TensorPairs, comparable_arrays
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import is_finite_or_masked
from numstab_core.results.outputs.outcome import SampleCount
from numstab_core.results.vocabulary import Status

CustomMetric = Callable[[Any, Any], Any]  # the caller's: from the reference's and the candidate's output to a number

_FIRST_SEED = 0x5EED_0000  # with a common seed, a probe could repeat the numbers that a weight was drawn from
_STRICTER_KL_PER_NOISE = 10.0  # above this, KL condemns an even error long before SQNR does, so the blame follows KL


@dataclass(frozen=True)
class LogitsSpec:
    """Which of a batch's outputs are read as logits."""

    names: frozenset[str] = frozenset()
    guessed: bool = False  # they only could be, so their SQNR counts too
    unit: str | None = None  # what a row is, unless its shape tells
    softmax: bool = True  # they are known to go through one. If not, each is judged as a score of its own too.


class ScoredTask(Protocol):
    """What scoring needs of a task."""

    metric: CustomMetric | None
    focus: Focus | None
    has_float_indices: bool
    picture_outputs: frozenset[str]
    latent_outputs: frozenset[str]

    def pick(self, outputs: Outputs, batches: Sequence[Batch]) -> NamedTensors: ...

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec: ...

    def observe(self, output: Any, batch: Batch) -> Any: ...


class OutputScorer:
    """Holds the reference's outputs, and scores candidates against them. It is the engine's `Scorer` for tensors."""

    def __init__(self, outputs: Outputs, batches: Sequence[Batch], task: ScoredTask) -> None:
        self._batches = [_BatchScorer(output, batch, task) for output, batch in zip(outputs, batches, strict=True)]
        self.extent = sum((batch.extent for batch in self._batches), SampleCount())

    @cached_property
    def finite(self) -> bool:
        """Whether the reference's outputs are finite, apart from masks."""
        return all(_are_finite(batch.picked) for batch in self._batches)

    @cached_property
    def _kl_is_harm(self) -> bool:
        """Whether KL counts towards an error's harm. For guessed logits, it does only if it is stricter than SQNR."""
        if not self.extent.guessed:
            return True
        guesses = (value for batch in self._batches for name, value in batch.picked if name in batch.spec.names)
        return any(logits.kl_per_unit_noise(classes_last(value)) > _STRICTER_KL_PER_NOISE for value in guesses)

    def probe(self, outputs: Outputs, seed: int = 0, kl_alone: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Pair each output tensor with a random gradient, from which a backward pass can start.

        The gradients are scaled so that the mean of (gradient . error)**2 is the error's harm.
        """
        generator = torch.Generator().manual_seed(_FIRST_SEED + seed)
        norms = self._output_norms()
        probes = []
        for batch, output in zip(self._batches, outputs, strict=True):
            for (name, reference), (_, tensor) in zip(batch.picked, batch.pick(output), strict=True):
                if name not in batch.known_logits and not kl_alone:
                    probes.append((tensor, _noise(reference, generator).div_(norms[name] or 1)))
                if name in batch.spec.names and (kl_alone or self._kl_is_harm):
                    rows = classes_last(reference)
                    gradient = logits.shape_as_kl(_noise(rows, generator), rows, self.extent.rows)
                    probes.append((classes_last(tensor), gradient))
            if batch.focus:
                probes.append(batch.focus.probe(batch.picked, batch.pick(output), generator))
        return probes

    @property
    def weight(self) -> float:
        """What these batches count for when their harm is pooled with that of others: rows of logits, or energy."""
        return self.extent.rows if self.extent.are_logits else math.hypot(*self._output_norms().values()) ** 2

    def _output_norms(self) -> defaultdict[str, float]:
        """The norm of each of the reference's outputs over all batches. It is 0 for those that KL alone judges."""
        norms: defaultdict[str, float] = defaultdict(float)
        for batch in self._batches:
            for name, value in batch.picked:
                norms[name] = 0.0 if name in batch.known_logits else math.hypot(norms[name], _norm(value))
        return norms

    def unscored(self, status: Status) -> list[BatchMetrics]:
        """What stands for each batch's figures when a run fails with this status."""
        return [BatchMetrics(status, batch.extent) for batch in self._batches]

    def score(self, outputs: Outputs, for_metrics: bool = True) -> list[BatchMetrics]:
        """Score a candidate's output for each batch. Without `for_metrics`, only what the harm needs is computed."""
        pairs = zip(self._batches, outputs, strict=True)
        return [batch.score(output, self._kl_is_harm, for_metrics) for batch, output in pairs]


class _BatchScorer:
    """Holds the reference's output for one batch, and scores a candidate's output against it."""

    def __init__(self, output: Any, batch: Batch, task: ScoredTask) -> None:
        self._reference_output = output
        self._batch = batch
        self._task = task
        self.picked = [(name, value.detach()) for name, value in self.pick(output)]
        self.spec = task.logits_spec(self.picked)
        named = (value for name, value in self.picked if name in self.spec.names)
        if self.spec.names and not self.spec.softmax and all(predicts_tokens(value, batch) for value in named):
            self.spec = LogitsSpec(self.spec.names)
        self.known_logits = self.spec.names if self.spec.softmax else frozenset()  # KL alone judges these
        self.focus = task.focus if task.focus and task.focus.lies_in(batch) else None
        self.extent = self._sample_count()

    def _sample_count(self) -> SampleCount:
        logits_names = [name for name, _ in self.picked if name in self.spec.names]
        first_logits = tensors_named(self.picked, logits_names[0]) if logits_names else []
        rows_are_tokens = bool(first_logits) and positions_of(first_logits[0], self._batch) is not None
        return SampleCount(
            values=sum(value.numel() for _, value in self.picked),
            rows=sum(classes_last(value).shape[:-1].numel() for value in first_logits),
            unit=self.spec.unit or ("token" if rows_are_tokens else "prediction"),
            guessed=self.spec.guessed,
            by_sqnr=len({name for name, _ in self.picked} - self.known_logits - self._task.latent_outputs),
            maybe_independent=bool(first_logits) and not self.spec.softmax,
        )

    def pick(self, output: Any) -> NamedTensors:
        return self._task.pick([output], [self._batch])

    @cached_property
    def _reference_observation(self) -> Any:
        return self._task.observe(self._reference_output, self._batch)

    def score(self, output: Any, kl_is_harm: bool, for_metrics: bool) -> BatchMetrics:
        picked = [(name, value.detach()) for name, value in self.pick(output)]
        loss_breaks = _losses_are_finite(self._reference_output) and not _losses_are_finite(output)
        if loss_breaks or not _are_finite(picked):
            return BatchMetrics(Status.NOT_FINITE, self.extent)
        reference_integers, integers = integer_outputs(self._reference_output, output, self._task.has_float_indices)
        shapes = _first_shape_mismatch(picked, self.picked) or _first_shape_mismatch(integers, reference_integers)
        if shapes:
            return BatchMetrics(Status.OTHER_SHAPE, self.extent, shapes=shapes)

        differences: dict[str, Difference] = {}
        choices: dict[str, LogitChoices] = {}
        slicer = Slicer(self._batch)
        for name in dict.fromkeys(name for name, _ in picked):
            pairs = list(zip(tensors_named(self.picked, name), tensors_named(picked, name), strict=True))
            by_kl_alone = name in self.known_logits
            are_logits = name in self.spec.names and not self.spec.guessed
            # The harm to logits is their KL. Their difference is needed only to see whether the masks agree.
            if for_metrics or not by_kl_alone or _either_masks(pairs):
                differences[name] = sum((_difference(*pair, are_logits) for pair in pairs), Difference())
                if differences[name].mismatched:  # by now, only a -inf on one side can be a mismatch
                    reference_masks = any(reference.isneginf().any() for reference, _ in pairs)
                    return BatchMetrics(Status.OTHER_MASK if reference_masks else Status.NOT_FINITE, self.extent)
            if for_metrics and name in self._task.picture_outputs:
                slicer.add_images(name, pairs, picture_slices)
            elif for_metrics and name in self._task.latent_outputs:
                slicer.add_images(name, pairs, latent_slices)
            elif for_metrics and not by_kl_alone:
                slicer.add_values(name, pairs, are_logits)
            if name in self.spec.names:
                choices[name] = self._choices(pairs)
                if for_metrics:
                    slicer.add_logits(name, pairs, choices[name].kl, self.spec.softmax, self.spec.guessed)

        observations = None
        callers_values = None
        if for_metrics:
            slicer.add_integers(reference_integers, integers)
            observations = (self._reference_observation, self._task.observe(output, self._batch))
            if self._task.metric:
                callers_values = self._callers_metric(self._task.metric, output)
        return BatchMetrics(
            status=Status.SCORED,
            extent=self.extent,
            differences=differences,
            choices=choices,
            logits=self.known_logits,
            by_slices_alone=self._task.latent_outputs,
            kl_is_harm=kl_is_harm,
            seen=observations,
            own_metric=callers_values,
            whole_numbers=_changed_integers(reference_integers, integers),
            decisions=slicer.decisions,
            tensors=tuple(slicer.tensors),
            slices=tuple(slicer.slices),
            focus=self.focus.measured(self.picked, picked) if self.focus else None,
        )

    def _choices(self, pairs: TensorPairs) -> LogitChoices:
        """Compare the tensors of one output as logits, row by row."""
        compared = [
            logits.compare_logits(classes_last(reference), classes_last(candidate)) for reference, candidate in pairs
        ]
        kl, reference_choices, candidate_choices = map(np.concatenate, zip(*compared, strict=True))
        positions = None
        if len(pairs) == 1 and self.extent.unit == "token":
            positions = positions_of(pairs[0][0], self._batch)
        return LogitChoices(kl=kl, reference=reference_choices, candidate=candidate_choices, positions=positions)

    def _callers_metric(self, metric: CustomMetric, output: Any) -> tuple[float, float]:
        """Call the caller's metric for the reference against itself, and against the candidate.

        It gets copies in at least fp32, so that it neither rounds by itself nor changes what is kept.
        """

        def copy(value: Any) -> Any:
            wrapped = Batch((value,), {})
            return wrapped.mapped(lambda tensor: tensor.detach().to(_at_least_fp32(tensor), copy=True)).args[0]

        try:
            ideal = float(metric(copy(self._reference_output), copy(self._reference_output)))
            measured = float(metric(copy(self._reference_output), copy(output)))
        except Exception as error:  # the caller's code can raise anything
            raise NumstabError(
                f"metric(reference_output, candidate_output) must give one number, but: {one_line(error)}"
            ) from error
        if not math.isfinite(ideal):
            raise NumstabError(
                f"metric gives {ideal} for the reference against itself. Use one that stays finite there."
            )
        return ideal, measured


def _either_masks(pairs: TensorPairs) -> bool:
    return any(tensor.min() == -math.inf for pair in pairs for tensor in pair)


def _changed_integers(reference: NamedTensors, candidate: NamedTensors) -> tuple[int, int]:
    """How many integers changed, and how many there are, in the output where the largest share did.

    Outputs are not pooled, since a large mask would dilute the changes in a few labels.
    """
    counts = [
        (int((expected != actual).sum()), expected.numel())
        for (_, expected), (_, actual) in zip(reference, candidate, strict=True)
        if expected.numel()
    ]
    return max(counts, key=lambda count: (count[0] / count[1], -count[1]), default=(0, 0))


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=generator).to(like.device, like.dtype)


def _first_shape_mismatch(candidate: NamedTensors, reference: NamedTensors) -> tuple[str, str] | None:
    """The candidate's shape and the reference's, as text, for the first output in which they differ."""
    for name in dict.fromkeys(name for name, _ in (*reference, *candidate)):
        candidate_shapes = [str(list(value.shape)) for value in tensors_named(candidate, name)]
        reference_shapes = [str(list(value.shape)) for value in tensors_named(reference, name)]
        for candidate_shape, reference_shape in zip_longest(candidate_shapes, reference_shapes, fillvalue="empty"):
            if candidate_shape != reference_shape:
                return candidate_shape, reference_shape
    return None


def _are_finite(picked: NamedTensors) -> bool:
    """Whether the tensors have no NaN and no +inf. A -inf can be a mask."""
    return not picked or is_finite_or_masked(float(np.max([float(value.max()) for _, value in picked])))


def _losses_are_finite(output: Any) -> bool:
    return all(bool(loss.isfinite().all()) for loss in losses_in([output]))


def _difference(reference: Tensor, candidate: Tensor, are_logits: bool) -> Difference:
    """The difference of two tensors, without the elements that both fill with a mask's value."""
    expected, actual, masked = comparable_arrays(reference, candidate, are_logits)
    return difference(expected, actual, FP32, None if masked is None else ~masked)


def _norm(value: Tensor) -> float:
    return float(value.nan_to_num(0, 0, 0).double().norm())
