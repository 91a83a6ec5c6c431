"""The type of each value, and which of a node's operands can be 16 bits, from the schemas that onnxruntime has.

ONNX's own inference stops at the first of onnxruntime's fused ops, and so leaves most of such a graph untyped.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from numstab_core.backends.onnx.library import FLOAT, FLOAT16, onnx, onnxruntime

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
RANDOM = frozenset("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split())
ANY_INPUT = frozenset(["Cast", "Shape", "Size"])  # they take a value in whichever type it has
# A quantised weight's scale would underflow, and a random node would draw other numbers.
_ALWAYS_WIDE = RANDOM | {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "EyeLike"}
_WIDE_OPERANDS = frozenset(["roi"])  # Resize's schema allows it in fp16, and its kernels do not


class Type(NamedTuple):
    element: int  # a TensorProto.DataType
    is_tensor: bool = True  # else a sequence, an optional or a map


class Typing(NamedTuple):
    outputs: list[Type]
    narrowable_inputs: tuple[int, ...]
    narrowable_outputs: tuple[int, ...]


class _Signature(NamedTuple):
    inputs: list[str]  # each operand's type variable, or its fixed type
    outputs: list[str]
    allowed: dict[str, list[Type]]
    narrowable: frozenset[str]


def declared_type(proto: Any) -> Type | None:
    """Of a TypeProto."""
    if (kind := proto.WhichOneof("value")) == "tensor_type":
        return Type(proto.tensor_type.elem_type) if proto.tensor_type.elem_type else None
    inner = declared_type(getattr(proto, kind).elem_type) if kind in ("sequence_type", "optional_type") else None
    return Type(inner.element if inner else 0, False) if kind else None


@cache
def _parsed(text: str) -> Type:
    """Such as "tensor(float16)" or "seq(tensor(int64))"."""
    name = text.rpartition("(")[2].rstrip(")").upper()
    return Type(getattr(onnx.TensorProto, name, 0), text.startswith("tensor("))


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


@cache
def _signature(domain: str, op: str, version: int) -> _Signature | None:
    versions = (schema for schema in _schemas().get((domain, op), ()) if schema.since_version <= version)
    if (schema := max(versions, key=lambda each: each.since_version, default=None)) is None:
        return None
    inputs, outputs = ([each.typeStr for each in side] for side in (schema.inputs, schema.outputs))
    allowed = {each.type_param_str: list(map(_parsed, each.allowed_type_strs)) for each in schema.type_constraints}
    allowed = {name: allowed.get(name) or [_parsed(name)] for name in (*inputs, *outputs)}
    wide = {each.typeStr for each in schema.inputs if each.name in _WIDE_OPERANDS}
    narrowable = {name for name, types in allowed.items() if Type(FLOAT16) in types} - wide
    return _Signature(inputs, outputs, allowed, frozenset(() if op in _ALWAYS_WIDE else narrowable))


def is_known(node: Any, versions: Mapping[str, int]) -> bool:
    return _signature(node.domain, node.op_type, versions.get(node.domain, 1)) is not None


def typing_of(
    node: Any, versions: Mapping[str, int], inputs: Sequence[Type | None], declared: Sequence[Type | None]
) -> Typing:
    """`declared` has what the file says of each output. It is often stale, so it counts only as a last resort."""
    signature = _signature(node.domain, node.op_type, versions.get(node.domain, 1))
    assert signature
    ins, outs = (
        [names[min(place, len(names) - 1)] for place in range(len(side))]  # the last may be variadic
        for names, side in ((signature.inputs, inputs), (signature.outputs, declared))
    )
    bound = {name: found for name, found in zip(ins, inputs, strict=True) if found}
    named = [each.i for each in node.attribute if each.name in TYPE_ATTRIBUTES and each.i]
    named += [each.t.data_type for each in node.attribute if each.name == "value" and each.HasField("t")]
    elements = [*named, *(each.element for each in (*declared[:1], *inputs) if each), FLOAT]

    def unbound(allowed: list[Type]) -> Type:
        return next((each for element in elements for each in allowed if each.element == element), allowed[0])

    outputs = [bound.get(name) or unbound(signature.allowed[name]) for name in outs]
    # An output whose type no input decides can be changed only where an attribute does.
    variables = signature.narrowable.intersection(outs if node.op_type == "Cast" else bound)
    if node.op_type in ANY_INPUT - {"Cast"} or not all(each.is_tensor for each in (*bound.values(), *outputs)):
        variables = frozenset()

    def places(names: list[str], types: Sequence[Type | None]) -> tuple[int, ...]:
        pairs = enumerate(zip(names, types, strict=True))
        return tuple(place for place, (name, found) in pairs if name in variables and found and is_float(found))

    return Typing(outputs, places(ins, inputs), places(outs, outputs))


def is_float(found: Type) -> bool:
    """Of 32 bits or 16. A float64 is left as it is."""
    return found.is_tensor and found.element in (FLOAT, FLOAT16, onnx.TensorProto.BFLOAT16)
