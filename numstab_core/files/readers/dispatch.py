"""Tells a file's format from its first bytes, or else from its name, and reads it or says why not."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers import (
    flax_msgpack,
    gguf_model,
    hdf5,
    leftovers,
    onnx_proto,
    polygraphy_outputs,
    safetensors,
)
from numstab_core.files.readers.arrays import arrow_table, npy
from numstab_core.files.readers.pickled import plain_pickle
from numstab_core.files.readers.pytorch import torch_distributed, torch_export, torch_save
from numstab_core.files.readers.text import text_table
from numstab_core.files.storage import archive, unpacking
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.nesting import prefixed
from numstab_core.files.tensor import Entry, ReadOptions
from numstab_core.results.storage import container

MODEL_SUFFIXES = (
    ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt.tar", ".tar", ".pt2", ".torchscript", ".gguf",
    torch_distributed.DATA_SUFFIX, onnx_proto.SUFFIX, ".h5", ".hdf5", ".keras", ".msgpack", ".nemo", ".tgz",
)  # fmt: skip
ARRAY_SUFFIXES = (".npy", ".npz", *plain_pickle.SUFFIXES)
TABLE_SUFFIXES = (*text_table.SUFFIXES, *arrow_table.SUFFIXES)
PLAIN_SUFFIXES = (*MODEL_SUFFIXES, *ARRAY_SUFFIXES, *TABLE_SUFFIXES)
SUFFIXES = (*PLAIN_SUFFIXES, *(suffix + packed for suffix in PLAIN_SUFFIXES for packed in unpacking.SUFFIXES))
_READABLE = (
    "numstab reads safetensors, torch, GGUF, ONNX, HDF5, Flax, Polygraphy, NumPy, pickle, Parquet and Feather files, "
    "and text in .csv or .txt"
)
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_HEAD_BYTES = 64

# What is often found in a checkpoint's place, by how it starts.
_IMPOSTORS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page, not the weights. Download the file itself, not its page",
    (container.MAGIC,): "holds saved results, not tensors. Open it alone in the dashboard, or with `load`",
}

# Reads what one call of a library's `save` wrote, and gives the rest of the file too.
ReadFirst = Callable[[FileRegion, ReadOptions], tuple[list[Entry], FileRegion]]


def read_file(path: Path, options: ReadOptions, owner: object = None) -> list[Entry]:
    """Read the entries of one file, in any format. Raises NumstabError, which names the file, if it cannot be read.

    `owner` keeps the file from being deleted, if it is a temporary one.
    """
    with reading_file(path.name):
        file = FileRegion.whole(path, owner)
        try:
            entries = list(islice(_entries(_decompressed(file, options), options), limits.TENSORS + 2))
        finally:
            file.check_unchanged()  # which is the true cause, if the file seemed damaged
    limits.check_count(len(entries) - 1, path.name)  # one may be its metadata
    return entries


def is_raw(path: Path) -> bool:
    """Whether a file is named as raw values are, and is in no format that says more."""
    if not path.name.lower().endswith(_RAW_SUFFIXES) or not path.is_file():
        return False
    with reading_file(path.name):
        file = FileRegion.whole(path)
        return not unpacking.is_compressed(file) and _choose_reader(file, ReadOptions()) is None


def _decompressed(file: FileRegion, options: ReadOptions) -> FileRegion:
    if not unpacking.is_compressed(file):
        return file
    is_text = unpacking.plain_name(file.path.name).lower().endswith(text_table.SUFFIXES)
    return unpacking.decompressed(file, options.progress, limits.TEXT_BYTES if is_text else None)


def _entries(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    name = file.path.name
    read = _choose_reader(file, options)
    if read:
        return read(file)
    if unpacking.plain_name(name).lower().endswith(_RAW_SUFFIXES):
        raise NumstabError(
            f"{name} is in no format that numstab knows. If it is raw values, it lacks their type and shape. Add them: "
            f'np.save("x.npy", np.fromfile("{name}", dtype).reshape(shape)).'
        )
    if file.size < 16:
        raise DamagedError(f"it has only {file.size} bytes")
    raise NumstabError(f"{name} is in an unknown format. {_READABLE}.")


def _choose_reader(file: FileRegion, options: ReadOptions) -> Callable[[FileRegion], Iterator[Entry]] | None:
    """Choose the function that reads this file. None if its format is unknown. A new format is added here."""
    name = file.path.name
    head = file.read(0, _HEAD_BYTES)
    ending = unpacking.plain_name(name).lower()
    if not head:
        raise NumstabError(f"{name} is empty (0 bytes). Copy or download it again.")
    if head.startswith(gguf_model.MAGIC):
        return gguf_model.read
    if safetensors.START.match(head):
        return safetensors.read
    if torch_distributed.MARK in head:
        return torch_distributed.read
    if head.startswith(archive.MAGIC) or _reader_of_first(file):
        return partial(_read_every_save, options=options)
    if hdf5.is_hdf5(file):
        return hdf5.read
    if head.startswith((arrow_table.PARQUET_MAGIC, arrow_table.FEATHER_MAGIC)):
        return partial(arrow_table.read, options=options)
    if polygraphy_outputs.START.match(head):
        return partial(polygraphy_outputs.read, options=options)
    check_is_no_impostor(file)
    if ending.endswith(onnx_proto.SUFFIX):
        return onnx_proto.read
    if ending.endswith(_RAW_SUFFIXES) and leftovers.is_binary(file):
        return None
    if ending.endswith(text_table.SUFFIXES):
        return text_table.read
    return flax_msgpack.read if ending.endswith(".msgpack") or flax_msgpack.START.match(head) else None


def check_is_no_impostor(file: FileRegion) -> None:
    """Raise NumstabError if the file is a Git LFS pointer, a web page or saved results, in place of weights."""
    text = file.read(0, _HEAD_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, cause in _IMPOSTORS.items():
        if text.startswith(starts):
            raise NumstabError(f"{file.path.name} {cause}.")


def _reader_of_first(file: FileRegion) -> ReadFirst | None:
    """Choose the reader for a file that starts with an .npy array, a pickle or a legacy `torch.save`."""
    head = file.read(0, _HEAD_BYTES)
    if head.startswith(npy.MAGIC):
        return npy.read_first
    if plain_pickle.START.match(head) and torch_save.LEGACY_MARK in head[:24]:
        return torch_save.read_legacy
    is_named_pickle = unpacking.plain_name(file.path.name).lower().endswith(plain_pickle.SUFFIXES)
    if plain_pickle.START.match(head) or (is_named_pickle and re.match(rb"[(c}\]]", head)):
        return plain_pickle.read_first
    return None


def _read_every_save(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    """Read all that was saved to a file.

    `np.save`, `pickle.dump` and `torch.save` can be called several times on one open file.
    """
    saves: list[list[Entry]] = []
    rest = file
    read_first = _reader_of_first(rest)
    while read_first:
        entries, rest = read_first(rest, options)
        saves.append(entries)
        limits.check_count(len(saves), file.path.name)
        read_first = _reader_of_first(rest)
    if rest.read(0, _HEAD_BYTES).startswith(archive.MAGIC):
        archives, rest = archive.split(rest)
        saves += [list(_archive_entries(zipped, options)) for zipped in archives]
    if len(saves) > 1:
        stem = Path(unpacking.plain_name(file.path.name)).stem
        saves = [prefixed(f"{stem}.{index}", entries) for index, entries in enumerate(saves)]
    return chain(*saves, leftovers.trailing(rest))


def _archive_entries(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    """Read a zip archive as what its members show it to be: a .pt2, a torch checkpoint, a .keras or an .npz."""
    members = archive.members(file, options.progress)
    if torch_export.holds_program(members):
        return torch_export.read(file, members, options)
    if torch_save.pickle_member(members):
        return torch_save.read_archive(members, options)
    weights = members.pop(hdf5.KERAS_MEMBER, None)
    if weights:
        others = (leftovers.other_member(name, member) for name, member in members.items())
        return chain(hdf5.read(weights), (other for other in others if other.unread))
    if "xl/workbook.xml" in members:
        raise NumstabError(f"{file.path.name} is a workbook. Save its sheet as CSV.")
    if members and not any(member.lower().endswith(".npy") for member in members):
        raise NumstabError(
            f"{file.path.name} is a zip archive of no known kind. If it holds dumps, end its name in .zip."
        )
    return npy.read_archive(members, options)
