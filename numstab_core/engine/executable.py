"""What the engine asks of a back end. A runner only runs: it neither scores nor judges."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

from numstab_core.base.progress import Progress
from numstab_core.engine.op_records import GradientKey, GradientRecord, OpRecord
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import Format
from numstab_core.results.origins import NonFiniteOrigin
from numstab_core.results.run import Skipped
from numstab_core.results.sites import Site

Outputs = list[Any]  # what the model returned for each batch, in its back end's own types
Probe = Callable[[Outputs], list[tuple[Any, Any]]]  # gives parts of the outputs, each with a gradient to send back
Objective = Callable[[Outputs], Any]  # gives the scalar that a backward pass starts from


@dataclass(frozen=True)
class Raised:
    """An exception of the model's own."""

    site: Site
    text: str
    constants: tuple[float, ...] = ()  # plain numbers among the op's arguments
    constant_overflows: bool = False  # the back end says that one of them does not fit
    no_kernel: bool = False  # or that it has no such op in this format
    follows_rounding: bool = False  # the op itself is the reference's, so only its operands can be the cause


@dataclass(frozen=True)
class Cost:
    bytes: int  # of parameters and buffers
    work: int  # floating-point operations in matmuls, attention and convolutions
    wide_work: int  # those of them that are outside the format

    @property
    def wide_matmul_share(self) -> float:
        return self.wide_work / max(self.work, 1)

    def __add__(self, other: "Cost") -> "Cost":
        """Of one model on two batches."""
        return Cost(self.bytes, self.work + other.work, self.wide_work + other.wide_work)


@dataclass(frozen=True)
class Execution:
    """One run of a runner's batches, or of one. What it holds beside the outputs depends on the method that made it."""

    outputs: Outputs  # empty if the model raised
    raised: Raised | None = None
    ops: list[OpRecord] = field(default_factory=list)
    infinite_tensors: tuple[str, ...] = ()  # weights and buffers that were finite in the reference
    unmeasured: tuple[Skipped, ...] = ()  # ops that have no record
    peaks: dict[Site, float] = field(default_factory=dict)  # of all results in the format, masks included
    cost: Cost | None = None


@dataclass(frozen=True)
class Reference:
    outputs: Outputs
    differentiable: bool = False  # whether ops' errors will be weighed by gradients
    first_non_finite: Callable[[], NonFiniteOrigin | None] = lambda: None


class Runner(Protocol):
    """Runs one model on its batches: as it is for the reference, and under a `Precision` for a candidate.

    Only a reference that fails raises, with a NumstabError. A candidate that fails is an `Execution` that says how.
    """

    @property
    def batches(self) -> Sequence[Any]: ...

    @property
    def reference_format(self) -> Format: ...

    @property
    def device_name(self) -> str: ...

    def numbered_classes(self) -> dict[str, str]:
        """The class of each top module whose name is only a number, which says nothing on a chart's axis."""

    def place(self, precision: Precision) -> str:
        """Where and how it runs, for the evidence: "on CPU, with ..."."""

    def with_batches(self, batches: Sequence[Any]) -> Self:
        """A runner of the same model on other inputs."""

    def run_reference(self) -> Iterator[Execution]:
        """Each batch in turn, plainly."""

    def record_reference(self, probe: Probe) -> Reference:
        """Keeps what `trace` measures ops against. A back end without gradients ignores the probe."""

    def run(self, precision: Precision) -> Iterator[Execution]:
        """Each batch in turn, with its peaks and cost."""

    def trace(self, precision: Precision, progress: Progress) -> Execution:
        """With its ops, those that could not be measured, and its infinite tensors."""

    def round_only(self, precision: Precision, ops: Sequence[OpRecord], clip: bool) -> Execution:
        """The reference again, with just these ops rounded. With `clip`, their overflows are clipped."""


@runtime_checkable
class BackwardRunner(Runner, Protocol):
    """A runner that can trace the backward pass too."""

    def trace_backward(self, precision: Precision, objective: Objective) -> list[GradientRecord] | Raised:
        """In the order of the backward pass: the ops from last to first, then the parameters and inputs."""

    def breaks_gradient(
        self, precision: Precision, objective: Objective, key: GradientKey, ops: Sequence[OpRecord]
    ) -> bool:
        """Whether rounding just these ops makes that gradient NaN or infinite."""
