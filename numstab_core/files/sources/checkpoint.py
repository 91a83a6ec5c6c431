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
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress
from numstab_core.files import limits
from numstab_core.files.param_groups import ParamGroup
from numstab_core.files.quantised.config import Config, config_in
from numstab_core.files.quantised.dequantise import dequantised
from numstab_core.files.readers import in_memory
from numstab_core.files.readers.dispatch import read_file
from numstab_core.files.sources import hub, layout
from numstab_core.files.sources.layout import Layout, Part
from numstab_core.files.tensor import Entry, Metadata, ReadOptions, Tensor, Verbatim
from numstab_core.results.run import Skipped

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
    tensors: dict[str, Tensor]
    ties: dict[str, Tensor]  # further names of the same memory, which may view it in another shape
    skipped: tuple[Skipped, ...]
    step: int | None = None
    groups: tuple[ParamGroup, ...] = ()
    verbatim: dict[str, Verbatim] = field(default_factory=dict)
    shards: tuple[Shard, ...] = ()  # none for tensors in memory


@dataclass(frozen=True)
class Source:
    label: str
    checkpoints: tuple[Checkpoint, ...]  # one, or the steps of a run in order
    notes: tuple[str, ...] = ()  # what was assumed or left out, for the evidence
    left_out: tuple[Skipped, ...] = ()

    def tensor(self, name: str, step: int | None) -> Tensor | None:
        return next((c.tensors.get(name) for c in self.checkpoints if c.step == step), None)


def open_source(source: Any, options: ReadOptions) -> Source:
    """A path, folder or hub id, a list of those, or arrays and tensors in memory."""
    places = [source] if isinstance(source, str | os.PathLike) else source
    if isinstance(places, list | tuple) and places and all(isinstance(place, str | os.PathLike) for place in places):
        found = [as_place(place) for place in places]
        _, located = locate(found, options.progress)
        return open_layout(label_for([place_label(place) for place in found]), located, options)
    entries = ((entry.name or "tensor", entry, None) for entry in in_memory.read(source))
    return _checked(Source("tensors in memory", (_checkpoint(entries),)))


def locate(places: Sequence[Path | str], progress: Progress) -> tuple[list[Path], Layout]:
    """Where each place is on disk, once those on the Hub are fetched, and the files that they hold."""
    snapshots = [
        hub.HubSnapshot(place) if isinstance(place, Path) else hub.download(place, progress) for place in places
    ]
    paths = [snapshot.path for snapshot in snapshots]
    found = layout.find(paths, progress)
    not_fetched = (entry for snapshot in snapshots for entry in snapshot.left_out)
    return paths, replace(found, left_out=(*found.left_out, *not_fetched))


def as_place(place: str | os.PathLike[str]) -> Path | str:
    """A path, or a hub id as a string. What exists here wins over a model of the same name."""
    if not str(place).strip():
        raise NumstabError("No source was given. Name a file, a folder or a Hugging Face model id.")
    path = Path(os.path.expanduser(place))
    return place if isinstance(place, str) and hub.looks_like_id(place) and not os.path.exists(path) else path


def place_label(place: Path | str) -> str:
    return Path(os.path.abspath(place)).name if isinstance(place, Path) else place


def label_for(names: Sequence[str]) -> str:
    return _printable(names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more")


def open_layout(label: str, found: Layout, options: ReadOptions) -> Source:
    checkpoints = tuple(
        _checkpoint(_joined(list(parts), options), step) for step, parts in groupby(found.parts, lambda part: part.step)
    )
    return _checked(Source(label, checkpoints, tuple(part.note for part in found.parts), found.left_out))


def arrays_in(paths: Sequence[Path]) -> dict[str, Tensor | Verbatim]:
    """Every array of these files by its name, integers and tied ones too."""
    found = _checkpoint(_joined(list(layout.find(paths).parts), ReadOptions()))
    whole = {name: entry for name, entry in found.verbatim.items() if not entry.unread}
    if not (arrays := found.tensors | found.ties | whole):
        raise NumstabError(f"There is no array of numbers in {label_for([path.name for path in paths])}.")
    return dict(arrays)


Named = tuple[str, Entry, Shard | None]  # an entry with its name in the checkpoint, and its file


def _joined(parts: list[Part], options: ReadOptions) -> Iterable[Named]:
    """The entries of several parts. If any names clash, each name gets its part's label in front."""
    contents = [[(Shard(part, path), read_file(path, options, part.owner)) for path in part.files] for part in parts]
    owners = Counter(name for files in contents for name in {e.name for _, entries in files for e in entries} if name)
    clash = any(count > 1 for count in owners.values())
    for part, files in zip(parts, contents, strict=True):
        label = layout.stem(part.label) or "tensor"
        if not any(entries for _, entries in files):
            yield part.label, Skipped("", "this file holds no tensors"), None
        for shard, entries in files:
            for entry in entries:
                yield label if not entry.name else f"{label}/{entry.name}" if clash else entry.name, entry, shard


def _printable(name: str) -> str:
    """A lone surrogate cannot be stored or shown."""
    return name if name.isascii() else name.encode("utf-8", "backslashreplace").decode()


def _decoded(named: dict[str, Tensor | Skipped], shards: list[Shard]) -> dict[str, Tensor | Skipped]:
    """The entries with each quantised weight in place of its codes, led by the config in the folder that holds it."""
    homes = {name: shard for shard in shards for name in shard.names}
    by_folder: dict[Path | None, dict[str, Tensor | Skipped]] = {}
    for shard in shards:
        by_folder.setdefault(shard.path.parent, {}).update({name: named[name] for name in shard.names})
    if in_no_file := {name: entry for name, entry in named.items() if name not in homes}:
        by_folder[None] = in_no_file
    decoded: dict[str, Tensor | Skipped] = {}
    for folder, entries in by_folder.items():
        decoded |= dequantised(entries, config_in(folder) if folder else Config())
    for stored, entry in decoded.items():
        if entry.name != stored and (home := homes.get(stored)):
            prefix = stored.removesuffix(home.names.pop(stored))
            home.names[entry.name] = entry.name.removeprefix(prefix)
    return {decoded[name].name: decoded[name] for name in named if name in decoded}


@collector_paused()
def _checkpoint(entries: Iterable[Named], step: int | None = None) -> Checkpoint:
    named: dict[str, Tensor | Skipped] = {}
    shards: dict[str, Shard] = {}
    groups, uses = [], Counter[str]()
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
    named = _decoded(named, list(shards.values()))
    verbatim = {name: entry for name, entry in named.items() if isinstance(entry, Verbatim)}
    for name, entry in named.items():
        if isinstance(entry, Skipped):
            skipped.append(Skipped(name, entry.reason, unread=entry.unread))
        elif (first := first_names.setdefault(entry.identity, name)) != name:
            ties[name] = entry
            skipped.append(Skipped(name, f"tied to {first}: the same memory, counted once"))
        else:
            tensors[name] = entry
    return Checkpoint(tensors, ties, tuple(skipped), step, tuple(groups), verbatim, tuple(shards.values()))


def _checked(source: Source) -> Source:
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
