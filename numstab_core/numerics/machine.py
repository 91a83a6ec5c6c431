"""What the compiled kernels share: how they are compiled, and the few operations that Numba lacks.

Numba's cache is keyed on a kernel's own file. After editing a function that kernels in other files
call, delete `__pycache__` here.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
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


LINE = 64  # bytes in a cache line, and in the widest vector


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


def _count_below_in_line(_context: Any, array: Any, _start: Any, _limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), LINE)
        line = builder.load(
            builder.bitcast(_address(context, builder, signature, arguments), vector.as_pointer()), align=1
        )
        first = builder.insert_element(vector(ir.Undefined), arguments[2], ir.IntType(32)(0))
        limit = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LINE)([0] * LINE))
        return builder.ctpop(builder.bitcast(builder.icmp_unsigned("<", line, limit), ir.IntType(LINE)))

    return types.int64(array, types.intp, types.uint8), generate


def _prefetch(_context: Any, array: Any, _index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word, address = ir.IntType(32), _address(context, builder, signature, arguments)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(2), word(1)])

    return types.void(array, types.intp), generate


# count_below_in_line(bytes, start, limit): how many of the LINE bytes from `start` are below `limit`.
# A loop would vectorise too, but into counters a quarter as dense.
count_below_in_line = intrinsic(_count_below_in_line)
# prefetch(array, index): start to load that element's line. An index past the end is harmless.
prefetch = intrinsic(_prefetch)
