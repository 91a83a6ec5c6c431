"""The round trip to any format, plain or scaled."""

from typing import Any, Literal

from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import format_of
from numstab_core.numerics.rounding import round_to, widen
from numstab_core.numerics.scaled.scaling import rounded_whole
from numstab_core.numerics.scaled.targets import ScaledFormat, parse_target


def cast(values: Any, format: str, overflow: Literal["ieee", "saturate"] = "ieee") -> NDArray[Any]:
    """Round an array, tensor or number to `format` and back, keeping its shape.

    The result is a NumPy array: float32 if the input is float32 or narrower, else float64.

    With `overflow="ieee"`, what rounds beyond the largest value becomes infinite, or NaN in a format
    that has no infinity. With `"saturate"` it becomes the largest value, and so do infinities.
    NaN stays NaN. Zero keeps its sign, except in the `fnuz` formats, which have only +0.
    A scaled format always saturates, and leaves NaN and infinities as they are.
    """
    if overflow not in ("ieee", "saturate"):
        raise NumstabError(f"overflow must be 'ieee' or 'saturate', not {overflow!r}.")
    array = as_array(values)
    if format_of(array.dtype) is None and array.dtype.kind not in "biu":
        raise NumstabError(f"Only real numbers of up to 64 bits can be cast, not {array.dtype}.")
    target = parse_target(format)
    wide = widen(array)
    if not isinstance(target, ScaledFormat):
        return round_to(wide, target, saturate=overflow == "saturate")
    if not wide.size:
        return wide.copy()
    return rounded_whole(wide.ravel(), wide.shape, target).reshape(wide.shape)
