"""Keeps any failure of the recorder's own from reaching the training loop."""

import logging
from types import TracebackType

from numstab_core.base.errors import one_line

_LOG = logging.getLogger("numstab")


class Guard:
    """A context manager that swallows errors. It logs the first, and keeps the latest for the step's note."""

    def __init__(self) -> None:
        self._error: str | None = None
        self._has_logged = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        self._error = one_line(error)
        if not self._has_logged:
            self._has_logged = True
            _LOG.warning("numstab could not measure all of a step (%s). Training goes on.", self._error)
        return True

    def take_error(self) -> str | None:
        """Return the latest error since the last call, if there was one."""
        error, self._error = self._error, None
        return error
