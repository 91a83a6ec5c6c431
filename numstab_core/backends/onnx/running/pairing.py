"""Lines up two graphs by their values' names, and measures each value of one with those before it put right."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.running.interpreter import Interpreter
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import could_be_fill, fill_of
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import Values

_NUMBERED = re.compile(r"(val_|input\.|onnx::\w+_)?\d+")  # two exports give such a name to unrelated values


@dataclass(frozen=True)
class PairedValue:
    node: Node  # the candidate's
    shape: tuple[int, ...]
    values: Values
    difference: Difference

    @property
    def sqnr_db(self) -> float:
        return -np.inf if self.difference.mismatched else sqnr_db(self.difference.signal, self.difference.noise)


def partners(reference: Graph, candidate: Graph, renames: Mapping[str, str]) -> dict[str, str]:
    """The reference's name for each float of the candidate's main graph that both make."""

    def by_key(graph: Graph) -> dict[str, str]:
        found = {}
        for node in graph.main.nodes:
            for name in filter(graph.floats.__contains__, node.outputs):
                key = f"{node.name} {name}" if _NUMBERED.fullmatch(name) else name
                for old, new in renames.items():
                    key = key.replace(old, new)
                found[key] = name
        return found

    ours = by_key(reference)
    return {name: ours[key] for key, name in by_key(candidate).items() if key in ours}


def forced(
    reference: Interpreter, candidate: Interpreter, names: Mapping[str, str]
) -> Iterator[tuple[str, PairedValue]]:
    """The reference runs only as far ahead as it must, and a value is kept only until it is used."""
    steps, wanted, ready = iter(reference), set(names.values()), dict[str, Value]()
    for step in candidate:
        for place, name in enumerate(step.node.outputs):
            while name in names and names[name] not in ready and (ahead := next(steps, None)):
                ready |= (pair for pair in zip(ahead.node.outputs, ahead.results, strict=False) if pair[0] in wanted)
            expected, found = ready.pop(names.get(name, ""), None), step.results[place]
            if expected is None or found is None or expected.shape != found.shape or not found.size:
                continue
            masked = fill_of(expected) & could_be_fill(found)  # a converter makes a mask's fill milder
            measured = difference(expected, found, FP32, ~masked)
            yield name, PairedValue(step.node, found.shape, summarise(found.ravel()).values, measured)
            step.results[place] = np.where(masked, found, expected)
