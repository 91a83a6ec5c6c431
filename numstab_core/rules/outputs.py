"""Is a model's output good enough? The rules behind the verdict of every run of a model."""

from dataclasses import dataclass, replace

from numstab_core.base.phrases import listed
from numstab_core.results.outputs.origins import NonFiniteOrigin
from numstab_core.results.outputs.outcome import CHANGED_INTEGERS, Outcome, OutputFigures
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Thresholds, worst_first
from numstab_core.results.vocabulary import Severity, Status, Verdict
from numstab_core.results.wording import sqnr_text
from numstab_core.rules import slices
from numstab_core.rules.rule import FindingText, Location, RuleTable
from numstab_core.rules.running.nan_causes import ORIGIN, FirstNonFinite
from numstab_core.rules.task_measures import CONFIDENT_STANDARD_ERRORS, beyond_limits, too_few_cases, unsure

_ERROR_SIZE_METRICS = (CHANGED_INTEGERS,)  # the metrics that blame accounts for
_FEWEST_TOKENS = 300  # that many miss, one time in twenty, what goes wrong at one token in a hundred


@dataclass(frozen=True)
class OutputCase:
    """A candidate's output figures with the limits that apply to them: the case that the OUTPUT rules judge."""

    outcome: Outcome
    thresholds: Thresholds
    format: str
    first_non_finite: NonFiniteOrigin | None = None  # where the reference itself first stops being finite

    @property
    def location(self) -> Location:
        return Location(format=self.format)

    @property
    def worst_slice(self) -> OutputSlice | None:
        return slices.worst_slice(self.outcome.slices, self.thresholds)

    @property
    def hidden_slice(self) -> OutputSlice | None:
        """The worst slice, if its verdict is worse than the means over the whole output give."""
        part = self.worst_slice
        if part is None:
            return None
        by_means = [_severity_by_kl(self)]
        if self.outcome.noise is not None:
            by_means.append(_severity_by_sqnr(self))
        return part if _severity_of_worst_slice(self).rank > max(severity.rank for severity in by_means) else None


# These rules always decide the verdict. A finding is shown if no op is to blame, or if in ALWAYS_SHOWN_KINDS.
OUTPUT: RuleTable[OutputCase] = RuleTable()

_MORE_BITS = "Give more bits to the parts that a trace blames."


@OUTPUT.rule(
    "nan",
    Severity.UNSAFE,
    when=lambda output: output.outcome.status is Status.REFERENCE_NOT_FINITE,
    basis="There is nothing to compare with, and unknown is never fine.",
)
def broken_reference(output: OutputCase) -> FindingText:
    problem = "The output is not finite at full precision either."
    origin = output.first_non_finite
    if origin is None:
        return FindingText(problem, "No format can help. Check the weights and the inputs.")
    location = Location(module=origin.site.module, op=origin.site.op, format=output.format)
    cause = ORIGIN.choose(FirstNonFinite(origin, location))
    return FindingText(f"{problem} {cause.message}", cause.advice, location)


def failure_text(outcome: Outcome) -> str:
    """What a cause does to an output that could not be scored, as in "That is enough to ..."."""
    if outcome.shapes:
        shape, reference_shape = outcome.shapes
        return f"change the output's shape: it is {shape}, where the reference's is {reference_shape}"
    return {
        Status.NOT_FINITE: "make the output NaN or infinite",
        Status.OTHER_MASK: "change which of the output's logits are masked",
        Status.RAISED: "make the model raise",
    }[outcome.status]


@OUTPUT.rule(
    "divergence",
    Severity.UNSAFE,
    when=lambda output: output.outcome.status not in (Status.SCORED, Status.REFERENCE_NOT_FINITE),
    basis="An output that cannot be scored cannot stand in for the reference's.",
)
def unscored(output: OutputCase) -> FindingText:
    return FindingText(f"Something is enough to {failure_text(output.outcome)}.", _MORE_BITS)


def kl_severity(kl: float, thresholds: Thresholds) -> Severity:
    """How bad this KL divergence is. NaN passes no comparison, and so is unsafe."""
    if not kl <= thresholds.unsafe_kl:
        return Severity.UNSAFE
    return Severity.RISKY if kl > thresholds.risky_kl else Severity.INFO


def _severity_by_kl(output: OutputCase) -> Severity:
    return kl_severity(output.outcome.kl or 0, output.thresholds) if output.outcome.scored else Severity.INFO


@OUTPUT.rule(
    "divergence",
    _severity_by_kl,
    when=lambda output: _severity_by_kl(output) is not Severity.INFO and not output.outcome.extent.guessed,
    basis="risky_kl and unsafe_kl. On the reference's own samples, a KL of k raises perplexity by about k of itself, "
    "so the defaults are half a percent and a tenth.",
)
def far_logits(output: OutputCase) -> FindingText:
    return FindingText(f"The logits are a KL of {output.outcome.kl:.2g} from the reference's.", _MORE_BITS)


SQNR_BASIS = "risky_sqnr_db and unsafe_sqnr_db. At the defaults, the error is 6% and a third of the signal."


def sqnr_severity(sqnr_db: float, thresholds: Thresholds) -> Severity:
    """How bad this SQNR is. NaN passes no comparison, and so is unsafe."""
    if not sqnr_db >= thresholds.unsafe_sqnr_db:
        return Severity.UNSAFE
    return Severity.RISKY if sqnr_db < thresholds.risky_sqnr_db else Severity.INFO


def _severity_by_sqnr(output: OutputCase) -> Severity:
    return sqnr_severity(output.outcome.sqnr_db, output.thresholds)


@OUTPUT.rule(
    "divergence",
    _severity_by_sqnr,
    when=lambda output: (
        output.outcome.scored and output.outcome.noise is not None and _severity_by_sqnr(output) is not Severity.INFO
    ),
    basis=SQNR_BASIS,
)
def noisy_output(output: OutputCase) -> FindingText:
    return FindingText(f"The output has {sqnr_text(output.outcome.sqnr_db)} against the reference's.", _MORE_BITS)


@OUTPUT.rule(
    "read_as_logits",
    _severity_by_kl,
    when=lambda output: output.outcome.extent.guessed and _severity_by_kl(output).rank > _severity_by_sqnr(output).rank,
    basis="The same limits as for logits, since a verdict must not hang on what an output is called.",
)
def far_if_logits(output: OutputCase) -> FindingText:
    return FindingText(
        f"The output could be logits, and read as logits it moves by a KL of {output.outcome.kl:.2g}.",
        'If it is not, say what it is: output_kind="values" in Python, or --output-kind values.',
    )


def _severity_of_worst_slice(output: OutputCase) -> Severity:
    part = output.worst_slice
    return slices.slice_severity(part, output.thresholds) if part else Severity.INFO


@OUTPUT.rule(
    "slice",
    _severity_of_worst_slice,
    when=lambda output: output.hidden_slice,
    basis="The limits of slices have their reasons in slices.py.",
)
def ruined_slice(output: OutputCase) -> FindingText:
    assert output.worst_slice
    return FindingText(
        f"The {slices.slice_text(output.worst_slice)}, which the figures for the whole output hide.",
        "`numstab plan` looks for a fix that mends that slice.",
    )


def _unsure_means(output: OutputCase) -> list[str]:
    """A clause for the KL or the SQNR, if it is within its limit but its confidence interval is not."""
    outcome = output.outcome
    thresholds = output.thresholds
    margins = {name: CONFIDENT_STANDARD_ERRORS * error for name, error in outcome.errors.items()}
    clauses = []
    kl = outcome.kl or 0
    if not outcome.extent.guessed and kl <= thresholds.risky_kl < kl + margins.get("kl", 0):
        clauses.append(f"the KL of {kl:.2g} is too close to its limit of {thresholds.risky_kl:g} to be sure")
    sqnr_db = outcome.sqnr_db
    if outcome.noise is not None and sqnr_db >= thresholds.risky_sqnr_db > sqnr_db - margins.get("sqnr_db", 0):
        limit = f"{thresholds.risky_sqnr_db:g} dB"
        clauses.append(f"the SQNR of {sqnr_db:.1f} dB is too close to its limit of {limit} to be sure")
    return clauses


_INTERVAL_BASIS = "A figure whose 95% confidence interval includes its limit has not been shown to be within it."
_MORE_DATA = "Give more inputs, which narrows the interval."


@OUTPUT.rule("uncertain", Severity.RISKY, when=_unsure_means, basis=_INTERVAL_BASIS)
def unsure_mean(output: OutputCase) -> FindingText:
    return FindingText(f"On these inputs, {listed(_unsure_means(output))}.", _MORE_DATA)


@OUTPUT.rule(
    "task_measure",
    lambda output: beyond_limits(output.outcome.metrics, output.thresholds)[0].severity,
    when=lambda output: beyond_limits(output.outcome.metrics, output.thresholds),
    basis="Each measure's limits have their reasons in task_measures.py.",
)
def worse_at_its_task(output: OutputCase) -> FindingText:
    beyond = beyond_limits(output.outcome.metrics, output.thresholds)
    return FindingText(" ".join(measure.sentence for measure in beyond), beyond[0].advice)


@OUTPUT.rule(
    "uncertain_task",
    Severity.RISKY,
    when=lambda output: any(unsure(output.outcome.metrics, output.thresholds)),
    basis=_INTERVAL_BASIS,
)
def unsure_at_its_task(output: OutputCase) -> FindingText:
    return FindingText(f"On these inputs, the {listed(unsure(output.outcome.metrics, output.thresholds))}.", _MORE_DATA)


# The kinds of finding that a mean over the output does not show. They are given even when an op is to blame.
BEYOND_THE_MEANS = {rule.kind for rule in (ruined_slice, unsure_mean, worse_at_its_task, unsure_at_its_task)}
ALWAYS_SHOWN_KINDS = BEYOND_THE_MEANS | {far_if_logits.kind}


def shortfalls(output: OutputCase) -> list[str]:
    """A sentence for each thing that is held against an output, beside its mean KL and SQNR."""
    return [finding.message for finding in worst_first(OUTPUT.findings(output)) if finding.kind in BEYOND_THE_MEANS]


def main_figures(outcome: Outcome, thresholds: Thresholds) -> OutputFigures:
    """The outcome's main figures, with what else is held against it."""
    shortfall = " ".join(shortfalls(OutputCase(outcome, thresholds, format="")))
    return OutputFigures(outcome.sqnr_db, outcome.kl, outcome.top1, outcome.status, shortfall)


@dataclass(frozen=True)
class DoubtfulReference:
    """An fp32 reference that overflows and yet gives a finite output, where float64 could not take its place."""

    site: Site
    reason: str  # why float64 could not be used

    @property
    def location(self) -> Location:
        return Location(module=self.site.module, op=self.site.op)


DOUBTFUL_REFERENCE: RuleTable[DoubtfulReference] = RuleTable()


@DOUBTFUL_REFERENCE.rule("overflow", Severity.RISKY, when=lambda _: True, basis="Unknown is never fine.")
def doubtful_reference(case: DoubtfulReference) -> FindingText:
    return FindingText(
        f"{case.site} overflows in the fp32 reference too, so both outputs may be wrong in the same way. Checking "
        f"that in fp64 failed: {case.reason.rstrip('.')}.",
        "Scale that op's operand down, or try again where the model can run in fp64, such as with fewer or shorter "
        "inputs.",
    )


@dataclass(frozen=True)
class RoundedReference:
    """A model that was cast beforehand and is its own reference, run with other guesses at the bits that it lost."""

    redrawn: OutputCase
    location = Location()


ROUNDED_REFERENCE: RuleTable[RoundedReference] = RuleTable()


@ROUNDED_REFERENCE.rule(
    "rounded_reference",
    Severity.RISKY,
    when=lambda case: verdict_by_error_size(case.redrawn) is not Verdict.SAFE,
    basis="The original had other bits there, so its output is about as far away as that of a guess is.",
)
def rounded_reference(case: RoundedReference) -> FindingText:
    return FindingText(
        f"The model was cast to {case.redrawn.format} beforehand, and its output depends on the bits that its weights "
        "or buffers lost then. So it may be far from the original's already.",
        "Trace the model from before the cast, or diff this one against that.",
    )


@dataclass(frozen=True)
class FailedGeneration:
    """A candidate that raises in `generate`, where the reference does not."""

    site: Site
    error: str
    format: str

    @property
    def location(self) -> Location:
        return Location(module=self.site.module, format=self.format)


FAILED_GENERATION: RuleTable[FailedGeneration] = RuleTable()


@FAILED_GENERATION.rule(
    "exception", Severity.UNSAFE, when=lambda _: True, basis="Generating is how such a model is used."
)
def failed_generation(case: FailedGeneration) -> FindingText:
    return FindingText(
        f"The forward pass works, but generating raises {case.error.rstrip('.')}.",
        "Generating calls the model's parts by themselves, so check the types that they are given.",
    )


def verdict_by_error_size(output: OutputCase) -> Verdict:
    """The verdict by the size of the output's error alone, without the task's measures.

    Blame goes by this, since the ops with most of the error need not be those that tie two scores.
    """
    sizes = {name: metric for name, metric in output.outcome.metrics.items() if name in _ERROR_SIZE_METRICS}
    return OUTPUT.verdict(replace(output, outcome=replace(output.outcome, metrics=sizes)))


def too_little_data(output: OutputCase) -> list[str]:
    """The reasons why more inputs could change the verdict."""
    outcome = output.outcome
    if not outcome.scored:
        return []
    reasons = []
    sample = outcome.extent
    if sample.unit == "token" and 0 < sample.rows < _FEWEST_TOKENS and not sample.guessed:
        reasons.append(f"a sample of {sample} says little about a model's rare cases")
    return [*reasons, *_unsure_means(output), *too_few_cases(outcome.metrics, output.thresholds)]
