"""What the benchmarks share."""

import os
import platform
import time
from collections.abc import Callable, Iterable
from itertools import chain


def best_of(repeats: int, **work: Callable[[], object]) -> dict[str, float]:
    """The shortest time of each, in seconds. They take turns, so that a busy moment hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(repeats):
        for name, function in work.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: min(seconds) for name, seconds in times.items()}


def print_table(title: str, headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    headers = list(headers)
    print(f"\n{title} ({platform.machine()}, {os.cpu_count()} cores)\n")
    for row in chain([headers, ["---"] * len(headers)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
