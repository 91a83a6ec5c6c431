"""Where a NaN or an infinity began, and why."""

from dataclasses import dataclass

from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Word

DIVISIONS = frozenset("div rdiv reciprocal divide true_divide".split())  # ops that fail at their last operand


class Cause(Word):
    """Why an op gave a NaN or an infinity."""

    GIVEN = "given"  # it was in a weight or an input already
    OVERFLOW = "overflow"  # the true value is finite, and too large
    DOMAIN = "domain"  # the op has no finite value there, as for log(0)
    SLOPE = "slope"  # its value is finite there, but not its derivative, as for sqrt(0)
    FILLED = "filled"  # the code itself names an infinity
    CONSTANT = "constant"  # the code gives the op a Python number that is NaN
    MASKED = "masked"  # the op cannot take a mask's -inf, as in a softmax of nothing else
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class NonFiniteOrigin:
    """The op that gave the first NaN or infinity of a pass, and why it did."""

    site: Site
    cause: Cause = Cause.UNKNOWN
    format: str = "fp32"  # of the op's result
    value: float | None = None  # the true peak of an overflow; else the operand at which the op fails
    rounded_in: Site | None = None  # an earlier op whose rounding gave that operand
