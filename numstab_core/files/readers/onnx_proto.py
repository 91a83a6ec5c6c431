"""Reads the initializers and constants of an ONNX model through the onnx library."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from numstab_core.base.damaged import DamagedError, reading_file
from numstab_core.base.extras import import_extra
from numstab_core.files import limits
from numstab_core.files.quantised.layouts.onnx_qdq import PACKED_BITS, Constant, dequantised
from numstab_core.files.storage.mapped import FileRegion, whole_numbers
from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.storage.view_limit import within_view_limit
from numstab_core.files.tensor import Entry, Tensor, VerbatimTensor, unread_type
from numstab_core.numerics.arrays import DTYPES, UNMEASURED_DTYPES
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Role

SUFFIX = ".onnx"
_WORTH_FINDING = 64  # bytes; less may stay in memory


def _library() -> Any:
    return import_extra("onnx", "onnx", "Reading ONNX")


def parse_onnx_model(content: bytes) -> Any:
    """Parse a file's content as an ONNX model. Raises DamagedError if it is not one."""
    model = _library().ModelProto()
    protobuf = import_extra("google.protobuf.message", "onnx", "Reading ONNX")
    try:
        model.ParseFromString(content)
    except (protobuf.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError("it is not a whole ONNX model") from error
    if not model.HasField("graph"):
        raise DamagedError("it holds no graph")
    return model


def _held(attribute: Any, single: str, repeated: str) -> list[Any]:
    """All values of one type in an attribute, which has a field for a single one and a field for a list."""
    values = list(getattr(attribute, repeated))
    if attribute.HasField(single):
        values.insert(0, getattr(attribute, single))
    return values


def _graphs(model: Any) -> Iterator[Any]:
    """The main graph and the bodies of functions, each after the branches and loops within it."""

    def within(graph: Any) -> Iterator[Any]:
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            for inner in _held(attribute, "g", "graphs"):
                yield from within(inner)
        yield graph

    return (graph for top in (model.graph, *model.functions) for graph in within(top))


def _tensors(graph: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield a graph's stored tensors in the file's order, each with its name.

    With each comes whether it is the graph's own arithmetic, such as a mask's value or an epsilon.
    """
    for node in graph.node:
        is_constant = node.op_type in ("Constant", "ConstantOfShape")
        for attribute in node.attribute if node.output else ():  # ONNX-ML keeps a model's weights in these
            name = node.output[0] if is_constant else f"{node.output[0]}.{attribute.name}"
            if attribute.HasField("t"):
                yield name, attribute.t, len(attribute.t.dims) < 2
            elif attribute.floats or (is_constant and attribute.HasField("f")):
                values = np.array(attribute.floats or attribute.f, np.float32)
                yield name, _library().numpy_helper.from_array(values), True
    for tensor in getattr(graph, "initializer", ()):
        yield tensor.name, tensor, all(size == 1 for size in tensor.dims)


def _sparse(graph: Any) -> Iterator[Skipped]:
    attributes = (attribute for node in graph.node for attribute in node.attribute)
    in_nodes = (attribute.sparse_tensor for attribute in attributes if attribute.HasField("sparse_tensor"))
    for tensor in (*in_nodes, *getattr(graph, "sparse_initializer", ())):
        yield Skipped(str(tensor.values.name), "a sparse tensor", unread=max(math.prod(tensor.values.dims), 1))


def _external(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data} if tensor.data_location else {}


def external_region(file: FileRegion, tensor: Any) -> FileRegion | None:
    """Find a tensor's bytes, if they are in another file. Raises NumstabError unless that is in this one's folder."""
    external = _external(tensor)
    if not external:
        return None
    whole = file.neighbour(external["location"])
    offset = int(external.get("offset", 0))
    with reading_file(whole.path.name):
        return whole.part(offset, int(external.get("length", whole.size - offset)))


def tensors_within(attributes: Iterable[Any]) -> Iterator[Any]:
    """Every tensor of a node's attributes, at any depth."""
    for attribute in attributes:
        sparse_tensors = _held(attribute, "sparse_tensor", "sparse_tensors")
        yield from _held(attribute, "t", "tensors")
        for graph in _held(attribute, "g", "graphs"):
            sparse_tensors += graph.sparse_initializer
            yield from graph.initializer
            for node in graph.node:
                yield from tensors_within(node.attribute)
        for sparse in sparse_tensors:
            yield sparse.values
            yield sparse.indices


def data_files(path: Path) -> set[Path]:
    """The files in which the ONNX model at this path keeps its external data."""
    with reading_file(path.name):
        model = parse_onnx_model(FileRegion.whole(path).whole_content(limits.WHOLE_FILE_BYTES))
        externals = (_external(tensor) for graph in _graphs(model) for _, tensor, _ in _tensors(graph))
        return {path.parent / external["location"] for external in externals if external}


class _Storage:
    """Finds where each tensor's bytes lie."""

    def __init__(self, file: FileRegion) -> None:
        self.files = {"": file}  # the model's own, and by their paths those of its external data
        self.content = file.whole_content(limits.WHOLE_FILE_BYTES)
        self._position = 0

    def constant(self, name: str, tensor: Any) -> Constant:
        dtype = _library().helper.tensor_dtype_to_np_dtype(tensor.data_type)
        shape = whole_numbers(list(tensor.dims), name)
        bits = PACKED_BITS.get(dtype.name)
        if bits:
            entry = stored_tensor(name, self._bytes(tensor), np.dtype("u1"), (-(-math.prod(shape) * bits // 8),))
        elif dtype.name in DTYPES | UNMEASURED_DTYPES:
            entry = stored_tensor(name, self._bytes(tensor), dtype, shape)
        else:
            is_text = dtype.kind == "O"
            entry = unread_type(name, dtype.name, 0 if is_text else math.prod(shape))
        return Constant(entry, dtype.name, shape)

    def _bytes(self, tensor: Any) -> FileRegion | bytes:
        region = external_region(self.files[""], tensor)
        if region is not None:
            self.files.setdefault(str(region.path), FileRegion.whole(region.path))
            return region
        helper = _library().numpy_helper
        raw: bytes = tensor.raw_data or helper.from_array(helper.to_array(tensor)).raw_data
        if len(raw) < _WORTH_FINDING or not tensor.HasField("raw_data"):
            return raw
        # The library does not say where the bytes lie. Finding them lets its copy go, and workers read them.
        offset = self.content.find(raw, self._position)
        if offset < 0:
            offset = self.content.find(raw)
        if offset < 0:
            return raw
        self._position = offset + len(raw)
        return self.files[""].part(offset, len(raw))


def read(file: FileRegion) -> Iterator[Entry]:
    storage = _Storage(file)
    graphs = list(_graphs(parse_onnx_model(storage.content)))
    constants: dict[str, Constant] = {}
    arithmetic = set()
    uses = Counter[str]()
    for name, tensor, is_arithmetic in (stored for graph in graphs for stored in _tensors(graph)):
        uses[name] += 1  # branches and functions may each use a name
        unique = str(name) if uses[name] == 1 else f"{name} ({uses[name]})"
        constants[unique] = storage.constant(unique, tensor)
        if is_arithmetic:
            arithmetic.add(unique)
    entries: list[Entry] = [entry for graph in graphs for entry in _sparse(graph)]
    for entry in dequantised(constants, [node for graph in graphs for node in graph.node]):
        if entry.name not in arithmetic:
            entries.append(entry)
        elif isinstance(entry, Tensor):
            entries.append(_as_arithmetic(entry))
        elif entry.unread or constants[entry.name].type in DTYPES:  # shapes and axes would only bury the rest
            entries.append(entry)
    return within_view_limit(entries, sum(region.size for region in storage.files.values()), file.path.name)


def _as_arithmetic(tensor: Tensor) -> Entry:
    """Mark a constant of the graph's arithmetic as a buffer. An infinite one is only copied."""
    if tensor.size == 1 and np.isinf(tensor.read(0, 1)).all():
        reason = "an infinite constant, as for a mask, which a cast leaves as it is"
        return VerbatimTensor(tensor.name, reason, tensor.shape, tensor.format.dtype, tensor.read)
    return replace(tensor, role=Role.BUFFER.value)
