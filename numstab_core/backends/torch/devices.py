"""Refuses a model that cannot fit, before any of it is loaded or copied."""

import psutil
import torch

from numstab_core.backends.torch.interception.intercept import HALVES
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import size_text
from numstab_core.numerics.formats import FORMATS, Format, parse_format


def check_fits(label: str, parameters: int, precision: Format, device: torch.device, loaded: bool = True) -> None:
    """A trace holds the reference's weights, a half-precision copy and working space. Activations come on top."""
    needed = parameters * (precision.bits // 8 + 2 + 1 + (0 if loaded else 4))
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


def format_of_dtype(dtype: torch.dtype) -> Format:
    return FORMATS["fp32"] if dtype not in HALVES else parse_format(str(dtype))
