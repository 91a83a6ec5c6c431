"""Tells a resumed run from a new one, by the weights with which it starts."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

from numstab_core.training.recording.measuring.on_device import local_values
from numstab_core.training.recording.watched_layers import WatchedLayers

_VALUES = 32  # of each of two tensors


def weights_checksum(layers: WatchedLayers) -> int:
    """Checksum a few trained weights.

    A step's note has that of its end as `mark`, and a first step's has that of its start as `first_mark`.
    """
    trained = [local_values(weight).reshape(-1) for weight in layers.first_and_last_trained()]
    samples = (values[:: max(len(values) // _VALUES, 1)].float().cpu().numpy() for values in trained)
    return zlib.crc32(b"".join(sample.tobytes() for sample in samples))


def next_step(notes: Sequence[dict[str, Any]], checksum: int, has_optimizer_state: bool) -> int:
    """Return the number of the step with which a recorder goes on, or 0 if this is a new run.

    `notes` are those of the file's latest run, and `checksum` is of the weights as they are now.
    """
    if not notes:
        return 0
    has_failed = any(note.get("fault") and not (note["skipped"] and math.isfinite(note["loss"])) for note in notes)
    starts_alike = notes[0].get("first_mark") == checksum
    if starts_alike and (has_failed or notes[-1].get("mark") != checksum):
        return 0
    for note in reversed(notes):
        if note.get("mark") == checksum:
            return int(note["step"]) + 1
    has_no_checksums = "mark" not in notes[-1]
    if has_optimizer_state or (has_no_checksums and not has_failed):
        return int(notes[-1]["step"]) + 1
    return 0
