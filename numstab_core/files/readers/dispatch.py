"""Tells a file's format from its first bytes, or else from its name, and reads it or says why not."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from numstab_core.base.damaged import DamagedError, blaming
from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers import flax_msgpack, gguf_model, hdf5, npy, onnx_model, polygraphy_outputs, safetensors
from numstab_core.files.readers.pytorch import torch_distributed, torch_export, torch_save
from numstab_core.files.readers.text import text_table
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import Region
from numstab_core.files.tensor import Entry, ReadOptions
from numstab_core.results import container

NUMPY_SUFFIXES = (".npy", ".npz")
MODEL_SUFFIXES = (
    ".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".pt2", ".torchscript", torch_distributed.DATA_SUFFIX,
    ".gguf", onnx_model.SUFFIX, ".h5", ".hdf5", ".keras", ".msgpack",
)  # fmt: skip
SUFFIXES = (*MODEL_SUFFIXES, *NUMPY_SUFFIXES, *text_table.SUFFIXES)
_READABLE = (
    "numstab reads safetensors, torch, GGUF, ONNX, HDF5, Flax, Polygraphy and NumPy files, and text in .csv or .txt"
)

# What is often found in a checkpoint's place, by how it starts.
_IMPOSTORS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page, not the weights. Download the file itself, not its page",
    (container.MAGIC,): "holds saved results, not tensors. Open it alone in the dashboard, or with `load`",
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it first",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"is a plain pickle, or is cut off. {_READABLE}",
}


def read_file(path: Path, options: ReadOptions, owner: object = None) -> list[Entry]:
    """`owner` keeps the file from being deleted, if it is a temporary one."""
    with blaming(path.name):
        entries = list(islice(_entries(Region.whole(path, owner), options), limits.TENSORS + 2))
    limits.check_count(len(entries) - 1, path.name)  # one may be its metadata
    return entries


def _entries(file: Region, options: ReadOptions) -> Iterator[Entry]:
    name, head = file.path.name, bytes(file.map()[:64])
    if not head:
        raise NumstabError(f"{name} is empty (0 bytes). Copy or download it again.")
    if head.startswith(npy.MAGIC):
        return iter([npy.read_array(file, options)])
    if head.startswith(gguf_model.MAGIC):
        return gguf_model.read(file)
    if head[8:9] == b"{" and head[7] == 0:
        return safetensors.read(file)
    if head.startswith(archive.MAGIC):
        return _archive_entries(file, options)
    if head.startswith(hdf5.MAGIC):
        return hdf5.read(file)
    if torch_save.LEGACY_MARK in head:
        return torch_save.read_legacy(file, options)
    if torch_distributed.MARK in head:
        return torch_distributed.read(file)
    if polygraphy_outputs.START.match(head):
        return polygraphy_outputs.read(file, options)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, cause in _IMPOSTORS.items():
        if text.startswith(starts):
            raise NumstabError(f"{name} {cause}.")
    if name.lower().endswith(onnx_model.SUFFIX):
        return onnx_model.read(file)
    if name.lower().endswith(text_table.SUFFIXES):
        return text_table.read(file)
    if flax_msgpack.START.match(head) or name.lower().endswith(".msgpack"):
        return flax_msgpack.read(file)
    if len(head) < 16:
        raise DamagedError(f"it has only {len(head)} bytes")
    raise NumstabError(f"{name} is in an unknown format. {_READABLE}.")


def _archive_entries(file: Region, options: ReadOptions) -> Iterator[Entry]:
    members = archive.members(file, options.progress)
    if torch_export.holds_program(members):
        return torch_export.read(file, members, options)
    if torch_save.pickle_member(members):
        return torch_save.read_archive(members, options)
    if hdf5.KERAS_MEMBER in members:
        return hdf5.read(members[hdf5.KERAS_MEMBER])
    if "xl/workbook.xml" in members:
        raise NumstabError(f"{file.path.name} is a workbook. Save its sheet as CSV.")
    if members and not any(member.lower().endswith(".npy") for member in members):
        raise NumstabError(
            f"{file.path.name} is a zip archive of no known kind. If it holds dumps, end its name in .zip."
        )
    return npy.read_archive(members, options)
