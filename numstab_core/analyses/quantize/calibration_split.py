"""Sets some inputs aside, so that a mix is measured on data that neither scoring nor rounding has seen."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from numstab_core.backends.torch.memory import positions_in
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.numerics.arrays import as_array

MOST_CALIBRATED, _MOST_HELD_OUT = 16_384, 4096  # tokens or patches
_EVERY = 4  # one input in so many is held out


@dataclass(frozen=True)
class Split:
    calibration: list[Batch]
    held_out: list[Batch]
    unused: int

    def __str__(self) -> str:
        sides = [counted(len(side), "input") + _tokens(side) for side in (self.calibration, self.held_out)]
        unused = f" Left out as repeated or past the limit: {counted(self.unused, 'input')}." * bool(self.unused)
        return f"Scoring and rounding saw {sides[0]}, with another {sides[1]} held out.{unused}"


def _tokens(batches: list[Batch]) -> str:
    return f" ({counted(sum(map(positions_in, batches)), 'token')})" * ("input_ids" in batches[0].kwargs)


def split(batches: Sequence[Batch], most_calibrated: int = MOST_CALIBRATED) -> Split:
    given = _rows_of(batches[0]) if len(batches) == 1 else batches
    if len(distinct := list({_fingerprint(batch): batch for batch in given}.values())) < 2:
        raise NumstabError(
            "Quantising needs at least two different inputs, so that one can be held out, and a few thousand tokens "
            "to do well. Give them as data, such as a text file with one prompt on each line."
        )
    held = set(range(len(distinct) - 1, -1, -_EVERY)[: max(len(distinct) // _EVERY, 1)])
    calibration = _within([batch for place, batch in enumerate(distinct) if place not in held], most_calibrated)
    held_out = _within([distinct[place] for place in sorted(held)], _MOST_HELD_OUT)
    return Split(calibration, held_out, len(given) - len(calibration) - len(held_out))


def _rows_of(batch: Batch) -> list[Batch]:
    lengths = {len(tensor) if tensor.dim() else 0 for tensor in tensors_in(batch)}
    rows = range(max(lengths) if len(lengths) == 1 else 0)
    return [batch.mapped(lambda tensor, row=row: tensor[row : row + 1]) for row in rows]  # type: ignore[misc]


def _fingerprint(batch: Batch) -> bytes:
    return b"".join(hashlib.sha256(as_array(tensor).tobytes()).digest() for tensor in tensors_in(batch))


def _within(batches: list[Batch], most: int) -> list[Batch]:
    """From all over a file, since its start may be of one kind."""
    spread = batches[:: max(sum(map(positions_in, batches)) // most, 1)]
    return spread[: max(sum(total <= most for total in accumulate(map(positions_in, spread))), 1)]
