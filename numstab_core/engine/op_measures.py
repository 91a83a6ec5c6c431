"""Measures one op from plain arrays, so that its figures mean the same for every back end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.op_pass import finite_op
from numstab_core.numerics.kernels.own_error import OwnError, own_error
from numstab_core.numerics.masks import could_be_fill, fill_of
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values

ABSORPTION_SAMPLE = 4096  # elements, which is enough as it only chooses the words of a finding


class OpMeasures(NamedTuple):
    """The fields of these names in an `OpRecord`."""

    values: Values
    accumulated: Difference
    own: OwnError
    sensitive: bool


def measure_op(
    format: Format,
    result: NDArray[Any],
    exact: NDArray[Any],
    reference: NDArray[Any] | None,
    gradient: NDArray[Any] | None,
) -> OpMeasures:
    """All are flat, and in the reference's type.

    `exact` is the op on the candidate's inputs at full precision. `reference` is its counterpart's result, and
    `gradient` what each element of that means to the output, where the back end can tell.
    """
    reference = exact.astype(result.dtype, copy=False) if reference is None else reference
    # Masked and padded elements have no gradient, and would swamp every figure.
    if gradient is None:
        counted = (~fill_of(reference)).astype(result.dtype)
    elif gradient[:64].any() or gradient.any():
        counted = gradient
    else:  # nothing of it reaches the output, as with a mask while it is built
        counted = (~could_be_fill(reference)).astype(result.dtype)
    weights = counted if gradient is None else gradient
    found = finite_op(result, exact, reference, weights, format) if counted is weights else None
    found = found or (
        difference(reference, result, format, counted),
        own_error(result, exact, reference, weights, format),
    )
    return OpMeasures(summarise(result).values, *found, gradient is not None)


def absorbed_share(result: NDArray[Any], exact: NDArray[Any], terms: Iterable[NDArray[Any]]) -> float:
    """Of a sum's rounded results, the share that equal one of its terms."""
    inexact = result != exact
    return max((int(((term == result) & inexact).sum()) for term in terms), default=0) / max(int(inexact.sum()), 1)
