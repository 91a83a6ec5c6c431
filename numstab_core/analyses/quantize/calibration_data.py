"""Chooses the inputs that scoring and rounding see, and those on which a mix is then measured."""

from collections.abc import Sequence
from dataclasses import dataclass

from numstab_core.backends.torch.memory import first_that_fit, positions_in
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.models.inputs.hold_out import hold_out

# In tokens or patches.
MOST_CALIBRATED = 16_384
_MOST_HELD_OUT = 4096


@dataclass(frozen=True)
class CalibrationData:
    calibration: list[Batch]
    held_out: list[Batch]
    unused: int  # inputs that are repeats, or past the limits

    def __str__(self) -> str:
        seen, held_out = _size_text(self.calibration), _size_text(self.held_out)
        text = f"Scoring and rounding saw {seen}, with another {held_out} held out."
        if self.unused:
            text += f" Left out as repeated or past the limit: {counted(self.unused, 'input')}."
        return text


def calibration_data(batches: Sequence[Batch], most_calibrated: int = MOST_CALIBRATED) -> CalibrationData:
    """Hold out one input in four. A single batch is first taken apart into its rows."""
    inputs = _rows_of(batches[0]) if len(batches) == 1 else batches
    split = hold_out(inputs, every=4)
    if not split.held_out:
        raise NumstabError(
            "Quantising needs at least two different inputs, so that one can be held out, and a few dozen to do well. "
            "Give them as data: a text file with one prompt on each line, a folder of pictures, or arrays."
        )
    calibration = thinned(split.seen, most_calibrated)
    held_out = thinned(split.held_out, _MOST_HELD_OUT)
    return CalibrationData(calibration, held_out, unused=len(inputs) - len(calibration) - len(held_out))


def _size_text(batches: list[Batch]) -> str:
    inputs = counted(len(batches), "input")
    if "input_ids" not in batches[0].kwargs:
        return inputs
    return f"{inputs} ({counted(sum(map(positions_in, batches)), 'token')})"


def _rows_of(batch: Batch) -> list[Batch]:
    """Each row as a batch of its own. There are none unless all of its tensors have the same number of rows."""

    def row(index: int) -> Batch:
        return batch.mapped(lambda tensor: tensor[index : index + 1])

    lengths = {len(tensor) if tensor.dim() else 0 for tensor in tensors_in(batch)}
    return [row(index) for index in range(lengths.pop())] if len(lengths) == 1 else []


def thinned(batches: list[Batch], most_positions: int) -> list[Batch]:
    """As many as fit, and at least one. They come from all over the data, since its start may be of one kind."""
    step = max(sum(map(positions_in, batches)) // most_positions, 1)
    return first_that_fit(batches[::step], most_positions)
