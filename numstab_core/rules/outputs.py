"""Is a model's output good enough? The rules behind the verdict of every run of a model."""

from dataclasses import dataclass

from numstab_core.results.outcome import Outcome
from numstab_core.results.sites import Site
from numstab_core.results.verdicts import Thresholds
from numstab_core.results.vocabulary import Severity, Status
from numstab_core.rules.rule import Location, RuleTable, Words


@dataclass(frozen=True)
class Output:
    outcome: Outcome
    thresholds: Thresholds
    format: str
    first_non_finite: Site | None = None  # in the reference

    @property
    def location(self) -> Location:
        return Location(format=self.format)


# Their words are for a failure that no op can be blamed for.
OUTPUT: RuleTable[Output] = RuleTable()

LOOK_OUTSIDE = "Look for code that branches on the dtype, or for work done outside torch."


@OUTPUT.rule(
    "nan",
    Severity.UNSAFE,
    when=lambda output: output.outcome.status is Status.REFERENCE_NOT_FINITE,
    basis="There is nothing to compare with, and unknown is never fine.",
)
def broken_reference(output: Output) -> Words:
    site = output.first_non_finite
    return Words(
        "The output is not finite at full precision either" + (f": it starts at {site}." if site else "."),
        "No format can help. Check the weights and the inputs.",
        Location("", site.module, site.op, output.format) if site else None,
    )


def failure_text(outcome: Outcome) -> str:
    """What a cause does to an output that could not be scored, as in "That is enough to ..."."""
    if outcome.shapes:
        return "change the output's shape: it is {}, where the reference's is {}".format(*outcome.shapes)
    return {
        Status.NOT_FINITE: "make the output NaN or infinite",
        Status.OTHER_MASK: "change which of the output's choices are masked",
        Status.RAISED: "make the model raise",
    }[outcome.status]


@OUTPUT.rule(
    "divergence",
    Severity.UNSAFE,
    when=lambda output: output.outcome.status not in (Status.SCORED, Status.REFERENCE_NOT_FINITE),
    basis="An output that cannot be scored cannot stand in for the reference's.",
)
def unscored(output: Output) -> Words:
    return Words(
        f"No op parts from the reference, yet something is enough to {failure_text(output.outcome)}.", LOOK_OUTSIDE
    )


@OUTPUT.rule(
    "divergence",
    lambda output: Severity.RISKY if (output.outcome.kl or 0) <= output.thresholds.unsafe_kl else Severity.UNSAFE,
    when=lambda output: (
        output.outcome.scored
        and output.outcome.kl is not None
        and not output.outcome.kl <= min(output.thresholds.risky_kl, output.thresholds.unsafe_kl)
    ),
    basis="risky_kl and unsafe_kl. On the reference's own samples, a KL of k raises perplexity by about k of itself, "
    "so the defaults are half a percent and a tenth.",
)
def far_logits(output: Output) -> Words:
    return Words(
        f"No op parts from the reference, yet the logits do, by a KL of {output.outcome.kl:.2g}.", LOOK_OUTSIDE
    )


SQNR_BASIS = "risky_sqnr_db and unsafe_sqnr_db. At the defaults, the error is 6% and a third of the signal."


def sqnr_severity(sqnr_db: float, thresholds: Thresholds) -> Severity:
    """NaN passes no comparison, and so is unsafe."""
    if not sqnr_db >= thresholds.unsafe_sqnr_db:
        return Severity.UNSAFE
    return Severity.RISKY if sqnr_db < thresholds.risky_sqnr_db else Severity.INFO


@OUTPUT.rule(
    "divergence",
    lambda output: sqnr_severity(output.outcome.sqnr_db, output.thresholds),
    when=lambda output: (
        output.outcome.scored
        and output.outcome.noise is not None
        and sqnr_severity(output.outcome.sqnr_db, output.thresholds) is not Severity.INFO
    ),
    basis=SQNR_BASIS,
)
def noisy_output(output: Output) -> Words:
    return Words(
        f"No op parts from the reference, yet the output does, at {output.outcome.sqnr_db:.1f} dB.", LOOK_OUTSIDE
    )
