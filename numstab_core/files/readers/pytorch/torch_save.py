"""Reads what `torch.save` writes, zip or legacy, without torch and without running anything in it."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.files import limits
from numstab_core.files.readers import leftovers
from numstab_core.files.readers.code_constants import PythonCode, constant
from numstab_core.files.readers.pickled import inert_pickle, torch_storages
from numstab_core.files.readers.pickled.inert_pickle import PickledObject
from numstab_core.files.readers.pickled.pickled_tensors import tensors_in
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.tensor import Entry, ReadOptions

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_MARK = _LEGACY_MAGIC.to_bytes(10, "little")
_OWN_MEMBER = re.compile(r"(data|constants|code|\.data)/.*|(data|constants|traced_inputs|bytecode)\.pkl|[\w.]*version")


def pickle_member(names: Iterable[str]) -> str | None:
    """The member that makes a zip archive a torch checkpoint."""
    return min((name for name in names if name.rpartition("/")[2] == "data.pkl"), key=len, default=None)


def read_archive(members: dict[str, FileRegion], options: ReadOptions) -> Iterator[Entry]:
    """Read the members of a zip that `torch.save` wrote.

    TorchScript archives are the same, with code and a second pickle for constants, which is all a frozen one has.
    """
    pickle_name = pickle_member(members)
    if pickle_name is None:
        raise DamagedError("it has no data.pkl")
    folder = pickle_name.removesuffix("data.pkl")
    byte_order = members.get(f"{folder}byteorder")
    big_endian = byte_order is not None and byte_order.read(0, 4) == b"big"
    sources = [
        PythonCode(name[len(folder) : -len(".py")].replace("/", "."), member.whole_content(limits.HEADER_BYTES))
        for name, member in members.items()
        if name.startswith(f"{folder}code/") and name.endswith(".py")
    ]
    used_attributes = {attribute for source in sources for attribute in source.attributes}
    for part in ("data", "constants"):
        pickled = members.get(f"{folder}{part}.pkl")
        if pickled:
            pickled.check_size(limits.HEADER_BYTES)
            storages = {name.removeprefix(f"{folder}{part}/"): region for name, region in members.items()}
            root = inert_pickle.load(pickled).root
            if part == "constants":
                root = PickledObject("dict", pairs=[part, root])
            yield from tensors_in(root, storages, pickled, options, big_endian)
            if used_attributes:
                for keys, number in leaves(root, _attributes, pickled.path.name):
                    if isinstance(number, float) and used_attributes.intersection(keys[-1:]):
                        yield from constant(".".join(keys), number)
    for source in sources:
        yield from source.entries
    for name, member in members.items():
        if name.startswith(folder) and _OWN_MEMBER.fullmatch(name, len(folder)):
            continue
        other = leftovers.other_member(name, member)
        if other.unread:
            yield other


def _attributes(value: Any) -> Children | None:
    """The attributes of a scripted module, by name. None for a float, which is a leaf."""
    if not isinstance(value, PickledObject):
        return None if isinstance(value, float) else ()
    return [
        (None, value.state),
        *((str(key), item) for key, item in zip(value.pairs[::2], value.pairs[1::2], strict=False)),
    ]


def read_nested(file: FileRegion, options: ReadOptions) -> Iterator[Entry]:
    """What `torch.save` wrote into a part of another file."""
    return read_archive(archive.members(file, options.progress), options)


def read_legacy(file: FileRegion, options: ReadOptions) -> tuple[list[Entry], FileRegion]:
    """Read what one call of the legacy `torch.save` wrote. Returns its entries, and the rest of the file."""
    root, storages, end = torch_storages.read_legacy(file)
    return list(tensors_in(root, storages, file.part(0, 0), options)), file.after(end)
