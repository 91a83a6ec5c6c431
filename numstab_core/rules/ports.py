"""Is a module of one model the same as its partner in another? The rules for `diff`."""

import math
from dataclasses import dataclass

from numstab_core.numerics.formats import Format
from numstab_core.numerics.measures import plain_rounding_db
from numstab_core.results.vocabulary import Severity, Status
from numstab_core.results.wording import sqnr_text
from numstab_core.rules.rule import FindingText, Location, RuleTable

# A floor is the SQNR that rounding alone leaves. A module is at fault only if it is well below its floor.
FLOOR_DB = 130.0  # the floor of a module in fp32, unless a lower one is measured
NOISIEST_FLOOR_DB = 85.0  # that of a whole model in fp32, where it cannot be measured. A speech synthesiser keeps this.

OTHER_FUNCTION_MARGIN_DB = 15.0  # a module that is this far below its floor in fp32 computes something else
# A module rounds more than it should if it is below both of these margins:
ONE_BIT_MARGIN_DB = 6.0  # one bit, below the reference in the same format
FEW_ROUNDINGS_MARGIN_DB = 9.0  # what a few roundings cost, below one rounding to that format

COSTLY_SHARE = 0.05  # a quantised module that makes this share of the output's error gets a finding


def node_floor_db(format: Format) -> float:
    """The floor of a graph's node whose weights are in this format. In fp32, several may have been fused into it."""
    return min(plain_rounding_db(format) - FEW_ROUNDINGS_MARGIN_DB, FLOOR_DB - OTHER_FUNCTION_MARGIN_DB)


@dataclass(frozen=True)
class PortedModule:
    """A candidate's module against its partner, both run on the reference's input: the case for the PORT rules."""

    location: Location
    subject: str  # its name, with the candidate's if that is another
    severity: Severity  # of the whole model's output
    wide_db: float  # its SQNR with both sides in fp32
    floor_db: float  # the SQNR that the reference's own rounding leaves in fp32
    narrow_db: float | None = None  # its SQNR as the candidate really runs
    own_narrow_db: float | None = None  # the reference's SQNR in the same format
    rounding_db: float = 0.0  # the SQNR of one rounding to that format
    share: float = 0.0  # of the output's error, in a quantised model
    about: str = ""  # sentences on how it differs, and in which weight or op
    is_node: bool = False  # whether it is a node of an ONNX graph

    @property
    def is_other_mathematics(self) -> bool:
        """Whether it differs in fp32 by more than rounding can explain."""
        return self.wide_db < self.floor_db - OTHER_FUNCTION_MARGIN_DB


PORT: RuleTable[PortedModule] = RuleTable()


def _sqnr_or_not_finite(decibels: float) -> str:
    return sqnr_text(decibels) if decibels > -math.inf else "values that are not finite"


@PORT.rule(
    "divergence",
    lambda module: module.severity.risky_or_worse,
    when=lambda module: module.is_other_mathematics,
    basis="Two orders of summing differ by a few dB more than either does from fp64. On other inputs, other "
    "mathematics can do any harm, so it is never safe.",
)
def other_mathematics(module: PortedModule) -> FindingText:
    return FindingText(
        f"{module.subject} computes something else. On the reference's input, with both in fp32, it gives "
        f"{_sqnr_or_not_finite(module.wide_db)}, where rounding alone would give {module.floor_db:.0f} dB. "
        f"{module.about}".strip(),
        "The computation itself differs, so no format will fix it. Make it match the reference's.",
    )


@PORT.rule(
    "overflow",
    lambda module: module.severity.risky_or_worse,
    when=lambda module: module.narrow_db == -math.inf and module.is_node and not module.is_other_mathematics,
    basis="Its inputs were the reference's, and finite, so the infinity or the NaN is its own. It can ruin one row of "
    "thousands, which the output's SQNR does not show, so it is never safe.",
)
def overflows(node: PortedModule) -> FindingText:
    return FindingText(
        f"{node.subject} gives values that are not finite in {node.location.format}, on the reference's input. "
        f"{node.about}".strip(),
        "Run `numstab plan` on the original, and convert it by that plan.",
    )


def _rounds_worse(module: PortedModule) -> bool:
    if module.narrow_db is None or module.own_narrow_db is None or module.is_other_mathematics:
        return False
    return module.narrow_db < min(
        module.own_narrow_db - ONE_BIT_MARGIN_DB, module.rounding_db - FEW_ROUNDINGS_MARGIN_DB
    )


@PORT.rule(
    "precision",
    lambda module: module.severity.risky_or_worse,
    when=_rounds_worse,
    basis="It loses a whole bit more than the reference does in the same format, and more than a few roundings cost.",
)
def fewer_bits(module: PortedModule) -> FindingText:
    assert module.narrow_db is not None
    return FindingText(
        f"{module.subject} computes the same function, but rounds more. On the reference's input it gives "
        f"{_sqnr_or_not_finite(module.narrow_db)}, where the reference in {module.location.format} gives "
        f"{min(module.own_narrow_db or 0, module.floor_db):.1f} dB. {module.about}".strip(),
        "Look for a step that the reference computes in fp32 and the candidate does not.",
    )


@PORT.rule(
    "quantisation",
    lambda module: module.severity,
    when=lambda module: module.share >= COSTLY_SHARE,
    basis="Quantisation spreads its error over hundreds of layers, so this is many times a fair share.",
)
def costly(module: PortedModule) -> FindingText:
    basis = "as measured" if module.is_node else "by estimate"
    keep = f"Put {module.location.module} in nodes_to_exclude" if module.is_node else "Keep it wider"
    cause = f" {module.about}" if module.is_node and module.about else ""
    return FindingText(
        f"{module.subject} makes {module.share:.0%} of the output's error, {basis}. On the reference's input it "
        f"gives {_sqnr_or_not_finite(module.narrow_db or 0)}.{cause}",
        f"{keep}, or have `numstab quantize` choose a mix from the original.",
    )


@dataclass(frozen=True)
class OtherPart:
    """A tokenizer, template, processor, pooling or setting in which the candidate differs from the reference."""

    part: str
    how: str  # a clause
    was_run: bool  # the candidate's outputs were made with it, so they show what it costs
    may_matter_elsewhere: bool = False  # as RoPE's does on longer inputs, so that these cannot clear it


@dataclass(frozen=True)
class PortPart:
    """Such a part, with the output of the whole candidate: the case for the PORT_PART rules."""

    location: Location
    difference: OtherPart
    severity: Severity  # of the output
    status: Status
    figures: str  # what the output is like, as part of a sentence

    @property
    def opening(self) -> str:
        return f"The candidate's {self.difference.part} is not the reference's: {self.difference.how}."


PORT_PART: RuleTable[PortPart] = RuleTable()  # only the first rule that fires counts
_COPY_THE_PART = "Unless that is meant, give the candidate the reference's."


@PORT_PART.rule(
    "setting",
    Severity.RISKY,
    when=lambda port: not port.difference.was_run,
    basis="It changes what the user gets, and no figure says by how much.",
)
def part_not_measured(port: PortPart) -> FindingText:
    return FindingText(f"{port.opening} What that changes was not measured.", _COPY_THE_PART)


@PORT_PART.rule(
    "processing",
    Severity.UNSAFE,
    when=lambda port: port.status is Status.OTHER_SHAPE,
    basis="An output that cannot be scored cannot stand in for the reference's.",
)
def part_changes_the_shape(port: PortPart) -> FindingText:
    return FindingText(f"{port.opening} So the two outputs cannot be lined up: {port.figures}.", _COPY_THE_PART)


@PORT_PART.rule(
    "setting",
    Severity.RISKY,
    when=lambda port: port.difference.may_matter_elsewhere and port.severity is Severity.INFO,
    basis="It changes what the user gets, and these inputs may not show by how much.",
)
def part_may_matter_later(port: PortPart) -> FindingText:
    effect = f"These inputs give {port.figures}, but longer or other ones may do worse."
    return FindingText(f"{port.opening} {effect}", _COPY_THE_PART)


@PORT_PART.rule("processing", lambda port: port.severity, when=lambda port: True, basis="The rules for any output.")
def part_changes_the_output(port: PortPart) -> FindingText:
    effect = port.figures if port.status is Status.RAISED else f"the candidate gives {port.figures}"
    return FindingText(f"{port.opening} With it, {effect}.", _COPY_THE_PART)


@dataclass(frozen=True)
class PortOutput:
    """The candidate's whole output, and what its modules explain of it: the case for the PORT_OUTPUT rules."""

    location: Location
    severity: Severity
    status: Status
    figures: str  # what the output is like, as part of a sentence
    is_explained: bool  # a module is at fault, or the modules could not be judged
    is_quantised: bool
    worst: str  # the module with most of the error
    only_integers_differ: bool  # such as labels and indices, while all other outputs are within their limits
    clears_all: bool  # every module was compared, and none computes anything else


PORT_OUTPUT: RuleTable[PortOutput] = RuleTable()  # only the first rule that fires counts


@PORT_OUTPUT.rule(
    "output",
    Severity.UNSAFE,
    when=lambda port: port.status is not Status.SCORED and (port.status is not Status.NOT_FINITE or not port.worst),
    basis="An output that cannot be scored cannot stand in for the reference's.",
)
def unusable(port: PortOutput) -> FindingText:
    advice = "It must take the reference's inputs, and give its main output in the same shape."
    if port.status is Status.NOT_FINITE:
        advice = "`numstab scan` shows whether its weights are damaged, and `numstab trace` whether an op overflows."
    return FindingText(
        f"The candidate gives no output to compare: {port.figures}.",
        advice,
    )


def _is_left_to_explain(port: PortOutput) -> bool:
    return port.severity is not Severity.INFO and not port.is_explained


@PORT_OUTPUT.rule(
    "output",
    lambda port: port.severity,
    when=lambda port: _is_left_to_explain(port) and port.only_integers_differ,
    basis="The limits for changed integers in any model's output.",
)
def other_integers(port: PortOutput) -> FindingText:
    return FindingText(
        f"Only the candidate's integer outputs are too far from the reference's: {port.figures}.",
        "Rounding changes an index only at a near tie. If that does not explain it, look at the code that picks them.",
    )


@PORT_OUTPUT.rule(
    "output",
    lambda port: port.severity,
    when=lambda port: _is_left_to_explain(port) and not port.clears_all,
    basis="The rules for any model's output.",
)
def too_far(port: PortOutput) -> FindingText:
    worst = f" By itself, {port.worst} loses most, but it may not be the cause." if port.worst else ""
    if port.is_quantised:
        advice = "Quantise less of the model, or in more bits, or with finer scales."
    else:
        advice = "Run `numstab trace` on the model in this format. If that is safe, compare the two sides' settings."
    return FindingText(f"The candidate's output is too far from the reference's: {port.figures}.{worst}", advice)


@PORT_OUTPUT.rule(
    "quantisation",
    lambda port: port.severity,
    when=lambda port: _is_left_to_explain(port) and port.is_quantised,
    basis="The rules for any model's output.",
)
def too_few_bits(port: PortOutput) -> FindingText:
    return FindingText(
        f"Every module computes the same function. Quantisation alone gives {port.figures}.", "Use more bits."
    )


@PORT_OUTPUT.rule("rounding", lambda port: port.severity, when=_is_left_to_explain, basis=too_few_bits.basis)
def built_up(port: PortOutput) -> FindingText:
    return FindingText(
        f"Every module computes the same function. Rounding alone gives {port.figures}. The worst is {port.worst}.",
        "`numstab trace` finds the op that is to blame, and `numstab plan` finds a fix.",
    )
