"""Keeps converted weights from one use to the next. On a short prompt, converting them is most of a run."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Converted = TypeVar("Converted")


class _Kept(NamedTuple):
    result: Any
    size: int
    source: Tensor  # held, since its address is in the key
    run: int  # that used it last


class KeptWeights:
    """What was made of stored weights, up to `room` bytes. Runs that convert a weight alike share the result.

    A run uses its weights in a circle, so dropping the oldest would always drop the next. Only earlier runs' give way.
    """

    def __init__(self, room: int) -> None:
        self._free = room
        self._run = 0
        self._kept: OrderedDict[Hashable, _Kept] = OrderedDict()  # the one that was used last comes last

    def start_run(self) -> None:
        """From now on, whatever has not been used again may be dropped to make room."""
        self._run += 1

    def clear(self) -> None:
        self._free += sum(kept.size for kept in self._kept.values())
        self._kept.clear()

    def converted(self, source: Tensor, how: Hashable, size: int, convert: Callable[[], Converted]) -> Converted:
        """The result of `convert`, which takes `size` bytes. It may be an earlier one, and must not be written to."""
        key = (source.data_ptr(), source.dtype, source.shape, source.stride(), how)
        earlier = self._kept.pop(key, None)
        if earlier:
            self._free += earlier.size
        result: Converted = earlier.result if earlier else convert()
        while size > self._free and self._kept and next(iter(self._kept.values())).run < self._run:
            self._free += self._kept.popitem(last=False)[1].size
        if size <= self._free:
            self._free -= size
            self._kept[key] = _Kept(result, size, source, self._run)
        return result
