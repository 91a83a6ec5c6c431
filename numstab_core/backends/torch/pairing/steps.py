"""Lines up a module that is called step by step, as in decoding, with one that is called once on the whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor


@dataclass(frozen=True)
class Step:
    """The positions from `start` to `end`, of `length` in all, that one of a module's calls covers."""

    start: int
    end: int
    length: int

    @property
    def is_last(self) -> bool:
        return self.end == self.length

    def window(self, whole: Tensor, piece: Tensor) -> tuple[Tensor, Tensor] | None:
        """This step's part of the whole tensor, with the piece. A tensor without positions, as a state is, has none."""
        axis = _only_other_axis(whole.shape, piece.shape)
        if axis is None or (whole.shape[axis], piece.shape[axis]) != (self.length, self.end - self.start):
            return None
        return whole.narrow(axis, self.start, self.end - self.start), piece


def steps_of(whole: torch.Size, pieces: Sequence[torch.Size]) -> list[Step]:
    """The step of each piece, if the pieces make up the whole when they are joined along one axis. Else none."""
    axes = {_only_other_axis(whole, piece) for piece in pieces}
    axis = axes.pop() if len(axes) == 1 else None
    if axis is None:
        return []
    ends = list(accumulate(piece[axis] for piece in pieces))
    if ends[-1] != whole[axis]:
        return []
    return [Step(end - piece[axis], end, whole[axis]) for piece, end in zip(pieces, ends, strict=True)]


def _only_other_axis(whole: torch.Size, piece: torch.Size) -> int | None:
    """The axis along which two shapes differ, if there is just one."""
    if len(whole) != len(piece):
        return None
    axes = [axis for axis in range(len(whole)) if whole[axis] != piece[axis]]
    return axes[0] if len(axes) == 1 else None
