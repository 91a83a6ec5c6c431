"""Claims a file for one writer. The claim ends with its process, however that dies."""

import sys
from contextlib import suppress
from typing import IO, Any

if sys.platform != "win32":
    import fcntl


def try_lock(file: IO[Any]) -> bool:
    """Lock an open file, without waiting. Returns False if another writer holds it.

    Where files cannot be locked, as on some network drives, every claim succeeds.
    """
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def unlock_and_close(file: IO[Any]) -> None:
    """Unlock a file, and close it.

    Closing alone would leave the claim with any process that was forked, such as a data loader.
    """
    with suppress(OSError, ValueError), file:  # ValueError: it is closed already
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_UN)
