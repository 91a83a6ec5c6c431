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
    """The type of one of a graph's values, without its shape."""

    element: int  # a TensorProto.DataType
    is_tensor: bool = True  # else a sequence, an optional or a map


class Typing(NamedTuple):
    """The types of a node's outputs, and the positions of the inputs and outputs that follow it to 16 bits."""

    outputs: list[Type]
    narrowable_inputs: tuple[int, ...]
    narrowable_outputs: tuple[int, ...]


class _Signature(NamedTuple):
    """What an op's schema says of types."""

    inputs: list[str]  # each operand's type variable, or its fixed type
    outputs: list[str]
    allowed: dict[str, list[Type]]  # for each of those variables
    narrowable: frozenset[str]  # the variables that may be fp16


def declared_type(proto: Any) -> Type | None:
    """The type that a TypeProto declares, if any."""
    kind = proto.WhichOneof("value")
    if not kind:
        return None
    if kind == "tensor_type":
        return Type(proto.tensor_type.elem_type) if proto.tensor_type.elem_type else None
    inner = declared_type(getattr(proto, kind).elem_type) if kind in ("sequence_type", "optional_type") else None
    return Type(inner.element if inner else onnx.TensorProto.UNDEFINED, is_tensor=False)


@cache
def _parsed(text: str) -> Type:
    """The type that a schema writes as, say, "tensor(float16)" or "seq(tensor(int64))"."""
    name = text.rpartition("(")[2].rstrip(")").upper()
    return Type(getattr(onnx.TensorProto, name, 0), text.startswith("tensor("))


@cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    """All versions of each op's schema, by domain and name."""
    schemas: dict[tuple[str, str], list[Any]] = {}
    for schema in onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema():
        schemas.setdefault((schema.domain, schema.name), []).append(schema)
    return schemas


@cache
def _signature(domain: str, op: str, version: int) -> _Signature | None:
    """The op's signature in this version of its opset. None if onnxruntime does not have it."""
    old_enough = [schema for schema in _schemas().get((domain, op), ()) if schema.since_version <= version]
    if not old_enough:
        return None
    schema = max(old_enough, key=lambda schema: schema.since_version)
    inputs = [parameter.typeStr for parameter in schema.inputs]
    outputs = [parameter.typeStr for parameter in schema.outputs]
    constraints = {rule.type_param_str: list(map(_parsed, rule.allowed_type_strs)) for rule in schema.type_constraints}
    allowed = {variable: constraints.get(variable) or [_parsed(variable)] for variable in (*inputs, *outputs)}
    narrowable = set()
    if op not in _ALWAYS_WIDE:
        wide = {parameter.typeStr for parameter in schema.inputs if parameter.name in _WIDE_OPERANDS}
        narrowable = {variable for variable, types in allowed.items() if Type(FLOAT16) in types} - wide
    return _Signature(inputs=inputs, outputs=outputs, allowed=allowed, narrowable=frozenset(narrowable))


def is_known(node: Any, versions: Mapping[str, int]) -> bool:
    """Whether onnxruntime has a NodeProto's op. `versions` are the model's opsets, by domain."""
    return _signature(node.domain, node.op_type, versions.get(node.domain, 1)) is not None


def typing_of(
    node: Any, versions: Mapping[str, int], inputs: Sequence[Type | None], declared: Sequence[Type | None]
) -> Typing:
    """Works out the Typing of a NodeProto from its op's schema and the types of its inputs.

    `declared` has what the file says of each output. It is often stale, so it counts only as a last resort.
    """
    signature = _signature(node.domain, node.op_type, versions.get(node.domain, 1))
    assert signature
    input_variables = _variables(signature.inputs, len(inputs))
    output_variables = _variables(signature.outputs, len(declared))
    bound = {variable: type for variable, type in zip(input_variables, inputs, strict=True) if type}
    likely = _likely_elements(node, [*declared[:1], *inputs])
    outputs = [
        bound.get(variable) or _first_allowed(likely, signature.allowed[variable]) for variable in output_variables
    ]

    # An output whose type no input decides can be changed only where an attribute does.
    narrowable = signature.narrowable.intersection(output_variables if node.op_type == "Cast" else bound)
    if node.op_type in ANY_INPUT - {"Cast"} or not all(type.is_tensor for type in (*bound.values(), *outputs)):
        narrowable = frozenset()

    def narrowable_positions(variables: list[str], types: Sequence[Type | None]) -> tuple[int, ...]:
        return tuple(
            position
            for position, (variable, type) in enumerate(zip(variables, types, strict=True))
            if variable in narrowable and type and is_float(type)
        )

    return Typing(
        outputs=outputs,
        narrowable_inputs=narrowable_positions(input_variables, inputs),
        narrowable_outputs=narrowable_positions(output_variables, outputs),
    )


def _variables(in_schema: list[str], count: int) -> list[str]:
    """The type variable of each of a node's inputs or outputs. The schema's last one may be variadic."""
    return [in_schema[min(position, len(in_schema) - 1)] for position in range(count)]


def _likely_elements(node: Any, nearby: Sequence[Type | None]) -> list[int]:
    """The element types that an output may have if no input decides it, the likeliest first."""
    attributes = node.attribute
    elements = [attribute.i for attribute in attributes if attribute.name in TYPE_ATTRIBUTES and attribute.i]
    elements += [
        attribute.t.data_type for attribute in attributes if attribute.name == "value" and attribute.HasField("t")
    ]
    elements += [type.element for type in nearby if type]
    return [*elements, FLOAT]


def _first_allowed(elements: list[int], allowed: list[Type]) -> Type:
    return next((type for element in elements for type in allowed if type.element == element), allowed[0])


def is_float(type: Type) -> bool:
    """Whether it is a tensor of 32-bit or 16-bit floats. A float64 is left as it is, and so does not count."""
    return type.is_tensor and type.element in (FLOAT, FLOAT16, onnx.TensorProto.BFLOAT16)
