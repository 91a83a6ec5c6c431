"""The rules for single ops of a trace: those whose values or constants do not fit the format, or nearly do not."""

import math
from dataclasses import dataclass

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FP32, TF32, Format
from numstab_core.numerics.kernels.own_error import OwnError
from numstab_core.numerics.measures import headroom_bits
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Recipe, Severity
from numstab_core.results.wording import module_text, sqnr_text
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.stored.cast_rules import HEADROOM_BASIS


@dataclass(frozen=True)
class TracedOp:
    """An op of a trace, as every rule about one knows it. Each table's case adds its own figures."""

    name: str  # of its row
    site: Site
    format: Format  # that is on trial
    recipe: Recipe

    @property
    def location(self) -> Location:
        return Location(self.name, self.site.module, self.site.op, self.format.name)

    @property
    def keep_wide(self) -> str:
        """The advice on how to take this op out of the narrow format under its recipe, without a full stop."""
        subject = module_text(self.site.module, "this op")
        if self.format is TF32:
            return f"Turn TF32 off around {subject}, with allow_tf32 = False in torch.backends.cuda.matmul and .cudnn"
        if self.recipe is Recipe.AUTOCAST:
            return f"Run {subject} under torch.autocast(enabled=False), on fp32 inputs"
        return f"Keep {subject} in fp32"

    @property
    def limit(self) -> str:
        """The format's largest value, in words."""
        return f"{self.format.name}'s largest value, {self.format.largest:.6g}"


def _magnitude_text(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.4g}"


@dataclass(frozen=True)
class Overflow(TracedOp):
    """An op that blame has found to change the output by overflowing."""

    own: OwnError  # the error that it adds itself, apart from what its inputs bring
    size: int  # of its result, in elements
    peak: float  # over all its executions
    adds_mask: bool  # it is a sum with a mask's fill, and overflows downwards alone

    @property
    def reach(self) -> str:
        """How far it goes, in words that follow the op's name."""
        if self.peak > self.format.largest:
            return f"reaches {_magnitude_text(self.peak)}, past {self.limit}"
        return f"goes past {self.limit}"

    @property
    def advice(self) -> str:
        if self.adds_mask:
            return "A fully masked row becomes all -inf. Mask with torch.where, or add half of finfo.min instead."
        if FP32.largest < self.peak < math.inf:
            return "It overflows in fp32 too. Scale its operand down, or rewrite the formula."
        return (
            f"{self.keep_wide}, with every op that takes its result until the values are small again, or scale it "
            "down. `numstab plan` finds such a fix, and tests it."
        )


OVERFLOW: RuleTable[Overflow] = RuleTable()  # the first that fires

_LARGEST = "The format's largest value."


@OVERFLOW.rule("overflow", Severity.UNSAFE, when=lambda op: op.own.overflow, basis=_LARGEST)
def overflow(op: Overflow) -> FindingText:
    return FindingText(f"{op.site} {op.reach}. Overflowing values: {op.own.overflow:,} of {op.size:,}.", op.advice)


@OVERFLOW.rule("overflow", Severity.UNSAFE, when=lambda op: op.own.hidden_overflow, basis=_LARGEST)
def hidden_overflow(op: Overflow) -> FindingText:
    later = "It will overflow once the failure before it is fixed."
    return FindingText(f"{op.site} {op.reach}, in the reference. {later}", op.advice)


@OVERFLOW.rule("overflow", Severity.UNSAFE, when=lambda op: op.own.broken, basis=_LARGEST)
def inner_overflow(op: Overflow) -> FindingText:
    return FindingText(
        f"{op.site} gives {counted(op.own.broken, 'non-finite value')}, though its true results fit: a weight, an "
        f"input or a step inside it is past {op.limit}.",
        op.advice,
    )


@dataclass(frozen=True)
class ConcealedOverflow(Overflow):
    """An overflow that barely changes the output, though it ruins a finite result on the way there."""

    spoilt: Site  # the op with that result
    sqnr_db: float  # of that result


CONCEALED_OVERFLOW: RuleTable[ConcealedOverflow] = RuleTable()


@CONCEALED_OVERFLOW.rule(
    "overflow",
    Severity.RISKY,
    when=lambda op: True,
    basis="The output's error is relative to its size, so a few huge values can hide a whole branch that is wrong.",
)
def muffled_overflow(op: ConcealedOverflow) -> FindingText:
    return FindingText(
        f"{op.site} {op.reach}, which leaves {op.spoilt} with {sqnr_text(op.sqnr_db)}. On these inputs, larger values "
        "hide that in the output.",
        op.advice,
    )


@dataclass(frozen=True)
class LargeConstant(TracedOp):
    """An op of a graph that takes a constant which the format cannot hold."""

    constant: str
    value: float
    effect: str  # a sentence on what it does to the output; empty if nothing, on these inputs


LARGE_CONSTANT: RuleTable[LargeConstant] = RuleTable()


@LARGE_CONSTANT.rule(
    "constant",
    lambda op: Severity.UNSAFE if op.effect else Severity.RISKY,
    when=lambda op: True,
    basis="An infinite fill gives NaN in a row that is masked throughout, which other inputs may have.",
)
def infinite_constant(op: LargeConstant) -> FindingText:
    harmless = "It does no harm on these inputs, but a row that it masks completely would become NaN."
    mend = "Clamp the constant, for example to -1e4 if it is a mask value" if op.value < 0 else op.keep_wide
    return FindingText(
        f"{op.site} uses the constant {op.constant}, where {op.format.name} turns {op.value:.4g} into "
        f"{math.copysign(math.inf, op.value)}. {op.effect or harmless}",
        f"{mend}. `numstab plan` finds such a fix, and verifies it.",
    )


@dataclass(frozen=True)
class LostEpsilon(TracedOp):
    """An op of a graph whose epsilon rounds to zero in the format."""

    constant: str
    value: float
    others: int  # nodes that lose theirs too


LOST_EPSILON: RuleTable[LostEpsilon] = RuleTable()


@LOST_EPSILON.rule("constant", Severity.RISKY, when=lambda op: True, basis="The model's author feared a zero there.")
def lost_epsilon(op: LostEpsilon) -> FindingText:
    more = f" The same happens in {counted(op.others, 'other node')}." if op.others else ""
    return FindingText(
        f"{op.site} loses its epsilon {op.constant}, since {op.format.name} turns {op.value:.3g} into 0.{more} "
        "An input that needs it, such as a row of zeros, would give NaN.",
        f"Raise it to {op.format.smallest:.2g}. `numstab plan` finds such a fix, and verifies it.",
    )


@dataclass(frozen=True)
class InfiniteTensor(TracedOp):
    """A weight or a buffer that the run left infinite."""

    came_so: bool  # an earlier cast did it


INFINITE_TENSOR: RuleTable[InfiniteTensor] = RuleTable()


@INFINITE_TENSOR.rule(
    "overflow", Severity.UNSAFE, when=lambda tensor: True, basis="Other inputs may use it, though these did not."
)
def infinite_tensor(tensor: InfiniteTensor) -> FindingText:
    if tensor.came_so:
        return FindingText(
            f"{tensor.name} is infinite already, since the model was cast to 16 bits beforehand.",
            "No format can bring it back. Start from the model as it was before that cast.",
        )
    advice = f"Keep {module_text(tensor.site.module, 'it')} in fp32, or scale it down."
    return FindingText(f"{tensor.name} goes past {tensor.limit}, and is infinite.", advice)


@dataclass(frozen=True)
class OpPeak(TracedOp):
    """An op with the largest magnitude that it gives, which may be close to the format's limit."""

    peak: float  # of its values that reach the output
    thresholds: Thresholds


PEAK: RuleTable[OpPeak] = RuleTable()


@PEAK.rule(
    "headroom",
    Severity.RISKY,
    when=lambda op: headroom_bits(op.peak, op.format) <= op.thresholds.min_headroom_bits,
    basis=HEADROOM_BASIS,
)
def headroom(op: OpPeak) -> FindingText:
    return FindingText(
        f"{op.site} reaches {_magnitude_text(op.peak)}, or {op.peak / op.format.largest:.0%} of {op.format.name}'s "
        "largest value.",
        f"Other inputs may overflow here. {op.keep_wide}, or scale it down by a power of two.",
    )


CAST_TABLE: RuleTable[OpPeak] = RuleTable()  # the cast of a tensor that no op has made, whose overflow did no harm


@CAST_TABLE.rule(
    "constant", Severity.RISKY, when=lambda op: True, basis="Other inputs may use those values, though these did not."
)
def overflowing_table(op: OpPeak) -> FindingText:
    return FindingText(
        f"{op.site} casts a tensor that reaches {_magnitude_text(op.peak)}, past {op.limit}. These inputs use none of "
        "the values that become infinite, but others may.",
        "Keep that tensor in fp32 until its values are small, or scale it down.",
    )


UNLIMITED_GROWTH = 4  # times the largest input, which has to work if the model declares no limit of its own
LEAST_GROWTH_EXPONENT = 0.25  # the largest of some random values grows more slowly than this power of their number


@dataclass(frozen=True)
class GrowingPeak(TracedOp):
    """An op whose peak grows with the input's size, and is on course to overflow at a size that has to work."""

    peak: float
    size: int  # of the largest input
    unit: str
    overflows_at: int
    size_limit: int | None  # the model's own


GROWTH: RuleTable[GrowingPeak] = RuleTable()


@GROWTH.rule("growth", Severity.RISKY, when=lambda op: True, basis="A model is shipped for all the sizes it accepts.")
def growing_peak(op: GrowingPeak) -> FindingText:
    within = f", and the model takes {op.size_limit:,}" if op.size_limit else ""
    return FindingText(
        f"{op.site} reaches {_magnitude_text(op.peak)} at {op.size:,} {op.unit}, and grows with the input's size. It "
        f"will overflow at about {op.overflows_at:,} {op.unit}{within}.",
        f"{op.keep_wide}, or scale it down by a power of two. Or never give it inputs that large.",
    )


FUSED_SCORES: RuleTable[OpPeak] = RuleTable()  # its peak is that of the scores inside fused attention


@FUSED_SCORES.rule(
    "fused_attention",
    Severity.INFO,
    when=lambda op: headroom_bits(op.peak, op.format) <= op.thresholds.min_headroom_bits,
    basis="The verdict is of the model as it is loaded. But an export, or a change of one setting, opens attention up.",
)
def scores_near_the_limit(op: OpPeak) -> FindingText:
    return FindingText(
        f"Inside {op.site}, scores reach {_magnitude_text(op.peak)}, against {op.limit}. "
        "The fused kernel holds them in fp32.",
        "Eager attention and an exported graph would not. If you ship the model in such a form, trace that form too.",
    )


@dataclass(frozen=True)
class IntermediatePeak(OpPeak):
    """A graph's fused node, with the peak of a value inside it."""

    intermediate: str
    is_in_every_kernel: bool

    @property
    def opening(self) -> str:
        return f"Inside {self.site}, the {self.intermediate} reaches {_magnitude_text(self.peak)}"

    @property
    def advice(self) -> str:
        return f"{self.keep_wide}, or scale its input down. `numstab plan` finds such a fix, and tests it."


INTERMEDIATE: RuleTable[IntermediatePeak] = RuleTable()  # the first that fires


@INTERMEDIATE.rule(
    "overflow",
    Severity.RISKY,
    when=lambda op: op.peak == math.inf,
    basis="The kernels that sum a norm's variance in the node's type add the epsilon in it too.",
)
def norm_divides_by_zero(op: IntermediatePeak) -> FindingText:
    return FindingText(
        f"Inside {op.site}, the epsilon and a row's variance are both zero in {op.format.name}. Some GPU kernels then "
        "divide by zero, though a CPU's do not.",
        f"{op.keep_wide}, or give it a larger epsilon. `numstab plan` finds a fix, and tests it.",
    )


@INTERMEDIATE.rule(
    "overflow",
    lambda op: Severity.UNSAFE if op.is_in_every_kernel else Severity.RISKY,
    when=lambda op: op.peak > op.format.largest,
    basis="On CUDA, onnxruntime stores attention's projections in the node's type. Its SkipLayerNormalization up to "
    "1.24, and DirectML's LayerNormalization, sum the variance in that type too.",
)
def intermediate_overflows(op: IntermediatePeak) -> FindingText:
    kernels = "GPU kernels" if op.is_in_every_kernel else "Some GPU kernels"
    return FindingText(
        f"{op.opening}, past {op.limit}. {kernels} hold it in {op.format.name}, though a CPU's do not.", op.advice
    )


@INTERMEDIATE.rule(
    "headroom",
    Severity.RISKY,
    when=lambda op: headroom_bits(op.peak, op.format) <= op.thresholds.min_headroom_bits,
    basis=HEADROOM_BASIS,
)
def intermediate_near_the_limit(op: IntermediatePeak) -> FindingText:
    return FindingText(
        f"{op.opening}, or {op.peak / op.format.largest:.0%} of {op.format.name}'s largest value.",
        f"Other inputs may overflow here, on a GPU. {op.advice}",
    )
