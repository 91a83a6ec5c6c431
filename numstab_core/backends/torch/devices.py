"""torch's devices and types, and whether a model fits in memory."""

import psutil
import torch

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.numerics.formats import FORMATS, FP32, Format

_FORMAT_OF = {getattr(torch, format.dtype.name): format for format in FORMATS.values()}


def check_fits(label: str, parameters: int, reference: Format, device: torch.device, loaded: bool = True) -> None:
    """Refuses a model before it is loaded or copied.

    A trace holds the reference's weights, a half-precision copy and working space. Activations come on top.
    """
    needed = parameters * (reference.bits // 8 + 2 + 1 + (0 if loaded else 4))
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed > free:
        raise NumstabError(
            f"{label} has {parameters:,} parameters. Running it takes at least {size_text(needed)}, and "
            f"{size_text(free)} is free on {device}. A scan of its weights needs almost no memory."
        )


def parse_device(name: str) -> torch.device:
    kind, _, index = str(name).lower().partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise NumstabError(f"{name!r} is not a device. Choose cpu, cuda or cuda:N.")
    if int(index or 0) >= torch.cuda.device_count():
        raise NumstabError(f"There is no device {name}: torch sees {torch.cuda.device_count()} CUDA devices.")
    return torch.device("cuda", int(index or 0))


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.dtype.name)
    return dtype


def format_of_dtype(dtype: torch.dtype) -> Format:
    """Anything wider than fp32 counts as fp32, since a reference may be no wider."""
    return FP32 if dtype.itemsize >= 4 else _FORMAT_OF.get(dtype, FP32)
