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
from numstab_core.engine.executable import Raised
from numstab_core.files.limits import GRAPH_MEMORY_SHARE

Value = Any  # an array; a list of them for a sequence; None for an optional that is empty

_MOST_THREADS = 8
_QUICK_BYTES = 1 << 20  # of operands. A simple op on less is over before a deadline could matter.
_SLOW = re.compile("Conv|Pool|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Search|Sampling|Map|FT$|Resize|Align|Ensemble")
# onnxruntime's codes, and the places in its own source.
_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ ([^(]*\(.*?\)( const)?( \[with .*?\])? )?")
FATAL_ONLY = 4  # onnxruntime's level of logging
_MOST_CAUSE = 300  # characters of an error's message
_OLDEST_IR = 4  # the first in which a constant need not be an input too
_USER_DEFINED = 2  # what NumPy's `isbuiltin` says of ml_dtypes' types


class NodeError(Exception):
    """A node cannot be built, or fails on its operands."""

    def __init__(self, node: Node, text: str) -> None:
        super().__init__(f"{node.site} {text}")
        self.node = node
        self.text = text

    @property
    def raised(self) -> Raised:
        """The error as a candidate's, whose nodes are the reference's."""
        return Raised(self.node.site, self.text, follows_rounding=True)


@cache
def memory_limit() -> int:
    """Sets up the one arena from which all sessions take their memory, and gives its size in bytes."""
    limit = int(GRAPH_MEMORY_SHARE * psutil.virtual_memory().available)
    allocator = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", allocator, 0, onnxruntime.OrtMemType.DEFAULT)
    arena = onnxruntime.OrtArenaCfg({"max_mem": limit, "arena_extend_strategy": 0})
    onnxruntime.create_and_register_allocator(memory, arena)
    return limit


class _Kernel(NamedTuple):
    """An onnxruntime session that computes one node."""

    session: Any
    fed: list[tuple[str, int]]  # the session's name for each operand that it is given, and that one's position
    results: list[str]
    is_slow: bool


class Kernels:
    """Computes the nodes of one graph for its Interpreters. Each node's session is built when it is first needed."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._options = quiet_run_options()
        self._by_node: dict[Node, _Kernel] = {}
        self._sessions: dict[bytes, Any] = {}  # by their model of one op

    def compute(self, node: Node, operands: Sequence[Value], seconds: float, seed: int = 0) -> list[Value]:
        """A node's results, with None for one that is left out. Raises NodeError, or TimeoutError after `seconds`."""
        if seconds <= 0:
            raise TimeoutError
        try:
            kernel = self._by_node.get(node) or self._built(node, operands, seed)
            feeds = {name: operands[position] for name, position in kernel.fed}
            if kernel.is_slow or sum(getattr(operand, "nbytes", 0) for operand in operands) > _QUICK_BYTES:
                results = _kernel_thread().run(kernel, feeds, seconds)
            else:
                results = kernel.session.run(kernel.results, feeds, self._options)
        except TimeoutError:
            raise
        except Exception as error:  # onnxruntime's errors have no base class of their own
            if "Available memory of" in str(error) or isinstance(error, MemoryError):
                limit = size_text(memory_limit())
                raise NodeError(node, f"needs more than {limit}, the limit for a graph on this machine") from error
            raise NodeError(node, f"fails: {cause_of(error)}") from error
        if len(results) == len(node.outputs):
            return list(results)
        return [results.pop(0) if name else None for name in node.outputs]

    def _built(self, node: Node, operands: Sequence[Value], seed: int) -> _Kernel:
        """Builds the kernel for a node, and keeps it if it will do for the node's later executions."""
        proto = _anonymous(node, seed)
        fed = []
        built_in = []
        for position, name in enumerate(proto.input):
            if not name:
                continue
            # NumPy has no 4-bit or 8-bit floats and no 4-bit integers that onnxruntime takes, so those are built in.
            if node.inputs[position] in self._graph.constants and operands[position].dtype.isbuiltin == _USER_DEFINED:
                built_in.append(onnx.numpy_helper.from_array(operands[position], name))
            else:
                fed.append((name, position))
        results = list(filter(None, proto.output))

        helper = onnx.helper
        inputs = [helper.make_value_info(name, self._type_of(node, at, operands[at])) for name, at in fed]
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        graph = helper.make_graph([proto], "node", inputs, outputs, initializer=built_in)
        shell = self._graph.shell
        model = helper.make_model(graph, opset_imports=shell.opset_import, ir_version=max(shell.ir_version, _OLDEST_IR))
        content = model.SerializeToString()

        is_slow = bool(_SLOW.search(node.op))
        if is_random(node) or built_in:
            session = _session(content, threaded=is_slow)
        else:
            if content not in self._sessions:
                self._sessions[content] = _session(content, threaded=is_slow)
            session = self._sessions[content]
        kernel = _Kernel(session=session, fed=fed, results=results, is_slow=is_slow)
        if not is_random(node) and all(operands[position] is not None for _, position in fed):
            self._by_node[node] = kernel
        return kernel

    def _type_of(self, node: Node, position: int, value: Value) -> Any:
        """The TypeProto of one of a node's operands. It has no shape, so that one session serves all shapes."""
        helper = onnx.helper
        if isinstance(value, np.ndarray):
            element = helper.np_dtype_to_tensor_dtype(value.dtype)
        else:
            element = self._graph.elements[node.inputs[position]]
        type = helper.make_tensor_type_proto(element, None)
        if isinstance(value, list):
            type = helper.make_sequence_type_proto(type)
        if node.op.startswith("Optional") and node.op != "Optional":  # these take an optional, and that one makes it
            type = helper.make_optional_type_proto(type)
        return type


def _anonymous(node: Node, seed: int) -> Any:
    """The node as a NodeProto with numbered inputs and outputs, so that nodes that are alike give the same one."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.ClearField("metadata_props")
    proto.input.extend(f"x{position}" if name else "" for position, name in enumerate(node.inputs))
    proto.output.extend(f"y{position}" if name else "" for position, name in enumerate(node.outputs))
    if is_random(node):
        attributes = [attribute for attribute in proto.attribute if attribute.name != "seed"]
        attributes.append(onnx.helper.make_attribute("seed", seed if node.op == "Dropout" else float(seed)))
        proto.ClearField("attribute")
        proto.attribute.extend(attributes)
    return proto


def is_random(node: Node) -> bool:
    """Whether the node draws random numbers. Dropout can only with its third input, which turns training on."""
    return node.op in RANDOM or (node.op == "Dropout" and len(node.inputs) == 3)


def session_options() -> Any:
    """Options under which onnxruntime runs a graph as it is written, and logs nothing."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = FATAL_ONLY
    return options


def _session(content: bytes, threaded: bool) -> Any:
    memory_limit()
    options = session_options()
    options.intra_op_num_threads = min(os.cpu_count() or 1, _MOST_THREADS) if threaded else 1
    options.enable_mem_pattern = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle sessions must not take the cores
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"], enable_fallback=False)


def quiet_run_options() -> Any:
    options = onnxruntime.RunOptions()
    options.log_severity_level = FATAL_ONLY
    return options


def cause_of(error: Exception) -> str:
    """The part of an onnxruntime error's message that means something to a user."""
    text = " ".join(str(error).split()).rpartition("Status Message: ")[2]
    return _NOISE.sub("", text).strip(" .")[:_MOST_CAUSE]


class _KernelThread:
    """A thread for long kernels, since one that has begun cannot be stopped, only left behind."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[Any], _Kernel, dict[str, Value]] | None] = queue.SimpleQueue()
        self._options = quiet_run_options()
        threading.Thread(target=self._serve, daemon=True).start()

    def run(self, kernel: _Kernel, feeds: dict[str, Value], seconds: float) -> list[Value]:
        """Runs a kernel on the thread. After a TimeoutError this thread is left behind, for a new one."""
        future = Future[Any]()
        self._work.put((future, kernel, feeds))
        try:
            return list(future.result(seconds))
        finally:
            if not future.done():
                self._options.terminate = True  # which an op with a graph of its own heeds
                self._work.put(None)
                _kernel_thread.cache_clear()

    def _serve(self) -> None:
        for work in iter(self._work.get, None):
            future, kernel, feeds = work
            try:
                future.set_result(kernel.session.run(kernel.results, feeds, self._options))
            except Exception as error:
                future.set_exception(error)
            del work, future, feeds  # or they would stay in memory while the thread waits


@cache
def _kernel_thread() -> _KernelThread:
    return _KernelThread()
