"""How a candidate's output compares with the reference's."""

import math
from dataclasses import dataclass, field

from numstab_core.base.phrases import counted
from numstab_core.results.outputs.slices import OutputSlice
from numstab_core.results.vocabulary import Status
from numstab_core.results.wording import sqnr_text

# Metrics that have keys of their own in a result.
KL_P99 = "kl_p99"
PERPLEXITY = "perplexity"
REFERENCE_PERPLEXITY = "reference_perplexity"
CHANGED_INTEGERS = "changed_whole_numbers"  # the share that changed, of outputs such as labels and indices
CHANGED_DECISIONS = "changed_decisions"  # the share that flip, of logits that may each go through a sigmoid
WORST_ERROR = "worst_error"  # of any slice, as a share of its spread
LOWEST_PSNR = "lowest_psnr_db"  # of any picture
LOWEST_REGION_PSNR = "lowest_region_psnr_db"  # of any picture's worst region
LOWEST_LATENT_SQNR = "lowest_latent_sqnr_db"  # of what a VAE's encoder makes of any picture
NAN_IN_PICTURE = "nan_in_picture"  # its share of a picture that a pipeline has sampled
DRIFT = "drift"  # between two pictures that were sampled from the same noise, as a share of their range


@dataclass(frozen=True)
class Metric:
    """One of a task's own measures. rules/task_measures.py has their names and limits."""

    value: float
    error: float | None = None  # its standard error, if it is a mean
    cases: int | None = None  # how many there are, if it is a share of cases
    ideal: float | None = None  # only for the caller's own metric: what the reference scores against itself


@dataclass(frozen=True)
class SampleCount:
    """How much of a model's output is scored, and in which way."""

    values: int = 0
    rows: int = 0  # of logits
    unit: str = "token"  # what such a row is
    guessed: bool = False  # nothing says that those are logits, but they could be
    by_sqnr: int = 0  # how many outputs are scored by their SQNR
    maybe_independent: bool = False  # the logits are not known to go through a softmax, and are among those outputs

    def __add__(self, other: "SampleCount") -> "SampleCount":
        with_rows = self if self.rows else other
        return SampleCount(
            values=self.values + other.values,
            rows=self.rows + other.rows,
            unit=with_rows.unit,
            guessed=with_rows.guessed,
            by_sqnr=max(self.by_sqnr, other.by_sqnr),
            maybe_independent=with_rows.maybe_independent,
        )

    @property
    def are_logits(self) -> bool:
        return bool(self.rows) and not self.guessed

    def __str__(self) -> str:
        return counted(self.rows, self.unit) if self.are_logits else counted(self.values, "output value")

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences that say which output each figure is of, where that is not obvious."""
        notes = []
        by_kl_alone = self.are_logits and not self.maybe_independent
        if self.by_sqnr + by_kl_alone > 1:
            which = f"the worst of {self.by_sqnr:,} outputs" if self.by_sqnr > 1 else "that of the output"
            beside_logits = " other than the logits" if by_kl_alone else ""
            notes.append(f"The SQNR is {which}{beside_logits}.")
        if self.guessed:
            notes.append(
                "The output could be logits, so it is judged by KL too. If it is not, give the kind of output."
            )
        elif self.maybe_independent:
            notes.append("Nothing says that the logits go through a softmax, so each is judged as a score too.")
        return tuple(notes)


@dataclass(frozen=True)
class Outcome:
    """The figures that compare a candidate's output with the reference's, on one batch or on many.

    A task's scorer makes it, and rules/outputs.py judges it. Unless its status is SCORED, its figures are NaN.
    """

    status: Status
    sqnr_db: float  # of the worst output beside the logits, or of the logits if there is no other
    kl: float | None = None  # None without logits, as is `top1`
    top1: float | None = None  # the share of the rows of logits whose first choice is unchanged
    noise: float | None = None  # the error's energy over the signal's, summed over the outputs that are not logits
    shapes: tuple[str, str] | None = None  # the candidate's and the reference's, where they differ
    extent: SampleCount = field(default_factory=SampleCount)
    metrics: dict[str, Metric] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)  # standard errors of the first three figures, by name
    kl_is_harm: bool = True  # False where the logits are a guess, and SQNR is the stricter judge of them
    slices: tuple[OutputSlice, ...] = ()  # the worst of each kind
    focus_error: float = 0.0  # of the slice that a trace or a search is looking at, if any

    @property
    def scored(self) -> bool:
        return self.status is Status.SCORED

    @property
    def harm(self) -> float:
        """The output's error as one figure, in which independent errors add up. Infinite if it is not scored."""
        if not self.scored:
            return math.inf
        kl = (self.kl or 0.0) if self.kl_is_harm else 0.0
        changed_share = self.metrics[CHANGED_INTEGERS].value if CHANGED_INTEGERS in self.metrics else 0.0
        return kl + (self.noise or 0.0) + changed_share + self.focus_error


@dataclass(frozen=True)
class OutputFigures:
    """An Outcome's main figures as plain values, for a plan's fixes and for a mix.

    They are NaN unless the output was scored. `kl` and `top1` are None without logits.
    """

    sqnr_db: float
    kl: float | None
    top1: float | None
    status: str = Status.SCORED  # a Status
    shortfall: str = ""  # a sentence for each slice or measure of the task that is risky or worse

    def __post_init__(self) -> None:
        Status.store(self, "status")

    def __str__(self) -> str:
        if self.status != Status.SCORED:
            return Status(self.status).summary
        text = sqnr_text(self.sqnr_db, "SQNR")
        if self.kl is not None:
            text = f"KL {self.kl:.2g}, {text}"
        if self.shortfall:
            text += f", but {self.shortfall[0].lower()}{self.shortfall[1:].removesuffix('.')}"
        return text
