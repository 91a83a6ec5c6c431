"""The fixed words of a result. Each is also the plain string that tables, files and JSON hold."""

from enum import StrEnum
from functools import cached_property


class Word(StrEnum):
    """The base of the enums here.

    A result that users get holds the plain `value`, since YAML and `torch.load` refuse an enum.
    """

    @cached_property
    def rank(self) -> int:
        """Its index in its enum. Verdicts and severities go from best to worst."""
        return list(type(self)).index(self)

    @classmethod
    def store(cls, result: object, field: str) -> None:
        """Checks that a frozen dataclass's field holds one of these words, and leaves the plain string there."""
        object.__setattr__(result, field, cls(getattr(result, field)).value)


class Verdict(Word):
    """The answer to whether something survives a format."""

    SAFE = "safe"
    RISKY = "risky"
    UNSAFE = "unsafe"


class Severity(Word):
    """How much one finding weighs."""

    INFO = "info"  # leaves the verdict alone
    RISKY = "risky"
    UNSAFE = "unsafe"

    @property
    def verdict(self) -> Verdict:
        """The verdict that a finding of this severity gives."""
        return list(Verdict)[self.rank]

    @property
    def risky_or_worse(self) -> "Severity":
        return Severity.RISKY if self is Severity.INFO else self

    @staticmethod
    def of(verdict: Verdict) -> "Severity":
        return list(Severity)[verdict.rank]


class RunKind(Word):
    """The analysis that made a Run. results/showing/kinds.py says what each shows."""

    SCAN = "scan"
    COMPARE = "compare"
    TRACE = "trace"
    TRACKER = "tracker"  # from a PrecisionTracker
    HISTORY = "history"  # from a TensorTracker
    TRAINING = "training"


class Role(Word):
    """What a tensor is to its model."""

    WEIGHT = "weight"
    BUFFER = "buffer"
    ACTIVATION = "activation"
    GRADIENT = "gradient"
    OPTIMIZER = "optimizer"


class OpType(Word):
    """The family of an op, or of the op that uses a weight. Tables and charts group by it."""

    MATMUL = "matmul"
    ATTENTION = "attention"
    NORM = "norm"
    ACTIVATION = "activation"
    EMBEDDING = "embedding"
    CONV = "conv"
    ELEMENTWISE = "elementwise"
    REDUCTION = "reduction"
    LOSS = "loss"
    OTHER = "other"


class Recipe(Word):
    """The three things that people mean by "run it in fp16". Each expands to a Precision."""

    CAST = "cast"
    AUTOCAST = "autocast"
    LOAD = "load"

    @property
    def meaning(self) -> str:
        return {
            Recipe.CAST: "model.to(dtype): every weight, buffer and input is cast",
            Recipe.AUTOCAST: "torch.autocast: weights stay in fp32, and CUDA's rules pick each op's type",
            Recipe.LOAD: "from_pretrained(dtype=...): a cast, except for what the model's class keeps in fp32",
        }[self]


class OutputKind(Word):
    """What a caller can say that a model's output is."""

    LOGITS = "logits"
    VALUES = "values"
    EMBEDDINGS = "embeddings"
    SCORES = "scores"  # that things are ranked by


class Status(Word):
    """Whether a candidate's output could be scored against the reference's, and if not, why."""

    SCORED = "scored"
    NOT_FINITE = "not_finite"  # the output or the model's own loss holds a NaN or an infinity
    OTHER_SHAPE = "other_shape"  # as when a score filter lets other rows through
    OTHER_MASK = "other_mask"  # it leaves open a choice that the reference masks with -inf, as when a top-k changes
    RAISED = "raised"
    REFERENCE_NOT_FINITE = "reference_not_finite"

    @property
    def summary(self) -> str:
        """What stands in place of an output's figures."""
        return {
            Status.OTHER_SHAPE: "an output of another shape",
            Status.OTHER_MASK: "an output with different logits masked",
            Status.RAISED: "no output, as the model raises",
            Status.REFERENCE_NOT_FINITE: "no finite output, even at full precision",
        }.get(self, "no finite output")
