"""The `RunnableExporter` for a graph."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numstab_core.backends.onnx.cast_plan import CastPlan, cast_plan_for
from numstab_core.backends.onnx.library import onnx
from numstab_core.backends.onnx.onnx_model import OnnxModel
from numstab_core.backends.onnx.reading import read_graph
from numstab_core.backends.onnx.running.kernels import is_random
from numstab_core.backends.onnx.whole_graph import WholeGraph
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import Precision
from numstab_core.exporters.exporter import WrittenModel
from numstab_core.exporters.onnx.graph_writer import check_is_accepted, model_proto, save_model
from numstab_core.exporters.onnx.quantised_graph import bytes_without_constants, in_opset_for_layers, quantise_nodes
from numstab_core.files.writers.carrying import Notes
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Recipe


class OnnxExporter:
    """Writes a graph in fp16, or in fp32 with quantised layers."""

    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._graph = model.graph
        self._timed_in_fp32: WholeGraph | None = None

    @cached_property
    def _in_fp32(self) -> Any:
        """The ModelProto that quantised layers are put into."""
        return in_opset_for_layers(model_proto(self._graph, CastPlan()), self._graph)

    @property
    def bytes_in_fp32(self) -> int:
        """The most that a file takes before any layer is quantised."""
        graph = self._graph
        used = (values for name, values in graph.constants.items() if name in graph.readers or name in graph.returned)
        return bytes_without_constants(self._in_fp32) + sum(values.nbytes for values in used)

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        progress(0, f"Writing {destination.name}")
        casts = cast_plan_for(self._graph, formats)
        if formats.layers:
            model = onnx.ModelProto()
            model.CopyFrom(self._in_fp32)
            quantise_nodes(model, self._graph, casts.layers)
        else:
            model = model_proto(self._graph, casts)
        save_model(model, destination)
        check_is_accepted(destination, self._graph)
        return {}

    def time_of(self, written: Path, batches: Sequence[Batch], scratch: Path) -> float:
        """A written file's time as a share of the original's in fp32, which is written to the folder `scratch`.

        Both run on one thread, which other work disturbs least.
        """
        if self._timed_in_fp32 is None:
            save_model(model_proto(self._graph, CastPlan()), scratch / "fp32.onnx")
            self._timed_in_fp32 = WholeGraph(scratch / "fp32.onnx", self._model, threads=1)
        return WholeGraph(written, self._model, threads=1).time_against(self._timed_in_fp32, batches)

    def unchecked(self, precision: Precision, has_made_up_inputs: bool) -> list[Skipped]:
        """What running a file with these quantised layers leaves open."""
        unchecked = list(self._model.unmeasured(cast_plan_for(self._graph, precision)))
        if has_made_up_inputs and any(formats.result for formats in precision.layers.values()):
            reason = "their scales were fixed on made-up inputs, and real ones may be clipped. Give some as data"
            unchecked.append(Skipped("The range of its convolutions", reason, unread=1))
        return unchecked

    def open(self, precision: Precision, destination: Path) -> Executable:
        """Load the file, to run in its own types. Ranges are traced on the original, whose values are unrounded.

        A whole session would hide what fp16 does, and would draw other random numbers than the reference.
        """
        if precision.layers and not any(map(is_random, self._graph.nodes.values())):
            return WrittenModel(WholeGraph(destination, self._model).run, precision, self._model)
        written = OnnxModel(read_graph(destination, destination.name))
        written.also_scored = self._model.also_scored
        as_typed = written.under(replace(precision, recipe=Recipe.LOAD, layers={}))
        return WrittenModel(as_typed.run, precision, self._model)
