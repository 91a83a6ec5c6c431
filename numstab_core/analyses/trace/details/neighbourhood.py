"""Picks the ops around the blamed one, so that a page can draw them without the model."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from numstab_core.engine.ops.op_records import OpRecord, row_names
from numstab_core.results.details import Neighbourhood
from numstab_core.results.verdicts import Finding, worst_first

_HOPS = 2  # in each direction
_MOST_IN_A_LEVEL = 3


def neighbourhood_of_blame(ops: Sequence[OpRecord], findings: Sequence[Finding]) -> Neighbourhood | None:
    """The ops that feed, and are fed by, the op of the worst serious finding. None if no op is blamed."""
    names = row_names(ops)
    by_name = {names[op.key]: op for op in ops}
    named = (by_name.get(finding.name) for finding in worst_first(findings) if finding.is_serious)
    blamed = next(filter(None, named), None)
    if blamed is None:
        return None
    readers: defaultdict[OpRecord, list[OpRecord]] = defaultdict(list)
    for op in ops:
        for source in op.inputs:
            readers[source].append(op)

    earlier = _levels_from(blamed, lambda op: [source for source in op.inputs if source.key in names])
    levels = [*reversed(earlier), [blamed], *_levels_from(blamed, readers.__getitem__)]
    shown = [op for level in levels for op in level]
    edges = [(names[source.key], names[op.key]) for op in shown for source in op.inputs if source in shown]
    return Neighbourhood(
        levels=[[names[op.key] for op in level] for level in levels],
        blamed=names[blamed.key],
        edges=list(dict.fromkeys(edges)),
        constants=[f"{name} = {value:g}" for name, value in zip(blamed.constant_names, blamed.constants, strict=False)],
    )


def _levels_from(start: OpRecord, neighbours_of: Callable[[OpRecord], list[OpRecord]]) -> list[list[OpRecord]]:
    """The ops that are one hop from `start`, then those that are two, and so on."""
    levels = []
    seen = {start}
    level = [start]
    for _ in range(_HOPS):
        reached = dict.fromkeys(neighbour for op in level for neighbour in neighbours_of(op) if neighbour not in seen)
        level = list(reached)[:_MOST_IN_A_LEVEL]
        if not level:
            break
        seen.update(level)
        levels.append(level)
    return levels
