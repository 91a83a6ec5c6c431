"""Finds the bytes of torch's storages, which a pickle refers to but does not hold."""

from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.files.readers.pickled import inert_pickle
from numstab_core.files.readers.pickled.inert_pickle import PickledObject, short_name
from numstab_core.files.storage.mapped import FileRegion, part_of

# Element type and width for each typed storage. Newer types use an untyped one and name the type apart.
_STORAGES = {
    "Double": ("float64", 8), "Float": ("float32", 4), "Half": ("float16", 2), "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8), "Int": ("int32", 4), "Short": ("int16", 2), "Char": ("int8", 1), "Byte": ("uint8", 1),
    "Bool": ("bool", 1), "ComplexFloat": ("complex64", 8), "ComplexDouble": ("complex128", 16), "QInt32": ("qint32", 4),
}  # fmt: skip
_COUNT_BYTES = 8


def describe_storage(reference: PickledObject) -> tuple[str, str, int, int]:
    """A storage's key, element type, element width and length."""
    _, kind, key, _device, count, *_ = reference.args
    if not isinstance(key, str) or not isinstance(count, int):
        raise DamagedError("a storage has no proper key or length")
    type_name, width = _STORAGES.get(short_name(kind).removesuffix("Storage"), ("uint8", 1))
    return key, type_name, width, count


def is_storage(value: Any) -> bool:
    is_reference = isinstance(value, PickledObject) and value.name == inert_pickle.PERSISTENT
    return is_reference and isinstance(value.args, tuple) and value.args[:1] == ("storage",)


def read_legacy(data: FileRegion | bytes) -> tuple[Any, dict[str, FileRegion | bytes], int]:
    """The object that a legacy `torch.save` wrote, its storages, and where it ends.

    There are three pickles of preamble, the object, the storages' keys, then each storage after its element count.
    """
    pickles = [inert_pickle.load(data)]
    while len(pickles) < 5:
        pickles.append(inert_pickle.load(data, pickles[-1].end))
    *_, saved, keys = pickles
    sizes = {key: count * width for key, _, width, count in map(describe_storage, filter(is_storage, saved.references))}
    storages = {}
    position = keys.end
    for key in keys.root.items:
        storages[key] = part_of(data, position + _COUNT_BYTES, sizes[key])
        position += _COUNT_BYTES + sizes[key]
    return saved.root, storages, position
