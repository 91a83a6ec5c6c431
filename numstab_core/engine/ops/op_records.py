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
from numstab_core.numerics.scaled.spread import MagnitudeSpread
from numstab_core.numerics.summary import ValueStatistics
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import OpType
from numstab_core.rules.running.device_notes import Kernel


class OpKey(NamedTuple):
    """One execution of an op. It is the same in two runs even if other ops come and go with the dtype."""

    site: Site
    call: int  # of its module
    occurrence: int  # within that call


class Intermediate(NamedTuple):
    """A value inside a fused op, which a kernel may hold in the op's own format."""

    name: str  # such as "variance"
    peak: float
    is_in_every_kernel: bool  # else some hold it in fp32


@dataclass(frozen=True)
class RoundedSide:
    """One operand of a quantised product."""

    format: str | None  # None if it stays as it is
    harm: float  # of rounding it alone, estimated
    spread: MagnitudeSpread


@dataclass(frozen=True)
class LayerRecord:
    """What an `OpRecord` adds for a product whose operands are quantised."""

    name: str  # of its weight, or of its attention module
    weights: RoundedSide | None  # None for attention
    inputs: RoundedSide | None  # for attention, its keys or values. None where the op is no product.

    @property
    def harms(self) -> tuple[float, float]:
        """The estimated harm of rounding the weights, and that of rounding the inputs."""
        return self.weights.harm if self.weights else 0.0, self.inputs.harm if self.inputs else 0.0

    def split(self, share: float) -> tuple[float, float]:
        """Divides the op's share of the output's error between its weights and its inputs."""
        weights, inputs = self.harms
        total = weights + inputs
        if not total:
            return 0.0, 0.0
        return share * weights / total, share * inputs / total


@dataclass(eq=False)
class OpRecord:
    """One execution of an op in the candidate's run, measured. It holds figures, and no values.

    A back end's tracer makes one for each op. Blame, the searches for a fix, findings and rows all read them.
    """

    key: OpKey
    op_type: OpType
    shape: tuple[int, ...]
    format: Format  # of its result, which is fp32 where the model or the Precision keeps it so
    values: ValueStatistics
    accumulated: Difference  # from the reference, with all the error that came before it
    own: OwnError  # from itself at full precision, on the same inputs
    sensitive: bool  # whether `own` was weighed by real gradients
    counterpart: OpKey | None  # in the reference
    rounded_operands: tuple[bool, ...]  # weights and inputs that were rounded on their way in
    inputs: list["OpRecord"] = field(repr=False)  # the ops that made its operands
    constants: tuple[float, ...]  # plain numbers among its arguments
    from_integers: bool  # it turns whole numbers, such as positions, into floats
    absorbed: float  # the share of a sum's results that equal an operand, though the true sum does not
    peak_score: float = 0.0  # inside fused attention, which holds its scores in fp32
    intermediates: tuple[Intermediate, ...] = ()  # inside a graph's fused node
    kernel: Kernel | None = None  # whose result it has, if a CPU's and a GPU's differ
    layer: LayerRecord | None = None
    constant_names: tuple[str, ...] = ()  # where the model has names for its `constants`
    function_name: str = ""  # torch's for the op, where its back end has another
    epsilons: dict[float, float] = field(default_factory=dict)  # the reference's, each with what replaces it here

    @property
    def function(self) -> str:
        """torch's name for the op, which is what op_names.py knows it by."""
        return self.function_name or self.site.op

    @property
    def site(self) -> Site:
        return self.key.site

    @property
    def sqnr_db(self) -> float:
        """The SQNR of its result. For an op that the reference lacks, it is at most that of its inputs."""
        if self.accumulated.mismatched:
            return math.nan
        result_db = sqnr_db(self.accumulated.signal, self.accumulated.noise)
        return result_db if self.counterpart else min(result_db, self.sqnr_in_db)

    @property
    def sqnr_in_db(self) -> float:
        """The SQNR of its worst input."""
        if any(source.accumulated.mismatched for source in self.inputs):
            return math.nan
        errors = [source.accumulated for source in self.inputs if source.counterpart]
        return min((sqnr_db(error.signal, error.noise) for error in errors), default=math.inf)

    @property
    def inexact(self) -> bool:
        """Whether the op's own rounding changed anything: its result, an operand or an epsilon."""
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
    values: ValueStatistics
    reference: ValueStatistics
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
    """Groups the executions of ops by the place in the model's code at which they ran."""
    sites: dict[Site, list[OpRecord]] = {}
    for record in records:
        sites.setdefault(record.site, []).append(record)
    return sites


def row_names(records: Iterable[OpRecord]) -> dict[OpKey, str]:
    """What findings and rows call each op: `module.op`, then `module.op#2` and so on."""
    seen: Counter[str] = Counter()
    names = {}
    for record in records:
        name = f"{record.site.module}.{record.site.op}" if record.site.module else record.site.op
        seen[name] += 1
        names[record.key] = name if seen[name] == 1 else f"{name}#{seen[name]}"
    return names


def gradient_name(gradient: GradientRecord, names: dict[OpKey, str]) -> str:
    """What findings and rows call a gradient. `names` are those of the ops, from `row_names`."""
    if isinstance(gradient.key, str):
        return f"{gradient.key}.grad"
    return f"{names.get(gradient.key, gradient.site.op)}.grad"


def leaf_difference(gradients: Iterable[GradientRecord]) -> Difference:
    """The error of all the parameters' and inputs' gradients together."""
    return sum((gradient.accumulated for gradient in gradients if gradient.is_leaf), Difference())
