"""Narrows a source to the files that a conversion is about."""

from collections.abc import Collection
from dataclasses import replace

from numstab_core.files.sources.checkpoint import Source
from numstab_core.files.sources.shards import Part
from numstab_core.numerics.scaled.targets import Target
from numstab_core.results.run import Skipped

Formats = dict[str, Target | None]  # by a tensor's name, or by a pattern


def without_parts(source: Source, formats: Formats, dropped: Collection[Part]) -> tuple[Source, Formats]:
    """Take these files out of a source of one checkpoint, and their tensors out of `formats`.

    Where two files held the same names, each name had its file's in front. That is undone if the clash has gone.
    """
    if not dropped:
        return source, formats
    (checkpoint,) = source.checkpoints
    shards = [shard for shard in checkpoint.shards if shard.part not in dropped]
    renamed = {name: in_file for shard in shards for name, in_file in shard.names.items()}
    if len(set(renamed.values())) < len(renamed):
        renamed = {name: name for name in renamed}
    gone = {name for shard in checkpoint.shards for name in shard.names} - renamed.keys()

    tensors, ties = (
        {renamed[name]: replace(tensor, name=renamed[name]) for name, tensor in group.items() if name in renamed}
        for group in (checkpoint.tensors, checkpoint.ties)
    )
    narrowed = replace(
        checkpoint,
        tensors=tensors,
        ties=ties,
        verbatim={
            renamed[name]: replace(entry, name=renamed[name])
            for name, entry in checkpoint.verbatim.items()
            if name in renamed
        },
        skipped=tuple(
            replace(entry, name=renamed[entry.name]) for entry in checkpoint.skipped if entry.name in renamed
        ),
        shards=tuple(
            replace(shard, names={renamed[name]: in_file for name, in_file in shard.names.items()}) for shard in shards
        ),
    )
    kept_formats = {renamed.get(name, name): format for name, format in formats.items() if name not in gone}
    left_out = (Skipped(part.label, "left out: the model's loader does not read it") for part in dict.fromkeys(dropped))
    return replace(source, checkpoints=(narrowed,), left_out=(*source.left_out, *left_out)), kept_formats
