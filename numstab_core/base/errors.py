"""The one exception that numstab raises on purpose."""

from collections.abc import Sequence


class NumstabError(ValueError):
    """Bad input. The message names the cause and is fit to show to a user as it is."""


class MissingFileError(NumstabError):
    """What was given may be sound, but needs another file beside it. `names` are the files that would help."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = tuple(names)


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its first line, to quote in a message."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line[:300]}"
