"""How a candidate's output compares with the reference's."""

import math
from dataclasses import dataclass, field

from numstab_core.base.phrases import counted
from numstab_core.results.vocabulary import Status

# Metrics that have keys of their own in a result.
KL_P99, PERPLEXITY, REFERENCE_PERPLEXITY = "kl_p99", "perplexity", "reference_perplexity"
CHANGED_WHOLE = "changed_whole_numbers"  # the share of those among the outputs, such as labels and indices
WORST_ERROR = "worst_error"  # of any one batch, as a share of its output or of a small part of that


@dataclass(frozen=True)
class Metric:
    """One of a task's own measures. rules/task_measures.py has their names and limits."""

    value: float
    error: float | None = None  # the standard error, of a mean
    cases: int | None = None  # for a share of them
    ideal: float | None = None  # only for the caller's own metric: what the reference scores against itself


@dataclass(frozen=True)
class SampleCount:
    """How much of a model's output is scored, and in which way."""

    values: int = 0
    rows: int = 0  # of logits
    unit: str = "token"  # what such a row is
    guessed: bool = False  # nothing says that those are logits, but they could be
    by_sqnr: int = 0  # how many outputs are scored by their SQNR

    def __add__(self, other: "SampleCount") -> "SampleCount":
        main = self if self.rows else other
        values, rows = self.values + other.values, self.rows + other.rows
        return SampleCount(values, rows, main.unit, main.guessed, max(self.by_sqnr, other.by_sqnr))

    @property
    def are_logits(self) -> bool:
        return bool(self.rows) and not self.guessed

    def __str__(self) -> str:
        return counted(self.rows, self.unit) if self.are_logits else counted(self.values, "output value")

    @property
    def notes(self) -> tuple[str, ...]:
        beside = self.are_logits
        which = f"the worst of {self.by_sqnr:,} outputs" if self.by_sqnr > 1 else "that of the output"
        several = f"The SQNR is {which}{' other than the logits' * beside}." * (self.by_sqnr + beside > 1)
        guess = "The output could be logits, so it is judged by KL too. If it is not, give the kind of output."
        return tuple(filter(None, (several, guess * self.guessed)))


@dataclass(frozen=True)
class Outcome:
    """What a task's scorer says of one run. Unless it is scored, its figures are NaN."""

    status: Status
    sqnr_db: float  # of the worst output beside the logits, or of the logits if there is no other
    kl: float | None = None  # None without logits, as is `top1`
    top1: float | None = None
    noise: float | None = None  # the error's energy over the signal's, summed over the outputs that are not logits
    shapes: tuple[str, str] | None = None  # the candidate's and the reference's, where they differ
    extent: SampleCount = field(default_factory=SampleCount)
    metrics: dict[str, Metric] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # standard errors of the first three figures, by name
    kl_is_harm: bool = True  # False where the logits are a guess, and SQNR is the stricter judge of them

    @property
    def scored(self) -> bool:
        return self.status is Status.SCORED

    @property
    def harm(self) -> float:
        """One figure in which independent errors add up."""
        changed = self.metrics[CHANGED_WHOLE].value if CHANGED_WHOLE in self.metrics else 0.0
        return self.kl_is_harm * (self.kl or 0.0) + (self.noise or 0.0) + changed if self.scored else math.inf
