"""Narrows a source to the files that a conversion is about."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TypeVar

from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.sources.shards import Part
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.numerics.scaled.targets import Target
from numstab_core.results.skipped import Skipped

FormatsByPattern = dict[str, Target | None]  # by a tensor's name or a pattern. None leaves the tensor as it is.

_Named = TypeVar("_Named", Tensor, VerbatimTensor)


def without_parts(
    source: Source, formats: FormatsByPattern, dropped: Collection[Part]
) -> tuple[Source, FormatsByPattern]:
    """Take these files out of a source of one checkpoint, and their tensors out of `formats`.

    Where two files held the same names, each name had its file's in front. That is undone if the clash has gone.
    """
    if not dropped:
        return source, formats
    (checkpoint,) = source.checkpoints
    kept_shards = [shard for shard in checkpoint.shards if shard.part not in dropped]
    new_names = {name: in_file for shard in kept_shards for name, in_file in shard.names.items()}
    names_still_clash = len(set(new_names.values())) < len(new_names)
    if names_still_clash:
        new_names = {name: name for name in new_names}
    dropped_names = {name for shard in checkpoint.shards for name in shard.names} - new_names.keys()

    narrowed = replace(
        checkpoint,
        tensors=_kept_and_renamed(checkpoint.tensors, new_names),
        ties=_kept_and_renamed(checkpoint.ties, new_names),
        verbatim=_kept_and_renamed(checkpoint.verbatim, new_names),
        skipped=tuple(
            replace(entry, name=new_names[entry.name]) for entry in checkpoint.skipped if entry.name in new_names
        ),
        shards=tuple(
            replace(shard, names={new_names[name]: in_file for name, in_file in shard.names.items()})
            for shard in kept_shards
        ),
    )
    kept_formats = {new_names.get(name, name): format for name, format in formats.items() if name not in dropped_names}
    left_out = (Skipped(part.label, "left out: the model's loader does not read it") for part in dict.fromkeys(dropped))
    return replace(source, checkpoints=(narrowed,), left_out=(*source.left_out, *left_out)), kept_formats


def _kept_and_renamed(tensors: Mapping[str, _Named], new_names: Mapping[str, str]) -> dict[str, _Named]:
    return {
        new_names[name]: replace(tensor, name=new_names[name]) for name, tensor in tensors.items() if name in new_names
    }
