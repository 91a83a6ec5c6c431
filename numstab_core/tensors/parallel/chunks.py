"""Spreads work over all cores or a cluster, one chunk of one tensor at a time, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, Self, TypeVar

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import Source
from numstab_core.tensors.parallel.cluster import Cluster

CHUNK_BYTES = 1 << 24
_MOST_PER_CHUNK = 32  # small tensors that together count as one
_WORTH_A_THREAD = 1 << 19  # values; with fewer, the work is mostly Python's, and threads only get in each other's way
_TASKS_AHEAD = 4  # for each thread, so that none idles while the results are taken in order
_MOST_WORKERS = 16  # by default; more only wait for memory, and each may hold a few chunks


class Mergeable(Protocol):
    """A result for a part of a tensor, which `+` joins with the result for the next part."""

    def __add__(self, other: Self, /) -> Self: ...


class Chunked(Protocol):
    """A tensor, or anything that is read like one."""

    @property
    def name(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...


Item = TypeVar("Item", bound=Chunked)
Partial = TypeVar("Partial", bound=Mergeable)


Span = tuple[Item, int, int]
ChunkWork = Callable[[Item, int, int], Partial]


@dataclass(frozen=True)
class ComputeOptions:
    """Where the work is done: on this many threads here, or on the workers of a Dask scheduler."""

    workers: int | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.workers is not None and (not isinstance(self.workers, int) or self.workers < 1):
            raise NumstabError(f"workers must be a whole number, 1 or more, not {self.workers!r}.")
        if self.workers and self.scheduler:
            raise NumstabError("workers counts threads on this machine, so it cannot go with a scheduler.")

    def check(self, source: Source) -> None:
        """Raise NumstabError if the work on this source cannot be done there."""
        if self.scheduler and not source.checkpoints[0].shards:
            raise NumstabError("A cluster's workers read files, and these tensors are in memory. Save them first.")


LOCAL_THREADS = ComputeOptions()


class _Threads:
    """Runs tasks on this machine's threads. `Cluster` has the same methods."""

    chunks_per_batch = 1

    def __init__(self, count: int | None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.threads = count or min(cores, _MOST_WORKERS)
        self._pool = ThreadPoolExecutor(self.threads, "numstab-scan")

    def start(self, work: Callable[[], Any], values: int) -> Callable[[], Any]:
        """Start the work on so many values, and return a function that waits for its result."""
        return self._pool.submit(work).result if values >= _WORTH_A_THREAD else work

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


def _batches(tensors: Sequence[Item], chunks: int) -> Iterator[list[Span[Item]]]:
    """Cut the tensors into chunks, and group those into tasks.

    Small tensors go together, since each task has a fixed cost.
    """
    batch: list[Span[Item]] = []
    batch_bytes = 0
    for tensor in tensors:
        length = CHUNK_BYTES * tensor.size // tensor.nbytes
        for start in range(0, tensor.size, length):
            stop = min(start + length, tensor.size)
            batch.append((tensor, start, stop))
            batch_bytes += max(CHUNK_BYTES * (stop - start) // length, CHUNK_BYTES // _MOST_PER_CHUNK)
            if batch_bytes >= chunks * CHUNK_BYTES:
                yield batch
                batch, batch_bytes = [], 0
    if batch:
        yield batch


def _run_batch(chunk_work: ChunkWork[Item, Partial], batch: list[Span[Item]]) -> list[Partial]:
    return [chunk_work(*span) for span in batch]


def reduce_chunks(
    tensors: Sequence[Item],
    chunk_work: ChunkWork[Item, Partial],
    progress: Progress,
    compute: ComputeOptions = LOCAL_THREADS,
) -> Iterator[Partial]:
    """For each tensor, the sum of `chunk_work(tensor, start, stop)` over its chunks.

    Chunks are added in order, so the result is the same to the last bit wherever they were worked on.
    """
    if not tensors:
        return
    total = sum(tensor.size for tensor in tensors)
    finished = 0
    merged = None
    with closing(Cluster(compute.scheduler) if compute.scheduler else _Threads(compute.workers)) as pool:
        started = (
            (batch, pool.start(partial(_run_batch, chunk_work, batch), sum(stop - start for _, start, stop in batch)))
            for batch in _batches(tensors, pool.chunks_per_batch)
        )
        running = deque(islice(started, _TASKS_AHEAD * pool.threads))
        while running:
            running.extend(islice(started, 1))
            batch, results = running.popleft()
            for (tensor, start, stop), result in zip(batch, results(), strict=True):
                merged = result if merged is None else merged + result
                finished += stop - start
                progress(finished / total, f"Reading {tensor.name}")
                if stop == tensor.size:
                    yield merged
                    merged = None
