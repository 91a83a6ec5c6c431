"""Reads the initializers of an ONNX model, and its large constants, through the onnx library."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numstab_core.base.damaged import DamagedError, blaming
from numstab_core.base.extras import extra_library
from numstab_core.files import limits
from numstab_core.files.storage.mapped import Region, stored_tensor, whole_numbers
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, unread_type
from numstab_core.numerics.arrays import DTYPES, WHOLE_DTYPES
from numstab_core.results.run import Skipped

SUFFIX = ".onnx"


def _library() -> Any:
    return extra_library("onnx", "onnx", "Reading ONNX")


def _graph(content: bytes) -> Any:
    model = _library().ModelProto()
    try:
        model.ParseFromString(content)
    except Exception as error:
        raise DamagedError("it is not a whole ONNX model") from error
    if not model.HasField("graph"):
        raise DamagedError("it holds no graph")
    return model.graph


def _tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    """In the file's order. Scalars and vectors in Constant nodes are the graph's own arithmetic, not weights."""
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "Constant" and len(attribute.t.dims) > 1:
                yield node.output[0], attribute.t
            for inner in (*[attribute.g] * attribute.HasField("g"), *attribute.graphs):
                yield from _tensors(inner)
    yield from ((tensor.name, tensor) for tensor in graph.initializer)


def _external(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data} if tensor.data_location else {}


def data_files(path: Path) -> set[Path]:
    with blaming(path.name):
        graph = _graph(Region.whole(path).whole_content(limits.WHOLE_FILE_BYTES))
        return {path.parent / found["location"] for _, tensor in _tensors(graph) if (found := _external(tensor))}


def read(file: Region) -> Iterator[Entry]:
    onnx, content, position = _library(), file.whole_content(limits.WHOLE_FILE_BYTES), 0
    graph, files = _graph(content), {"": file}
    entries: list[Entry] = [Skipped(t.values.name, "a sparse tensor") for t in graph.sparse_initializer]
    for name, tensor in _tensors(graph):
        dtype, shape = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), whole_numbers(list(tensor.dims), name)
        data: Region | bytes
        if dtype.name not in DTYPES | WHOLE_DTYPES:
            entries.append(unread_type(str(name), dtype.name, 1))
            continue
        if external := _external(tensor):
            whole = files.setdefault(external["location"], file.neighbour(external["location"]))
            offset = int(external.get("offset", 0))
            with blaming(whole.path.name):
                data = whole.part(offset, int(external.get("length", whole.size - offset)))
        elif (raw := tensor.raw_data) and (found := content.find(raw, position)) >= 0:
            # The library does not say where the bytes lie. Finding them lets its copy go, and workers map them.
            data, position = file.part(found, len(raw)), found + len(raw)
        else:
            data = onnx.numpy_helper.to_array(tensor).tobytes()
        entries.append(stored_tensor(str(name), data, dtype, shape))
    return within_view_limit(entries, sum(region.size for region in files.values()), file.path.name)
