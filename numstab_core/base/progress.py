"""How long work reports back."""

from collections.abc import Callable

# Called with the share done, 0 to 1, and what is going on. To cancel the work, raise from it.
Progress = Callable[[float, str], None]


def silent(share: float, activity: str) -> None:
    """The default: report nothing."""


def stage_progress(progress: Progress, start: float, stop: float, prefix: str = "") -> Progress:
    """Make the Progress for one stage of the work, which takes the whole from `start` to `stop`."""

    def report(share: float, activity: str) -> None:
        text = f"{prefix}: {activity}" if prefix and activity else prefix or activity
        progress(start + share * (stop - start), text)

    return report
