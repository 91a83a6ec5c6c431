"""Gives each of torch's functions the name of its op."""

from collections.abc import Callable
from functools import cache
from typing import Any

from numstab_core.engine.ops import op_names

# These compute nothing, or give memory that holds no values yet.
PASSIVE = op_names.names(
    "get set size dim numel stride len item tolist is_floating_point empty empty_like new_empty backward grad"
)


_ALIASES = {"truediv": "div", "rtruediv": "rdiv", "radd": "add", "rmul": "mul", "rmatmul": "matmul", "rpow": "pow"}
_ALIASES |= {"grouped_mm_fallback": "grouped_mm"}  # what transformers calls where torch has no kernel


_IN_PLACE_OPERATORS = op_names.names(
    "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__ __setitem__"
)


def op_name_of(function: Callable[..., Any]) -> tuple[str, bool]:
    """Return a function's op name, the same for `x + y`, `x.add(y)` and `x += y`, and whether it works in place."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":  # a property; few of them give tensors
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        return (attribute if attribute in ("T", "mT", "data") else "get"), False
    return _op_named(name)


@cache
def _op_named(function_name: str) -> tuple[str, bool]:
    name = function_name.partition(".")[0]
    if name in _IN_PLACE_OPERATORS:
        op = name.strip("_").removeprefix("i")
        return _ALIASES.get(op, op), True
    op = name.strip("_")
    in_place = name.endswith("_") and not name.endswith("__") and op != "requires_grad"
    return _ALIASES.get(op, op), in_place
