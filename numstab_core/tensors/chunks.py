"""Spreads work over all cores, one chunk of one tensor at a time, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, Self, TypeVar

from numstab_core.numerics.errors import NumstabError
from numstab_core.results.progress import Progress

CHUNK_BYTES = 1 << 24
_MOST_WORKERS = 16  # by default; more only wait for memory, and each may hold a few chunks


class Mergeable(Protocol):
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


def worker_count(workers: int | None) -> int:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, _MOST_WORKERS)
    if not isinstance(workers, int) or workers < 1:
        raise NumstabError(f"workers must be a whole number, 1 or more, not {workers!r}.")
    return workers


def reduce_chunks(
    tensors: Sequence[Item], task: Callable[[Item, int, int], Partial], workers: int | None, progress: Progress
) -> Iterator[Partial]:
    """For each tensor, the sum of `task(tensor, start, stop)` over its chunks.

    Chunks are added in order, so the result is the same to the last bit for any number of workers.
    """
    count, total = worker_count(workers), sum(tensor.size for tensor in tensors)

    def results(pool: ThreadPoolExecutor) -> Iterator[tuple[Item, int, Future[Partial]]]:
        running: deque[tuple[Item, int, Future[Partial]]] = deque()
        for tensor in tensors:
            length = CHUNK_BYTES * tensor.size // tensor.nbytes
            for start in range(0, tensor.size, length):
                stop = min(start + length, tensor.size)
                running.append((tensor, stop, pool.submit(task, tensor, start, stop)))
                if len(running) > 4 * count:
                    yield running.popleft()
        yield from running

    pool = ThreadPoolExecutor(count, "numstab-scan")
    try:
        finished, merged = 0, None
        for tensor, stop, future in results(pool):
            merged = future.result() if merged is None else merged + future.result()
            progress((finished + stop) / total, f"Reading {tensor.name}")
            if stop == tensor.size:
                yield merged
                finished, merged = finished + stop, None
    finally:
        pool.shutdown(cancel_futures=True)
