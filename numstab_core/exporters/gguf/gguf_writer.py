"""Writes a model under a Precision as a GGUF file, through the gguf library, one tensor at a time."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.precision.operand_rounding import rounded_with_grid
from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.base.progress import Progress
from numstab_core.engine.precision import LayerFormats
from numstab_core.exporters.gguf.gguf_layout import PLAIN_TYPES, FileTensor, GgufLayout
from numstab_core.files.llama_cpp.architectures import TRANSPOSED
from numstab_core.files.readers.gguf_model import ARCHITECTURE, DEFAULT_ALIGNMENT, NUMBER_TYPES
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.ggml.grid import GgmlGrid
from numstab_core.numerics.ggml.packing import packed
from numstab_core.numerics.scaled.targets import Target, bytes_in, parse_target

_VALUE_TYPES = {dtype: gguf.GGUFValueType(code) for code, dtype in NUMBER_TYPES.items()}


def write_gguf(path: Path, layout: GgufLayout, layers: Mapping[str, LayerFormats], progress: Progress) -> None:
    """Write the file. A layer that is not among `layers` keeps its stored type, and all else is in fp32."""
    formats = tensor_formats(layout, layers)
    weights = layout.model.state_dict()
    with _with_header(path, layout, formats) as writer:
        for values in layout.constants.values():
            writer.write_tensor_data(values)
        for index, (tensor, format) in enumerate(zip(layout.tensors, formats, strict=True)):
            progress(index / len(formats), f"Writing {tensor.name}")
            weight = weights[tensor.weight]
            if isinstance(format, Format):
                writer.write_tensor_data(_plain(tensor, as_array(in_memory(weight).float()), format))
            else:
                writer.write_tensor_data(_quantised(tensor, weight, layers[tensor.weight]))


def tensor_formats(layout: GgufLayout, layers: Mapping[str, LayerFormats]) -> list[Target]:
    """The format of each of the layout's tensors."""
    by_weight: dict[str, Target] = {layer.weight: layout.wide for layer in layout.layers}
    by_weight |= {name: parse_target(formats.weights.format) for name, formats in layers.items() if formats.weights}
    return [by_weight.get(tensor.weight, FP32) for tensor in layout.tensors]


def bytes_beside_layers(layout: GgufLayout) -> int:
    """The size of all else in the file: its header with the vocabulary, and the tensors that are always in fp32."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "header")
        with _with_header(path, layout, tensor_formats(layout, {})):
            pass
        sizes = [path.stat().st_size, *(values.nbytes for values in layout.constants.values())]
    in_layers = {layer.weight for layer in layout.layers}
    sizes += [tensor.bytes_in(FP32) for tensor in layout.tensors if tensor.weight not in in_layers]
    return sum(math.ceil(size / DEFAULT_ALIGNMENT) * DEFAULT_ALIGNMENT for size in sizes)


@contextmanager
def _with_header(path: Path, layout: GgufLayout, formats: list[Target]) -> Iterator[Any]:
    """Write all that comes before the tensors' data, and give the writer."""
    with closing(gguf.GGUFWriter(path, layout.metadata[ARCHITECTURE])) as writer:
        for key, value in layout.metadata.items():
            if key != ARCHITECTURE:
                _add_metadata(writer, key, value)
        writer.add_file_type(_file_type(layout.tensors, formats))
        for name, values in layout.constants.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        for tensor, format in zip(layout.tensors, formats, strict=True):
            size = bytes_in(format, tensor.shape)
            writer.add_tensor_info(
                tensor.name, tensor.shape, FP32.dtype, size, gguf.GGMLQuantizationType[_type_name(format)]
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        yield writer


def _add_metadata(writer: Any, key: str, value: Any) -> None:
    if isinstance(value, str):
        writer.add_string(key, value)
    elif isinstance(value, list):
        writer.add_array(key, value)
    elif isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), _VALUE_TYPES[value.dtype])
    elif value.size:
        writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, _VALUE_TYPES[value.dtype])


def _type_name(format: Target) -> str:
    return PLAIN_TYPES[format] if isinstance(format, Format) else format.name


def _file_type(tensors: list[FileTensor], formats: list[Target]) -> int:
    """What programs show as the file's quantisation: the type of most of its weights."""
    weights = Counter[str]()
    for tensor, format in zip(tensors, formats, strict=True):
        weights[_type_name(format)] += tensor.size
    ((name, _),) = weights.most_common(1)
    types = gguf.LlamaFileType.__members__
    return int(next(types[known] for known in (f"MOSTLY_{name}", f"MOSTLY_{name}_M", f"ALL_{name}") if known in types))


def _plain(tensor: FileTensor, values: NDArray[Any], format: Format) -> NDArray[Any]:
    """A weight as the file has it. What would overflow saturates, since the caller has refused or kept all else."""
    values = values[:, tensor.rows] if values.ndim == 3 else values
    for change in tensor.changes:
        values = change.apply(values)
    if format is not FP32:
        values = values.clip(-format.largest, format.largest)
    return np.ascontiguousarray(values, format.dtype).view(np.uint8)


def _quantised(tensor: FileTensor, weight: Any, formats: LayerFormats) -> NDArray[np.uint8]:
    matrices = []
    for index in range(tensor.shape[0] if len(tensor.shape) == 3 else 1):
        grid, rounded = rounded_with_grid(weight, formats, index)
        assert isinstance(grid, GgmlGrid)
        rows = packed(grid, rounded.numpy())[tensor.rows]
        for change in tensor.changes:
            if change is not TRANSPOSED:  # a layer's matrix has a row for each output already
                rows = change.apply(rows)
        matrices.append(rows)
    return np.concatenate(matrices)
