"""What each kind of Run holds beside its table, with types.

`Run.details` is the same as a plain dict, which is what programs, files and JSON see. An analysis fills it with
`as_dict`, and numstab's own code reads it with `of`. A field that is at its default is left out of the dict.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import pandas as pd

from numstab_core.results.outcome import KL_P99, PERPLEXITY, REFERENCE_PERPLEXITY, Outcome
from numstab_core.results.vocabulary import Recipe, RunKind, Status

if TYPE_CHECKING:
    from numstab_core.results.run import Run

Rows = list[dict[str, Any]]  # a small table that is only ever shown whole


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    def as_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self, enc_hook=lambda number: number.item())  # NumPy's scalars
        return plain


class Details(Record, frozen=True):
    kind: ClassVar[RunKind]

    @classmethod
    def of(cls, run: "Run") -> Self:
        """The details of a Run of this kind. Raises ValueError for another kind, or for values of other types."""
        if run.kind != cls.kind:
            raise ValueError(f"a Run of kind {run.kind} has no {cls.__name__}")
        return msgspec.convert(run.details, cls)


class Unmatched(Record, frozen=True):
    name: str
    reason: str


class Perplexity(Record, frozen=True):
    reference: float
    candidate: float


class OutputScore(Record, frozen=True):
    """An Outcome as every result reports and stores it. `kl`, `top1` and `tokens` are None without logits.

    A plan's fixes and a mix have a brief one, with only the first three figures, the status and the shortfall.
    """

    sqnr_db: float
    kl: float | None
    top1: float | None
    tokens: int | None
    status: Status = Status.SCORED  # older files lack it, and there a NaN means that the output was not finite
    kl_p99: float | None = None  # this and the next are for a model that writes text
    perplexity: Perplexity | None = None
    metrics: dict[str, float] = {}
    shortfall: str = ""  # in a brief score, which has no metrics: sentences on those that are risky or worse

    @staticmethod
    def of(outcome: Outcome) -> "OutputScore":
        metrics = {name: metric.value for name, metric in outcome.metrics.items()}
        perplexity = None
        if PERPLEXITY in metrics:
            perplexity = Perplexity(reference=metrics.pop(REFERENCE_PERPLEXITY), candidate=metrics.pop(PERPLEXITY))
        kl_p99 = metrics.pop(KL_P99, None)
        return OutputScore(
            sqnr_db=outcome.sqnr_db,
            kl=outcome.kl,
            top1=outcome.top1,
            tokens=outcome.extent.rows or None,
            status=outcome.status,
            kl_p99=kl_p99,
            perplexity=perplexity,
            metrics=metrics,
        )

    def brief_json(self) -> dict[str, Any]:
        """The keys that a brief score has in JSON, whatever their values are."""
        figures = {"sqnr_db": self.sqnr_db, "kl": self.kl, "top1": self.top1}
        return figures | {"status": self.status.value, "shortfall": self.shortfall}


class CompareDetails(Details, frozen=True):
    kind = RunKind.COMPARE

    first_divergence: str | None
    unmatched: list[Unmatched]
    treated_as: str | None = None  # "weights" or "activations", for stored tensors
    order_inferred: bool = False
    output: OutputScore | None = None  # if two models were run
    made_up: bool = False  # said of their inputs


class ScanDetails(Details, frozen=True):
    kind = RunKind.SCAN

    eps: float | None = None  # Adam's, if lost updates were estimated from the checkpoint's optimizer state
    outputs: dict[str, OutputScore] = {}  # by format, if the model was run too


class GradientScore(Record, frozen=True):
    sqnr_db: float  # over all parameters and inputs


class ScaleWindow(Record, frozen=True):
    """The safe loss scales and the one in their middle, or None for each if there is none."""

    min: float | None
    max: float | None
    recommended: float | None
    advice: str


class LossScales(ScaleWindow, frozen=True):
    forward_overflow: str | None  # the module in which the forward pass overflows, which no scale can mend
    sweep: dict[str, list[float]]  # the columns of `loss_scale.sweep`


class Generated(Record, frozen=True):
    """The text that a model writes on each side."""

    reference: str
    candidate: str


class BlamedBatch(Record, frozen=True):
    """One of those on which the ops were traced."""

    number: int  # from 1, in the order given
    label: str  # the start of its text, or its file's name
    sqnr_db: float
    kl: float | None
    status: Status


class ByPosition(Record, frozen=True):
    """The KL of the tokens at each place in their text, counted from 1. In a long text, places are grouped."""

    first: list[int]
    last: list[int]
    tokens: list[int]
    mean: list[float]
    highest: list[float]


class MovedToken(Record, frozen=True):
    batch: int
    position: int
    kl: float
    context: str  # up to and with the token at that position
    reference: str  # each side's first choice there
    candidate: str


class DataDetails(Record, frozen=True):
    """What the verdict rests on."""

    batches: int
    failed: int  # batches whose output could not be scored
    errors: dict[str, float]  # standard errors, by the figure's name
    thin: list[str]  # each reason for which there is too little data to be sure of the verdict
    blamed: list[BlamedBatch]
    by_position: ByPosition | None = None
    moved: list[MovedToken] = []
    made_up: bool = False  # from a graph's declared shapes


class SchemeDetails(Record, frozen=True):
    """What was quantised."""

    title: str
    weights: str
    activations: str | None
    kv_cache: str | None
    keep: list[str]
    shares: dict[str, float]  # of the output's error, under the names of those three


class TraceDetails(Details, frozen=True):
    kind = RunKind.TRACE

    recipe: Recipe
    device: str
    output: OutputScore
    gradients: GradientScore | None = None
    loss_scale: LossScales | None = None
    generated: Generated | None = None
    data: DataDetails | None = None
    scheme: SchemeDetails | None = None
    onnx: bool = False


class TrackerDetails(Details, frozen=True):
    kind = RunKind.TRACKER


class TensorHistory(Record, frozen=True):
    name: str
    operations: Rows
    snapshots: Rows
    differences: Rows


class HistoryDetails(Details, frozen=True):
    kind = RunKind.HISTORY

    histories: list[TensorHistory]


class Curves(Record, frozen=True, kw_only=True):
    """A value for each step. A curve that was never measured is None."""

    step: list[int]
    loss: list[float] | None = None
    grad_norm: list[float] | None = None
    learning_rate: list[float] | None = None
    loss_scale: list[float] | None = None
    skipped: list[bool]
    fault: list[str]  # the phase in which the step stopped being finite, or empty

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.as_dict())


class TrainingDetails(Details, frozen=True):
    kind = RunKind.TRAINING

    curves: Curves
    eps: float | None  # the optimizer's
    unused_formats: list[str] = []  # their verdicts say what would happen, and do not count in the run's


DETAILS: dict[str, type[Details]] = {details.kind: details for details in Details.__subclasses__()}
