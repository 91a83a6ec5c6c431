"""Lines up two graphs by their values' names, and measures each value of one with the other's before it."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from numstab_core.backends.onnx.graph import Graph, Node
from numstab_core.backends.onnx.quantised.lining_up import IntegerGrid
from numstab_core.backends.onnx.running.interpreter import Interpreter
from numstab_core.backends.onnx.running.kernels import Value
from numstab_core.numerics.difference import Difference, difference
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.masks import could_be_fill, fill_of
from numstab_core.numerics.measures import sqnr_db
from numstab_core.numerics.summarise import summarise
from numstab_core.numerics.summary import ValueStatistics

_NUMBERED = re.compile(r"(val_|input\.|onnx::\w+_)?\d+")  # two exports give such a name to unrelated values


@dataclass(frozen=True)
class PairedValue:
    """One of the candidate's values, compared with the reference's."""

    node: Node  # the candidate's
    shape: tuple[int, ...]
    values: ValueStatistics
    difference: Difference

    @property
    def sqnr_db(self) -> float:
        return -np.inf if self.difference.mismatched else sqnr_db(self.difference.signal, self.difference.noise)


def partners(reference: Graph, candidate: Graph, renames: Mapping[str, str]) -> dict[str, str]:
    """The reference's name for each float of the candidate's main graph that both make."""

    def by_key(graph: Graph) -> dict[str, str]:
        names = {}
        for node in graph.main.nodes:
            for name in node.outputs:
                if name not in graph.floats:
                    continue
                key = f"{node.name} {name}" if _NUMBERED.fullmatch(name) else name
                for old, new in renames.items():
                    key = key.replace(old, new)
                names[key] = name
        return names

    in_reference = by_key(reference)
    return {name: in_reference[key] for key, name in by_key(candidate).items() if key in in_reference}


def patched_values(
    reference: Interpreter, candidate: Interpreter, names: Mapping[str, str], grids: Mapping[str, IntegerGrid]
) -> Iterator[tuple[str, PairedValue, Value]]:
    """Measures each of the candidate's values that has a partner, and lets its run go on with the partner's.

    `names` come from `partners`. The reference runs only as far ahead as it must, and a value is kept until it is used.
    A value with one of the `grids` is integers. Each comes with its name, and with the floats that it stands for.
    """
    reference_steps = iter(reference)
    wanted = Counter(names.values())
    ready: dict[str, Value] = {}

    def reference_value(name: str) -> Value:
        while name not in ready:
            step = next(reference_steps, None)
            if step is None:
                return None
            results = zip(step.node.outputs, step.results, strict=False)
            ready.update((output, result) for output, result in results if output in wanted)
        wanted[name] -= 1
        return ready[name] if wanted[name] else ready.pop(name)

    for step in candidate:
        for index, name in enumerate(step.node.outputs):
            if name not in names:
                continue
            expected = reference_value(names[name])
            actual = step.results[index]
            if expected is None or actual is None or expected.shape != actual.shape or not actual.size:
                continue
            grid = grids.get(name)
            actual = grid.floats_of(actual) if grid else actual
            masked = fill_of(expected) & could_be_fill(actual)  # a converter makes a mask's fill milder
            error = difference(expected, actual, FP32, ~masked)
            yield (
                name,
                PairedValue(step.node, actual.shape, values=summarise(actual.ravel()).values, difference=error),
                actual,
            )
            step.results[index] = grid.codes_of(expected) if grid else np.where(masked, actual, expected)
