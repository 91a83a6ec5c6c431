"""Joins the files that make up one checkpoint: shards, ranks, or a graph and its external data."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from numstab_core.base.errors import MissingFileError, NumstabError
from numstab_core.files import limits
from numstab_core.files.readers import onnx_proto
from numstab_core.files.readers.pytorch.torch_distributed import DATA_SUFFIX, METADATA
from numstab_core.files.sources.variants import folded, indexed_name, is_index

_SHARD = re.compile(r"(.*?)[-_](\d+)-of-(\d{1,6})(\.\w+)", re.IGNORECASE)
_KERAS_SHARD = re.compile(r"(.*)_(\d{5})(\.weights\.h5)", re.IGNORECASE)


@dataclass(frozen=True)
class Part:
    """One saved thing within a source: a file, or all the shards of one."""

    label: str
    files: tuple[Path, ...]
    step: int | None = None
    note: str = ""
    owner: object = field(default=None, compare=False)  # the temporary folder that an archive was unpacked into
    root: Path | None = None  # the folder that was opened, if it was not named by itself


def external_data(files: list[Path]) -> set[Path]:
    """The files that the ONNX graphs among these keep their values in."""
    graphs = (path for path in files if path.name.lower().endswith(onnx_proto.SUFFIX))
    return set().union(*map(onnx_proto.data_files, graphs))


def group_into_parts(files: list[Path], whole: bool) -> list[Part]:
    """Group files into parts: shards by their index, or else by their names.

    With `whole`, a missing shard is an error.
    """
    parts = [Part(indexed_name(path.name), _indexed_shards(path)) for path in files if is_index(path.name)]
    ranks = [path for path in files if path.name.lower().endswith((DATA_SUFFIX, METADATA))]
    for folder in dict.fromkeys(path.parent for path in ranks):
        if not (folder / METADATA).is_file():
            raise MissingFileError(
                f"The hidden file {METADATA} is missing. The {DATA_SUFFIX} files need it beside them."
            )
        parts.append(Part(f"model{DATA_SUFFIX}", (folder / METADATA,)))
    taken = {*ranks, *(path for part in parts for path in part.files)}
    rest = [path for path in files if path not in taken and not is_index(path.name)]
    keras = _keras_shards(rest)
    taken = {path for part in keras for path in part.files}
    return parts + keras + _numbered_shards([path for path in rest if path not in taken], whole)


def _numbered_shards(files: list[Path], whole: bool) -> list[Part]:
    """Group files with names such as model-00001-of-00003.safetensors. Any other file is a part by itself."""
    parts: list[Part] = []
    sets: dict[tuple[Path, str, int], dict[int, Path]] = {}
    for path in files:
        shard = _SHARD.fullmatch(path.name)
        if shard:
            stem, digits, total_digits, suffix = shard.groups()
            sets.setdefault((path.parent, stem + suffix, int(total_digits)), {})[int(digits)] = path
        else:
            parts.append(Part(path.name, (path,)))
    for (_, label, total), shards in sets.items():
        first = shards[min(shards)]
        if len(shards) >= total:
            parts.append(Part(label, tuple(shards[number] for number in sorted(shards))))
        elif whole:
            missing = next(number for number in range(0 if 0 in shards else 1, total + 1) if number not in shards)
            name = _shard_name(first.name, missing)
            raise MissingFileError(
                f"The shard {name} is missing: {len(shards)} of {total} are here. Add the rest.", names=[name]
            )
        else:
            parts.append(Part(first.name, (first,), note=f"This is one shard of {total}; the others were not checked."))
    return parts


def _shard_name(sibling: str, number: int) -> str:
    """The name of the shard with this number, given that of another."""
    return re.sub(r"\d+(?=-of-)", lambda old: str(number).zfill(len(old[0])), sibling, flags=re.IGNORECASE)


def _keras_shards(files: list[Path]) -> list[Part]:
    """Group Keras's shards. It numbers those from 0, and the checkpoints of epochs from 1."""
    sets: dict[tuple[Path, str], dict[int, Path]] = {}
    for path in sorted(files):
        shard = _KERAS_SHARD.fullmatch(path.name)
        if shard:
            stem, digits, suffix = shard.groups()
            sets.setdefault((path.parent, stem + suffix), {})[int(digits)] = path
    note = "These Keras shards came without their .weights.json, so whether any is missing was not checked."
    return [
        Part(label, tuple(shards.values()), note=note)
        for (_, label), shards in sets.items()
        if list(shards) == list(range(len(shards)))
    ]


def _indexed_shards(index: Path) -> tuple[Path, ...]:
    """Find the shards that an index lists.

    They are looked up among its neighbours, so an index can name nothing outside its folder.
    """
    if index.stat().st_size > limits.HEADER_BYTES:
        raise NumstabError(f"{index.name} is larger than the limit of {limits.HEADER_BYTES:,} bytes for an index.")
    try:
        mapped = json.loads(index.read_bytes())["weight_map"].values()  # Keras lists several files for a layer
        listed = (name for files in mapped for name in (files if isinstance(files, list) else [files]))
        names = sorted({folded(name): name for name in listed}.items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise NumstabError(f"{index.name} is not a shard index: it should be JSON with a `weight_map`.") from error
    neighbours = {folded(path.name): path for path in index.parent.iterdir() if path.is_file()}
    missing = [name for key, name in names if key not in neighbours]
    if missing:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise MissingFileError(
            f"The shard {missing[0]} is missing{others}. {index.name} needs all its shards beside it.", names=missing
        )
    if not names:
        raise NumstabError(f"{index.name} lists no shards.")
    return tuple(neighbours[key] for key, _ in names)
