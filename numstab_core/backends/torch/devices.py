"""torch's devices and types, and their free memory."""

import psutil
import torch

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS, FP32, Format

CPU = torch.device("cpu")
DTYPES_OF_16_BITS = (torch.float16, torch.bfloat16)
_FORMAT_OF = {getattr(torch, format.dtype.name): format for format in FORMATS.values()}


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def parse_device(name: str | None) -> torch.device:
    """The device called cpu, cuda or cuda:N. Raises NumstabError for any other name, or if it is not there."""
    kind, _, index = str(name).lower().partition(":")
    if name is None or kind == "cpu":
        return CPU
    if kind != "cuda" or not (index or "0").isdecimal():
        raise NumstabError(f"{name!r} is not a device. Choose cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise NumstabError(
            f"There is no device {name}: torch sees {counted(torch.cuda.device_count(), 'CUDA device')}."
        )
    return torch.device("cuda", int(index or 0))


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.dtype.name)
    return dtype


def format_of_dtype(dtype: torch.dtype) -> Format:
    """The format of a torch type. Anything wider than fp32 counts as fp32, since a reference may be no wider."""
    dtype = dtype.to_real()
    return FP32 if dtype.itemsize >= 4 else _FORMAT_OF.get(dtype, FP32)
