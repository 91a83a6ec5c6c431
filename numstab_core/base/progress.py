"""How long work reports back."""

from collections.abc import Callable

# Called with the share done, 0 to 1, and what is going on. To cancel the work, raise from it.
Progress = Callable[[float, str], None]


def silent(share: float, activity: str) -> None:
    """The default: report nothing."""


def part_of(progress: Progress, start: float, stop: float, prefix: str = "") -> Progress:
    """Reports a stage that takes the whole from `start` to `stop`."""
    return lambda share, activity: progress(start + share * (stop - start), ": ".join(filter(None, (prefix, activity))))
