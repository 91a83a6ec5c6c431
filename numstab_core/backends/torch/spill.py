"""Keeps copies of tensors: the first in memory, and the rest in files that are mapped, and so take none of its own."""

import os
import tempfile
from contextlib import suppress

import torch
from torch import Tensor

_SMALL_BYTES = 1 << 17


class Spill:
    def __init__(self, room: float = 300_000_000) -> None:
        self._room = room

    def keep(self, tensor: Tensor) -> Tensor:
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
