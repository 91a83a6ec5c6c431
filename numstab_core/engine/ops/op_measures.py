"""Measures one op from plain arrays, so that its figures mean the same for every back end."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import NDArray

from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.op_pass import measure_finite_op
from numstab_core.numerics.kernels.own_error import OwnError, own_error
from numstab_core.numerics.masks import could_be_fill, fill_of
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import ValueStatistics

ABSORPTION_SAMPLE = 4096  # elements, which is enough as it only chooses the words of a finding
_FIRST_FEW = 64  # elements of a gradient. One of them is nearly always nonzero, which saves a pass over the rest.


class OpMeasures(NamedTuple):
    """The figures of one op, which become the fields of the same names in its `OpRecord`."""

    values: ValueStatistics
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
    """Measures an op's result against the reference's, and against the op itself at full precision.

    `exact` is the op on the candidate's inputs at full precision. `reference` is its counterpart's result, and
    `gradient` what each element of that means to the output, where the back end can tell. All the arrays are
    flat, and in the reference's type.
    """
    reference = exact.astype(result.dtype, copy=False) if reference is None else reference
    # Masked and padded elements have no gradient, and would swamp every figure.
    if gradient is None:
        counted = (~fill_of(reference)).astype(result.dtype)
    elif gradient[:_FIRST_FEW].any() or gradient.any():
        counted = gradient
    else:  # nothing of it reaches the output, as with a mask while it is built
        counted = (~could_be_fill(reference)).astype(result.dtype)
    weights = counted if gradient is None else gradient
    errors = None
    if counted is weights:  # then one pass gives both errors, unless a value is not finite
        errors = measure_finite_op(result, exact, reference, weights, format)
    if errors is None:
        accumulated = difference(reference, result, format, counted)
        own = own_error(result, exact, reference, weights, format)
    else:
        accumulated, own = errors
    return OpMeasures(values=summarise(result).values, accumulated=accumulated, own=own, sensitive=gradient is not None)


def absorbed_share(result: NDArray[Any], exact: NDArray[Any], terms: Iterable[NDArray[Any]]) -> float:
    """The share of a sum's inexact results that equal one of its terms, so that the other term was lost."""
    inexact = result != exact
    absorbed = max((int(((term == result) & inexact).sum()) for term in terms), default=0)
    return absorbed / max(int(inexact.sum()), 1)
