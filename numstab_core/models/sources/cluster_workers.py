"""Runs a model's batches, or work on its layers, on a Dask cluster. Each worker opens the model once."""

import math
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import ONE_AT_A_TIME, isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.engine.evaluate import Align, ScoredBatch, scored_batches
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import Precision
from numstab_core.models.inputs.hold_out import fingerprint
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.tensors.parallel.cluster import Cluster

Result = TypeVar("Result")

_MOST_BATCHES_IN_A_TASK = 32  # which a lost worker costs
_COMPARED_VALUES = 4096  # of each output
_SAME_MODEL = 1e-3  # the relative error that other processors may have, in fp32
_MOST_OPEN = 2  # models in one worker, in case a command was killed before it could release its own


@dataclass(frozen=True)
class Sides:
    """The reference and its candidates, as one process has them."""

    model: LoadedModel
    candidate_in: Callable[[Precision], Executable]
    align: Align | None = None

    def own(self, batch: Batch) -> Batch:
        """This process's copy of a batch. A candidate with a tokenizer of its own knows that very object."""
        return self._by_fingerprint.get(fingerprint(batch), batch)

    @cached_property
    def _by_fingerprint(self) -> dict[bytes, Batch]:
        return {fingerprint(batch): batch for batch in self.model.batches}


@dataclass(frozen=True)
class _Opening:
    """How a worker opens the sides, and what it must then compute."""

    token: str
    reopen: Callable[[], LoadedModel]
    sides_of: Callable[[LoadedModel], Sides]
    folder: Path  # in which the command was given, for its relative paths
    device: torch.device
    batch: Batch
    expected: Tensor  # some of the reference's output for that batch


class ClusterWorkers:
    """The engine's `Workers`. Dask runs a task again if its worker is lost."""

    def __init__(self, cluster: Cluster, opening: _Opening) -> None:
        self._cluster = cluster
        self._opening = cluster.shared(opening)

    def results_of(self, jobs: Iterable[Callable[[Sides], Result]]) -> Generator[Result, None, None]:
        """Run each job on a worker, and yield the results in order."""
        return self._cluster.in_order(_on_worker, ((self._opening, job) for job in jobs))

    def scored_batches(self, candidates: Sequence[Precision], batches: Sequence[Batch]) -> Iterator[list[ScoredBatch]]:
        parts = _in_shrinking_parts(batches, self._cluster.threads)
        for scored in self.results_of(partial(_score, candidates, part) for part in parts):
            yield from scored


def _in_shrinking_parts(batches: Sequence[Batch], threads: int) -> Iterator[Sequence[Batch]]:
    """Share the batches out as tasks: long ones first, since each has a set-up, then short ones that end together."""
    start = 0
    while start < len(batches):
        length = min(math.ceil((len(batches) - start) / (2 * threads)), _MOST_BATCHES_IN_A_TASK)
        yield batches[start : start + length]
        start += length


@contextmanager
def workers_for(
    model: LoadedModel, sides_of: Callable[[LoadedModel], Sides], device: torch.device = CPU
) -> Iterator[ClusterWorkers | None]:
    """The workers of the model's cluster, or None if it is to run here. Raises NumstabError if none answers.

    `model` has the reference as it runs here. `sides_of` makes the same of the model that a worker has opened.
    """
    if model.cluster is None:
        yield None
        return
    with closing(Cluster(model.cluster.scheduler)) as cluster:
        batch = min(model.batches, key=model.task.size_of)
        token = secrets.token_hex(8)
        opening = _Opening(token, model.cluster.reopen, sides_of, Path.cwd(), device, batch, _sample(model, batch))
        try:
            yield ClusterWorkers(cluster, opening)
        finally:
            cluster.on_each_worker(partial(_release, token))


def workers_in_fewer_bits(
    model: LoadedModel, reference: BackendModel, options: RunOptions
) -> AbstractContextManager[ClusterWorkers | None]:
    """`workers_for` a trace or a plan, whose candidates are the `reference` itself under some Precision."""
    return workers_for(replace(model, executable=reference), partial(_in_fewer_bits, options), options.device)


def _in_fewer_bits(options: RunOptions, model: LoadedModel) -> Sides:
    model = model.prepared(options)
    return Sides(model, model.executable.under)


def _sample(model: LoadedModel, batch: Batch) -> Tensor:
    """Some values from all over the model's outputs for a batch."""
    (execution,) = model.executable.run([batch])
    outputs = (values.detach().flatten().double() for _, values in model.task.pick(execution.outputs, [batch]))
    samples = [values[:: max(len(values) // _COMPARED_VALUES, 1)] for values in outputs]
    return torch.cat([torch.zeros(1), *samples]).nan_to_num(0, 0, 0)


# The rest runs on a worker.

_OPEN: dict[str, Sides] = {}  # by token, the oldest first


def _on_worker(opening: _Opening, job: Callable[[Sides], Result]) -> Result:
    with ONE_AT_A_TIME, chdir(opening.folder) if opening.folder.is_dir() else nullcontext(), isolated(opening.device):
        if opening.token not in _OPEN:
            for token in list(_OPEN)[: 1 - _MOST_OPEN]:
                _release(token)
            _OPEN[opening.token] = _opened(opening)
        return job(_OPEN[opening.token])


def _opened(opening: _Opening) -> Sides:
    """Raises NumstabError unless this worker has the same model. Another would give a verdict on the wrong thing."""
    advice = "Every worker needs the same files at the same paths, as on a shared file system."
    try:
        sides = opening.sides_of(opening.reopen())
    except NumstabError as error:
        raise NumstabError(f"A worker cannot open the model. {error} {advice}") from error
    found, expected = _sample(sides.model, sides.own(opening.batch)), opening.expected
    if found.shape != expected.shape or (found - expected).norm() > _SAME_MODEL * expected.norm():
        raise NumstabError(f"On a worker, {sides.model.label} gives another output than here. {advice}")
    return sides


def _release(token: str) -> None:
    _OPEN.pop(token, None)


def _score(precisions: Sequence[Precision], batches: Sequence[Batch], sides: Sides) -> list[list[ScoredBatch]]:
    batches = [sides.own(batch) for batch in batches]
    candidates = [sides.candidate_in(precision) for precision in precisions]
    model = sides.model
    return list(scored_batches(model.executable, candidates, model.task, batches, sides.align))
