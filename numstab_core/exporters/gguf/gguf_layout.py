"""What a model's GGUF file holds: its metadata, and each tensor with its name, its layout and its size."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.engine.precision import LayerFormats, Operand, WeightLayout
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind
from numstab_core.exporters.gguf.named_mixes import ModelShape, format_in_mix, head_format, main_format
from numstab_core.files.llama_cpp.architectures import TRANSPOSED, Change, changes_to, sizes_in
from numstab_core.files.llama_cpp.tensor_names import EMBEDDING, HEAD, Place
from numstab_core.files.readers.gguf_model import DEFAULT_ALIGNMENT, GgufMetadata, layout_settings
from numstab_core.models.sources.gguf.gguf_model import activations_with
from numstab_core.numerics.formats import FORMATS, FP32, Format
from numstab_core.numerics.scaled.targets import GGML_FORMATS, GgmlFormat, Target, bytes_in

PLAIN_TYPES = {FP32: "F32", FORMATS["fp16"]: "F16", FORMATS["bf16"]: "BF16"}
_SMALLEST_BLOCK = 32
# The mean of the times to generate and to read a prompt, measured on llama.cpp's AVX2 kernels. Blocks of 32 with a
# fifth bit or an offset are slow to unpack.
_TIMES = {
    "Q3_K": 1.05,
    "IQ4_XS": 1.1,
    "IQ4_NL": 1.05,
    "Q4_0": 1.05,
    "Q4_K": 1.0,
    "Q4_1": 1.7,
    "Q5_0": 1.8,
    "Q5_K": 1.15,
    "Q5_1": 2.2,
    "Q6_K": 1.1,
    "Q8_0": 1.4,
}
_TIME_UNQUANTISED = 1.9
_KINDS = (LayerKind.LINEAR, LayerKind.EXPERTS, LayerKind.HEAD, LayerKind.EMBEDDING)  # all else must be in fp32


@dataclass(frozen=True)
class FileTensor:
    """One of the file's tensors, with where it comes from."""

    name: str
    weight: str  # the model's name for it
    shape: tuple[int, ...]  # in the file, with the length of a row last
    changes: tuple[Change, ...]
    rows: slice  # of each of the weight's matrices, since the experts' gate and up are two tensors

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bytes_in(self, format: Target) -> int:
        """With the padding that follows it."""
        return math.ceil(bytes_in(format, self.shape) / DEFAULT_ALIGNMENT) * DEFAULT_ALIGNMENT


@dataclass(frozen=True)
class GgufLayout:
    """Says how one model is laid out in a GGUF file. `layout_for` makes it, and `quantize` and `convert` ask it."""

    model: Any
    metadata: GgufMetadata
    places: Mapping[str, Place]  # of each weight that is written, by the model's name for it
    wide: Format  # of the layers that are not quantised: the one that the model is stored in
    constants: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # tensors that come from its settings
    notes: tuple[str, ...] = ()

    @cached_property
    def tensors(self) -> list[FileTensor]:
        weights = self.model.state_dict()
        return [tensor for name in self.places for tensor in self._tensors_of(name, tuple(weights[name].shape))]

    def _tensors_of(self, weight: str, shape: tuple[int, ...]) -> Iterator[FileTensor]:
        names = self.places[weight].names
        for index, name in enumerate(names):
            changes = tuple(changes_to(name, layout_settings(self.metadata)))
            if len(names) > 1:
                experts, rows, columns = shape[0], shape[1] // len(names), shape[2]
                yield FileTensor(
                    name, weight, (experts, rows, columns), changes, slice(index * rows, (index + 1) * rows)
                )
            else:
                is_depthwise = len(shape) == 3 and shape[1] == 1  # a convolution, which is stored as a matrix
                stored = shape[::2] if is_depthwise else shape[::-1] if TRANSPOSED in changes else shape
                yield FileTensor(name, weight, stored, changes, slice(None))

    def tensors_of(self, layer: Layer) -> list[FileTensor]:
        return [tensor for tensor in self.tensors if tensor.weight == layer.weight]

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers that the file may hold in fewer bits than fp32."""
        return [layer for layer in layers_of(self.model) if layer.part in _KINDS and layer.weight in self.places]

    @cached_property
    def ties(self) -> dict[str, str]:
        """The head's weight with the embedding's, if the file has one tensor for both."""
        names = {tensor.name: tensor.weight for tensor in self.tensors}
        heads = [layer.weight for layer in layers_of(self.model) if layer.part is LayerKind.HEAD]
        return {} if HEAD in names else dict.fromkeys(heads, names[EMBEDDING])

    def is_head(self, layer: Layer) -> bool:
        return layer.part is LayerKind.HEAD or layer.weight in self.ties.values()

    def is_positions(self, layer: Layer) -> bool:
        """Whether it is GPT-2's table of positions, which llama.cpp's own tools leave in fp32."""
        return self.places[layer.weight].names == ("position_embd.weight",)

    def format_for(self, layer: Layer, wanted: Target) -> Target | None:
        """The format that llama.cpp would give a layer in place of the wanted one. None if it takes no blocks."""
        if not isinstance(wanted, GgmlFormat):
            return wanted
        changes = self.tensors_of(layer)[0].changes
        is_by_output = layer.form in (WeightLayout.ROWS, WeightLayout.STACKED_ROWS) or TRANSPOSED in changes
        keeps_rows = is_by_output and all(change.moves_only_rows or change is TRANSPOSED for change in changes)
        columns = layer.matrices[2]
        return wanted.for_row(columns) if keeps_rows and columns % _SMALLEST_BLOCK == 0 else None

    def format_in_mix(self, layer: Layer, mix: str, is_uniform: bool = False) -> Target:
        """The format that llama-quantize gives a layer in a mix such as Q4_K_M.

        With `is_uniform`, `mix` is one format, which all layers get but the head and the table of positions.
        """
        tensor = self.tensors_of(layer)[0].name
        if self.is_positions(layer):
            return FP32
        if self.is_head(layer):
            wanted = head_format(main_format(mix))
        else:
            wanted = mix if is_uniform else format_in_mix(mix, tensor, self._shape)
        return self.format_for(layer, GGML_FORMATS[wanted]) or FORMATS["fp16"]

    @cached_property
    def _shape(self) -> ModelShape:
        sizes = sizes_in(layout_settings(self.metadata))
        heads = sizes.get("attention.head_count", 1)
        queries_per_key = heads // sizes.get("attention.head_count_kv", heads)
        return ModelShape(
            sizes.get("block_count", 1),
            queries_per_key,
            sizes.get("expert_count", 0),
            sizes.get("expert_used_count", 0),
        )

    def bytes_of(self, layer: Layer, format: Target) -> int:
        return sum(tensor.bytes_in(format) for tensor in self.tensors_of(layer))

    def time_of(self, layer: Layer, format: Target) -> float:
        """What a layer adds to llama.cpp's time for a token, in units of one weight in Q4_K."""
        if layer.part is LayerKind.EMBEDDING and not self.is_head(layer):
            return 0.0
        share = self._shape.share_of_experts_used if layer.part is LayerKind.EXPERTS else 1.0
        return layer.size * share * _TIMES.get(format.name, _TIME_UNQUANTISED)

    def formats_of(self, layer: Layer, format: Target) -> LayerFormats:
        """A layer with its weights in a format, and its inputs as llama.cpp then rounds them."""
        inputs = None if layer.part is LayerKind.EMBEDDING and not self.is_head(layer) else activations_with(format)
        return LayerFormats(Operand(format.name), inputs, layer.form.value)
