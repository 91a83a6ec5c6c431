"""Runs tasks on an existing Dask cluster, whose workers read the files themselves."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import Any

from numstab_core.base.allocator import reuse_freed_memory
from numstab_core.base.errors import NumstabError
from numstab_core.base.extras import import_extra
from numstab_core.files.storage.mapped import UnreadableError

CONNECT_SECONDS = 10
WORKERLESS_SECONDS = 60  # long enough for a worker to be restarted
_POLL_SECONDS = 1
_TASKS_AHEAD = 4  # for each thread


def _has_numstab() -> Callable[[], bool]:
    """Make the function that asks a worker whether it has numstab.

    A local function travels as its code, so a worker without numstab can run it.
    """

    def check() -> bool:
        from importlib.util import find_spec

        return find_spec("numstab_core") is not None

    return check


def _as_it_is(value: Any) -> Any:
    return value


class Cluster:
    """A connection to a Dask scheduler, which takes the place of local threads in a scan, or runs models."""

    chunks_per_batch = 8  # a task costs the scheduler about one chunk's time, and longer ones end less evenly

    def __init__(self, address: str) -> None:
        self._dask = import_extra("distributed", "dask", "A scheduler")
        self._address = address
        self._priorities = count(0, -1)
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise NumstabError(
                f"No Dask scheduler answers at {address}. Check that it runs, and that the address is like "
                "tcp://host:8786."
            ) from error
        self.threads = max(sum(self._client.nthreads().values()), 1)
        answers = self._client.run(_has_numstab(), on_error="ignore")
        lacking = [worker for worker, has_numstab in answers.items() if not has_numstab]
        if lacking:
            self.close()
            raise NumstabError(f"numstab is not installed on the worker at {lacking[0]}. Install it on every worker.")
        self.on_each_worker(reuse_freed_memory)

    def start(self, work: Callable[[], Any], values: int) -> Callable[[], Any]:
        """Submit the work, and return a function that waits for its result."""
        return partial(self._result, self._submit(work))

    def shared(self, value: Any) -> Any:
        """A stand-in for a value that many tasks take. It is sent once, and again to any worker that needs it."""
        return self._submit(partial(_as_it_is, value))

    def in_order(
        self, function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]]
    ) -> Generator[Any, None, None]:
        """Call the function on the workers with each of these arguments, a few ahead, and yield the results."""
        futures = (self._submit(function, *each) for each in arguments)
        running = deque(islice(futures, _TASKS_AHEAD * self.threads))
        while running:
            running.extend(islice(futures, 1))
            yield self._result(running.popleft())

    def on_each_worker(self, work: Callable[[], Any]) -> None:
        """Run something small everywhere, as far as the cluster still answers."""
        with suppress(OSError, CancelledError):
            self._client.run(work, on_error="ignore")

    def _submit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Submit a task behind all earlier ones. Dask would take any order, and idle while the first is waited for."""
        return self._client.submit(function, *arguments, pure=False, priority=next(self._priorities))

    def _result(self, future: Any) -> Any:
        """Wait for a task's result.

        Dask runs a task again if its worker dies, but would wait for ever if none is left.
        """
        workers_last_seen = time.monotonic()
        try:
            while time.monotonic() - workers_last_seen < WORKERLESS_SECONDS:
                try:
                    return future.result(_POLL_SECONDS)
                except TimeoutError:
                    if self._client.nthreads():
                        workers_last_seen = time.monotonic()
        except UnreadableError as error:
            raise NumstabError(
                f"A worker cannot see the same file as this machine does. {error} Every worker needs it at the same "
                "path, as on a shared file system. A compressed archive must be unpacked there first."
            ) from error
        except self._dask.KilledWorker as error:
            raise NumstabError("Several workers died on the same task. Give them more memory.") from error
        except (OSError, CancelledError) as error:
            raise NumstabError(f"The connection to the scheduler at {self._address} was lost.") from error
        raise NumstabError(f"The scheduler at {self._address} has had no workers for {WORKERLESS_SECONDS} seconds.")

    def close(self) -> None:
        self._client.close()
