"""Runs a file that numstab wrote as its user will: whole, in an InferenceSession with all its optimisations."""

import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numstab_core.backends.onnx.library import onnx, onnxruntime
from numstab_core.backends.onnx.onnx_model import OnnxModel, as_tensors
from numstab_core.backends.onnx.running.interpreter import seconds_allowed
from numstab_core.backends.onnx.running.kernels import FATAL_ONLY, cause_of, quiet_run_options
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.engine.executable import Execution, Raised
from numstab_core.results.sites import Site

_MOST_TIMED = 8  # batches
_TIMED_SECONDS = 1.5  # about, for each side at most
_FEWEST_TURNS, _MOST_TURNS = 3, 30


class WholeGraph:
    """A written form of the `original` graph, which takes the same batches and gives the same outputs."""

    def __init__(self, path: Path, original: OnnxModel, threads: int = 0) -> None:
        """Without a number of `threads`, onnxruntime chooses. Raises NumstabError if it refuses the file."""
        self._original = original
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")
        content: Path | bytes = path
        if original.also_scored:
            model = onnx.load(path, "protobuf", load_external_data=False)
            model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, original.also_scored))
            content = model.SerializeToString()
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors have no base class of their own
            raise NumstabError(f"onnxruntime refuses the written graph: {cause_of(error)}.") from error

    def run(self, batches: Sequence[Batch]) -> Iterator[Execution]:
        names = [output.name for output in self._session.get_outputs()]
        for batch in batches:
            try:
                values, _ = self._timed(batch)
            except Exception as error:  # the same
                yield Execution([], Raised(Site("", "onnxruntime"), cause_of(error), follows_rounding=True))
            else:
                yield Execution([dict(zip(names, map(as_tensors, values), strict=True))])

    def time_against(self, other: "WholeGraph", batches: Sequence[Batch]) -> float:
        """This graph's time as a share of the other's. They take turns, and each batch counts with its best time."""
        start = time.perf_counter()
        seconds = np.cumsum([other._timed(batch)[1] for batch in batches[:_MOST_TIMED]])
        timed = batches[: max(int((seconds < _TIMED_SECONDS / _FEWEST_TURNS).sum()), 1)]
        turns: list[list[list[float]]] = []
        while len(turns) < _FEWEST_TURNS or (len(turns) < _MOST_TURNS and time.perf_counter() - start < _TIMED_SECONDS):
            turns.append([[graph._timed(batch)[1] for batch in timed] for graph in (self, other)])
        own, others = np.min(turns, 0).sum(1)
        return float(own / others)

    def _timed(self, batch: Batch) -> tuple[list[Any], float]:
        """A batch's outputs, and the seconds that they took. There is a limit, as rounding can make a loop endless."""
        feeds = self._original.feeds_of(batch)
        options = quiet_run_options()
        deadline = threading.Timer(seconds_allowed(self._original.graph), setattr, (options, "terminate", True))
        deadline.start()
        try:
            start = time.perf_counter()
            return self._session.run(None, feeds, options), time.perf_counter() - start
        finally:
            deadline.cancel()
