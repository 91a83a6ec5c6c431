"""Computes the expressions over sizes that a .pt2 file holds as text. They are parsed, and never run as code."""

import ast
from collections.abc import Mapping
from functools import reduce
from typing import Any

from torch import Tensor

from numstab_core.backends.torch.exported.known_ops import calculate

_LONGEST = 10_000  # letters
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
    ast.And: "and_", ast.Or: "or_", ast.USub: "neg",
}  # fmt: skip
# Sizes are written as sympy prints them, and guards as Python.
_FUNCTIONS = {
    "Add": "_operator.add", "Mul": "_operator.mul", "FloorDiv": "_operator.floordiv", "Mod": "_operator.mod",
    "Integer": "_operator.add", "Max": "torch.sym_max", "Min": "torch.sym_min", "max": "torch.sym_max",
    "min": "torch.sym_min",
}  # fmt: skip


def parsed(text: str) -> ast.expr:
    """The syntax tree of an expression. One that cannot be parsed gives a tree that has no value."""
    try:
        return ast.parse(text if len(text) <= _LONGEST else "", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Name("")


def symbols_in(tree: ast.expr) -> list[str]:
    """The names of the free sizes in an expression."""
    return [symbol for symbol in map(_symbol, ast.walk(tree)) if symbol]


def value_of(tree: ast.expr, names: Mapping[str, Any]) -> Any:
    """The value of an expression, given its symbols, and the model's arguments as "L". None if it is not understood."""
    try:
        return _value(tree, names)
    except (LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
        return None


def _symbol(tree: ast.AST) -> str:
    match tree:
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]):
            return name
    return ""


def _value(tree: ast.expr, names: Mapping[str, Any]) -> Any:
    def apply(operator: ast.AST, *operands: ast.expr) -> Any:
        return calculate(f"_operator.{_OPERATORS[type(operator)]}", *(_value(operand, names) for operand in operands))

    match tree:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names[name]
        case ast.UnaryOp(ast.Not(), operand):
            return not _value(operand, names)
        case ast.UnaryOp(operator, operand):
            return apply(operator, operand)
        case ast.BinOp(left, operator, right):
            return apply(operator, left, right)
        case ast.BoolOp(operator, operands):
            return (all if isinstance(operator, ast.And) else any)(_value(operand, names) for operand in operands)
        case ast.Compare(left, operators, rights):
            return all(map(apply, operators, [left, *rights], rights))
        case ast.Subscript(container, key):
            return _value(container, names)[_value(key, names)]
        case ast.Call(ast.Attribute(owner, "size"), []):
            return Tensor.size(_value(owner, names))
        case ast.Call(ast.Name(function), operands) if function in _FUNCTIONS:
            return reduce(
                lambda a, b: calculate(_FUNCTIONS[function], a, b), (_value(item, names) for item in operands)
            )
    return names[_symbol(tree)]
