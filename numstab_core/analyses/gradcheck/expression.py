"""Interprets a typed expression from a whitelist of syntax and functions. Nothing typed is ever run as Python."""

import ast
import difflib
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from numstab_core.analyses.gradcheck.expression_functions import FUNCTIONS, KEYWORDS, NUMPY_KEYWORDS
from numstab_core.base.errors import NumstabError

MOST_CHARACTERS = 1000
MOST_DEPTH = 40
MOST_ELEMENTS = 1 << 24  # in any one op
MOST_MULTIPLICATIONS = 1 << 32  # in any one op
MOST_ELEMENTS_IN_ALL = 1 << 26  # autograd keeps every op's result, in float64: 512 MiB

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.Pow: operator.pow, ast.MatMult: operator.matmul, ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
}  # fmt: skip
_CONSTANTS = {"pi": math.pi, "e": math.e, "inf": math.inf}
# These may stand before a function's name, out of habit.
_NUMPY = ("np", "numpy", "jnp")
_LIBRARIES = (*_NUMPY, *"torch F math torch.nn.functional nn.functional torch.special scipy.special jax.nn".split())
_LIBRARIES += tuple(f"{library}.linalg" for library in (*_NUMPY, "torch"))
_TYPESET = str.maketrans({"\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "*", "\N{NO-BREAK SPACE}": " "})

Scope = Mapping[str, Tensor]


class ExpressionError(NumstabError):
    """A mistake in an expression. Its `pointer` is the text, with carets under the mistake."""

    def __init__(self, problem: str, text: str, start: int, stop: int) -> None:
        super().__init__(f"{problem} At column {start + 1}: {text[start:stop] or 'the end'}")
        self.pointer = f"{text}\n{' ' * start}{'^' * max(stop - start, 1)}"


class Expression:
    """A typed formula, compiled to a function that takes tensors by name.

    `names` are those that it may use, and `uses` those that it does. Its mistakes raise ExpressionError.
    """

    def __init__(self, text: str, names: Collection[str]) -> None:
        self.text = " ".join(text.translate(_TYPESET).split())
        self._names = names
        self.uses: set[str] = set()
        if not 0 < len(self.text) <= MOST_CHARACTERS:
            raise NumstabError(f"An expression must have 1 to {MOST_CHARACTERS:,} characters, not {len(self.text):,}.")
        try:
            tree = ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            start = (getattr(error, "offset", 0) or len(self.text) + 1) - 1
            raise ExpressionError(
                f"This cannot be read: {getattr(error, 'msg', 'too deep')}.", self.text, start, start + 1
            ) from None
        self._evaluate = self._compile(tree.body, 0)

    def __call__(self, /, **scope: Tensor) -> Any:
        return self._evaluate(scope)

    def check_sizes(self, scope: Scope) -> None:
        """Run it on shapes alone, so that an op too large is refused before it takes memory or time."""
        shapes = {name: tensor.detach().to("meta") for name, tensor in scope.items()}
        with _SizeGuard():
            self._evaluate(shapes)

    def _refuse(self, node: ast.expr, problem: str) -> NoReturn:
        """Raise an ExpressionError that points at `node`. Python gives its columns in bytes, not characters."""
        start, stop = (len(self.text.encode()[:at].decode()) for at in (node.col_offset, node.end_col_offset))
        raise ExpressionError(problem, self.text, start, stop)

    def _compile(self, node: ast.expr, depth: int) -> Callable[[Scope], Any]:
        """Turn a node into a function from the named tensors to its value."""
        if depth > MOST_DEPTH:
            self._refuse(node, f"This is nested more than {MOST_DEPTH} deep.")
        if isinstance(node, ast.Name) and node.id in self._names:
            self.uses.add(node.id)
            return operator.itemgetter(node.id)
        function, children = self._meaning(node)
        parts = [self._compile(child, depth + 1) for child in children]

        def evaluate(scope: Scope) -> Any:
            values = [part(scope) for part in parts]
            try:
                return function(*values)
            except Exception as error:
                first_line = next(iter(str(error).splitlines()), type(error).__name__)
                self._refuse(node, first_line.rstrip(".")[:200] + ".")

        return evaluate

    def _meaning(self, node: ast.expr) -> tuple[Callable[..., Any], list[ast.expr]]:
        """Return the function that a node stands for, and the children whose values it takes.

        This is the whitelist of syntax.
        """
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return lambda: value, []
            case ast.Constant(value=value) if value is Ellipsis:
                return lambda: ..., []
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="torch" | "math" | "np"), attr=name):
                if name not in _CONSTANTS:
                    self._refuse(node, f"There is no input called {name}. The inputs are {', '.join(self._names)}.")
                return lambda: _CONSTANTS[name], []
            case ast.BinOp(op=ast.BitXor()):
                self._refuse(node, "Write a power as **, not ^.")
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return _arithmetic(_OPERATORS[type(op)]), [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return _arithmetic(_OPERATORS[type(op)]), [operand]
            case ast.Tuple(items) | ast.List(items):
                return lambda *values: values, items
            case ast.Attribute(value, "T" | "mT" | "shape" as name):
                return operator.attrgetter(name), [value]
            case ast.Attribute(value, "size"):  # NumPy's
                return FUNCTIONS["numel"], [value]
            case ast.Subscript(value, index):
                return operator.getitem, [value, index]
            case ast.Slice(lower, upper, step):
                return slice, [part or ast.Constant(None, lineno=1, col_offset=0) for part in (lower, upper, step)]
            case ast.Call(ast.Name(id="max" | "min" as name), [_, second], []) if _whole_number(second) is not None:
                axis = _whole_number(second)
                if axis != 0:
                    self._refuse(node, f"This is ambiguous. Write {name}imum(x, {axis}) or {name}(x, dim={axis}).")
                return self._call(node.func, f"{name}imum", node.args, [])
            case ast.Call(ast.Name(id=name) as callee, args, keywords):
                return self._call(callee, name, args, keywords)
            case ast.Call(ast.Attribute(owner, name) as callee, args, keywords):
                library = _dotted(owner)
                if library not in _LIBRARIES or library.partition(".")[0] in self._names:
                    return self._call(callee, name, [owner, *args], keywords)
                name = "matmul" if library in _NUMPY and name == "dot" else name
                name = "linalg_norm" if library.endswith(".linalg") and name == "norm" else name
                return self._call(callee, name, args, keywords, is_numpy=library in _NUMPY)
        return self._refuse(node, "This is not allowed in an expression.")

    def _call(
        self,
        callee: ast.expr,
        name: str,
        args: list[ast.expr],
        keywords: list[ast.keyword],
        is_numpy: bool = False,
    ) -> tuple[Callable[..., Any], list[ast.expr]]:
        """Return what `_meaning` does, for the call of a function on the whitelist."""
        if name not in FUNCTIONS:
            guess = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, FUNCTIONS, 1))
            self._refuse(callee, f"There is no function called {name}.{guess}")
        is_numpy |= any(keyword.arg in NUMPY_KEYWORDS for keyword in keywords)
        defaults = {"correction": 0} if is_numpy and name in ("var", "std") else {}
        options = [NUMPY_KEYWORDS.get(str(keyword.arg), str(keyword.arg)) for keyword in keywords]
        for keyword, option in zip(keywords, options, strict=True):
            if option not in KEYWORDS:
                self._refuse(keyword.value, f"The option {keyword.arg or '**'} is not allowed.")

        def call(*values: Any) -> Any:
            positional = values[: len(args)]
            named = {**defaults, **dict(zip(options, values[len(args) :], strict=True))}
            has_tensor = any(isinstance(value, Tensor) for value in values)
            if positional and isinstance(positional[0], int | float) and not has_tensor:  # as in sqrt(2)
                number = torch.tensor(positional[0], dtype=torch.float64)
                return FUNCTIONS[name](number, *positional[1:], **named).item()
            return FUNCTIONS[name](*positional, **named)

        return call, [*args, *(keyword.value for keyword in keywords)]


def _whole_number(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value=int() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int() as value)):
            return -value
    return None


def _dotted(node: ast.expr) -> str:
    """Return a dotted name such as torch.nn.functional as text, or "" if the node is something else."""
    if isinstance(node, ast.Attribute):
        owner = _dotted(node.value)
        return f"{owner}.{node.attr}" if owner else ""
    return node.id if isinstance(node, ast.Name) else ""


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an operator so that it takes only tensors and numbers. On strings or tuples it could fill the memory."""

    def apply(*values: Any) -> Any:
        if not all(isinstance(value, Tensor | int | float) for value in values):
            raise TypeError("Arithmetic needs tensors or numbers")
        if function is operator.pow and not any(isinstance(value, Tensor) for value in values):
            return math.pow(*values)  # whole numbers would grow without bound
        if function in (operator.sub, operator.neg):  # which torch refuses for a comparison's result
            values = tuple(value.long() if _is_mask(value) else value for value in values)
        return function(*values)

    return apply


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool


class _SizeGuard(TorchFunctionMode):
    """Raises at the first op that would be past a limit of size or work."""

    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            name = getattr(func, "__name__", "")
            terms = 1  # that are summed into each element of the result
            if "matmul" in name or name == "linear":
                terms = args[0].shape[-1]
            elif name.startswith("conv") and len(args) > 1:
                terms = math.prod(args[1].shape[1:])
            elif "pool" in name:
                terms = math.prod(args[0].shape[-2:])
            if result.numel() > MOST_ELEMENTS:
                raise ValueError(f"This would have {result.numel():,} elements, and the limit is {MOST_ELEMENTS:,}")
            if result.numel() * terms > MOST_MULTIPLICATIONS:
                raise ValueError(f"This would take more than the limit of {MOST_MULTIPLICATIONS:,} multiplications")
            self.elements += result.numel()
            if self.elements > MOST_ELEMENTS_IN_ALL:
                raise ValueError(f"The ops up to here have more elements than the limit of {MOST_ELEMENTS_IN_ALL:,}")
        return result
