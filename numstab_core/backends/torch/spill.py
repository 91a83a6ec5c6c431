"""Keeps copies of tensors: the first in memory, and the rest in files that are mapped, and so take none of its own."""

import os
import tempfile
from contextlib import suppress

import torch
from torch import Tensor

_ROOM_BYTES = 300_000_000  # of copies in memory
_SMALL_BYTES = 1 << 17  # a smaller tensor is not worth a file


class SpillingStore:
    """Copies tensors into memory until `room` bytes are used, and from then on into temporary files."""

    def __init__(self, room: float = _ROOM_BYTES) -> None:
        self._room = room

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy of the tensor."""
        self._room -= tensor.nbytes
        if self._room >= 0 or tensor.nbytes < _SMALL_BYTES:
            return tensor.detach().clone(memory_format=torch.contiguous_format)
        with tempfile.NamedTemporaryFile(prefix="numstab-", delete=False) as file:
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        try:
            return torch.from_file(file.name, False, tensor.numel(), dtype=tensor.dtype).view(tensor.shape)
        finally:
            with suppress(PermissionError):  # Windows keeps a file for as long as it is mapped
                os.unlink(file.name)
