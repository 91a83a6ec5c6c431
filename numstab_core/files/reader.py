"""Tells a file's format from its first bytes, whatever it is called, and reads it or says why not."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from numstab_core.files import archive, limits, npy, safetensors, torch_save
from numstab_core.files.mapped import DamagedError, Region
from numstab_core.files.tensor import Entry, ReadOptions
from numstab_core.numerics.errors import NumstabError
from numstab_core.results import container

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".pth.tar", ".npy", ".npz")

_READABLE = "numstab reads safetensors, torch.save files, .npy and .npz"
# What is often found in a checkpoint's place, by how it starts.
_IMPOSTORS = {
    (b"version https://git-lfs",): "is a Git LFS pointer, not the weights. Run `git lfs pull`",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page, not the weights. Download the file itself, not its page",
    (container.MAGIC,): "holds saved results, not tensors. Open it alone in the dashboard, or with `load`",
    (b"\x1f\x8b",): "is compressed with gzip. Unpack it first",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"is a plain pickle, or is cut off. {_READABLE}",
}


def read_file(path: Path, options: ReadOptions) -> list[Entry]:
    try:
        entries = list(islice(_entries(Region.whole(path), options), limits.TENSORS + 2))
    except NumstabError:
        raise
    except OSError as error:
        raise NumstabError(f"{path.name} cannot be read: {error.strerror or error}.") from error
    # Readers unpack structures that the file supplies, and one of the wrong form raises one of the others.
    except (DamagedError, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        cause = error if isinstance(error, DamagedError) else "its structure is not what its format prescribes"
        raise NumstabError(f"{path.name} is cut off or damaged: {cause}. Copy or download it again.") from error
    if len(entries) > limits.TENSORS + 1:  # one may be its metadata
        raise NumstabError(f"{path.name} holds more tensors than the limit of {limits.TENSORS:,}.")
    return entries


def _entries(file: Region, options: ReadOptions) -> Iterator[Entry]:
    name, head = file.path.name, bytes(file.map()[:64])
    if not head:
        raise NumstabError(f"{name} is empty (0 bytes). Copy or download it again.")
    if head.startswith(npy.MAGIC):
        return iter([npy.read_array(file, options)])
    if head[8:9] == b"{" and head[7] == 0:
        return safetensors.read(file)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        members = archive.members(file, options.progress)
        if pickle_name := torch_save.pickle_member(members):
            return torch_save.read_archive(members, pickle_name, options)
        if members and not any(member.lower().endswith(".npy") for member in members):
            raise NumstabError(f"{name} is a zip archive, but neither a torch checkpoint nor an .npz. Unpack it first.")
        return npy.read_archive(members, options)
    if torch_save.LEGACY_MARK in head:
        return torch_save.read_legacy(file, options)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for starts, cause in _IMPOSTORS.items():
        if text.startswith(starts):
            raise NumstabError(f"{name} {cause}.")
    if len(head) < 16:
        raise DamagedError(f"it has only {len(head)} bytes")
    raise NumstabError(f"{name} is in an unknown format. {_READABLE}.")
