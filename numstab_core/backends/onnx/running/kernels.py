"""Computes single nodes, in fp32, each in a session of one op. Nodes that are alike share theirs.

Given a whole graph, onnxruntime's CPU provider drops the casts between fp16 nodes, and so hides their faults.
"""

import os
import queue
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import psutil

from numstab_core.backends.onnx.element_types import RANDOM
from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.library import onnx, onnxruntime
from numstab_core.base.phrases import size_text

Value = Any  # an array; a list of them for a sequence; None for an optional that is empty

_MEMORY_SHARE = 0.3  # of what is free. Measuring a result takes copies of it outside this.
_MOST_THREADS = 8
_QUICK_BYTES = 1 << 20  # of operands. A simple op on less is over before a deadline could matter.
_SLOW = re.compile("Conv|Pool|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Search|Sampling|Map|FT$|Resize|Align|Ensemble")
# onnxruntime's codes, and the places in its own source.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ([^(]*\(.*?\)( const)?( \[with .*?\])? )?")
_FATAL_ONLY = 4


class NodeError(Exception):
    """A node cannot be built, or fails on its operands."""

    def __init__(self, node: Node, text: str) -> None:
        super().__init__(f"{node.site} {text}")
        self.node, self.text = node, text


@cache
def memory_limit() -> int:
    """All sessions here take their results and working space from one arena of this size."""
    limit = int(_MEMORY_SHARE * psutil.virtual_memory().available)
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    arena = onnxruntime.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": 0})
    onnxruntime.create_and_register_allocator(onnxruntime.OrtMemoryInfo("Cpu", *kind), arena)
    return limit


class _Kernel(NamedTuple):
    session: Any
    fed: list[tuple[str, int]]  # the session's name for each operand that it is given, and that one's place
    results: list[str]
    is_slow: bool


class Kernels:
    """Those of one graph, built as they are first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._options = graph, _run_options()
        self._by_node: dict[Node, _Kernel] = {}
        self._by_model: dict[bytes, Any] = {}

    def compute(self, node: Node, operands: Sequence[Value], seconds: float, seed: int = 0) -> list[Value]:
        """Raises NodeError, or TimeoutError after so many seconds."""
        if seconds <= 0:
            raise TimeoutError
        try:
            if (kernel := self._by_node.get(node)) is None:
                kernel = self._built(node, operands, seed)
            feeds = {name: operands[place] for name, place in kernel.fed}
            if kernel.is_slow or sum(getattr(each, "nbytes", 0) for each in operands) > _QUICK_BYTES:
                found = _helper().run(kernel, feeds, seconds)
            else:
                found = kernel.session.run(kernel.results, feeds, self._options)
        except TimeoutError:
            raise
        except Exception as error:
            if "Available memory of" in str(error) or isinstance(error, MemoryError):
                limit = size_text(memory_limit())
                raise NodeError(node, f"needs more than {limit}, the limit for a graph on this machine") from error
            raise NodeError(node, f"fails: {cause_of(error)}") from error
        if len(found) == len(node.outputs):
            return list(found)
        return [found.pop(0) if name else None for name in node.outputs]

    def _built(self, node: Node, operands: Sequence[Value], seed: int) -> _Kernel:
        helper, proto = onnx.helper, onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.ClearField("metadata_props")
        proto.input.extend(name and f"x{place}" for place, name in enumerate(node.inputs))
        proto.output.extend(name and f"y{place}" for place, name in enumerate(node.outputs))
        if draws := is_random(node):
            attributes = [each for each in proto.attribute if each.name != "seed"]
            proto.ClearField("attribute")
            proto.attribute.extend(
                [*attributes, helper.make_attribute("seed", seed if node.op == "Dropout" else 1.0 * seed)]
            )
        given = [(name, place) for place, name in enumerate(proto.input) if name]
        # NumPy has no 4-bit or 8-bit floats and no 4-bit integers that onnxruntime takes, so those are built in.
        packed = [
            pair for pair in given if node.inputs[pair[1]] in self._graph.constants and _is_packed(operands[pair[1]])
        ]
        fed, results = [pair for pair in given if pair not in packed], list(filter(None, proto.output))
        graph = helper.make_graph(
            [proto],
            "node",
            [helper.make_value_info(name, self._type_of(node, place, operands[place])) for name, place in fed],
            list(map(helper.make_empty_tensor_value_info, results)),
            [onnx.numpy_helper.from_array(operands[place], name) for name, place in packed],
        )
        shell = self._graph.shell
        model = helper.make_model(graph, opset_imports=shell.opset_import, ir_version=max(shell.ir_version, 4))
        content, is_slow = model.SerializeToString(), bool(_SLOW.search(node.op))
        if draws or packed:
            session = _session(content, is_slow)
        elif (session := self._by_model.get(content)) is None:
            session = self._by_model[content] = _session(content, is_slow)
        kernel = _Kernel(session, fed, results, is_slow)
        if not draws and all(operands[place] is not None for _, place in fed):
            self._by_node[node] = kernel
        return kernel

    def _type_of(self, node: Node, place: int, value: Value) -> Any:
        """Without a shape, so that one session serves all."""
        helper = onnx.helper
        if isinstance(value, np.ndarray):
            found = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), None)
        else:
            element = self._graph.elements[node.inputs[place]]
            found = helper.make_tensor_type_proto(element, None)
            found = helper.make_sequence_type_proto(found) if isinstance(value, list) else found
        return (
            helper.make_optional_type_proto(found)
            if node.op.startswith("Optional") and node.op != "Optional"
            else found
        )


def is_random(node: Node) -> bool:
    return node.op in RANDOM or (node.op == "Dropout" and len(node.inputs) == 3)


def _is_packed(value: Value) -> bool:
    return bool(value.dtype.isbuiltin == 2)  # one of ml_dtypes'


def session_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    return options


def _session(content: bytes, threaded: bool) -> Any:
    memory_limit()
    options = session_options()
    options.intra_op_num_threads = min(os.cpu_count() or 1, _MOST_THREADS) if threaded else 1
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle sessions must not take the cores
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


def _run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    return options


def cause_of(error: Exception) -> str:
    text = " ".join(str(error).split()).rpartition("Status Message: ")[2]
    return _NOISE.sub("", text).strip(" .")[:300]


class _Helper:
    """A thread for long kernels, since one that has begun cannot be stopped, only left behind."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], _Kernel, dict[str, Value]] | None] = queue.SimpleQueue()
        self._options = _run_options()
        threading.Thread(target=self._serve, daemon=True).start()

    def run(self, kernel: _Kernel, feeds: dict[str, Value], seconds: float) -> list[Value]:
        self._work.put((future := Future[Any](), kernel, feeds))
        try:
            return list(future.result(seconds))
        finally:
            if not future.done():
                self._options.terminate = True  # which an op with a graph of its own heeds
                self._work.put(None)
                _helper.cache_clear()

    def _serve(self) -> None:
        while work := self._work.get():
            future, kernel, feeds = work
            try:
                future.set_result(kernel.session.run(kernel.results, feeds, self._options))
            except Exception as error:
                future.set_exception(error)
            del work, future, feeds


@cache
def _helper() -> _Helper:
    return _Helper()
