"""Finds the numbers that a model's code computes with, such as a mask's -1e9. The code is parsed and never run.

As in an ONNX graph, each is a buffer of one value. Sizes and axes are left out, and so is the epsilon of a fused norm,
which kernels add in fp32.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from numstab_core.files.storage.stored import stored_tensor
from numstab_core.files.tensor import Tensor
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Role

# The ops in which a whole number is a value. In any other it is a size, an axis or an option.
_ARITHMETIC = re.compile(
    r"_*[ri]?(?:add|sub|subtract|mul|multiply|div|divide|true_divide|pow|fmod|remainder|where|masked_fill|fill|full"
    r"|full_like|new_full|scalar_tensor|clamp|clamp_min|clamp_max|clip|hardtanh|threshold|nan_to_num)_*"
)
_FUSED_NORM = re.compile(r"\w*(?:layer|batch|group|instance|rms)_norm\w*")
_LARGEST_INDEX = 2**63 - 1  # stands for "to the end"


def is_arithmetic(op: str) -> bool:
    """Whether the whole numbers that an op takes are values."""
    return _ARITHMETIC.fullmatch(op) is not None


def is_fused_norm(op: str) -> bool:
    return _FUSED_NORM.fullmatch(op) is not None


def constant(name: str, value: float) -> Iterator[Tensor]:
    """Yield the tensor for one number. Zero and the infinities have none, since every cast keeps them."""
    if value == 0 or abs(value) in (math.inf, _LARGEST_INDEX):
        return
    tensor = stored_tensor(name, np.float64(value).tobytes(), np.dtype(np.float64), ())
    assert isinstance(tensor, Tensor)
    yield replace(tensor, identity=("code", name, value), role=Role.BUFFER.value, is_in_code=True)


class PythonCode:
    """The numbers in Python source, as TorchScript and torch.fx print it."""

    def __init__(self, name: str, source: str | bytes) -> None:
        self.entries: list[Tensor | Skipped] = []
        self.attributes: set[str] = set()  # those of its modules that it computes with
        try:
            functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
            numbers = [number for function in functions for number in self._numbers_in(function)]
            for index, (op, value) in enumerate(dict.fromkeys(numbers)):
                self.entries += constant(f"{name}.{op}_{index}", float(value))
        except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
            self.entries = [Skipped(name, "code that cannot be parsed, and may hold numbers", unread=len(source))]

    def _numbers_in(self, function: ast.FunctionDef) -> Iterator[tuple[str, float]]:
        """Yield each number in a function's body with the op that takes it, and note the attributes that it uses."""
        aliases: dict[str, str] = {}  # TorchScript gives attributes and functions a local name before it uses them
        pending: list[tuple[ast.AST, str, int]] = [(node, "constant", 1) for node in reversed(function.body)]
        while pending:
            node, op, sign = pending.pop()
            children = list(ast.iter_child_nodes(node))
            match node:
                case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Attribute(attr=attribute)):
                    aliases[alias] = attribute
                    continue
                case ast.Constant(value=float(value)) if not is_fused_norm(op):
                    yield op, sign * value
                case ast.Constant(value=int(whole)) if is_arithmetic(op) and not isinstance(whole, bool):
                    yield op, sign * whole
                case ast.Name() | ast.Attribute() if not is_fused_norm(op):
                    self.attributes.add(_last_name(node, aliases))
                case ast.UnaryOp(op=ast.USub()):
                    sign = -sign
                case ast.Call(func=called):
                    op, sign = _last_name(called, aliases), 1
                case ast.BinOp(op=operator):
                    op = type(operator).__name__.lower().replace("mult", "mul")
                case ast.List() | ast.Tuple() | ast.Subscript() if is_arithmetic(op):
                    op = "list"  # such as a shape
            pending += [(child, op, sign) for child in reversed(children)]


def _last_name(node: ast.AST, aliases: Mapping[str, str]) -> str:
    """The last part of the name that an expression refers to, such as `add` for `torch.add`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "call"
