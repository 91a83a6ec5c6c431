"""Tells a resumed run from a new one, by the weights with which it starts."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

from numstab_core.training.recording.on_device import local
from numstab_core.training.recording.watched_layers import Layers

_VALUES = 32  # of each of two tensors


def mark_of(layers: Layers) -> int:
    """A checksum of a few trained weights. Each step's note has that of its end, and a first one that of its start."""
    trained = [local(weight).reshape(-1) for weight in layers.first_and_last_trained()]
    samples = (values[:: max(len(values) // _VALUES, 1)].float().cpu().numpy() for values in trained)
    return zlib.crc32(b"".join(sample.tobytes() for sample in samples))


def next_step(notes: Sequence[dict[str, Any]], mark: int, has_state: bool) -> int:
    """0 for a new run. `notes` are those of the file's latest, and `has_state` says that the optimizer has stepped."""
    if not notes:
        return 0
    has_failed = any(note.get("fault") and not (note["skipped"] and math.isfinite(note["loss"])) for note in notes)
    same = [int(note["step"]) for note in notes if note.get("mark") == mark]
    if notes[0].get("first_mark") == mark and (has_failed or notes[-1].get("mark") != mark):
        return 0
    is_unmarked = "mark" not in notes[-1] and not has_failed
    return same[-1] + 1 if same else int(notes[-1]["step"]) + 1 if has_state or is_unmarked else 0
