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

METADATA_KEY = "__metadata__"  # in the header, where no tensor may have this name
_LENGTH_BYTES = 8  # a file starts with its header's length
_ALIGNMENT = 8  # bytes: that of the widest type
_DTYPE_CODES = {dtype.name: code for code, dtype in DTYPE_OF.items()}

TensorSpec = tuple[np.dtype[Any], tuple[int, ...]]  # a tensor's type and shape


@dataclass(frozen=True)
class TensorSlot:
    """The space that is reserved for one tensor in a file."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    nbytes: int

    def write(self, start: int, values: NDArray[Any]) -> None:
        """Write the tensor's elements from index `start` on. The slot's type must hold them exactly."""
        width = self.dtype.itemsize
        with np.errstate(invalid="ignore"), self.path.open("r+b") as file:  # signalling NaNs
            file.seek(self.offset + start * width)
            bits = np.ascontiguousarray(values, self.dtype).view(f"u{width}")
            file.write(bits.astype(f"<u{width}", copy=False).data)


def reserve(path: Path, specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> dict[str, TensorSlot]:
    """Create a file with its header and with room for these tensors, and return the slot of each."""
    # The widest types come first, so that every tensor is aligned.
    spans = {}
    data_bytes = 0
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):
        dtype, shape = specs[name]
        start = data_bytes
        data_bytes += math.prod(shape) * dtype.itemsize
        spans[name] = start, data_bytes

    entries = {
        name: {"dtype": _DTYPE_CODES[dtype.name], "shape": shape, "data_offsets": spans[name]}
        for name, (dtype, shape) in specs.items()
    }
    header = json.dumps({METADATA_KEY: metadata} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    data_start = _LENGTH_BYTES + len(header)

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        file.truncate(data_start + data_bytes)
    return {
        name: TensorSlot(path, offset=data_start + start, dtype=specs[name][0], nbytes=stop - start)
        for name, (start, stop) in spans.items()
    }
