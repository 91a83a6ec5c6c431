"""All that a conversion writes beyond one copy of each floating-point tensor, so that a budget can cover it."""

import json
from collections import Counter
from pathlib import Path

from numstab_core.analyses.convert.cast_choice import only_checkpoint
from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.sources.companions import CONFIG, stray_parts
from numstab_core.files.writers.carrying import companions_of
from numstab_core.files.writers.destination import output_files
from numstab_core.tensors.converting.chunk_cast import TensorCast
from numstab_core.tensors.converting.tradeoffs import WrittenSizes

_ENTRY_BYTES = 80  # in a header, beside an array's name and shape: its keys, its type and two offsets
_PACKING_BYTES = 160  # in a zip, for each file, beside its name twice


def written_sizes(source: Source, destination: Path) -> WrittenSizes:
    """The sizes for writing this source to a folder or a file of that name. Raises NumstabError if it cannot be."""
    checkpoint = only_checkpoint(source)
    strays = stray_parts([shard.part for shard in checkpoint.shards])
    left_out = {name for shard in checkpoint.shards if shard.part in strays for name in shard.names}
    files = output_files(checkpoint, destination)
    floats = checkpoint.tensors | checkpoint.ties
    copies = Counter[object]()
    other_bytes = 0
    for file in files:
        other_bytes += (
            len(json.dumps(file.metadata)) + _ENTRY_BYTES + _packing_bytes(file.path) * (2 if file.index else 1)
        )
        for name in file.names.keys() - left_out:
            tensor = floats.get(name) or checkpoint.verbatim[name]
            entry_bytes = len(json.dumps([name, tensor.shape])) + _ENTRY_BYTES
            other_bytes += 2 * entry_bytes  # the second is for its scale, or for its line in the shards' index
            if name in floats:
                copies[floats[name].identity] += 1
            else:
                other_bytes += TensorCast(tensor, None).bytes_after
    in_subfolders = (
        shard.path
        for shard in checkpoint.shards
        if shard.part not in strays and shard.part.root not in (None, shard.path.parent)
    )
    return WrittenSizes(
        copies={name: copies[tensor.identity] for name, tensor in checkpoint.tensors.items()},
        other_bytes=other_bytes,
        companion_bytes=sum(map(_packed_bytes, companions_of(files))),
        component_bytes=sum(map(_packed_bytes, in_subfolders)),
    )


def _packing_bytes(path: Path) -> int:
    return _PACKING_BYTES + 2 * len("/".join(path.parts[-3:]).encode())


def _packed_bytes(path: Path) -> int:
    """At most what a file takes in a zip. A config is written anew, with indents, which may double it."""
    return path.stat().st_size * (2 if path.name == CONFIG else 1) + _packing_bytes(path)
