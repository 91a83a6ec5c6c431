"""Why does an op's rounding do harm? Blame picks the op, and the first of these rules that fires names the cause."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from numstab_core.base.phrases import counted
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import TF32
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.measures import DB_PER_BIT, sqnr_db
from numstab_core.numerics.summary import SumOfSquares, ValueStatistics
from numstab_core.results.sites import Site
from numstab_core.results.vocabulary import Severity
from numstab_core.rules.rule import FindingText, RuleTable
from numstab_core.rules.running.device_notes import Kernel
from numstab_core.rules.running.ops import TracedOp

NOTABLE_SHARE = 0.2  # of the error: at most five ops can have as much, so each is worth naming
DOMINANT_SHARE = 0.5  # in a safe run, an op is named only if it does more harm than all the others
CANCELLATION_REACH = 3  # ops from a rounding to the subtraction that exposes it, as in mean(x * x) - mean(x)**2


_NEEDS_NO_FIX = "The output's error is within its limits, so this needs no fix."


class LaterSum(NamedTuple):
    """A sum, a norm or a reduction that is the culprit itself, or within its reach."""

    site: Site | None  # None for the culprit itself
    bits_in: float  # correct ones, in its worst input
    bits_out: float


@dataclass(frozen=True)
class HarmfulOp(TracedOp):
    """An op whose rounding is to blame for the output's error, with all that the rules need to name the cause."""

    severity: Severity  # the output's
    effect: str  # a sentence on what it does to the output
    values: ValueStatistics  # of its results
    own: OwnError  # the error that it adds itself, apart from what its inputs bring
    guards: tuple[float, ...]  # the constants that it adds, fills in or clamps to
    from_integers: bool  # whether it converts whole numbers
    absorbed: float  # the share of a sum's results that equal an operand, though the true sum does not
    rounds_operands: bool
    later_sums: list[LaterSum]
    peak_score: float = 0.0  # of the fused attention whose queries or keys it makes
    constant_names: Mapping[float, str] = field(default_factory=dict)  # in a graph
    accumulates: bool = False  # term by term, in its own type
    kernel: Kernel | None = None  # whose result it has, if a CPU's and a GPU's differ
    epsilons: Mapping[float, float] = field(default_factory=dict)  # the reference's, each with the one used here

    @property
    def peak(self) -> float:
        return self.own.peak or self.values.peak

    @property
    def spacing(self) -> float:
        """The distance between the format's values at the peak."""
        if not self.peak > 0:
            return self.format.smallest
        _, exponent = math.frexp(self.peak)
        return math.ldexp(1, exponent - self.format.precision)

    @cached_property
    def lost_guards(self) -> list[tuple[float, float]]:
        """The constants that round to exactly 0 or ±1, each with what it becomes."""
        rounded = ((guard, float(cast(guard, self.format.name))) for guard in self.guards)
        return [(guard, value) for guard, value in rounded if value != guard and abs(value) in (0, 1)]

    def words(self, what: str, advice: str) -> FindingText:
        """Make a finding's text, in which `what` follows the op's name. In a safe run, there is no advice."""
        return FindingText(
            f"{self.site} {what} {self.effect}", _NEEDS_NO_FIX if self.severity is Severity.INFO else advice
        )


CAUSES: RuleTable[HarmfulOp] = RuleTable()


def _output_severity(op: HarmfulOp) -> Severity:
    return op.severity


@CAUSES.rule(
    "constant", _output_severity, when=lambda op: op.epsilons, basis="The two runs do not use the same number."
)
def epsilon_of_the_type(op: HarmfulOp) -> FindingText:
    in_reference, in_candidate = next(iter(op.epsilons.items()))
    return op.words(
        f"uses {in_candidate:.3g} where the reference uses {in_reference:.3g}, as when an epsilon comes from finfo of "
        "the input's type.",
        "Use a fixed epsilon, or do this step in fp32.",
    )


@CAUSES.rule(
    "constant",
    _output_severity,
    when=lambda op: op.lost_guards,
    basis="A guard such as 1e-12 or 1 - 1e-6 that rounds to exactly 0 or 1 is the very value that it should keep away.",
)
def lost_constant(op: HarmfulOp) -> FindingText:
    guard, rounded = op.lost_guards[0]
    name = op.constant_names.get(guard)
    if name:
        advice = f"{op.keep_wide}, with what uses its result" if rounded else f"Raise it to {op.format.smallest:.2g}"
        return op.words(
            f"uses the constant {name}, where {op.format.name} turns {guard:.7g} into {rounded:g}.",
            f"{advice}. `numstab plan` finds such a fix, and verifies it.",
        )
    return op.words(
        f"uses the constant {guard:.9g}, which {op.format.name} turns into {rounded:g}.",
        f"Take the constant from torch.finfo of the dtype in use. {op.keep_wide} otherwise.",
    )


@CAUSES.rule(
    "collision",
    _output_severity,
    when=lambda op: op.from_integers and op.peak > 2**op.format.precision,
    basis="A format of p significand bits holds every whole number up to 2^p, and no further.",
)
def collision(op: HarmfulOp) -> FindingText:
    return op.words(
        f"turns whole numbers up to {op.peak:,.0f} into {op.format.name}, where they lie {op.spacing:g} apart, so "
        "neighbours collide.",
        "Keep positions and what is computed from them in fp32, and cast the result.",
    )


@CAUSES.rule(
    "underflow",
    _output_severity,
    when=lambda op: op.own.underflow_harm > op.own.harm / 2 or (op.own.underflow and not op.own.harm),
    basis="Most of its harm comes from below the normal range, or gradients see no harm and yet values became zero.",
)
def underflow(op: HarmfulOp) -> FindingText:
    advice = f"{op.keep_wide}, with the ops that use its result. Or scale it up by a power of two."
    if op.site.op.lower() == "softmax":
        advice = f"If a logarithm follows, use log_softmax. {op.keep_wide} otherwise."
    return op.words(
        f"gives values below {op.format.name}'s smallest normal, {op.format.smallest_normal:.3g}, and loses "
        f"{counted(op.own.underflow, 'value')} to zero.",
        advice,
    )


@CAUSES.rule(
    "absorption",
    _output_severity,
    when=lambda op: op.absorbed > 0.4,
    basis="Terms of like size almost never leave a sum unchanged. The bar is under a half, so that a sum of which one "
    "half stalls is caught.",
)
def absorption(op: HarmfulOp) -> FindingText:
    return op.words(
        f"adds terms too small to change values near {op.peak:.4g}, which lie {op.spacing:.3g} apart in "
        f"{op.format.name}: {op.absorbed:.0%} of the rounded sums stall.",
        "Keep the running total in fp32, or use a compensated (Kahan) sum.",
    )


@CAUSES.rule(
    "absorption",
    _output_severity,
    when=lambda op: op.accumulates and op.own.noise > op.own.signal * 2.0 ** (4 - 2 * op.format.precision),
    basis="It has lost over two bits more than rounding its result once would.",
)
def long_sum(op: HarmfulOp) -> FindingText:
    return op.words(
        f"rounds its running total after each term, so that terms are lost once it nears {op.peak:.4g}.",
        "Accumulate in fp32, and cast the result.",
    )


@CAUSES.rule(
    "cancellation",
    _output_severity,
    when=lambda op: op.kernel is Kernel.CUDA_PARTIAL_SUMS,
    basis="A product's partial sums are rounded only where one of them is several times the result.",
)
def cancelling_partial_sums(op: HarmfulOp) -> FindingText:
    return op.words("adds up products whose partial sums are far larger than its results.", f"{op.keep_wide}.")


def _cancelling_sums(op: HarmfulOp) -> list[LaterSum]:
    """Return the sums near the op whose result has far fewer correct bits than their inputs."""
    return [later for later in op.later_sums if min(later.bits_in, op.format.precision + 1) - later.bits_out > 3]


@CAUSES.rule(
    "cancellation",
    _output_severity,
    when=_cancelling_sums,
    basis="A sum of unrelated terms costs a bit or less. To lose 3, its result must be an eighth of its terms.",
)
def cancellation(op: HarmfulOp) -> FindingText:
    first = _cancelling_sums(op)[0]
    where = f"in {first.site}" if first.site else "here"
    return op.words(
        f"works on rounded values that nearly cancel {where}, which leaves {max(first.bits_out, 0):.1f} correct bits.",
        f"{op.keep_wide}, up to the subtraction. Or subtract first, as in (x - mean)**2.",
    )


def _rounding_text(op: HarmfulOp) -> str:
    if op.format is TF32:
        kept = sqnr_db(SumOfSquares(op.own.signal), SumOfSquares(op.own.noise)) / DB_PER_BIT
        return f"rounds the factors of its products to TF32, which leaves {kept:.1f} correct bits."
    what = "its weights or inputs, and results" if op.rounds_operands else "results"
    return f"rounds {what} as large as {op.peak:.4g}, which lie {op.spacing:.3g} apart in {op.format.name}."


@CAUSES.rule(
    "rounding",
    _output_severity,
    when=lambda op: op.peak_score * 2.0**-op.format.precision >= 0.1,
    basis="One rounding can then move a score by a tenth, which softmax turns into a tenth of its weight.",
)
def large_scores(op: HarmfulOp) -> FindingText:
    return op.words(
        f"rounds the queries or keys of fused attention, whose scores reach {op.peak_score:,.0f}. Softmax turns their "
        f"absolute error, up to {op.peak_score * 2.0**-op.format.precision:.2g}, into a relative one.",
        f"{op.keep_wide}, with the attention after it. Or normalise the queries and keys.",
    )


@CAUSES.rule(
    "rounding",
    _output_severity,
    when=lambda op: abs(op.values.mean) > 2 * op.values.deviation.root_mean(max(op.values.finite, 1)) > 0,
    basis="An offset of twice the values' spread takes a whole bit from them.",
)
def offset(op: HarmfulOp) -> FindingText:
    advice = f"{op.keep_wide}. Its values sit near {op.values.mean:.3g}, so removing that offset may help too."
    return op.words(_rounding_text(op), advice)


@CAUSES.rule("rounding", _output_severity, when=lambda op: True, basis="It is what is left when no other cause fits.")
def rounding(op: HarmfulOp) -> FindingText:
    return op.words(_rounding_text(op), f"{op.keep_wide}.")
