"""Undoes what export bakes into a graph: `x.to(y.dtype)` and `finfo(y.dtype).min` become float32's, for good.

The original follows the model into 16 bits there, while `x.float()` does not. Only the source line tells them apart.
"""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from numstab_core.backends.torch.exported.cast_aliases import separate_uses
from numstab_core.backends.torch.exported.nodes import Node, Value, dtype_numbered, with_branches
from numstab_core.backends.torch.exported.source_lines import NAMES_FLOAT32, arguments_text
from numstab_core.engine.name_guesses import EPSILON_ATTRIBUTES

_FLOAT32 = torch.finfo(torch.float32)
_LIMITS = {_FLOAT32.min: "min", _FLOAT32.max: "max", _FLOAT32.eps: "eps", _FLOAT32.tiny: "tiny"}
_NAMES_A_TENSOR = re.compile(r"([\w.]*)\.dtype\b|^\(([\w.]+)(?<!\.dtype)\)$")  # or `.to(x)`
_NAMES_A_VARIABLE = re.compile(r"\((dtype=)?\w+\)")
_EPSILON = re.compile(rf"\bself\.({'|'.join(EPSILON_ATTRIBUTES)})\b")
_NUMBER = re.compile(r"(?<![\w.])(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_CASTS = ("to", "to_copy")
_TO = "torch.ops.aten.to.dtype"
# The models of these libraries are written to run in whatever type they are cast to.
_LIBRARIES = ("torch.", "transformers.", "diffusers.", "timm.", "torchvision.")
_DEFAULT_EPSILON = 1e-5  # of torch's norms. A graph leaves out arguments that have their defaults.


@dataclass(frozen=True)
class TypeOf:
    """An argument that is a floating-point type, or one of its limits, and is only known when the node runs."""

    source: Value | None  # the tensor that has it. If None, it is the type that the module is running in.
    limit: str = ""  # an attribute of `torch.finfo`
    # The operand of a cast whose type is unknown. If that is in 16 bits, the type is float32.
    widens: Value | None = None


@dataclass(frozen=True)
class Epsilon:
    """An argument that the module holds as an attribute, so that a fix can change it."""

    attribute: str
    value: float


class TypeRestorer:
    """Changes a graph's nodes so that they follow the model's type wherever the source does.

    `unknown` then has the nodes for which the file does not tell, and at which a wrong guess could hide a fault.
    `assumed` has those in a library's model, which are taken to follow, since that can only add error.
    """

    def __init__(self, tensors: dict[str, dict[str, Any]], weights: dict[str, str], model_class: str) -> None:
        """`tensors` describes each value, and `weights` has the graph's name for each parameter and buffer."""
        self.unknown: list[Node] = []
        self.assumed: list[Node] = []
        self._tensors = tensors
        self._weights = weights
        self._model_class = model_class

    def restore(self, nodes: list[Node]) -> None:
        in_order = list(with_branches(nodes))
        casts = []  # those that did nothing in fp32
        widening_calls = set()  # those that have asked for float32 on purpose so far
        for position, node in enumerate(in_order):
            is_idle_cast = node.name in ("to", "type_as") and self._float_operand(node) == node.arguments["self"]
            is_idle_cast = is_idle_cast and self._is_float32(node.results[0]) and not node.arguments.get("copy")
            if is_idle_cast and node.target.endswith("dtype_layout"):  # it only moves to a device
                node.arguments["dtype"] = None
                for later in in_order[position + 1 :]:
                    later.redirect(Value(node.results[0]), node.arguments["self"])
            elif is_idle_cast:
                casts.append(node)
            if node.arguments.get("dtype") is torch.float32 and node.function != "float":
                self._restore_dtype(node, nodes, has_widened=node.scopes in widening_calls)
            if node.arguments.get("dtype") is torch.float32:
                widening_calls.add(node.scopes)
        self.unknown += separate_uses(in_order, casts)
        for position, node in enumerate(in_order):
            if node.name == "lift_fresh_copy":
                self._restore_literal(node, in_order[position + 1 : position + 2], nodes)
            self._restore_limits(node, nodes)
        calls = [list(group) for _, group in groupby(nodes, lambda node: node.scopes)]
        nodes[:] = [node for call in calls for node in self._with_cast_back(call)]

    def _with_cast_back(self, call: list[Node]) -> list[Node]:
        """A norm's nodes with the cast that T5's makes only in 16 bits, and that an export in fp32 therefore lacks.

        Such a norm widens its input, and ends by multiplying by its weight with no cast on the way.
        """
        last = call[-1]
        casts = [node for node in call if node.name in (*_CASTS, "type_as")]
        if not last.scopes or last.name != "mul" or not self._is_from_library(last):
            return call
        weight = Value(self._weights.get(f"{last.scopes[-1].path}.weight", ""))
        only_widens = casts and all(node.arguments.get("dtype") is torch.float32 for node in casts)
        if not only_widens or last.arguments["self"] != weight:
            return call
        arguments = {"self": last.arguments["other"], "dtype": TypeOf(weight)}
        name = f"{last.results[0]}:cast"
        cast = replace(last, target=_TO, op=torch.ops.aten.to.dtype, arguments=arguments, positional=2, results=[name])
        last.arguments["other"] = Value(name)
        return [*call[:-1], cast, last]

    def _restore_dtype(self, node: Node, nodes: list[Node], has_widened: bool) -> None:
        text = arguments_text(node, with_branches(nodes))
        text = text.rpartition("dtype=")[2] if "," in text else text  # other arguments may have casts of their own
        is_cast = node.name in _CASTS
        if NAMES_FLOAT32.search(text):
            return
        if self._names_a_tensor(text, node) or (is_cast and has_widened and _NAMES_A_VARIABLE.fullmatch(text)):
            node.arguments["dtype"] = TypeOf(self._named_tensor(text, node, nodes))
            return
        self._guess_at(node)
        if node.name == "arange" and not self._is_from_library(node):  # positions are nearly always made in fp32
            return
        is_first_cast = is_cast and self._float_operand(node) and not has_widened  # which most often widens
        # A cast is there to change something, so it widens a narrow operand, and narrows a wide one.
        may_widen = is_first_cast and not self._is_from_library(node)
        node.arguments["dtype"] = TypeOf(None, widens=self._float_operand(node) if may_widen else None)

    def _guess_at(self, node: Node) -> None:
        (self.assumed if self._is_from_library(node) else self.unknown).append(node)

    def _restore_literal(self, node: Node, following: list[Node], nodes: list[Node]) -> None:
        """Gives a type to a tensor that the source makes from numbers, by `torch.tensor` or by assigning to a part."""
        if not self._float_operand(node):
            return
        code = arguments_text(node, with_branches(nodes))
        if node.function == "__setitem__" and following:
            written = self._float_operand(following[0])
            node.arguments["dtype"] = TypeOf(None if written == Value(node.results[0]) else written)
        elif NAMES_FLOAT32.search(code):
            return
        elif node.function == "new_tensor" or self._names_a_tensor(code, node):
            node.arguments["dtype"] = TypeOf(self._named_tensor(code, node, nodes))
        elif not code or "dtype" in code or code.count("(") > code.count(")"):
            self._guess_at(node)
            node.arguments["dtype"] = TypeOf(None)

    def _restore_limits(self, node: Node, nodes: list[Node]) -> None:
        if re.search(r"finfo\(torch\.float(32)?\)", node.code):
            return
        numbers = [value for value in node.arguments.values() if isinstance(value, float)]
        written = {float(literal) for literal in _NUMBER.findall(node.code)}
        if "finfo(" in node.code and any(number not in _LIMITS and abs(number) not in written for number in numbers):
            self.unknown.append(node)  # it may have been computed from a limit
        for name, value in node.arguments.items():
            limit = _LIMITS.get(value) if isinstance(value, float) else None
            if limit is None:
                continue
            if "finfo" in node.code and self._names_a_tensor(node.code, node):
                source = self._named_tensor(node.code, node, nodes) or self._float_operand(node)
            else:
                source = self._float_operand(node)
                self._guess_at(node)
            node.arguments[name] = TypeOf(source, limit)

    def _float_operand(self, node: Node) -> Value | None:
        """The first of the node's arguments that was a tensor of float32."""
        for value in node.arguments.values():
            if isinstance(value, Value) and self._is_float32(value.name):
                return value
        return None

    def _is_float32(self, name: str) -> bool:
        return name in self._tensors and dtype_numbered(self._tensors[name]["dtype"]) is torch.float32

    def _names_a_tensor(self, text: str, node: Node) -> bool:
        """Whether the source takes the type from a tensor, and not from a setting such as `self.dtype`."""
        match = _NAMES_A_TENSOR.search(text)
        if match is None or (match[2] and not node.target.endswith("to.device")):  # which `.to(x)` becomes
            return False
        variable = match[1] or match[2] or ""
        if variable.partition(".")[0] == "self":
            return self._named_tensor(text, node, []) is not None
        return variable not in ("config", "cfg", "args")

    def _named_tensor(self, text: str, node: Node, nodes: list[Node]) -> Value | None:
        """The tensor whose type a node's source names: a weight, or a variable that the same call has assigned to."""
        match = _NAMES_A_TENSOR.search(text)
        variable = (match[1] or match[2] or "") if match else ""
        _, _, attribute = variable.partition(".")  # of `self`, whatever the source calls that
        if attribute:
            owner = node.scopes[-1].path if node.scopes else ""
            weight = self._weights.get(f"{owner}.{attribute}".lstrip("."))
            return Value(weight) if weight else None
        if not variable or node not in nodes:
            return None
        assignment = re.compile(rf"{re.escape(variable)}\s*=[^=]")
        depth = len(node.frames) - 1
        for earlier in reversed(nodes[: nodes.index(node)]):
            if earlier.scopes[: len(node.scopes)] != node.scopes:
                break
            frame = earlier.frames[depth] if len(earlier.frames) > depth else node.frames[depth]
            if frame != node.frames[depth] and assignment.match(frame.code) and earlier.results[0] in self._tensors:
                is_float = dtype_numbered(self._tensors[earlier.results[0]]["dtype"]).is_floating_point
                return Value(earlier.results[0]) if is_float else None
        return None

    def _is_from_library(self, node: Node) -> bool:
        return (node.scopes[-1].class_name if node.scopes else self._model_class).startswith(_LIBRARIES)


def restore_epsilon(node: Node) -> None:
    """Lets a norm read its epsilon from the attribute that the original has it in, which a rescaling changes."""
    if not node.scopes:
        return
    if node.name in ("layer_norm", "group_norm") and node.scopes[-1].class_name.startswith("torch.nn."):
        node.arguments["eps"] = Epsilon("eps", node.arguments.get("eps", _DEFAULT_EPSILON))
        return
    is_torchs_own = node.name == "rms_norm" and node.scopes[-1].class_name.startswith("torch.nn.")
    named = _EPSILON.search(node.code)
    argument = "other" if node.name == "add" else "eps"
    value = node.arguments.get(argument)
    if isinstance(value, float) and 0 < value < 0.01 and (named or is_torchs_own):
        node.arguments[argument] = Epsilon(named[1] if named else "eps", value)
