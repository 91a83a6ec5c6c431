"""Finds the entries that may be a narrow weight's scales, under names that no known layout uses.

A scale can have any name, so this asks the opposite question: what lies beside the weight that nothing explains?
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import ml_dtypes
import numpy as np

from numstab_core.files.quantised.stored_weight import FP8, dtype_of, type_name
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.results.skipped import Skipped

Entry = Tensor | Skipped

_VALUES_PER_READ = 1 << 16
# A scale maps a weight's peak to the top of its type, and a margin leaves a few bits. Weights that were only cast lie
# far lower.
_FILLED_SHARE = 1 / 16


def leaf_of(name: str) -> str:
    """The last part of a name, after its module's."""
    return name.rpartition(".")[2].rpartition("/")[2]


def module_of(name: str) -> str:
    """A name without its last part, but with the separator before that."""
    return name.removesuffix(leaf_of(name))


class Unexplained:
    """The entries of a checkpoint that have no known purpose, indexed by the weights that they could belong to."""

    def __init__(self, entries: Iterable[Entry], named_as_scales: Iterable[Entry]) -> None:
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        self._by_module: dict[str, list[Entry]] = defaultdict(list)
        self._named_as_scales = list(named_as_scales)
        for entry in entries:
            self._by_module[module_of(entry.name)].append(entry)
            for separator in re.finditer(r"[._/]", entry.name):
                self._by_stem[entry.name[: separator.start()]].append(entry)

    def named_after(self, codes: Entry) -> list[Entry]:
        """The entries that could scale these codes, and whose names begin with theirs."""
        return [entry for entry in self._by_stem.get(codes.name, ()) if _could_scale(entry, codes)]

    def in_module_of(self, codes: Entry) -> list[Entry]:
        """The entries that could scale a matrix of codes, and lie in its module."""
        siblings = self._by_module.get(module_of(codes.name), ()) if len(_shape(codes)) > 1 else ()
        return [entry for entry in siblings if _could_scale(entry, codes)]

    def may_have_scaled(self, codes: Entry) -> bool:
        """Whether a matrix looks scaled, and a scale for it may lie in its module, or anywhere under a scale's name."""
        has_scale = self.in_module_of(codes) or any(_could_scale(entry, codes) for entry in self._named_as_scales)
        return bool(has_scale) and len(_shape(codes)) > 1 and _fills_its_type(codes)


def _shape(entry: Entry) -> tuple[int, ...]:
    return entry.shape if isinstance(entry, Tensor | VerbatimTensor) else ()


def _could_scale(entry: Entry, codes: Entry) -> bool:
    """Whether an entry has the form of a scale: at most half as many values, in another type than the codes."""
    return 0 < 2 * math.prod(_shape(entry)) <= math.prod(_shape(codes)) and type_name(entry) != type_name(codes)


def _fills_its_type(codes: Entry) -> bool:
    """Whether fp8 or int8 values come near the largest of their type, as they do once they are divided by a scale."""
    if not isinstance(codes, Tensor | VerbatimTensor) or type_name(codes) not in (*FP8, "int8"):
        return False
    dtype = dtype_of(codes)
    largest = float(np.iinfo(dtype).max if dtype.kind == "i" else ml_dtypes.finfo(dtype).max)
    size = math.prod(codes.shape)
    # One scale for the whole tensor brings only its peak to the top, and that may lie anywhere.
    parts = (codes.read(start, min(start + _VALUES_PER_READ, size)) for start in range(0, size, _VALUES_PER_READ))
    return any((abs(part.astype(np.float32)) >= _FILLED_SHARE * largest).any() for part in parts)
