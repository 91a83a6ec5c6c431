"""From torch's functions to the names of ops."""

from collections.abc import Callable
from typing import Any

from numstab_core.engine import op_names

# These compute nothing, or give memory that holds no values yet.
PASSIVE = op_names.names(
    "get set size dim numel stride len item tolist is_floating_point empty empty_like new_empty backward grad"
)


_ALIASES = {"truediv": "div", "rtruediv": "rdiv", "radd": "add", "rmul": "mul", "rmatmul": "matmul", "rpow": "pow"}
_ALIASES |= {"grouped_mm_fallback": "grouped_mm"}  # what transformers calls where torch has no kernel


_IN_PLACE_OPERATORS = op_names.names(
    "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__ __ifloordiv__ __setitem__"
)


def describe(function: Callable[..., Any]) -> tuple[str, bool]:
    """A function's plain name, the same for `x + y`, `x.add(y)` and `x += y`, and whether it works in place."""
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name == "__get__":  # a property; few of them give tensors
        prop = getattr(getattr(function, "__self__", None), "__name__", "")
        return (prop if prop in ("T", "mT", "data") else "get"), False
    if name in _IN_PLACE_OPERATORS:
        plain = name.strip("_").removeprefix("i")
        return _ALIASES.get(plain, plain), True
    plain = name.strip("_")
    return _ALIASES.get(plain, plain), name.endswith("_") and not name.endswith("__") and plain != "requires_grad"
