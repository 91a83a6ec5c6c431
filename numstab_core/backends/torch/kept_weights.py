"""Keeps a small model's converted weights between batches. On a short prompt, converting is most of a run."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import TypeVar

from torch import Tensor

Result = TypeVar("Result")

_IN_USE: ContextVar["KeptWeights | None"] = ContextVar("kept_weights", default=None)


class KeptWeights:
    """What was made of stored weights, up to `room` bytes. Runs that convert a weight alike share the result."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._kept: dict[Hashable, tuple[Tensor, Tensor]] = {}  # each with its source, whose address is in the key

    def used_by(self, work: Callable[[], Result]) -> Result:
        token = _IN_USE.set(self)
        try:
            return work()
        finally:
            _IN_USE.reset(token)

    def converted(self, source: Tensor, how: Hashable, convert: Callable[[], Tensor]) -> Tensor:
        key = (source.data_ptr(), source.dtype, source.shape, source.stride(), how)
        if key in self._kept:
            return self._kept[key][1]
        result = convert()
        if result.nbytes <= self._room:
            self._room -= result.nbytes
            self._kept[key] = source, result
        return result


def converted_once(source: Tensor, how: Hashable, convert: Callable[[], Tensor]) -> Tensor:
    """The result of `convert`, which may be one from an earlier batch, and so must not be written to."""
    kept = _IN_USE.get()
    return kept.converted(source, how, convert) if kept else convert()
