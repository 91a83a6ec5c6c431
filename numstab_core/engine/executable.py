"""What the engine asks of a back end: to run a model. A back end neither scores nor judges.

`Executable` is all that `evaluate` needs. The other protocols are further abilities that a back end may have.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from numstab_core.base.progress import Progress
from numstab_core.engine.judging.reach import WeightUse
from numstab_core.engine.ops.op_records import GradientKey, GradientRecord, OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import Format
from numstab_core.results.outputs.origins import NonFiniteOrigin
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped

Outputs = list[Any]  # what the model returned for each batch, in its back end's own types
Probe = Callable[[Outputs], list[tuple[Any, Any]]]  # gives parts of the outputs, each with a gradient to send back
Objective = Callable[[Outputs], Any]  # gives the scalar that a backward pass starts from
Tokens = list[int]
Generated = Any  # what a model makes in a loop of its own: Tokens, or a picture
Generate = Callable[[Any, Any], Generated]  # has a back end's own model object run that loop for one batch


@dataclass(frozen=True)
class Raised:
    """An exception that the model raised, and the op that raised it."""

    site: Site
    text: str
    constants: tuple[float, ...] = ()  # plain numbers among the op's arguments
    constant_overflows: bool = False  # the back end says that one of them does not fit
    no_kernel: bool = False  # or that it has no such op in this format
    follows_rounding: bool = False  # the op itself is the reference's, so only its operands can be the cause


@dataclass(frozen=True)
class Cost:
    """The memory and the arithmetic that a model takes under a Precision."""

    bytes: int  # of parameters and buffers
    work: int  # floating-point operations in matmuls, attention and convolutions
    wide_work: int  # those of them that are outside the format

    @property
    def wide_matmul_share(self) -> float:
        return self.wide_work / max(self.work, 1)

    def __add__(self, other: "Cost") -> "Cost":
        """The cost of the same model on the batches of both."""
        return Cost(self.bytes, self.work + other.work, self.wide_work + other.wide_work)


@dataclass(frozen=True)
class Execution:
    """The result of running a model on one batch or several."""

    outputs: Outputs  # empty if the model raised
    raised: Raised | None = None
    weight_use: WeightUse | None = None  # of a candidate, if its back end has weights that can stay idle
    unmeasured: tuple[Skipped, ...] = ()  # ops that could not be rounded as asked, or have no record
    # From `Executable.run`, where the back end can tell:
    peaks: dict[Site, float] = field(default_factory=dict)  # of results in the format, and of wider ones that overflow
    is_finite_throughout: bool = False  # every op's result was seen, and none has a NaN or an infinity
    cost: Cost | None = None
    # From `Recording.trace`:
    ops: list[OpRecord] = field(default_factory=list)
    # The weights and buffers that a cast has made infinite, each with whether that was before numstab got them.
    infinite_tensors: Mapping[str, bool] = field(default_factory=dict)


class Executable(Protocol):
    """A model that runs: a torch module, an ONNX graph, or a file that numstab wrote. `evaluate` compares two."""

    @property
    def precision(self) -> Precision:
        """The formats in which it runs."""

    @property
    def traceable(self) -> "Traceable | None":
        """The model at full precision, which gives this one under `precision`. None if its ops cannot be seen."""

    def run(self, batches: Sequence[Any]) -> Iterator[Execution]:
        """Run each batch in turn.

        A model at full precision that fails raises NumstabError. Under a Precision, its Execution says how it failed.
        """


@runtime_checkable
class Generating(Protocol):
    """An Executable that may be able to generate text or pictures."""

    def generate(self, batches: Sequence[Any], generate: Generate) -> list[Generated] | Raised | None:
        """What it makes for each batch, or None if this model does not generate."""


@runtime_checkable
class MayBeRounded(Protocol):
    """A reference whose weights may have been cast to 16 bits before numstab got them."""

    def with_lost_bits_redrawn(self) -> Executable:
        """The model at full precision, with each such value moved at random to one that would round to it."""


@runtime_checkable
class HoldsTensors(Protocol):
    """A model at full precision whose weights and buffers can be checked without a trace."""

    def infinite_tensors(self, precision: Precision) -> Mapping[str, bool]:
        """The weights and buffers that are infinite under this precision, each with whether it came so."""


@runtime_checkable
class Traceable(Executable, Protocol):
    """A model at full precision that can also be run in fewer bits, and measured op by op."""

    @property
    def reference_format(self) -> Format:
        """What full precision is: fp32 or fp64."""

    def under(self, precision: Precision) -> Executable:
        """The same model in those formats."""

    def in_float64(self, batches: Sequence[Any]) -> "Traceable":
        """The same model with fp64 as its full precision. Raises NumstabError if it cannot run these batches so."""

    def record(self, batches: Sequence[Any], probe: Probe) -> "Recording":
        """Run the batches and keep what tracing needs. A back end without gradients ignores the probe."""


class Recording(Protocol):
    """A full-precision run of a few batches, against which the ops of the same model in fewer bits are measured."""

    @property
    def outputs(self) -> Outputs: ...

    @property
    def why_no_gradients(self) -> str:
        """A clause that says why the ops' errors cannot be weighed by gradients. It is empty if they can."""

    def first_non_finite(self) -> NonFiniteOrigin | None:
        """Where the full-precision run stops being finite, if it does."""

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        """Run the batches under `precision`, and measure every op."""

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        """Run at full precision again, with just these ops rounded. With `clip`, their overflows are clipped."""


@runtime_checkable
class BackwardRecording(Recording, Protocol):
    """A Recording that can trace the backward pass too."""

    def trace_backward(self, precision: Precision, objective: Objective) -> list[GradientRecord] | Raised:
        """Measure every gradient: those of the ops from last to first, then those of the parameters and inputs."""

    def breaks_gradient(
        self, precision: Precision, objective: Objective, key: GradientKey, ops: Sequence[OpRecord]
    ) -> bool:
        """Whether rounding just these ops makes that gradient NaN or infinite."""
