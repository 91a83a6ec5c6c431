"""Reads a graph's JSON into a flat list of nodes, each with the modules and the source line that it came from."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from numstab_core.backends.torch.exported.known_ops import ARITHMETIC, ASSERTIONS, base_name, known_op
from numstab_core.backends.torch.private import tree_leaves, tree_map
from numstab_core.base.errors import NumstabError
from numstab_core.files.readers.pytorch.torch_export import TYPE_NAMES

COND = "torch.ops.higher_order.cond"
_NO_GRAD = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_AUTOCAST = "torch.ops.higher_order.wrap_with_autocast"
_KEYWORD = 2  # torch._export.serde.schema.ArgumentKind
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
_STRIDED = 7
_FRAME = re.compile(r'File "([^"\n]*)", line (\d+), in [^\n]*(?:\n {4}([^\n]*))?')


@dataclass(frozen=True)
class Value:
    """An argument that is a weight, an input, or the result of another node."""

    name: str


@dataclass(frozen=True)
class Device:
    """An argument that names a device. The model runs on ours, wherever it was exported."""


class Frame(NamedTuple):
    """A line of the model's source."""

    file: str
    number: int
    code: str


class Scope(NamedTuple):
    """A call of a module."""

    call: str  # differs between two calls of one module
    path: str
    class_name: str  # with its Python module


@dataclass(eq=False)
class Branch:
    """One side of a `torch.cond`."""

    nodes: list["Node"]
    results: list[Any]


@dataclass(eq=False)
class Node:
    """One op of the graph."""

    target: str
    op: Any  # None for arithmetic on sizes, and for a cond
    arguments: dict[str, Any]  # by name, the positional ones first
    positional: int  # how many
    results: list[str]
    scopes: tuple[Scope, ...] = ()  # the outermost first, without the model itself
    frames: tuple[Frame, ...] = ()  # likewise. torch records only the lines of `forward` methods.
    function: str = ""  # the torch function that the source called, such as "float"
    switches: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # "grad" and "autocast", if the model sets them
    branches: tuple[Branch, ...] = ()

    @property
    def name(self) -> str:
        return base_name(self.target)

    @property
    def line(self) -> str:
        """Where the model calls it, as "model.py:12". It is empty inside torch's own layers, as in any trace."""
        if not self.frames:
            return ""
        folders = re.split(r"[/\\]", self.frames[-1].file)
        return "" if "/torch/nn/" in "/".join(["", *folders]) else f"{folders[-1]}:{self.frames[-1].number}"

    @property
    def code(self) -> str:
        return self.frames[-1].code if self.frames else ""

    @property
    def is_on_its_line(self) -> bool:
        """Whether its line shows the very call. If not, that is in a helper function, or on a further line."""
        return bool(self.function) and bool(re.search(rf"\b{re.escape(self.function)}\(", self.code))

    def redirect(self, old: Value, new: Value) -> None:
        """Has it read another value in place of this one."""
        self.arguments = tree_map(lambda argument: new if argument == old else argument, self.arguments)

    def reads(self) -> Iterator[str]:
        """The names of the values that it needs, those of its branches included."""
        yield from values_in(list(self.arguments.values()))
        for branch in self.branches:
            made = {name for node in branch.nodes for name in node.results}
            needed = [*(name for node in branch.nodes for name in node.reads()), *values_in(branch.results)]
            yield from (name for name in needed if name not in made)


def values_in(arguments: Any) -> list[str]:
    return [leaf.name for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]


def with_branches(nodes: list[Node]) -> Iterator[Node]:
    """The nodes, and those inside their branches."""
    for node in nodes:
        yield node
        for branch in node.branches:
            yield from with_branches(branch.nodes)


def dtype_numbered(number: int) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, TYPE_NAMES[number])
    return dtype


class GraphReader:
    """Reads a graph with the graphs inside it. Regions of no_grad and autocast become switches on their nodes."""

    def __init__(self, label: str, module_paths: set[str]) -> None:
        self.tensors: dict[str, dict[str, Any]] = {}  # the type and the sizes of each value, as they were exported
        self._label = label
        self._module_paths = module_paths
        self._graph_count = 0

    def read(self, graph: dict[str, Any], operands: list[Any] | None = None, **switches: tuple[Any, ...]) -> Branch:
        """`operands` stand for the inputs of a graph that is inside another."""
        prefix = f"{self._graph_count}:" if self._graph_count else ""
        self._graph_count += 1
        self.tensors |= {prefix + name: meta for name, meta in graph["tensor_values"].items()}
        known: dict[str, Any] = {}
        if operands is not None:
            known = dict(zip(self._names(graph["inputs"], ""), operands, strict=True))
        nodes: list[Node] = []
        for entry in graph["nodes"]:
            target = entry["target"]
            if base_name(target) in ASSERTIONS:
                continue
            if target not in (_NO_GRAD, _AUTOCAST):
                node = self._node(entry, known, prefix, switches)
                if not _has_module_stack(entry) and nodes:  # export has added it, in the midst of some module
                    node.scopes = nodes[-1].scopes
                nodes.append(node)
                continue
            arguments = [self._argument(item["arg"], known, prefix) for item in entry["inputs"]]
            switch, count = ("grad", 1) if target == _NO_GRAD else ("autocast", 4)
            region = self.read(
                arguments[count], arguments[count + 1 :], **switches | {switch: tuple(arguments[:count])}
            )
            nodes += region.nodes
            known |= zip(self._names(entry["outputs"], ""), region.results, strict=False)
        return Branch(nodes, [self._argument(output, known, prefix) for output in graph["outputs"]])

    def _node(self, entry: dict[str, Any], known: Mapping[str, Any], prefix: str, switches: dict[str, Any]) -> Node:
        target, metadata = entry["target"], entry["metadata"]
        op = None if target in ARITHMETIC or target == COND else known_op(target, self._label)
        arguments = {
            item["name"] or str(position): self._argument(item["arg"], known, prefix)
            for position, item in enumerate(entry["inputs"])
        }
        if "pin_memory" in arguments:
            arguments["pin_memory"] = False
        branches: tuple[Branch, ...] = ()
        if target == COND:
            condition, if_true, if_false, operands = arguments.values()
            branches = tuple(self.read(graph, operands, **switches) for graph in (if_true, if_false))
            arguments = {"condition": condition}
        frames = _FRAME.findall(metadata.get("stack_trace", ""))
        return Node(
            target=target,
            op=op,
            arguments=arguments,
            positional=sum(item.get("kind") != _KEYWORD for item in entry["inputs"]),
            results=self._names(entry["outputs"], prefix),
            scopes=self._scopes(metadata.get("nn_module_stack", "")),
            frames=tuple(Frame(file, int(number), code) for file, number, code in frames),
            function=metadata.get("torch_fn", "").rpartition(".")[2],
            switches=switches,
            branches=branches,
        )

    def _scopes(self, stack: str) -> tuple[Scope, ...]:
        """The calls in a node's `nn_module_stack`. A module that the model has under no name counts as its caller."""
        calls = (Scope(*parts) for parts in (entry.split(",") for entry in stack.split(";")) if len(parts) == 3)
        return tuple(call for call in calls if call.path and call.path in self._module_paths)

    def _names(self, arguments: list[dict[str, Any]], prefix: str) -> list[str]:
        """The names of a graph's inputs or a node's results. One that is not there has an empty name."""
        leaves = tree_leaves([self._argument(argument, {}, prefix) for argument in arguments])
        return [leaf.name if isinstance(leaf, Value) else "" for leaf in leaves]

    def _argument(self, argument: dict[str, Any], known: Mapping[str, Any], prefix: str) -> Any:
        ((kind, content),) = argument.items()
        if kind in ("as_tensor", "as_name"):
            name = content["name"] if kind == "as_tensor" else content
            return known.get(name, Value(prefix + name))
        if kind in ("as_sym_int", "as_sym_bool", "as_sym_float", "as_optional_tensor"):
            return self._argument(content, known, prefix)
        if kind in ("as_tensors", "as_ints", "as_floats", "as_bools", "as_strings", "as_optional_tensors") or (
            kind in ("as_sym_ints", "as_sym_bools", "as_sym_floats")
        ):
            return [self._argument({kind.removesuffix("s"): item}, known, prefix) for item in content]
        if kind == "as_graph":
            return content["graph"]
        return self._constant(kind, content)

    def _constant(self, kind: str, content: Any) -> Any:
        match kind:
            case "as_none":
                return None
            case "as_int":
                return int(content)
            case "as_float":
                return float(content)  # an infinity is stored as text
            case "as_bool":
                return bool(content)
            case "as_string":
                return str(content)
            case "as_complex":
                return complex(float(content["real"]), float(content["imag"]))
            case "as_scalar_type":
                return dtype_numbered(content)
            case "as_memory_format":
                return _MEMORY_FORMATS[content]
            case "as_device":
                return Device()
            case "as_layout" if content == _STRIDED:
                return torch.strided
        raise NumstabError(
            f"{self._label} has an argument of the kind {kind[:40]}, which numstab does not take from a file. Give the "
            "module itself, in Python or as file.py:function."
        )


def _has_module_stack(entry: dict[str, Any]) -> bool:
    stack = entry["metadata"].get("nn_module_stack", "")
    return bool(stack) and not stack.startswith("_empty_nn_module_stack")
