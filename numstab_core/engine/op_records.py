"""What a run reports of each op and gradient. Blame, findings and rows are made from these, whatever ran the model."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from numstab_core.numerics.difference import Difference
from numstab_core.numerics.formats import Format
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.scaled.spread import Spread
from numstab_core.numerics.summary import Values
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import OpType


class OpKey(NamedTuple):
    """One execution of an op. It is the same in two runs even if other ops come and go with the dtype."""

    site: Site
    call: int  # of its module
    occurrence: int  # within that call


@dataclass(frozen=True)
class RoundedSide:
    """One operand of a quantised product."""

    format: str | None  # None if it stays as it is
    harm: float  # of rounding it alone, estimated
    spread: Spread


@dataclass(frozen=True)
class LayerRecord:
    """What an `OpRecord` adds for a product whose operands are quantised."""

    name: str  # of its weight, or of its attention module
    weights: RoundedSide | None  # None for attention
    inputs: RoundedSide | None  # for attention, its keys or values. None where the op is no product.

    @property
    def harms(self) -> tuple[float, float]:
        return self.weights.harm if self.weights else 0.0, self.inputs.harm if self.inputs else 0.0

    def split(self, share: float) -> tuple[float, float]:
        """The op's share of the error, between its weights and its inputs."""
        weights, inputs = self.harms
        return (share * weights / total, share * inputs / total) if (total := weights + inputs) else (0.0, 0.0)


@dataclass(eq=False)
class OpRecord:
    """One execution of an op in the candidate's run, measured. A `Runner` makes it, and it holds no values."""

    key: OpKey
    op_type: OpType
    shape: tuple[int, ...]
    format: Format  # of its result, which is fp32 where the model or the Precision keeps it so
    values: Values
    accumulated: Difference  # from the reference, with all the error that came before it
    own: OwnError  # from itself at full precision, on the same inputs
    sensitive: bool  # whether `own` was weighed by real gradients
    counterpart: OpKey | None  # in the reference
    rounded_operands: tuple[bool, ...]  # weights and inputs that were rounded on their way in
    inputs: list["OpRecord"] = field(repr=False)
    constants: tuple[float, ...]  # plain numbers among its arguments
    from_integers: bool
    absorbed: float  # the share of a sum's results that equal an operand, though the true sum does not
    peak_score: float = 0.0  # inside fused attention, which holds its scores in fp32
    layer: LayerRecord | None = None
    constant_names: tuple[str, ...] = ()  # where the model has names for its `constants`
    function_name: str = ""  # torch's for the op, where its back end has another
    epsilons: dict[float, float] = field(default_factory=dict)  # the reference's, each with the other one used here

    @property
    def function(self) -> str:
        """As op_names.py has it."""
        return self.function_name or self.site.op

    @property
    def site(self) -> Site:
        return self.key.site

    @property
    def sqnr_db(self) -> float:
        if self.accumulated.mismatched:
            return math.nan
        found = sqnr_db(self.accumulated.signal, self.accumulated.noise)
        return found if self.counterpart else min(found, self.sqnr_in_db)

    @property
    def sqnr_in_db(self) -> float:
        """That of its worst input."""
        known = [sqnr_db(each.accumulated.signal, each.accumulated.noise) for each in self.inputs if each.counterpart]
        return math.nan if any(each.accumulated.mismatched for each in self.inputs) else min(known, default=math.inf)

    @property
    def inexact(self) -> bool:
        return bool(self.own.changed or self.epsilons or any(self.rounded_operands))

    @property
    def overflowed(self) -> bool:
        return bool(self.own.overflow or self.own.hidden_overflow)


GradientKey = OpKey | str  # an op's result, or a parameter or an input by name


@dataclass(frozen=True)
class GradientRecord:
    """One gradient of the candidate's backward pass, against the reference's."""

    key: GradientKey
    shape: tuple[int, ...]
    format: Format
    values: Values
    reference: Values
    accumulated: Difference

    @property
    def is_leaf(self) -> bool:
        """Whether it is a parameter's or an input's."""
        return isinstance(self.key, str)

    @property
    def site(self) -> Site:
        if isinstance(self.key, OpKey):
            return self.key.site
        module, _, name = self.key.rpartition(".")
        return Site(module, name)


def by_site(records: Iterable[OpRecord]) -> dict[Site, list[OpRecord]]:
    sites: dict[Site, list[OpRecord]] = {}
    for record in records:
        sites.setdefault(record.site, []).append(record)
    return sites


def row_names(records: Iterable[OpRecord]) -> dict[OpKey, str]:
    """What findings and rows call each: `module.op`, then `module.op#2` and so on."""
    seen: Counter[str] = Counter()
    names = {}
    for record in records:
        name = f"{record.site.module}.{record.site.op}" if record.site.module else record.site.op
        seen[name] += 1
        names[record.key] = name + (f"#{seen[name]}" if seen[name] > 1 else "")
    return names


def gradient_name(gradient: GradientRecord, names: dict[OpKey, str]) -> str:
    return f"{gradient.key if isinstance(gradient.key, str) else names.get(gradient.key, gradient.site.op)}.grad"


def leaf_difference(gradients: Iterable[GradientRecord]) -> Difference:
    """Over all parameters and inputs."""
    return sum((gradient.accumulated for gradient in gradients if gradient.is_leaf), Difference())
