"""Keeps converted weights from one use to the next. On a short prompt, converting them is most of a run."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

Converted = TypeVar("Converted")


class KeptWeights:
    """What was made of stored weights, up to `room` bytes. Runs that convert a weight alike share the result."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._used = 0
        self._kept: dict[Hashable, tuple[Tensor, Any]] = {}  # each with its source, whose address is in the key

    def converted(self, source: Tensor, how: Hashable, size: int, convert: Callable[[], Converted]) -> Converted:
        """The result of `convert`, which takes `size` bytes. It may be an earlier one, and must not be written to."""
        key = (source.data_ptr(), source.dtype, source.shape, source.stride(), how)
        if key in self._kept:
            earlier: Converted = self._kept[key][1]
            return earlier
        result = convert()
        if self._used + size <= self._room:
            self._used += size
            self._kept[key] = source, result
        return result

    def make_room(self, size: int) -> None:
        """Let go of what earlier runs have left, if `size` more bytes would not fit beside it."""
        if self._used + size > self._room:
            self._used, self._kept = 0, {}
