"""Opens any source as checkpoints of uniquely named tensors, with each tied tensor counted once."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from numstab_core.base.collector import collector_paused
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, first_of
from numstab_core.base.progress import Progress
from numstab_core.files import limits
from numstab_core.files.param_groups import ParamGroup
from numstab_core.files.quantised.config import QuantisationConfig, config_in
from numstab_core.files.quantised.dequantise import dequantised
from numstab_core.files.readers import in_memory
from numstab_core.files.readers.dispatch import read_file
from numstab_core.files.sources import hub, layout
from numstab_core.files.sources.layout import Part, SourceLayout
from numstab_core.files.tensor import Entry, Metadata, ReadOptions, Tensor, VerbatimTensor
from numstab_core.results.skipped import Skipped

_MOST_NOTES = 6  # a folder of text dumps can have one for each


@dataclass(frozen=True)
class Shard:
    """One of a checkpoint's files."""

    part: Part
    path: Path
    metadata: dict[str, str] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # in the checkpoint, each with the name that it has here


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a model or a dump at one step, by name, with all that its files hold beside them."""

    tensors: dict[str, Tensor]
    ties: dict[str, Tensor]  # further names of the same memory, which may view it in another shape
    skipped: tuple[Skipped, ...]
    step: int | None = None
    groups: tuple[ParamGroup, ...] = ()
    verbatim: dict[str, VerbatimTensor] = field(default_factory=dict)
    shards: tuple[Shard, ...] = ()  # none for tensors in memory


@dataclass(frozen=True)
class Source:
    """Whatever the user gave, opened. `open_source` makes it, and `scan`, `compare` and `convert` start from it."""

    label: str
    checkpoints: tuple[Checkpoint, ...]  # one, or the steps of a run in order
    notes: tuple[str, ...] = ()  # what was assumed or left out, for the evidence
    left_out: tuple[Skipped, ...] = ()

    def tensor(self, name: str, step: int | None) -> Tensor | None:
        """The tensor of this name at this step, if there is one."""
        for checkpoint in self.checkpoints:
            if checkpoint.step == step:
                return checkpoint.tensors.get(name)
        return None


def commonest_formats(checkpoint: Checkpoint) -> list[str]:
    """The formats of a checkpoint's quantised tensors, as its files name them. That of most values comes first."""
    values = Counter[str]()
    for tensor in checkpoint.tensors.values():
        if tensor.quantised:
            values[tensor.quantised.name] += tensor.size
    return [name for name, _ in values.most_common()]


def open_source(source: Any, options: ReadOptions) -> Source:
    """Open a path, folder or hub id, a list of those, or arrays and tensors in memory.

    The values stay where they are. Raises NumstabError if the source cannot be read, or has no floating-point tensor.
    """
    given = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(given, list | tuple) and given and all(isinstance(item, str | os.PathLike) for item in given):
        locations = [as_place(item) for item in given]
        _, source_layout = locate(locations, options.progress)
        label = label_for([place_label(location) for location in locations])
        return open_layout(label, source_layout, options)
    entries = ((entry.name or "tensor", entry, None) for entry in in_memory.read(source))
    return _checked(Source("tensors in memory", (_checkpoint(entries),)))


def locate(locations: Sequence[Path | str], progress: Progress) -> tuple[list[Path], SourceLayout]:
    """Fetch the locations that are on the Hub. Returns the path of each on disk, and the files that they hold."""
    snapshots = [
        hub.HubSnapshot(location) if isinstance(location, Path) else hub.download(location, progress)
        for location in locations
    ]
    paths = [snapshot.path for snapshot in snapshots]
    source_layout = layout.find(paths, progress)
    not_fetched = (entry for snapshot in snapshots for entry in snapshot.left_out)
    return paths, replace(source_layout, left_out=(*source_layout.left_out, *not_fetched))


def as_place(location: str | os.PathLike[str]) -> Path | str:
    """Tell a path from a hub id, which stays a string. What exists here wins over a model of the same name."""
    if not str(location).strip():
        raise NumstabError("No source was given. Name a file, a folder or a Hugging Face model id.")
    path = Path(os.path.expanduser(location))
    return location if isinstance(location, str) and hub.looks_like_id(location) and not os.path.exists(path) else path


def place_label(location: Path | str) -> str:
    """The name by which a path or a hub id is shown."""
    return Path(os.path.abspath(location)).name if isinstance(location, Path) else location


def label_for(names: Sequence[str]) -> str:
    """One label for several sources, such as "a.pt and 2 more"."""
    return _printable(first_of(names))


def open_layout(label: str, source_layout: SourceLayout, options: ReadOptions) -> Source:
    """Read the files of a layout, as one checkpoint for each step."""
    checkpoints = []
    for step, parts in groupby(source_layout.parts, lambda part: part.step):
        checkpoints.append(_checkpoint(_read_parts(list(parts), options), step))
    notes = tuple(part.note for part in source_layout.parts)
    return _checked(Source(label, tuple(checkpoints), notes, source_layout.left_out))


def arrays_in(paths: Sequence[Path]) -> dict[str, Tensor | VerbatimTensor]:
    """Every array of these files by its name, integers and tied ones too."""
    checkpoint = _checkpoint(_read_parts(list(layout.find(paths).parts), ReadOptions()))
    integers = {name: entry for name, entry in checkpoint.verbatim.items() if not entry.unread}
    arrays = checkpoint.tensors | checkpoint.ties | integers
    if not arrays:
        raise NumstabError(f"There is no array of numbers in {label_for([path.name for path in paths])}.")
    return dict(arrays)


NamedEntry = tuple[str, Entry, Shard | None]  # an entry with its name in the checkpoint, and its file


def _read_parts(parts: list[Part], options: ReadOptions) -> Iterable[NamedEntry]:
    """Read the entries of several parts. If any names clash, each name gets its part's label in front."""
    contents = [[(Shard(part, path), read_file(path, options, part.owner)) for path in part.files] for part in parts]
    parts_with_name = Counter[str]()
    for files in contents:
        parts_with_name.update({entry.name for _, entries in files for entry in entries if entry.name})
    names_clash = any(count > 1 for count in parts_with_name.values())
    for part, files in zip(parts, contents, strict=True):
        label = layout.stem(part.label) or "tensor"
        prefix = f"{label}/" if names_clash else ""
        if not any(entries for _, entries in files):
            yield part.label, Skipped("", "this file holds no tensors"), None
        for shard, entries in files:
            for entry in entries:
                name = prefix + entry.name if entry.name else label
                yield name, entry, shard


def _printable(name: str) -> str:
    """Escape any lone surrogates in a name, which could be neither stored nor shown."""
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def _dequantise_by_folder(named: dict[str, Tensor | Skipped], shards: list[Shard]) -> dict[str, Tensor | Skipped]:
    """The entries with each quantised weight in place of its codes, led by the config in the folder that holds it."""
    shard_of = {name: shard for shard in shards for name in shard.names}
    by_folder: dict[Path | None, dict[str, Tensor | Skipped]] = {}
    for shard in shards:
        by_folder.setdefault(shard.path.parent, {}).update({name: named[name] for name in shard.names})
    in_no_file = {name: entry for name, entry in named.items() if name not in shard_of}
    if in_no_file:
        by_folder[None] = in_no_file
    decoded: dict[str, Tensor | Skipped] = {}
    for folder, entries in by_folder.items():
        decoded |= dequantised(entries, config_in(folder) if folder else QuantisationConfig())
    for stored_name, entry in decoded.items():
        if entry.name != stored_name and stored_name in shard_of:
            shard = shard_of[stored_name]
            prefix = stored_name.removesuffix(shard.names.pop(stored_name))
            shard.names[entry.name] = entry.name.removeprefix(prefix)
    return {decoded[name].name: decoded[name] for name in named if name in decoded}


@collector_paused()
def _checkpoint(entries: Iterable[NamedEntry], step: int | None = None) -> Checkpoint:
    """Gather entries into a checkpoint: make their names unique, decode quantised weights, and set ties aside."""
    named: dict[str, Tensor | Skipped] = {}
    shards: dict[str, Shard] = {}
    groups = []
    uses = Counter[str]()
    for name, entry, shard in entries:
        if isinstance(entry, ParamGroup):
            groups.append(replace(entry, name=name))
        elif isinstance(entry, Metadata):
            assert shard
            shard.metadata.update(entry.values)
        else:
            name = _printable(name)
            while name in named:
                uses[name] += 1
                name = f"{name} ({uses[name] + 1})"
            named[name] = entry if name == entry.name else replace(entry, name=name)
            if shard:
                shards.setdefault(str(shard.path), shard).names[name] = _printable(entry.name) or name

    first_names: dict[Hashable, str] = {}
    tensors, ties, skipped = {}, {}, []
    named = _dequantise_by_folder(named, list(shards.values()))
    verbatim = {name: entry for name, entry in named.items() if isinstance(entry, VerbatimTensor)}
    for name, entry in named.items():
        if isinstance(entry, Skipped):
            skipped.append(Skipped(name, entry.reason, unread=entry.unread))
        elif entry.identity in first_names:
            ties[name] = entry
            skipped.append(Skipped(name, f"tied to {first_names[entry.identity]}: the same memory, counted once"))
        else:
            first_names[entry.identity] = name
            tensors[name] = entry
    return Checkpoint(
        tensors=tensors,
        ties=ties,
        skipped=tuple(skipped),
        step=step,
        groups=tuple(groups),
        verbatim=verbatim,
        shards=tuple(shards.values()),
    )


def _checked(source: Source) -> Source:
    """Refuse a source with too many tensors or with none, and add to its notes what the readers assumed."""
    for checkpoint in source.checkpoints:
        limits.check_count(len(checkpoint.tensors), source.label)
        if not checkpoint.tensors:
            where = source.label + ("" if checkpoint.step is None else f", step {checkpoint.step}")
            first = next((f" {entry.name}: {entry.reason}." for entry in checkpoint.skipped), "")
            skipped = f" It has {counted(len(checkpoint.skipped), 'other item')}.{first}" if first else ""
            raise NumstabError(f"There is no floating-point tensor to measure in {where}.{skipped}")
    tensors = [tensor for checkpoint in source.checkpoints for tensor in checkpoint.tensors.values()]
    assumptions = list(dict.fromkeys(tensor.assumption for tensor in tensors))[:_MOST_NOTES]
    if any(tensor.quantised for tensor in tensors):
        assumptions.append("Quantised tensors were read as the values they stand for.")
    return replace(source, notes=tuple(filter(None, dict.fromkeys((*source.notes, *assumptions)))))
