"""Writes a fix as a Python file: `apply(model)` for a torch module, or the nodes and constants of a graph."""

from collections.abc import Iterable
from pathlib import Path

from numstab_core.backends.torch.precision.python_code import python_code
from numstab_core.base.progress import Progress
from numstab_core.base.saving import write_file
from numstab_core.engine.code_checksum import objection_to_replacing, with_checksum
from numstab_core.engine.precision import CODE_OPENING, GraphEdits, Precision
from numstab_core.files.writers.carrying import Notes

_GRAPH_CODE = '''{opening} What takes an ONNX graph to {format}, for TensorRT and other converters."""

# These nodes stay in fp32, with their weights, inputs and results.
FP32_NODES = [{nodes}]

# A large number clamps the constant on its side of zero. A small one is the new value of an epsilon.
CONSTANTS = {{{constants}}}
'''


class PythonExporter:
    """The `Exporter` for fixes. The torch back end runs a fix by this same code, so it needs no opening."""

    def code(self, precision: Precision) -> str:
        return _graph_code(precision.graph, precision.format) if precision.graph else python_code(precision)

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        """It replaces only a fix that nobody has edited."""
        write_file(destination, self.code(formats), objection_to_replacing)
        return {}


def _graph_code(edits: GraphEdits, format: str) -> str:
    nodes = _one_on_each_line(repr(name) for name in edits.wide_nodes)
    constants = _one_on_each_line(f"{name!r}: {value!r}" for name, value in edits.constants.items())
    return with_checksum(_GRAPH_CODE.format(opening=CODE_OPENING, format=format, nodes=nodes, constants=constants))


def _one_on_each_line(items: Iterable[str]) -> str:
    lines = "".join(f"    {item},\n" for item in items)
    return f"\n{lines}" if lines else ""
