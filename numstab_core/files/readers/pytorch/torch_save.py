"""Reads what `torch.save` writes, zip or legacy, without torch and without running anything in it."""

import io
import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import starmap
from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.files import limits
from numstab_core.files.param_groups import ParamGroup, adam_group
from numstab_core.files.readers import inert_pickle
from numstab_core.files.readers.inert_pickle import PERSISTENT, Node
from numstab_core.files.readers.npy import array_entry
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import Region, stored_tensor, whole_numbers
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, skipped_meta, skipped_type
from numstab_core.numerics.arrays import DTYPES, WHOLE_DTYPES
from numstab_core.results.run import Skipped

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_MARK = _LEGACY_MAGIC.to_bytes(10, "little")

# Element type and width for each typed storage. Newer types use an untyped one and name the type apart.
_STORAGES = {
    "Double": ("float64", 8), "Float": ("float32", 4), "Half": ("float16", 2), "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8), "Int": ("int32", 4), "Short": ("int16", 2), "Char": ("int8", 1), "Byte": ("uint8", 1),
    "Bool": ("bool", 1), "ComplexFloat": ("complex64", 8), "ComplexDouble": ("complex128", 16), "QInt32": ("qint32", 4),
}  # fmt: skip
_DENSE = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"}
_WRAPPERS = {"_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor"}
_NOT_SCANNED = {
    "_rebuild_sparse_tensor": "a sparse tensor; save it with .to_dense() to scan it",
    "_rebuild_nested_tensor": "a nested tensor; save its parts with .unbind() to scan them",
    "_rebuild_qtensor": "quantised integer values, which a cast leaves alone",
}
_META, _ARRAYS = "_rebuild_meta_tensor_no_storage", {"_reconstruct", "_frombuffer"}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")  # left out of names, as `state_dict` does


def pickle_member(names: Iterable[str]) -> str | None:
    """The member that makes a zip archive a torch checkpoint."""
    return min((name for name in names if name.rpartition("/")[2] == "data.pkl"), key=len, default=None)


def read_archive(members: dict[str, Region], options: ReadOptions) -> Iterator[Entry]:
    """TorchScript archives are the same, with a second pickle for constants, which is all a frozen one has."""
    if (pickle_name := pickle_member(members)) is None:
        raise DamagedError("it has no data.pkl")
    folder = pickle_name.removesuffix("data.pkl")
    order = members.get(f"{folder}byteorder")
    for part in ("data", "constants"):
        if pickled := members.get(f"{folder}{part}.pkl"):
            storages = {name.removeprefix(f"{folder}{part}/"): region for name, region in members.items()}
            root = inert_pickle.load(io.BytesIO(pickled.whole_content(limits.HEADER_BYTES)))
            root = root if part == "data" else Node("dict", pairs=[part, root])
            yield from _entries(
                root, storages, order is not None and bytes(order.map()) == b"big", pickled.path.name, options
            )


def read_nested(file: Region, options: ReadOptions) -> Iterator[Entry]:
    """What `torch.save` wrote into a part of another file."""
    return read_archive(archive.members(file, options.progress), options)


def read_legacy(file: Region, options: ReadOptions) -> Iterator[Entry]:
    """Three pickles of preamble, the object, the storages' keys, then each storage after its element count."""
    with file.path.open("rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as stream:
        *_, root, keys = (inert_pickle.load(stream) for _ in range(5))
        position = stream.tell()
    references = (_storage(node) for _, node in leaves(root, _everything_but_storages, file.path.name))
    sizes = {key: count * width for key, _, width, count in references}
    storages = {}
    for key in keys.items:
        storages[key] = file.part(position + 8, sizes[key])
        position += 8 + sizes[key]
    return _entries(root, storages, False, file.path.name, options)


def _short_name(node: Any) -> str:
    return node.name.rpartition(".")[2] if isinstance(node, Node) else ""


def _storage(reference: Node) -> tuple[str, str, int, int]:
    """A storage's key, element type, element width and length."""
    _, kind, key, _device, count, *_ = reference.args
    if not isinstance(key, str) or not isinstance(count, int):
        raise DamagedError("a storage has no proper key or length")
    return key, *_STORAGES.get(_short_name(kind).removesuffix("Storage"), ("uint8", 1)), count


def _everything_but_storages(value: Any) -> Children | None:
    if not isinstance(value, Node):
        return [(None, part) for part in value] if isinstance(value, tuple) else ()
    if value.name == PERSISTENT and value.args[0] == "storage":
        return None
    return [(None, part) for part in (value.args, value.state, *value.pairs, *value.items)]


def _key_text(key: Any, index: int) -> str:
    if isinstance(key, tuple) and all(isinstance(part, str | int) for part in key):
        return ".".join(map(str, key))
    return str(key if isinstance(key, str | int | float) else index)


def _group(node: Node, name: str = "") -> ParamGroup | None:
    if node.name != "dict" or "betas" not in node.pairs[:64:2]:
        return None
    pairs = zip(node.pairs[::2], node.pairs[1::2], strict=False)
    settings = {key: item.items if _short_name(item) == "list" else item for key, item in pairs if isinstance(key, str)}
    return adam_group(name, settings) if "params" in settings else None


def _children(value: Any) -> Children | None:
    if isinstance(value, tuple):
        return [(str(index), item) for index, item in enumerate(value)]
    if not isinstance(value, Node):
        return ()
    kind, args = _short_name(value), value.args if isinstance(value.args, tuple) else ()
    if args and (
        kind in _DENSE or kind in _NOT_SCANNED or kind == _META or (kind in _ARRAYS and "numpy" in value.name)
    ):
        return None
    if _group(value):
        return None
    if args and kind in _WRAPPERS:
        return [(None, args[0])]
    if kind == "_rebuild_from_type_v2" and len(args) == 4:  # a tensor subclass, or a tensor with attributes
        return [(None, Node(getattr(args[0], "name", ""), args[2])), (None, args[3])]
    if kind == "OrderedDict" and args and isinstance(args[0], Node):  # as Python 2 pickled it
        return [(_key_text(pair.items[0], i), pair.items[1]) for i, pair in enumerate(args[0].items)]
    pairs = zip(value.pairs[::2], value.pairs[1::2], strict=False)
    states = value.state if isinstance(value.state, tuple) and len(value.state) == 2 else (value.state,)  # __slots__
    return [
        *((_key_text(key, index), item) for index, (key, item) in enumerate(pairs)),
        *((str(index), item) for index, item in enumerate(value.items)),
        *((None, state) for state in states),
        (None, args[0] if len(args) == 1 else args),
    ]


def _entries(
    root: Any, storages: dict[str, Region], big_endian: bool, source: str, options: ReadOptions
) -> Iterator[Entry]:
    def entry_at(keys: list[str], node: Node) -> Entry:
        name, kind = ".".join(key for key in keys if key not in _MODULE_PARTS), _short_name(node)
        if group := _group(node, name):
            return group
        if kind in _DENSE:
            entry = _dense_tensor(name, node.args, storages.get, big_endian)
            return replace(entry, role="buffer") if isinstance(entry, Tensor) and keys[-2:-1] == ["_buffers"] else entry
        if kind in _ARRAYS:
            return _numpy_array(name, node, options)
        return skipped_meta(name) if kind == _META else Skipped(name, _NOT_SCANNED[kind])

    entries = starmap(entry_at, leaves(root, _children, source))
    return within_view_limit(entries, sum(region.size for region in storages.values()), source)


def _dense_tensor(name: str, args: Any, find: Callable[[str], Region | None], big_endian: bool) -> Entry:
    reference, offset, shape, strides, *rest = args
    key, type_name, _, _ = _storage(reference)
    if len(rest) > 2 and isinstance(rest[2], Node):
        if "neg" in rest[2].pairs:
            return Skipped(name, "a lazily negated view; save it with .resolve_neg() to scan it")
        type_name = _short_name(rest[2]) if rest[2].name.startswith("torch.") else type_name
    if (dtype := (DTYPES | WHOLE_DTYPES).get(type_name)) is None:
        return skipped_type(name, type_name)
    if (data := find(key)) is None:
        raise DamagedError(f"the data of {name or 'its tensor'} is missing")
    (offset,) = whole_numbers([offset], f"the offset of {name}")
    shape, strides = whole_numbers(shape, f"the shape of {name}"), whole_numbers(strides, f"the strides of {name}")
    return stored_tensor(name, data, dtype, shape, strides, offset, big_endian)


def _numpy_array(name: str, node: Node, options: ReadOptions) -> Entry:
    if _short_name(node) == "_frombuffer":  # pickle protocol 5
        data, dtype, shape, order, *_ = node.args
        fortran = order == "F"
    else:
        _, shape, dtype, fortran, data, *_ = node.state
    if _short_name(data) == "encode":  # protocol 2 has no bytes, and spells them as text
        data = data.args[0]
    data = data.encode("latin-1") if isinstance(data, str) else bytes(data) if isinstance(data, bytearray) else data
    code = dtype.args[0]
    if not isinstance(code, str):  # ml_dtypes pickles the type itself
        return skipped_type(name, _short_name(code))
    shape = whole_numbers(shape, f"the shape of {name}")
    return array_entry(
        name, data if isinstance(data, bytes) else b"", dtype.state[1] + code, shape, fortran is True, options
    )
