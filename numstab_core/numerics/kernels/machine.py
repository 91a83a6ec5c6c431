"""What the compiled kernels share: how they are compiled, and the few operations that Numba lacks.

Numba's cache is keyed on a kernel's own file. After editing a function that kernels in other files
call, delete `__pycache__` here.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic
from numpy.typing import NDArray

Function = TypeVar("Function", bound=Callable[..., Any])


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, without first loading all that Numba can compile, which takes ten times as long as a kernel."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # the memory allocator, which is all that these kernels link to
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def kernel(function: Function) -> Function:
    """Compile a function with Numba, with strict IEEE arithmetic, to run serially in a thread pool.

    Numba's own `parallel=True` can abort the process when several threads call it.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath=False)(function)
    with suppress(RuntimeError):  # no folder can be written to, as in a container: then each process compiles it anew
        compiled._cache = _QuickCache(function)
    return cast(Function, compiled)


def flat_readonly(values: NDArray[Any], dtype: Any) -> NDArray[Any]:
    """The values as a flat, read-only array of this type, so that a kernel is compiled for one kind of array."""
    flat = np.ascontiguousarray(values, dtype).reshape(-1).view()
    flat.flags.writeable = False
    return flat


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
    """Make an intrinsic that reads a number's bits as another type of the same width."""

    def typer(_context: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))

        return casts[value](value), generate

    return intrinsic(typer)


bits_of = _reinterpret({types.float32: types.int32, types.float64: types.int64})
float_of = _reinterpret({types.int32: types.float32, types.int64: types.float64})


RUN = 16  # elements: the shortest block that is common
LINE = 64  # bytes in a cache line, and in the widest vector


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


def _repeated(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in each of its lanes."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)([0] * lanes))


def _count_below(_context: Any, array: Any, _limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), LINE)
        data = context.make_array(array)(context, builder, arguments[0])
        limit = _repeated(builder, arguments[1], LINE)
        lines = builder.bitcast(data.data, vector.as_pointer())
        counts = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, builder.udiv(data.nitems, data.nitems.type(LINE))) as loop:
            below = builder.icmp_signed("<", builder.load(builder.gep(lines, [loop.index]), align=1), limit)
            builder.store(builder.add(builder.load(counts), builder.zext(below, vector)), counts)
        wide = ir.VectorType(ir.IntType(32), LINE)
        function_type = ir.FunctionType(ir.IntType(32), [wide])
        total = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.vector.reduce.add.v{LINE}i32")
        return builder.call(total, [builder.zext(builder.load(counts), wide)])

    return types.int32(array, types.int8), generate


def _fill_run(_context: Any, array: Any, _start: Any, _value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        run = _repeated(builder, arguments[2], RUN)
        address = _address(context, builder, signature, arguments)
        builder.store(run, builder.bitcast(address, run.type.as_pointer()), align=1)

    return types.void(array, types.intp, array.dtype), generate


def _prefetch(_context: Any, array: Any, _index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        address = _address(context, builder, signature, arguments)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(address, cgutils.voidptr_t), word(0), word(2), word(1)])

    return types.void(array, types.intp), generate


# count_below(bytes, limit): how many signed bytes are below `limit`, in up to 255 whole lines.
# A loop would vectorise too, but into counters a quarter as dense.
count_below = intrinsic(_count_below)
# fill_run(array, start, value): write RUN copies. A loop this short would spend longer on its own set-up.
fill_run = intrinsic(_fill_run)
# prefetch(array, index): start to load that element's line. An index past the end is harmless.
prefetch = intrinsic(_prefetch)
