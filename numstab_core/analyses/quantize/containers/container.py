"""What the Quantizer asks of the kind of file that a model is to be written as."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from numstab_core.analyses.quantize.scores import LayerScores
from numstab_core.engine.precision import LayerFormats, Precision
from numstab_core.engine.quantised_layers import Calibration, Layer
from numstab_core.exporters.exporter import RunnableExporter
from numstab_core.results.skipped import Skipped


class Container(Protocol):
    """A folder of compressed-tensors, or a GGUF file, for one model. Making one raises NumstabError if none can be."""

    groups: dict[str, list[Layer]]  # each of which gets one format
    ties: Mapping[str, str]  # further names of those layers' weights, each with the layer's own
    arithmetic: Precision  # in which the written model computes
    runtime: str  # that the written model is measured in
    own_harm: float  # the most that this runtime's own rounding adds to what numstab emulates

    @property
    def exporter(self) -> RunnableExporter: ...

    def sizes(self) -> LayerScores:
        """Each group's size in each format, and the notes for the user. These scores have no harms yet."""

    def formats_of(self, group: str, layer: Layer, scheme: str, calibration: Calibration) -> LayerFormats:
        """What one of the settings' schemes means for one layer of a group."""

    def bytes_written(self, written: Path) -> int:
        """The size that a budget limits."""

    def unchecked(self, written: Path) -> list[Skipped]:
        """What decides the written model's output, and has had no part in its run."""
