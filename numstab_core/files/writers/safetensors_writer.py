"""Writes safetensors a piece at a time, in any order. The library's own writer needs every tensor in memory."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.files.readers.safetensors import DTYPE_OF

_CODES = {dtype.name: code for code, dtype in DTYPE_OF.items()}

Spec = tuple[np.dtype[Any], tuple[int, ...]]  # a tensor's type and shape


@dataclass(frozen=True)
class TensorSlot:
    """Where one tensor's values go."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    nbytes: int

    def write(self, start: int, values: NDArray[Any]) -> None:
        """The elements from `start` on, which the type must hold exactly."""
        width = self.dtype.itemsize
        with np.errstate(invalid="ignore"), self.path.open("r+b") as file:  # signalling NaNs
            file.seek(self.offset + start * width)
            bits = np.ascontiguousarray(values, self.dtype).view(f"u{width}")
            file.write(bits.astype(f"<u{width}", copy=False).data)


def reserve(path: Path, specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> dict[str, TensorSlot]:
    """Create the file with its header. The widest types come first, so that every tensor is aligned."""
    spans, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):
        dtype, shape = specs[name]
        spans[name] = end, (end := end + math.prod(shape) * dtype.itemsize)
    described = {
        n: {"dtype": _CODES[t.name], "shape": shape, "data_offsets": spans[n]} for n, (t, shape) in specs.items()
    }
    header = json.dumps({"__metadata__": metadata} | described, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return {name: TensorSlot(path, 8 + len(header) + a, specs[name][0], b - a) for name, (a, b) in spans.items()}
