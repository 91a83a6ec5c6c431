"""ONNX: DequantizeLinear nodes, and ONNX Runtime's X_quantized with X_scale and X_zero_point. The graph leads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from numstab_core.files.quantised import scales
from numstab_core.files.quantised.entries import decoded_tensor, for_activations, left_unread, unknown_layout
from numstab_core.files.quantised.lazy_array import LazyArray, Shape, from_flat, looked_up, unpacked
from numstab_core.files.quantised.stored_weight import FP8, WIDE_FLOATS, DecodedWeight, UnknownLayoutError
from numstab_core.files.tensor import Tensor, VerbatimTensor
from numstab_core.results.skipped import Skipped

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}

_NARROW = (*PACKED_BITS, "int8", "uint8", "int16", "uint16")
_ELEMENTS = {"float4_e2m1fn": "fp4", "float8_e4m3fn": "fp8_e4m3"}
_SUFFIX = "_quantized"
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Constant:
    """A tensor that an ONNX file stores, with the type and the shape that the graph gives it."""

    entry: Tensor | Skipped  # for a packed type, its bytes
    type: str
    shape: Shape

    def values(self) -> LazyArray:
        if not isinstance(self.entry, Tensor | VerbatimTensor) or 0 in self.shape:
            raise UnknownLayoutError(f"{self.entry.name} cannot be read")
        stored = from_flat(self.entry.read, self.entry.shape)
        bits = PACKED_BITS.get(self.type)
        if not bits:
            return stored
        fields = unpacked(stored, 8, bits, math.prod(self.shape))
        if self.type.startswith("float"):
            return looked_up(fields, scales.E2M1).reshaped(self.shape)
        return (scales.signed(fields, bits) if self.type.startswith("int") else fields).reshaped(self.shape)


@dataclass(frozen=True)
class _Use:
    """How the graph turns one tensor of codes into values."""

    parts: tuple[str, ...]  # the codes, the scale and perhaps the zero point
    axis: int | None
    block: int = 0


def dequantised(constants: dict[str, Constant], nodes: Sequence[Any]) -> list[Tensor | Skipped]:
    """Each quantised weight in place of its codes. What cannot be decoded is kept whole, as unread."""
    result = {name: constant.entry for name, constant in constants.items()}
    uses: dict[str, set[_Use]] = {}
    for use in _dequantize_nodes(constants, nodes):
        uses.setdefault(use.parts[0], set()).add(use)
    uses |= {use.parts[0]: {use} for use in _by_name(constants, nodes) if use.parts[0] not in uses}

    for codes, (use, *others) in uses.items():
        parts = [constants[name].entry for name in use.parts if name in constants]
        try:
            if others:
                raise UnknownLayoutError("the graph dequantises it in more than one way")
            name = codes if codes.removesuffix(_SUFFIX) in constants else codes.removesuffix(_SUFFIX)
            result[codes] = decoded_tensor(name, _decoded(use, constants), parts)
        except UnknownLayoutError as error:
            result |= {part.name: left_unread(part, unknown_layout(str(error))) for part in parts}
    for name in {name for code_uses in uses.values() for use in code_uses for name in use.parts[1:]}:
        if name in constants and result[name] is constants[name].entry:
            del result[name]

    for node in nodes:
        inputs = [name for name in node.input if name in result and result[name] is constants[name].entry]
        if any(_is_codes(name, constants[name], node) for name in inputs):
            reason = unknown_layout(f"numstab does not read the weights of {node.op_type:.40}")
            result |= {name: left_unread(result[name], reason) for name in inputs}
        elif "quantizelinear" in node.op_type.lower() or node.op_type.startswith("QLinear"):
            operands = [result[name] for name in inputs if name != node.input[0]]
            result |= {scale.name: for_activations(scale) for scale in operands if isinstance(scale, Tensor)}
    return list(result.values())


def _dequantize_nodes(constants: dict[str, Constant], nodes: Sequence[Any]) -> Iterator[_Use]:
    for node in nodes:
        if node.op_type == "DequantizeLinear" and len(node.input) > 1 and node.input[0] in constants:
            settings = {attribute.name: attribute.i for attribute in node.attribute}
            yield _Use(tuple(filter(None, node.input)), settings.get("axis", 1), settings.get("block_size", 0))


def _by_name(constants: dict[str, Constant], nodes: Sequence[Any]) -> Iterator[_Use]:
    """Find quantised weights by ONNX Runtime's names.

    The op that takes the codes says along which axis their scales run.
    """
    takers = {name: node.op_type for node in nodes for name in node.input}
    for name in constants:
        stem = name.removesuffix(_SUFFIX)
        if stem != name and f"{stem}_scale" in constants and f"{stem}_zero_point" in constants:
            op = takers.get(name, "")
            axis = None
            if "MatMul" in op or "Attention" in op:
                axis = -1
            elif "Conv" in op:
                axis = 0
            yield _Use((name, f"{stem}_scale", f"{stem}_zero_point"), axis)


def _decoded(use: _Use, constants: dict[str, Constant]) -> DecodedWeight:
    if len(use.parts) < 2 or any(name not in constants for name in use.parts):
        raise UnknownLayoutError("its scale or zero point is computed by the graph")
    codes, scale, *zeros = (constants[name] for name in use.parts)
    if codes.type not in (*_NARROW, *FP8, "int32") or scale.type not in (*WIDE_FLOATS, "float8_e8m0fnu"):
        raise UnknownLayoutError(f"it has {codes.type} codes with a {scale.type} scale")
    values = codes.values()
    lengths = _lengths(use, codes.shape, scale.shape)
    factors, *offsets = (scales.per_block(part.values(), codes.shape, lengths) for part in (scale, *zeros[:1]))
    element = _ELEMENTS.get(codes.type, codes.type.replace("float8", "fp8"))
    return scales.in_blocks(scales.scaled(values, factors, *offsets), element, lengths)


def _lengths(use: _Use, shape: Shape, scale_shape: Shape) -> Shape:
    """The sides of the block that one scale covers."""
    if math.prod(scale_shape) == 1:
        return shape
    fitting = [axis for axis, size in enumerate(shape) if (size,) == scale_shape]
    axis = fitting[0] if use.axis is None and len(fitting) == 1 else use.axis
    if axis is None or not -len(shape) <= axis < len(shape) or use.block < 0:
        raise UnknownLayoutError("the axis of its scales is not known")
    along, across = (use.block, (1,) * len(shape)) if use.block else (1, shape)
    return tuple(along if index == axis % len(shape) else size for index, size in enumerate(across))


def _is_codes(name: str, constant: Constant, node: Any) -> bool:
    """Whether a node's input is a quantised weight. Zero points and masks of 0 and 1 are narrow integers too."""
    size = math.prod(constant.shape)
    if name.endswith(_SUFFIX) or (constant.type in PACKED_BITS and size > 1 and name == node.input[0]):
        return True
    if constant.type not in _NARROW or size < 2 or (len(constant.shape) < 2 and not node.op_type.startswith("MatMul")):
        return False
    sample = constant.values().read(0, min(size, _SAMPLE))
    return bool(node.domain) or bool(((sample != 0) & (sample != 1)).any())
