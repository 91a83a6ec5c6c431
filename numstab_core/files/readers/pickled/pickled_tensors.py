"""Walks what a pickle describes, and makes an entry of each torch tensor and NumPy array in it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numstab_core.base.damaged import DamagedError
from numstab_core.files.param_groups import ParamGroup, adam_group
from numstab_core.files.readers.code_constants import PythonCode
from numstab_core.files.readers.leftovers import FEWEST_BYTES, unread_bytes
from numstab_core.files.readers.pickled import pickled_arrays, torch_storages
from numstab_core.files.readers.pickled.inert_pickle import PickledObject, bytes_in, short_name
from numstab_core.files.storage.mapped import FileRegion, size_of, whole_numbers
from numstab_core.files.storage.nesting import Children, leaves
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, unread_meta, unread_tensor, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES
from numstab_core.results.skipped import Skipped

Storages = Mapping[str, FileRegion | bytes]

_DENSE = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"}
_WRAPPERS = {
    "_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor",
    "_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor",
}  # fmt: skip
_SPARSE, _NESTED, _QUANTISED = "_rebuild_sparse_tensor", "_rebuild_nested_tensor", "_rebuild_qtensor"
_META, _SUBCLASS = "_rebuild_meta_tensor_no_storage", "_rebuild_from_type_v2"
_INLINE_STORAGE = "_load_from_bytes"  # outside `torch.save`, a storage pickles itself as a legacy file
_TORCH_LEAVES = {*_DENSE, _SPARSE, _NESTED, _QUANTISED, _META, _INLINE_STORAGE}
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")  # left out of names, as `state_dict` does


@dataclass(frozen=True)
class _Floats:
    """The floats of a long list, as one leaf."""

    values: list[float]


def tensors_in(
    root: Any,
    storages: Storages,
    file: FileRegion,
    options: ReadOptions,
    big_endian: bool = False,
    with_lists: bool = False,
) -> Iterator[Entry]:
    """Yield an entry for each tensor and array in a loaded pickle.

    `with_lists` takes long lists of floats for tensors too. In a torch checkpoint they are logs.
    """
    # So that every name of a tensor has the same identity. Each leaf is held, or its id could be used again.
    made: dict[int, tuple[Any, Entry]] = {}

    def entries() -> Iterator[Entry]:
        for keys, leaf in leaves(root, partial(_children, with_lists=with_lists), file.path.name):
            name = ".".join(key for key in keys if key not in _MODULE_PARTS)
            if id(leaf) not in made:
                made[id(leaf)] = leaf, _entry(name, leaf, storages, big_endian, options)
            entry = made[id(leaf)][1]
            entry = entry if entry.name == name else replace(entry, name=name)
            if isinstance(entry, Tensor) and keys[-2:-1] == ["_buffers"]:
                entry = replace(entry, role="buffer")
            elif isinstance(entry, Skipped) and keys and keys[-1].endswith("_extra_state"):
                entry = replace(entry, unread=0)  # a module's own bookkeeping, which no cast touches
            yield entry

    return within_view_limit(entries(), file.size + sum(map(size_of, storages.values())), file.path.name)


def _key_text(key: Any, index: int) -> str:
    if isinstance(key, tuple) and all(isinstance(part, str | int) for part in key):
        return ".".join(map(str, key))
    return str(key if isinstance(key, str | int | float) else index)


def _group(node: PickledObject, name: str = "") -> ParamGroup | None:
    if node.name != "dict" or "betas" not in node.pairs[:64:2]:
        return None
    pairs = zip(node.pairs[::2], node.pairs[1::2], strict=False)
    settings = {key: item.items if short_name(item) == "list" else item for key, item in pairs if isinstance(key, str)}
    return adam_group(name, settings) if "params" in settings else None


def _numbered(items: list[Any] | tuple[Any, ...], with_floats: bool) -> list[tuple[str | None, Any]]:
    """A sequence's items under their indices, after one leaf for all its floats if they are taken for a tensor."""
    children: list[tuple[str | None, Any]] = [(str(index), item) for index, item in enumerate(items)]
    floats = pickled_arrays.floats_in(items) if with_floats else []
    return [(None, _Floats(floats)), *children] if floats else children


def _children(value: Any, with_lists: bool) -> Children | None:
    """What is inside a pickled value, by key. None for a leaf, such as a tensor, and nothing for any other value."""
    if isinstance(value, _Floats | Tensor | Skipped):
        return None
    content = None if isinstance(value, str) else bytes_in(value)
    if content is not None:
        first_byte = content.read(0, 1) if isinstance(content, FileRegion) else content[:1]
        is_json = first_byte == b"{"  # as tokenizers pickle
        return None if size_of(content) >= FEWEST_BYTES and not is_json else ()
    if isinstance(value, tuple):
        return _numbered(value, with_lists)
    if not isinstance(value, PickledObject):
        return ()
    kind = short_name(value)
    args = value.args if isinstance(value.args, tuple) else ()
    if pickled_arrays.is_array(value):
        objects = pickled_arrays.objects_in(value)
        if objects is None:
            return None
        return [(None, objects[0])] if value.state[1] == () else _numbered(objects, with_floats=True)
    if (args and kind in _TORCH_LEAVES) or torch_storages.is_storage(value) or _group(value):
        return None
    if value.name in pickled_arrays.OTHER_ARRAYS:
        return None
    if value.name.startswith("jax") and kind == "_reconstruct_array":  # it wraps the parts of a NumPy array
        return [(None, PickledObject(args[0].name, args[1], args[2]))]
    if args and kind in _WRAPPERS:
        attributes = (_children(args[3], with_lists) or ()) if kind.endswith("_with_state") else ()
        return [(None, args[0]), *(child for child in attributes if child[0] != "data")]  # which is the tensor again
    if kind == _SUBCLASS and len(args) == 4:  # a tensor subclass, or a tensor with attributes
        return [(None, PickledObject(getattr(args[0], "name", ""), args[2])), (None, args[3])]
    if kind == "reduce_graph_module" and args and isinstance(args[0], PickledObject):  # torch.fx pickles its code
        fields = zip(args[0].pairs[::2], args[0].pairs[1::2], strict=False)
        code = PythonCode("code", next((str(item) for key, item in fields if key == "_code"), ""))
        return [(None, args[0]), *((entry.name, entry) for entry in code.entries)]
    if kind == "OrderedDict" and args and isinstance(args[0], PickledObject):  # as Python 2 pickled it
        return [(_key_text(pair.items[0], i), pair.items[1]) for i, pair in enumerate(args[0].items)]
    pairs = zip(value.pairs[::2], value.pairs[1::2], strict=False)
    states = value.state if isinstance(value.state, tuple) and len(value.state) == 2 else (value.state,)  # __slots__
    return [
        *((_key_text(key, index), item) for index, (key, item) in enumerate(pairs)),
        *_numbered(value.items, with_lists),
        *((None, state) for state in states),
        (None, args[0] if len(args) == 1 else args),
    ]


def _entry(name: str, leaf: Any, storages: Storages, big_endian: bool, options: ReadOptions) -> Entry:
    if isinstance(leaf, Tensor | Skipped):
        return leaf
    if isinstance(leaf, _Floats):
        return pickled_arrays.float_list(name, leaf.values)
    content = bytes_in(leaf)
    if content is not None:
        return unread_bytes(name, size_of(content))
    if pickled_arrays.is_array(leaf):
        return pickled_arrays.array(name, leaf, options)
    if leaf.name in pickled_arrays.OTHER_ARRAYS:
        return pickled_arrays.other_array(name, leaf)
    if short_name(leaf) in _DENSE:
        return _dense_tensor(name, leaf, storages, big_endian)
    return _group(leaf, name) or _unread_tensor(name, leaf, storages)


def _storage(reference: PickledObject, storages: Storages) -> tuple[FileRegion | bytes | None, str, int]:
    """A storage's bytes, element type and length."""
    if short_name(reference) == _INLINE_STORAGE:
        reference, storages, _ = torch_storages.read_legacy(bytes_in(reference.args[0]) or b"")
    key, type_name, _, count = torch_storages.describe_storage(reference)
    return storages.get(key), type_name, count


def _dense_tensor(name: str, node: PickledObject, storages: Storages, big_endian: bool) -> Entry:
    reference, offset, shape, strides, *rest = node.args
    data, type_name, _ = _storage(reference, storages)
    shape, strides = whole_numbers(shape, f"the shape of {name}"), whole_numbers(strides, f"the strides of {name}")
    if len(rest) > 2 and isinstance(rest[2], PickledObject):
        if "neg" in rest[2].pairs:
            reason = "a lazily negated view; save it with .resolve_neg() to scan it"
            return unread_tensor(name, reason, type_name, math.prod(shape))
        type_name = short_name(rest[2]) if rest[2].name.startswith("torch.") else type_name
    dtype = (DTYPES | UNMEASURED_DTYPES).get(type_name)
    if dtype is None:
        return unread_type(name, type_name, math.prod(shape))
    if data is None:
        raise DamagedError(f"the data of {name or 'its tensor'} is missing")
    (offset,) = whole_numbers([offset], f"the offset of {name}")
    return stored_tensor(name, data, dtype, shape, strides, offset, big_endian)


def _unread_tensor(name: str, node: PickledObject, storages: Storages) -> Skipped:
    """Make the entry for a torch tensor that is not dense, or for a bare storage, with how many values it has."""

    def count(shape: Any) -> int:
        return math.prod(whole_numbers(shape, f"the shape of {name}"))

    def unread(reason: str, values: PickledObject) -> Skipped:
        return unread_tensor(name, reason, _storage(values.args[0], storages)[1], count(values.args[2]))

    kind = short_name(node)
    if kind == _META:
        return unread_meta(name, short_name(node.args[0]), count(node.args[1]))
    if kind == _QUANTISED:
        return unread_type(name, "qint", count(node.args[2]))
    if kind == _NESTED:
        return unread("a nested tensor; save its parts with .unbind() to scan them", node.args[0])
    if kind == _SPARSE:  # its indices come first
        *_, values = (part for part in node.args[1] if short_name(part) in _DENSE)
        return unread("a sparse tensor; save it with .to_dense() to scan it", values)
    return Skipped(name, "a bare storage; save it as a tensor to scan it", unread=_storage(node, storages)[2])
