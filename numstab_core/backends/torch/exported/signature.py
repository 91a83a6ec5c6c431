"""What an exported model takes and gives: the nests of its arguments and outputs, and the sizes that it accepts."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from numstab_core.backends.torch.exported.nodes import dtype_numbered
from numstab_core.backends.torch.exported.size_expressions import parsed, symbols_in, value_of
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.damaged import DamagedError
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.engine.name_guesses import is_auxiliary_output

Keys = tuple[Any, ...]  # the way to a leaf in a nest
_ADVICE = "Give inputs that fit, or export it with other `dynamic_shapes`."


@dataclass(frozen=True)
class Nest:
    """A container among the arguments or the outputs. It is built as a dict or a tuple, whatever its class."""

    class_name: str
    children: dict[Any, "Nest | None"]  # None for a leaf
    is_sequence: bool

    def leaves(self) -> Iterator[Keys]:
        for key, child in self.children.items():
            yield from ((key, *keys) for keys in (child.leaves() if child else [()]))

    def filled(self, leaves: Iterator[Any]) -> Any:
        """The container with these leaves. As for the original, transformers' auxiliary outputs do not count."""
        items = {key: child.filled(leaves) if child else next(leaves) for key, child in self.children.items()}
        if self.is_sequence:
            return list(items.values()) if self.class_name == "builtins.list" else tuple(items.values())
        main = next((key for key in ("logits", "last_hidden_state") if key in items), None)
        if main and self.class_name.startswith("transformers."):
            return {key: item for key, item in items.items() if key == main or not is_auxiliary_output(key)}
        return items


def _nest(spec: dict[str, Any], tuple_fields: Mapping[str, Any]) -> Nest | None:
    """Reads one of pytree's specs. Its context has the keys of a dict, or the name of a named tuple."""
    if spec["type"] is None:
        return None
    children = [_nest(child, tuple_fields) for child in spec["children_spec"]]
    if spec["type"] == "collections.namedtuple":
        keys = tuple_fields.get(spec["context"], {}).get("field_names")
    else:
        keys = json.loads(spec["context"]) if str(spec["context"]).startswith("[") else None
    if keys and isinstance(keys[0], list):  # a dataclass lists its fields, and then those that are None
        keys = keys[0]
    has_keys = keys is not None and len(keys) == len(children)
    return Nest(spec["type"], dict(zip(keys, children, strict=True) if has_keys else enumerate(children)), not has_keys)


class Signature:
    """Turns a caller's arguments into the graph's inputs, and the graph's outputs into what the model returns."""

    def __init__(self, program: dict[str, Any], label: str) -> None:
        module = program["graph_module"]
        described = module["module_call_graph"][0]["signature"]
        tuple_fields = module.get("treespec_namedtuple_fields", {})
        arguments = _nest(json.loads(described["in_spec"])[1], tuple_fields)
        if arguments is None:
            raise DamagedError("it does not describe its arguments")
        self._arguments = arguments
        self._outputs = _nest(json.loads(described["out_spec"])[1], tuple_fields)
        positional, keywords = (list(nest.children) if nest else [] for nest in arguments.children.values())
        names = described.get("forward_arg_names") or [f"input_{index}" for index in positional]
        self.names: list[str] = [*names[: len(positional)], *keywords]
        self._label = label
        self._tensors = module["graph"]["tensor_values"]
        self._ranges = program["range_constraints"]
        self._guards = {text: parsed(text) for text in program.get("guards_code", ())}
        specs = [spec for spec in module["signature"]["input_specs"] if spec.keys() & {"user_input", "constant_input"}]
        self._leaves = dict(zip(arguments.leaves(), specs, strict=True))

    def example(self, tensors: Mapping[str, Tensor]) -> Batch | None:
        """The inputs that it was exported with, given the stored tensors by their paths. None if some are missing."""
        leaves = []
        for keys, spec in self._leaves.items():
            tensor = tensors.get(".".join(map(str, keys)))
            if tensor is None and _is_variable(spec):
                return None
            leaves.append(_constant(spec) if tensor is None else tensor)
        args, kwargs = self._arguments.filled(iter(leaves))
        return Batch(args, kwargs)

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The graph's inputs by name. Raises NumstabError unless the graph holds for these arguments."""
        given = dict(zip(self.names, args, strict=False)) | kwargs
        if len(args) > len(self.names) or not given.keys() <= set(self.names):
            raise NumstabError(f"{self._label} takes only {listed(self.names)}, as it was exported.")
        inputs, symbols = {}, dict[str, int]()
        for keys, spec in self._leaves.items():
            name = self._name_of(keys)
            value = _leaf(given, (name, *keys[2:]))
            if not _is_variable(spec):
                if value is not None and (isinstance(value, Tensor) or value != _constant(spec)):
                    raise NumstabError(f"{self._label} was exported for {name}={_constant(spec)!r} alone.")
            elif value is None:
                raise NumstabError(f"{self._label} needs {listed(self.names)}, but {name} is missing.")
            else:
                inputs[_graph_name(spec)] = value
                if _graph_name(spec) in self._tensors:
                    self._check_tensor(name, value, self._tensors[_graph_name(spec)], symbols)
        self._check_guards(given, inputs)
        return inputs

    def returned(self, outputs: list[Any]) -> Any:
        return self._outputs.filled(iter(outputs)) if self._outputs else outputs[0]

    def largest_sizes(self, batch: Batch) -> list[tuple[int, float]]:
        """For each axis of each input: its size in the batch, and the largest that the graph accepts."""
        sizes: list[tuple[int, float]] = []
        given = dict(zip(self.names, batch.args, strict=False)) | batch.kwargs
        for keys, spec in self._leaves.items():
            meta = self._tensors.get(_graph_name(spec)) if _is_variable(spec) else None
            if meta:
                shape = _leaf(given, (self._name_of(keys), *keys[2:])).shape
                sizes += zip(shape, map(self._largest, meta["sizes"]), strict=False)
        return sizes

    def _name_of(self, keys: Keys) -> str:
        return self.names[keys[1]] if keys[0] == 0 else str(keys[1])

    def _largest(self, size: dict[str, Any]) -> float:
        if "as_int" in size:
            return int(size["as_int"])
        tree = parsed(size["as_expr"]["expr_str"])
        largest = {symbol: self._ranges.get(symbol, {}).get("max_val") for symbol in symbols_in(tree)}
        return value_of(tree, largest) or math.inf

    def _check_tensor(self, name: str, tensor: Any, meta: dict[str, Any], symbols: dict[str, int]) -> None:
        """Checks an input against its exported type and sizes, and notes the free sizes that it settles."""
        dtype = dtype_numbered(meta["dtype"])
        if not isinstance(tensor, Tensor) or tensor.is_floating_point() != dtype.is_floating_point:
            raise NumstabError(f"{self._label} takes a tensor of {str(dtype).removeprefix('torch.')} as {name}.")
        shape = list(tensor.shape)
        if len(shape) != len(meta["sizes"]) or not all(map(self._fits, shape, meta["sizes"], [symbols] * len(shape))):
            wanted = ", ".join(str(size.get("as_int", "free")) for size in meta["sizes"])
            raise NumstabError(
                f"{self._label} does not take the shape {shape} for {name}. It was exported for [{wanted}], where a "
                f"free size may have limits, or be tied to another. {_ADVICE}"
            )

    def _fits(self, size: int, exported: dict[str, Any], symbols: dict[str, int]) -> bool:
        if "as_int" in exported:
            return bool(size == exported["as_int"])
        tree = parsed(exported["as_expr"]["expr_str"])
        for symbol in set(symbols_in(tree)) - symbols.keys():  # torch allows only a * symbol + b
            offset, at_one = (value_of(tree, symbols | {symbol: number}) for number in (0, 1))
            if offset is None or at_one in (None, offset):
                return bool(size == exported["as_expr"]["hint"]["as_int"])
            symbols[symbol] = (size - offset) // (at_one - offset)
            limits = self._ranges.get(symbol, {})
            least = limits.get("min_val") or 0
            # A least size of 2 is only torch's way to keep 0 and 1 out of its reasoning.
            if not (least if least > 2 else 0) <= symbols[symbol] <= (limits.get("max_val") or math.inf):
                return False
        return bool(value_of(tree, symbols) == size)

    def _check_guards(self, given: dict[str, Any], inputs: dict[str, Any]) -> None:
        """Checks the conditions on sizes under which the original takes the path that the graph has recorded."""
        for text, tree in self._guards.items():
            holds = value_of(tree, {"L": given})
            if holds is None:  # it is not understood, but it held for the example
                holds = all(
                    _has_example_shape(inputs[name], self._tensors[name]) for name in inputs.keys() & self._tensors
                )
            if not holds:
                raise NumstabError(f"{self._label} holds only for inputs with {text[:200]}. {_ADVICE}")


def _has_example_shape(tensor: Tensor, meta: dict[str, Any]) -> bool:
    sizes = (size if "as_int" in size else size["as_expr"]["hint"] for size in meta["sizes"])
    return list(tensor.shape) == [size["as_int"] for size in sizes]


def _leaf(nest: Any, keys: Keys) -> Any:
    """What a caller's arguments hold at these keys, or None."""
    for key in keys:
        if isinstance(nest, Mapping):
            nest = nest.get(key)
        elif isinstance(nest, tuple | list):
            nest = dict(zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True)).get(key)
        else:
            nest = getattr(nest, "__dict__", {}).get(key)
    return nest


def _is_variable(spec: dict[str, Any]) -> bool:
    return bool(spec.get("user_input", {}).get("arg", {}).keys() & {"as_tensor", "as_sym_int"})


def _graph_name(spec: dict[str, Any]) -> str:
    (content,) = spec["user_input"]["arg"].values()
    return str(content.get("name") or content["as_name"])


def _constant(spec: dict[str, Any]) -> Any:
    """The value of an argument that is no tensor. The graph holds for that value alone."""
    described = spec["constant_input"]["value"] if "constant_input" in spec else spec["user_input"]["arg"]
    ((kind, value),) = described.items()
    return None if kind == "as_none" else value
