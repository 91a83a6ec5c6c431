"""Groups a graph's nodes into the calls of modules that made them, and finds what goes into and out of each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Self

from numstab_core.backends.torch.exported.baked_types import TypeOf
from numstab_core.backends.torch.exported.nodes import Node, Scope, dtype_numbered, with_branches
from numstab_core.engine.module_names import inside


@dataclass(eq=False)
class ModuleBody:
    """What a module does in one of its calls: its own nodes, and the calls of other modules between them."""

    path: str
    steps: list["Node | ModuleBody"]
    inputs: list[str] = field(default_factory=list)  # the main one first
    results: list[str] = field(default_factory=list)  # likewise
    weights: dict[str, str] = field(default_factory=dict)  # its own that it reads, each with its path in the model
    last_uses: list[list[str]] = field(default_factory=list)  # for each step, the values that no later one needs
    asks_for_its_type: bool = False  # it, or a module that it calls, has a node that follows the module's type

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """All copies of a model share its bodies."""
        return self

    def reads(self) -> Iterator[str]:
        return iter(self.inputs)


class CallGrouper:
    """Makes the body of a model from its nodes."""

    def __init__(self, tensors: Mapping[str, dict[str, Any]], weight_paths: Mapping[str, list[str]]) -> None:
        """`weight_paths` has all the paths of each weight in the graph. A tied one has several."""
        self._tensors = tensors
        self._weight_paths = weight_paths

    def body_of(self, nodes: list[Node], results: list[str]) -> ModuleBody:
        body = self._grouped("", nodes, depth=0)
        self._connect(body, set(results))
        body.results = results
        return body

    def _grouped(self, path: str, nodes: list[Node], depth: int) -> ModuleBody:
        def callee(node: Node) -> Scope | None:
            return node.scopes[depth] if len(node.scopes) > depth else None

        steps: list[Node | ModuleBody] = []
        for scope, group in groupby(nodes, callee):
            members = list(group)
            steps += [self._grouped(scope.path, members, depth + 1)] if scope else members
        body = ModuleBody(path, steps)
        made = set(_made_by(body))
        for name in dict.fromkeys(name for step in steps for name in _needed_by(step) if name not in made):
            own_paths = [weight for weight in self._weight_paths.get(name, ()) if inside(weight, path)]
            if own_paths:
                body.weights[name] = own_paths[0]
            else:
                body.inputs.append(name)
        body.inputs.sort(key=lambda name: (not self._is_float(name), name not in self._tensors))
        body.asks_for_its_type = any(
            step.asks_for_its_type if isinstance(step, ModuleBody) else _follows_the_module(step) for step in steps
        )
        return body

    def _connect(self, body: ModuleBody, needed_later: set[str]) -> None:
        """Finds the results of the body and of those inside it, given the values that are needed after it."""
        body.results = [name for name in _made_by(body) if name in needed_later]
        main_sizes = self._sizes(body.inputs[0]) if body.inputs else None
        body.results.sort(key=lambda name: (not self._is_float(name), self._sizes(name) != main_sizes))
        needed = set(body.results) | needed_later.intersection(body.inputs)
        for step in reversed(body.steps):
            if isinstance(step, ModuleBody):
                self._connect(step, needed)
            reads = set(_needed_by(step))
            body.last_uses.insert(0, [name for name in (*reads, *step.results) if name not in needed])
            needed |= reads

    def _is_float(self, name: str) -> bool:
        return name in self._tensors and dtype_numbered(self._tensors[name]["dtype"]).is_floating_point

    def _sizes(self, name: str) -> Any:
        return self._tensors.get(name, {}).get("sizes")


def _made_by(body: ModuleBody) -> Iterator[str]:
    for step in body.steps:
        yield from _made_by(step) if isinstance(step, ModuleBody) else filter(None, step.results)


def _types_in(node: Node) -> Iterator[TypeOf]:
    return (value for inner in with_branches([node]) for value in inner.arguments.values() if isinstance(value, TypeOf))


def _follows_the_module(node: Node) -> bool:
    return any(argument.source is None for argument in _types_in(node))


def _needed_by(step: Node | ModuleBody) -> Iterator[str]:
    """The values that a step reads, and those that it only takes a type from."""
    yield from step.reads()
    if isinstance(step, Node):
        in_branches = {name for node in with_branches([step]) for name in node.results}
        sources = (argument.source.name for argument in _types_in(step) if argument.source)
        yield from (name for name in sources if name not in in_branches)
