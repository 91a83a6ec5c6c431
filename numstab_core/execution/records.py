"""What a run reports of each op."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from numstab_core.numerics.difference import Difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summary import Values
from numstab_core.results.sites import Site


class OpKey(NamedTuple):
    """One execution of an op. It is the same in two runs even if other ops come and go with the dtype."""

    site: Site
    call: int  # of its module
    occurrence: int  # within that call


@dataclass(eq=False)
class OpRecord:
    """One execution of an op in the low-precision run."""

    key: OpKey
    op_type: str
    shape: tuple[int, ...]
    format: Format  # of its result, which is fp32 where the model or the recipe keeps it so
    values: Values
    accumulated: Difference  # from the reference
    own: OwnError
    sensitive: bool  # whether `own` was weighed by real gradients
    counterpart: OpKey | None  # in the reference
    rounded_operands: tuple[bool, ...]  # weights and inputs that were rounded on their way in
    inputs: list["OpRecord"] = field(repr=False)
    constants: tuple[float, ...]  # Python numbers among its arguments
    from_integers: bool
    absorbed: float  # the share of a sum's results that equal an operand, though the true sum does not

    @property
    def sqnr_db(self) -> float:
        if self.accumulated.mismatched:
            return math.nan
        found = sqnr_db(self.accumulated.signal, self.accumulated.noise)
        return found if self.counterpart else min(found, self.sqnr_in_db)

    @property
    def sqnr_in_db(self) -> float:
        """That of its worst input."""
        known = [sqnr_db(step.accumulated.signal, step.accumulated.noise) for step in self.inputs if step.counterpart]
        return math.nan if any(step.accumulated.mismatched for step in self.inputs) else min(known, default=math.inf)

    @property
    def inexact(self) -> bool:
        return bool(self.own.changed or any(self.rounded_operands))
