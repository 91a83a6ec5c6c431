"""What each kind of Run holds beside its table, with types.

`Run.details` is the same as a plain dict, which is what programs, files and JSON see. An analysis fills it with
`as_dict`, and numstab's own code reads it with `of`. A field that is at its default is left out of the dict.
"""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec
import pandas as pd

from numstab_core.results.checks import Check
from numstab_core.results.outputs.outcome import KL_P99, PERPLEXITY, REFERENCE_PERPLEXITY, Outcome
from numstab_core.results.vocabulary import Recipe, RunKind, Status

if TYPE_CHECKING:
    from numstab_core.results.run import Run

Rows = list[dict[str, Any]]  # a small table that is only ever shown whole


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """A typed, frozen value that turns into plain dicts and lists."""

    def as_dict(self) -> dict[str, Any]:
        plain: dict[str, Any] = msgspec.to_builtins(self, enc_hook=lambda number: number.item())  # NumPy's scalars
        return plain


class Details(Record, frozen=True):
    """The base of the details of each kind of Run."""

    kind: ClassVar[RunKind]

    @classmethod
    def of(cls, run: "Run") -> Self:
        """The details of a Run of this kind. Raises ValueError for another kind, or for values of other types."""
        if run.kind != cls.kind:
            raise ValueError(f"a Run of kind {run.kind} has no {cls.__name__}")
        return msgspec.convert(run.details, cls)


class Unmatched(Record, frozen=True):
    """A tensor or a module that has no partner on the other side of a comparison."""

    name: str
    reason: str


class Perplexity(Record, frozen=True):
    """The perplexity of each side on the same text."""

    reference: float
    candidate: float


class OutputScore(Record, frozen=True):
    """An Outcome as a Run stores it. `kl`, `top1` and `tokens` are None without logits."""

    sqnr_db: float
    kl: float | None
    top1: float | None
    tokens: int | None
    status: Status = Status.SCORED  # older files lack it, and there a NaN means that the output was not finite
    kl_p99: float | None = None  # this and the next are for a model that writes text
    perplexity: Perplexity | None = None
    metrics: dict[str, float] = {}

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


class Floor(Record, frozen=True):
    """What the reference itself loses when it runs in 16 bits. No candidate need be closer than that."""

    format: str
    output: OutputScore


class SamplerGap(Record, frozen=True):
    """How the log-probabilities of decoding with a cache differ from those of one pass, both in the same format."""

    tokens: int
    mean: float  # of the absolute gap, for a token that is sampled at temperature 1
    largest: float  # for any token with a probability above 0.1%
    kl: float
    modules: dict[str, float]  # in which the two runs part, with their shares


class PicturePair(Record, frozen=True):
    """What the two sides make of the same input, each as a PNG in base64. NaN is black, as pipelines show it."""

    label: str  # the input's name or prompt
    reference: str
    candidate: str
    not_finite: float = 0.0  # the share of the candidate's values


class DenoisingStep(Record, frozen=True):
    """The error of one call to a denoiser, on the reference's latents."""

    component: str  # empty if the model is the denoiser itself
    picture: int  # from 1
    timestep: float
    sqnr_db: float  # NaN if the call fails


class DiffusionDetails(Record, frozen=True):
    """What a trace or a diff adds for a model of diffusers."""

    pictures: PicturePair | None = None
    steps: list[DenoisingStep] = []
    force_upcast: bool = False  # whether a VAE's config has it, in a run in fp16, for which it was turned off


class CompareDetails(Details, frozen=True):
    """The details of a comparison of two checkpoints, or of two models that were run."""

    kind = RunKind.COMPARE

    first_divergence: str | None
    unmatched: list[Unmatched]
    treated_as: str | None = None  # "weights" or "activations", for stored tensors
    order_inferred: bool = False
    output: OutputScore | None = None  # if two models were run
    made_up: bool = False  # whether those models' inputs were made up
    checks: list[Check] = []  # the judge's, if two models were run
    sampler_gap: SamplerGap | None = None  # for `itself="cached"` in 16 bits
    candidate_bytes: int | None = None  # of its files of weights, if it came from files
    floor: Floor | None = None  # if it was one of several candidates
    diffusion: DiffusionDetails | None = None


class ScanDetails(Details, frozen=True):
    """The details of a scan of stored tensors."""

    kind = RunKind.SCAN

    eps: float | None = None  # Adam's, if lost updates were estimated from the checkpoint's optimizer state
    outputs: dict[str, OutputScore] = {}  # by format, if the model was run too
    made_up: bool = False  # whether that was on made-up inputs


class GradientScore(Record, frozen=True):
    """How the candidate's gradients compare with the reference's."""

    sqnr_db: float  # over all parameters and inputs


class ScaleWindow(Record, frozen=True):
    """The safe loss scales and the one in their middle, or None for each if there is none."""

    min: float | None
    max: float | None
    recommended: float | None
    advice: str


class LossScales(ScaleWindow, frozen=True):
    """The safe loss scales of a traced backward pass, with the figures at each scale that was tried."""

    forward_overflow: str | None  # the module in which the forward pass overflows, which no scale can mend
    sweep: dict[str, list[float]]  # the columns of `loss_scale.sweep`


class GeneratedTexts(Record, frozen=True):
    """The text that a model writes on each side."""

    reference: str
    candidate: str


class BlamedBatch(Record, frozen=True):
    """One of the batches on which the ops were traced, with its output's figures."""

    number: int  # from 1, in the order given
    label: str  # the start of its text, or its file's name
    sqnr_db: float
    kl: float | None
    status: Status


class KlByPosition(Record, frozen=True):
    """The KL of the tokens at each place in their text, counted from 1. In a long text, places are grouped."""

    first: list[int]
    last: list[int]
    tokens: list[int]
    mean: list[float]
    highest: list[float]


class MovedToken(Record, frozen=True):
    """One of the tokens at which the candidate's prediction is furthest from the reference's."""

    batch: int
    position: int
    kl: float
    context: str  # up to and with the token at that position
    reference: str  # each side's first choice there
    candidate: str


class DataDetails(Record, frozen=True):
    """The data that a trace's verdict rests on, and where in it the error is."""

    batches: int
    failed: int  # batches whose output could not be scored
    errors: dict[str, float]  # standard errors, by the figure's name
    thin: list[str]  # each reason for which there is too little data to be sure of the verdict
    blamed: list[BlamedBatch]
    by_position: KlByPosition | None = None
    moved: list[MovedToken] = []
    made_up: bool = False  # whether the inputs were made up


class SchemeDetails(Record, frozen=True):
    """What a trace quantised, and in which formats."""

    title: str
    weights: str
    activations: str | None
    kv_cache: str | None
    keep: list[str]
    shares: dict[str, float]  # of the output's error, under "weights", "activations" and "kv_cache"
    layers_to_keep: list[str] = []  # unquantised, so that the output holds on the traced inputs


class ModelSize(Record, frozen=True):
    """The bytes of a model's weights: as it was given, and in the traced formats."""

    before: int
    after: int


class Neighbourhood(Record, frozen=True):
    """The ops around the one that is most to blame, by their names in the table."""

    levels: list[list[str]]  # from the earliest to the latest
    blamed: str
    edges: list[tuple[str, str]]  # from an op to one that takes its result
    constants: list[str] = []  # the blamed op's, each with its value


class TraceDetails(Details, frozen=True):
    """The details of a trace of a model in one format."""

    kind = RunKind.TRACE

    recipe: Recipe
    device: str
    output: OutputScore
    gradients: GradientScore | None = None
    loss_scale: LossScales | None = None
    generated: GeneratedTexts | None = None
    data: DataDetails | None = None
    scheme: SchemeDetails | None = None
    onnx: bool = False  # whether the model is an ONNX graph
    checks: list[Check] = []
    size: ModelSize | None = None
    neighbourhood: Neighbourhood | None = None
    diffusion: DiffusionDetails | None = None
    awaits_blame: bool = False  # the dashboard has judged it, and traces its ops only once it is shown


class TrackerDetails(Details, frozen=True):
    """The details of a tracker's Run, which has only its table."""

    kind = RunKind.TRACKER


class TensorHistory(Record, frozen=True):
    """What happened to one tracked tensor."""

    name: str
    operations: Rows
    snapshots: Rows
    differences: Rows


class HistoryDetails(Details, frozen=True):
    """The details of a Run that follows tensors through their operations."""

    kind = RunKind.HISTORY

    histories: list[TensorHistory]


class Curves(Record, frozen=True, kw_only=True):
    """The curves of a training run, with a value for each step. One that was never measured is None."""

    step: list[int]
    loss: list[float] | None = None
    grad_norm: list[float] | None = None
    learning_rate: list[float] | None = None
    loss_scale: list[float] | None = None
    skipped: list[bool]
    fault: list[str]  # the phase in which the step stopped being finite, or empty

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.as_dict())


class PrecisionForecast(Record, frozen=True):
    """What would become of a recorded run in one way of training."""

    name: str
    verdict: str
    reason: str


class TrainingDetails(Details, frozen=True):
    """The details of a recorded training run."""

    kind = RunKind.TRAINING

    curves: Curves
    eps: float | None  # the optimizer's
    unused_formats: list[str] = []  # their verdicts say what would happen, and do not count in the run's
    overflowed_format: str | None = None  # if an op's overflow is what first made a step fail
    followed: list[str] = []  # the checks of an update's links that were measured, beyond what the curves show
    rescaled_steps: list[int] = []  # their gradients are from a second run, at a loss scale that flushes the least
    precisions: list[PrecisionForecast] = []


# The class of the details of each kind of Run.
DETAILS: dict[str, type[Details]] = {details.kind: details for details in Details.__subclasses__()}
