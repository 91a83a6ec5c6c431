"""What the compiled kernels share: how they are compiled, and the few operations that Numba lacks.

Numba's cache is keyed on a kernel's own file. After editing a function that kernels in other files
call, delete `__pycache__` here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile with strict IEEE arithmetic, to run serially in a thread pool.

    Numba's own `parallel=True` can abort the process when several threads call it.
    """
    return cast(Function, numba.njit(nogil=True, cache=True, error_model="numpy", fastmath=False)(function))


def _reorderable(function: Function) -> Function:
    return cast(Function, numba.njit(fastmath={"reassoc", "contract"})(function))


@_reorderable
def add(total: float, term: float) -> float:
    """An addition that may be reordered, which lets a sum vectorise while all around it stays strict."""
    return total + term


@_reorderable
def add_square(total: float, term: float) -> float:
    return total + term * term


def _reinterpret(casts: dict[Any, Any]) -> Any:
    def typer(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

        return casts[value](value), generate

    return intrinsic(typer)


bits_of = _reinterpret({types.float32: types.int32, types.float64: types.int64})
float_of = _reinterpret({types.int32: types.float32, types.int64: types.float64})
