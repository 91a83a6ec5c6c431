"""Reads the weights, constants and numbers in the graph of a .pt2 archive. `torch.export.load` can run code."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.readers.code_constants import constant, is_arithmetic, is_fused_norm
from numstab_core.files.readers.leftovers import other_member
from numstab_core.files.readers.pytorch import torch_save
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.nesting import prefixed
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, ReadOptions, Tensor, unread_meta, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES
from numstab_core.results.skipped import Skipped

# torch._export.serde.schema.ScalarType
TYPE_NAMES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32", 8: "float64",
    10: "complex64", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn", 30: "float8_e5m2",
    31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu", 34: "uint32", 35: "uint64",
}  # fmt: skip
_CONFIGS = ("_weights_config.json", "_constants_config.json")
# Before torch 2.9, the weights were one torch.save file.
_SAVED_WHOLE = ("serialized_state_dict.pt", "serialized_constants.pt", "weights/model.pt", "constants/model.pt")
_PROGRAM = re.compile(r"(?:^|/)(?:models/[^/]+|serialized_exported_program)\.json$")
_OWN_MEMBER = re.compile(r"data/(weights|constants|sample_inputs)/|serialized_example_inputs|\.json$")


@dataclass(frozen=True)
class ExportArchive:
    """What it takes to run the model in a .pt2 file. No tensor's values have been read yet."""

    program: dict[str, Any]  # its JSON
    tensors: dict[str, Entry]  # its parameters, buffers and constants. Tied ones are the same object.
    example_inputs: dict[str, Entry]  # by their paths in `(args, kwargs)`, such as "0.0" or "1.mask"


def open_archive(path: Path) -> ExportArchive:
    """Open a .pt2 file that holds one exported model. Call it inside `reading_file`."""
    file, options = FileRegion.whole(path), ReadOptions()
    members = archive.members(file, options.progress) if file.read(0, 4) in archive.MAGIC else {}
    programs = [member for name, member in members.items() if _PROGRAM.search(name)]
    configs = [name for name in members if name.endswith(_CONFIGS)]
    if len(programs) != 1 or not configs:
        raise NumstabError(
            f"{path.name} does not hold one model as `torch.export.save` writes it from torch 2.9 on. Export it again."
        )
    tensors: dict[str, Entry] = {}
    by_layout: dict[str, Entry] = {}
    big_endian = _is_big_endian(members)
    for config in configs:
        for name, info, data in _listed(config, members):
            entries = _listed_entries(name, info, data, big_endian, options)
            if info["use_pickle"]:
                entries = [Skipped(name, "it is a tensor subclass or a pickled object")]
            tensors[name] = by_layout.setdefault(json.dumps([config, info]), entries[0])
    saved_inputs = [member for name, member in members.items() if "/sample_inputs/" in name and member.size]
    inputs = torch_save.read_nested(saved_inputs[0], options) if saved_inputs else ()
    program = json.loads(programs[0].whole_content(limits.WHOLE_FILE_BYTES))
    return ExportArchive(program, tensors, {entry.name: entry for entry in inputs})


def holds_program(names: Iterable[str]) -> bool:
    return any(name.endswith((*_CONFIGS, *_SAVED_WHOLE)) for name in names)


def read(file: FileRegion, members: dict[str, FileRegion], options: ReadOptions) -> Iterator[Entry]:
    return within_view_limit(
        _entries(members, options), sum(member.size for member in members.values()), file.path.name
    )


def _is_big_endian(members: dict[str, FileRegion]) -> bool:
    return any(name.endswith("/byteorder") and region.read(0, 4) == b"big" for name, region in members.items())


def _listed(config: str, members: dict[str, FileRegion]) -> Iterator[tuple[str, dict[str, Any], FileRegion]]:
    """Yield the name, the description and the bytes of each tensor in the config at this path."""
    for name, info in json.loads(members[config].whole_content(limits.HEADER_BYTES))["config"].items():
        yield name, info, members[f"{config.rpartition('/')[0]}/{info['path_name']}"]


def _entries(members: dict[str, FileRegion], options: ReadOptions) -> Iterator[Entry]:
    big_endian = _is_big_endian(members)
    for path, member in members.items():
        if path.endswith(_SAVED_WHOLE) and member.size:
            yield from torch_save.read_nested(member, options)
        elif path.endswith(_CONFIGS):
            for name, info, data in _listed(path, members):
                yield from _listed_entries(name, info, data, big_endian, options)
        elif _PROGRAM.search(path):
            program = json.loads(member.whole_content(limits.WHOLE_FILE_BYTES))
            yield from _numbers_in(program["graph_module"]["graph"], "graph")
        elif not _OWN_MEMBER.search(path):
            other = other_member(path, member)
            if other.unread:
                yield other


def _numbers_in(graph: dict[str, Any], prefix: str) -> Iterator[Entry]:
    """Yield the numbers that the nodes of a graph compute with, and those of the branches and loops within it."""
    for index, node in enumerate(graph["nodes"]):
        op = node["target"].removeprefix("torch.ops.aten.").partition(".")[0]
        results = [output["as_tensor"]["name"] for output in node["outputs"] if "as_tensor" in output]
        types = [TYPE_NAMES.get(graph["tensor_values"][result]["dtype"], "") for result in results]
        has_whole_values = is_arithmetic(op) and any("float" in type_name for type_name in types)
        node_name = results[0] if results else f"{op}_{index}"
        for argument in node["inputs"]:
            name = f"{prefix}.{node_name}.{argument['name'] or 'argument'}"
            ((kind, value),) = argument["arg"].items()
            if kind == "as_graph":
                yield from _numbers_in(value["graph"], f"{prefix}.{value['name']}")
            elif kind == "as_floats":
                for position, number in enumerate(value):
                    yield from constant(f"{name}.{position}", float(number))
            elif (kind == "as_float" and not is_fused_norm(op)) or (kind == "as_int" and has_whole_values):
                yield from constant(name, float(value))  # an infinity is stored as text


def _listed_entries(
    name: str, info: dict[str, Any], data: FileRegion, big_endian: bool, options: ReadOptions
) -> list[Entry]:
    """The entries for one weight or constant that the archive's config lists."""
    if info["tensor_meta"] is None:
        return [Skipped(name, "a pickled object, which is never loaded", unread=data.size)]
    if info["use_pickle"]:  # a subclass, which may wrap several tensors
        return prefixed(name, torch_save.read_nested(data, options))
    entry = _tensor(name, data, info["tensor_meta"], big_endian)
    if isinstance(entry, Tensor) and not info["is_param"]:
        entry = replace(entry, role="buffer")
    return [entry]


def _tensor(name: str, data: FileRegion, tensor_meta: dict[str, Any], big_endian: bool) -> Entry:
    shape, strides, (offset,) = (
        whole_numbers([number["as_int"] for number in numbers], f"the layout of {name}")
        for numbers in (tensor_meta["sizes"], tensor_meta["strides"], [tensor_meta["storage_offset"]])
    )
    type_name = TYPE_NAMES.get(tensor_meta["dtype"], f"number {tensor_meta['dtype']}")
    if tensor_meta["device"]["type"] == "meta":
        return unread_meta(name, type_name, math.prod(shape))
    dtype = (DTYPES | UNMEASURED_DTYPES).get(type_name)
    if dtype is None:
        return unread_type(name, type_name, math.prod(shape))
    return stored_tensor(name, data, dtype, shape, strides, offset, big_endian)
