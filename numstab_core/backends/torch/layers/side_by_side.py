"""Works on two layers at once, since much of the work on one layer cannot use more than one core."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")

_AT_ONCE = 2  # each takes the memory of its own layer


def side_by_side(work: Callable[[Item], Result], items: Sequence[Item]) -> Generator[Result, None, None]:
    """Yield the result for each item, in order. torch's threads are shared out until the generator is closed."""
    threads = torch.get_num_threads()
    if threads < _AT_ONCE:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(_AT_ONCE, initializer=torch.set_num_threads, initargs=(threads // _AT_ONCE,))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
