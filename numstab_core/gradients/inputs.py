"""The tensors that a form or the command line can name: random, typed, or from a file."""

import json
import math
import re
import unicodedata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from numstab_core.files.checkpoint import open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.files.tensor import Tensor as Stored
from numstab_core.gradients.presets import DISTRIBUTIONS
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.errors import NumstabError

MOST_ELEMENTS = 1 << 22

_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE)
_RANDOM = re.compile(rf"({'|'.join(DISTRIBUTIONS)}|randn)\(([^=]*?)((?:,\s*(?:scale|seed)\s*=[^,]+)*)\)")


def _check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MOST_ELEMENTS or len(shape) > 8:
        raise NumstabError(f"An input has 1 to {MOST_ELEMENTS:,} elements on up to 8 axes, and {list(shape)} does not.")


def random_tensor(shape_text: str, distribution: str, scale: float, seed: int) -> Tensor:
    """Normal with that deviation, uniform in ±scale, positive from 0.1 to 1 times it, or integers below it."""
    sizes = re.split(r"[\s,x*\N{MULTIPLICATION SIGN}]+", shape_text.strip("()[], "))
    if not all(size.isdecimal() and len(size) < 12 for size in filter(None, sizes)):
        raise NumstabError(f"{shape_text!r} is not a shape. Type one such as 4, 8.")
    _check_size(shape := tuple(int(size) for size in sizes if size))
    if not 0 <= scale < (2**31 if distribution == "integers" else 1e300) or seed < 0:
        raise NumstabError(f"A scale of {scale:g} with a seed of {seed} is out of range.")
    random = np.random.default_rng(seed)
    if distribution == "integers":
        return torch.as_tensor(random.integers(max(int(scale), 1), size=shape))
    if distribution in ("uniform", "positive"):
        return torch.as_tensor(scale * random.uniform(-1 if distribution == "uniform" else 0.1, 1, shape))
    return torch.as_tensor(scale * random.normal(size=shape))


def typed_tensor(text: str) -> Tensor:
    """Numbers in nested brackets, as Python, NumPy and torch print them; or plain, with a line for each row."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r'"([^",]*)"', r"\1", text).strip("\ufeff \r\n")  # a spreadsheet may quote each cell
    if printed := re.fullmatch(r"(?:\w+\.)?(?:tensor|array)\((\[.*\])[^\[\]]*\)", text, re.DOTALL):
        text = printed[1]
    # With other separators at work, a comma between two digits may be a decimal comma or a thousands mark.
    if (
        (comma := re.search(r"[-+\d.]*\d,\d+", text))
        and re.search(r"[;\t]|\d[^\S\r\n]+[-+\d]|\d, ", text)
        and "[" not in text
    ):
        raise NumstabError(
            f"The comma in {comma[0]} could be part of the number. Use a point, and one kind of separator."
        )
    for line_number, line in enumerate(text.splitlines(), 1):
        if re.search(r"(?:^|[,;\t]) *[,;\t] *[-+\w.]", line) and "[" not in text:
            raise NumstabError(f"Line {line_number} has an empty cell.")
        if word := next((w for w in re.split(r"[\s,;\[\]]+", line) if w and not _NUMBER.fullmatch(w)), None):
            raise NumstabError(f"{word[:40]!r} on line {line_number} is not a number.")
    numbers = [float(number) for number in _NUMBER.findall(text)]
    if not numbers:
        raise NumstabError("No numbers were given.")
    _check_size((len(numbers),))
    if "[" not in text:
        rows = [f"[{line}]" for line in text.splitlines() if _NUMBER.search(line)]
        text = rows[0] if len(rows) == 1 else f"[{' '.join(rows)}]"
    # The brackets alone give the shape.
    outline = re.sub(r"(?<=[0\]])(?=[0\[])", ",", re.sub(r"[\s,;]", "", _NUMBER.sub("0", text)))
    try:
        shape = np.array(json.loads(outline)).shape
    except (ValueError, RecursionError):
        raise NumstabError("The rows are not all of one length, or a bracket is not closed.") from None
    return torch.tensor(numbers, dtype=torch.float64).reshape(shape)


def loaded_tensor(stored: Stored) -> Tensor:
    """In its own dtype, so that a kernel's dump is judged by the precision it has."""
    _check_size(stored.shape)
    bits = as_array(stored.read(0, stored.size)).view(f"i{stored.format.bits // 8}")
    return torch.tensor(bits).view(getattr(torch, stored.format.dtype.name)).reshape(stored.shape)


def file_tensor(path: Path, name: str = "") -> Tensor:
    tensors = open_source(path, ReadOptions()).checkpoints[-1].tensors
    if name not in tensors and (name or len(tensors) > 1):
        raise NumstabError(
            f"{path.name} holds {', '.join(list(tensors)[:5])}{', ...' * (len(tensors) > 5)}. Choose one."
        )
    return loaded_tensor(tensors[name] if name else next(iter(tensors.values())))


def named_file(text: str) -> Tensor | None:
    """`file` or `file:tensor`, if there is such a file."""
    file, _, name = text.rpartition(":")
    for path, tensor in ((text, ""), (file, name)):
        if 0 < len(path) < 256 and Path(path).is_file():
            return file_tensor(Path(path), tensor)
    return None


def parse_input(text: str, default_seed: int) -> Tensor:
    """The command line's `normal(4,8,scale=2,seed=1)`, `dump.npz:name` or numbers."""
    if random := _RANDOM.fullmatch(text.strip()):
        options = dict(re.findall(r"(scale|seed)\s*=([^,]+)", random[3]))
        try:
            scale, seed = float(options.get("scale", 1)), int(options.get("seed", default_seed))
        except ValueError as error:
            raise NumstabError(f"The scale or seed in {text} is not a number.") from error
        return random_tensor(random[2], random[1], scale, seed)
    found = named_file(text)
    return typed_tensor(text) if found is None else found
