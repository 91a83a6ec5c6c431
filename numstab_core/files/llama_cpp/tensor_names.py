"""Finds where a Hugging Face model's tensor is in a GGUF file, by the gguf library's table of names."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from numstab_core.base.extras import import_extra

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_FACTORS = "rope_freqs.weight"  # by which each frequency is divided

_ONE_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_FUSED_EXPERTS = "experts.gate_up_proj"


class Place(NamedTuple):
    """Where a tensor is in a GGUF file."""

    names: tuple[str, ...]  # if there are two, each has half of its rows
    expert: int | None = None  # its index, if the file stacks it with the other experts


class TensorNames:
    """The names of one architecture with so many blocks. `present` has those of a file, if there is one yet."""

    def __init__(self, architecture: str, blocks: int, present: Collection[str] | None = None) -> None:
        gguf = import_extra("gguf", "gguf", "GGUF")
        kind = next((kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), None)
        self._table = gguf.get_tensor_name_map(kind, blocks) if kind in gguf.MODEL_TENSORS else None
        self._present = present

    @staticmethod
    def of_file(architecture: str, present: Collection[str]) -> "TensorNames":
        blocks = {match[1] for name in present if (match := re.match(r"blk\.(\d+)", name))}
        return TensorNames(architecture, len(blocks), present)

    def place_of(self, name: str) -> Place | None:
        """Where the tensor is that transformers calls `name`, in memory or in its files. None if it has no place."""
        expert = _ONE_EXPERT.search(name)
        whole = self._name_of(_ONE_EXPERT.sub("", name))
        is_fused = name.endswith(_FUSED_EXPERTS)
        if whole and not (is_fused and self._present is None):  # only recent builds of llama.cpp take it fused
            return Place((whole,), int(expert[1]) if expert else None)
        if not is_fused:
            return None
        gate, up = (self._name_of(name.replace("gate_up_proj", half)) for half in ("gate_proj", "up_proj"))
        return Place((gate, up)) if gate and up else None

    def _name_of(self, name: str) -> str | None:
        if self._table is None:
            return None
        for spelling in _spellings(name):
            mapped = self._table.get_name(spelling, (".weight", ".bias"))
            if mapped and mapped.endswith("_exps"):
                mapped += ".weight"
            if mapped and (self._present is None or mapped in self._present):
                return str(mapped)
        return None


def _spellings(name: str) -> Iterator[str]:
    """A name as the table may have it: in a model that has only its language model, with or without a prefix."""
    name = name.replace("language_model.", "").replace(".dt_bias", ".dt_proj.bias")
    yield from (name, f"model.{name}", f"transformer.{name}", name.partition(".")[2])
