"""The base class of a model as a back end has loaded it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

from numstab_core.backends.torch.kept_outputs import KeptOutputs
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Executable, Execution, Probe, Recording
from numstab_core.engine.precision import IN_FP32, Precision, expand_recipe
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.vocabulary import Recipe

AdaptInputs = Callable[[Batch], Batch]  # turns the reference's batch into one that another model takes


class BackendModel(ABC):
    """A model at full precision, which the analyses run in fewer bits without knowing its back end.

    It is the engine's `Traceable`. A new back end writes the four abstract methods, and a loader in models/sources.
    """

    precision: Precision = IN_FP32
    reference_format: Format = FP32
    device_name = "cpu"
    is_graph = False  # results say so, since a graph has nodes where other models have modules
    kept_outputs: KeptOutputs | None = None

    @abstractmethod
    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        """Run each batch in turn at full precision. Raises NumstabError if the model fails."""

    @abstractmethod
    def under(self, precision: Precision) -> Executable:
        """The same model in those formats."""

    @abstractmethod
    def record(self, batches: Sequence[Batch], probe: Probe) -> Recording:
        """Run the batches and keep what tracing needs."""

    @abstractmethod
    def describe_run(self, precision: Precision) -> str:
        """Where and how it runs, for a result's evidence: "on CPU, with ..."."""

    def keep_outputs(self) -> None:
        """From now on, run each batch only once at full precision. It pays where candidates come one after another."""
        self.kept_outputs = self.kept_outputs or KeptOutputs()

    def _once(self, batch: Batch, how: Hashable, run: Callable[[], Execution]) -> Execution:
        """For a back end's `run`. `how` is all else that the output depends on."""
        return self.kept_outputs.of(batch, how, run) if self.kept_outputs else run()

    @property
    def traceable(self) -> Self:
        return self

    @property
    def recipes(self) -> tuple[Recipe, ...]:
        """The ways in which it can be put in 16 bits."""
        return (Recipe.CAST,)

    @property
    def usual_recipe(self) -> Recipe:
        """How it is put in 16 bits where only a format is given, as in a diff."""
        return Recipe.CAST

    def precision_for(self, asked: Precision) -> Precision:
        """What a format and a recipe mean for this model. Raises NumstabError if it cannot be run so."""
        return asked

    def usual_precision(self, format: str) -> Precision:
        """The model in a 16-bit format, by its `usual_recipe`."""
        return self.precision_for(expand_recipe(self.usual_recipe, format))

    def own_precision(self) -> Precision:
        """The types that the model came in."""
        return IN_FP32

    def prepared(self, options: RunOptions, batches: Sequence[Batch], progress: Progress) -> Self:
        """The model, set up for an analysis. Raises NumstabError if that will not fit, or cannot be done."""
        return self

    def calibrate(self, batches: Sequence[Batch], schemes: Sequence[Scheme]) -> tuple[list[Layer], Calibration]:
        """Run the batches, and return all of the model's layers with what these schemes need to know of them."""
        raise NumstabError("This kind of model cannot be quantised.")

    def in_float64(self, batches: Sequence[Any]) -> Self:
        raise NumstabError("This kind of model cannot be run in fp64.")

    def bytes_under(self, precision: Precision) -> int | None:
        """The bytes of its weights in a precision's types, before any layer is quantised. None if that is unknown.

        Where the precision leaves them in fp32, they count as they were stored.
        """
        return None

    def numbered_classes(self) -> dict[str, str]:
        """The class of each top module whose name is only a number, which says nothing on a chart's axis."""
        return {}
