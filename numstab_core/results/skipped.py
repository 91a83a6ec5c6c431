"""What an analysis left out. The readers of files make these, long before there is a Run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Skipped:
    """Something in the source that was not measured."""

    name: str
    reason: str
    # How many values that leaves unknown, or its bytes where they cannot be counted. It is 0 for what no format would
    # change, such as an index or a second copy, and any other number holds the verdict at risky.
    unread: int = field(default=0, kw_only=True)
