"""What the Quantizer asks of the kind of file that a model is to be written as."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from numstab_core.analyses.quantize.budget import Budget
from numstab_core.analyses.quantize.quantisation import Quantisation
from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.engine.precision import LayerFormats, Precision
from numstab_core.engine.quantising.quantised_layers import Calibration, Layer
from numstab_core.exporters.exporter import RunnableExporter
from numstab_core.results.outputs.outcome import Outcome
from numstab_core.results.skipped import Skipped
from numstab_core.results.verdicts import Thresholds


class Container(Protocol):
    """A folder of compressed-tensors, or a GGUF or ONNX file, for one model. Making one may raise NumstabError."""

    groups: dict[str, list[Layer]]  # each of which gets one format
    ties: Mapping[str, str]  # further names of those layers' weights, each with the layer's own
    arithmetic: Precision  # in which the written model computes
    wide: str  # the format of the layers that stay unquantised
    runtime: str  # that the written model is measured in

    @property
    def exporter(self) -> RunnableExporter: ...

    def sizes(self) -> LayerScores:
        """Each group's size in each format, and the notes for the user. These scores have no harms yet."""

    def formats_of(self, group: str, layer: Layer, scheme: str, calibration: Calibration) -> LayerFormats:
        """What one of the settings' schemes means for one layer of a group."""

    def place_in(self, draft: Path, name: str) -> Path:
        """Where the model is written in a draft folder, if its destination has this name."""

    def bytes_written(self, written: Path) -> int:
        """The size that a budget limits."""

    def check_agrees(self, measured: Outcome, searched: Outcome) -> None:
        """Raise NumstabError if the written model does worse than its formats did in the search."""

    def unchecked(
        self, written: Path, precision: Precision, measured: Outcome, emulated: Outcome, thresholds: Thresholds
    ) -> list[Skipped]:
        """What decides the written model's output, and has had no part in its run.

        `measured` is the outcome of that run, and `emulated` that of the same formats in numstab.
        """

    def add_card(self, written: Path, result: Quantisation, budget: Budget) -> None:
        """Store what was done and measured with the written model, if it has a place for that."""
