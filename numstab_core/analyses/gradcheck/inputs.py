"""The tensors that a form or the command line can name: random, typed, or from a file."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from numstab_core.analyses.gradcheck.gradient_settings import DISTRIBUTIONS
from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.text.spellings import normalised
from numstab_core.files.readers.text.text_cells import ambiguous_comma
from numstab_core.files.readers.text.text_table import parse_table
from numstab_core.files.sources.checkpoint import arrays_in
from numstab_core.files.tensor import Tensor as Stored
from numstab_core.files.tensor import VerbatimTensor
from numstab_core.numerics.arrays import as_array

MOST_ELEMENTS = 1 << 22

_RANDOM = re.compile(rf"({'|'.join(DISTRIBUTIONS)}|randn)\(([^=]*?)((?:,\s*(?:scale|seed)\s*=[^,]+)*)\)")


def check_size(shape: tuple[int, ...]) -> None:
    """Refuse an input that is empty, or too large to check."""
    if not 0 < math.prod(shape) <= MOST_ELEMENTS or len(shape) > 8:
        raise NumstabError(f"An input needs 1 to {MOST_ELEMENTS:,} elements on up to 8 axes, not shape {list(shape)}.")


def random_tensor(shape_text: str, distribution: str, scale: float, seed: int) -> Tensor:
    """Draw a tensor from one of the DISTRIBUTIONS.

    `normal` has the deviation `scale`, `uniform` lies in ±scale, `positive` runs from 0.1 to 1 times it, and
    `integers` are below it.
    """
    sizes = re.split(r"[\s,x*\N{MULTIPLICATION SIGN}]+", shape_text.strip("()[], "))
    if not all(size.isdecimal() and len(size) < 12 for size in filter(None, sizes)):
        raise NumstabError(f"{shape_text!r} is not a shape. Type one such as 4, 8.")
    shape = tuple(int(size) for size in sizes if size)
    check_size(shape)
    if not 0 <= scale < (2**31 if distribution == "integers" else 1e300) or seed < 0:
        raise NumstabError(f"A scale of {scale:g} with a seed of {seed} is out of range.")
    random = np.random.default_rng(seed)
    if distribution == "integers":
        return torch.as_tensor(random.integers(max(int(scale), 1), size=shape))
    if distribution in ("uniform", "positive"):
        return torch.as_tensor(scale * random.uniform(-1 if distribution == "uniform" else 0.1, 1, shape))
    return torch.as_tensor(scale * random.normal(size=shape))


def typed_tensor(text: str) -> Tensor:
    """Parse numbers in nested brackets, as Python, NumPy and torch print them, or a table with a line for each row."""
    text = normalised(text).strip(" \r\n")
    # On one line, 1,2;3,4 is as likely a matrix as two decimals.
    comma = re.search(r"[-+\d.]{0,20}\d,\d+", text)
    if comma and ";" in text and ("\n" not in text or text[0] == "["):
        raise ambiguous_comma(comma[0])
    values = parse_table(text).values
    check_size(values.shape)
    return torch.from_numpy(values)


def loaded_tensor(stored: Stored | VerbatimTensor) -> Tensor:
    """Read a stored tensor in its own dtype, so that a kernel's dump is judged by the precision it has.

    Integers become indices.
    """
    check_size(stored.shape)
    values = stored.read(0, math.prod(stored.shape))
    if isinstance(stored, VerbatimTensor):
        return torch.tensor(values if values.dtype == bool else values.astype(np.int64)).reshape(stored.shape)
    bits = as_array(values).view(f"i{stored.format.bits // 8}")
    return torch.tensor(bits).view(getattr(torch, stored.format.dtype.name)).reshape(stored.shape)


def chosen_tensor(arrays: Mapping[str, Stored | VerbatimTensor], name: str, source: str) -> Tensor:
    """Read the tensor called `name` from a file's arrays, or the only one if the name is empty."""
    if name not in arrays and (name or len(arrays) > 1):
        names = ", ".join(list(arrays)[:5])
        more = ", ..." if len(arrays) > 5 else ""
        raise NumstabError(f"{source} holds {names}{more}. Choose one.")
    return loaded_tensor(arrays[name] if name else next(iter(arrays.values())))


def file_tensor(path: Path, name: str = "") -> Tensor:
    return chosen_tensor(arrays_in([path]), name, path.name)


def named_file(text: str) -> Tensor | None:
    """Read the tensor that `file` or `file:tensor` names. Returns None if there is no such file."""
    file, _, name = text.rpartition(":")
    for path, tensor in ((text, ""), (file, name)):
        if 0 < len(path) < 256 and Path(path).is_file():
            return file_tensor(Path(path), tensor)
    return None


def parse_input(text: str, default_seed: int) -> Tensor:
    """Make the tensor that the command line gives as `normal(4,8,scale=2,seed=1)`, `dump.npz:name` or numbers."""
    random = _RANDOM.fullmatch(text.strip())
    if random:
        distribution, shape_text, options_text = random.groups()
        options = dict(re.findall(r"(scale|seed)\s*=([^,]+)", options_text))
        try:
            scale, seed = float(options.get("scale", 1)), int(options.get("seed", default_seed))
        except ValueError as error:
            raise NumstabError(f"The scale or seed in {text} is not a number.") from error
        return random_tensor(shape_text, distribution, scale, seed)
    from_file = named_file(text)
    return typed_tensor(text) if from_file is None else from_file
