"""The examples that are real files. Each is made when it is first asked for, and lasts as long as the process."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.examples import catalogue

INPUT_SIZE = 64  # tokens or pixels on a side, so that an example answers in seconds


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="numstab-")


@cache
def path_of(address: str) -> Path:
    """The folder or the file of one of the examples in `catalogue.WITH_FILES`."""
    folder = Path(_folder().name, address.partition(":")[2])
    with isolated(CPU), torch.enable_grad():
        if address == catalogue.VAE:
            from numstab_core.examples.vae import write_vae  # it needs the diffusers extra

            return write_vae(folder)
        from numstab_core.examples import llama  # transformers is slow to import

        if address == catalogue.LLAMA:
            return llama.write_llama(folder)
        return llama.write_gguf(path_of(catalogue.LLAMA), folder, address)
