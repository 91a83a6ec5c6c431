"""Looks for a power of two that brings large activations into range, and leaves the model's function as it is.

Sums and the like pass a scale on. It can enter through the weights of the layers that write the values, and leave
through those that read them, or through a norm.
"""

import math
from collections import defaultdict

from torch import nn

from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.structure import Structure
from numstab_core.engine import op_names
from numstab_core.engine.op_records import OpRecord
from numstab_core.engine.op_trace import TracedRun
from numstab_core.engine.precision import Rescale

_LINEAR = op_names.CONVOLUTIONS | {"linear", "addmm"}
_OF_FIRST_INPUT = (
    op_names.CASTS
    | op_names.CLAMPS
    | frozenset("dropout relu leaky_relu neg mean sum clone contiguous reshape flatten getitem div".split())
)
_OF_ALL_INPUTS = frozenset("add sub cat stack".split())
_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon")
_MOST_POWER = 24


def find_rescale(structure: Structure, plain: TracedRun) -> tuple[Rescale, float] | None:
    """With the headroom that it leaves. It is only a proposal: a constant term would spoil it, so it must be run."""
    return _rescale(structure, plain, through_ties=True) or _rescale(structure, plain, through_ties=False)


def _rescale(structure: Structure, plain: TracedRun, through_ties: bool) -> tuple[Rescale, float] | None:
    """`through_ties`, an embedding that is shared only with others is divided itself, and so scales what they feed."""
    ops, format = plain.ops, plain.precision.narrow
    limit = format.largest / 2**HEADROOM_BITS
    readers_of: defaultdict[OpRecord, list[OpRecord]] = defaultdict(list)
    in_module: defaultdict[str, list[OpRecord]] = defaultdict(list)
    for op in ops:
        in_module[op.site.module].append(op)
        for source in op.inputs:
            readers_of[source].append(op)

    def epsilon(op: OpRecord) -> str | None:
        name = op.site.module
        found = (a for a in _EPSILON_NAMES if isinstance(getattr(structure.modules[name], a, None), float))
        return next((f"{name}.{attribute}" for attribute in found), None) if name and structure.is_leaf(name) else None

    def is_layer(op: OpRecord, kinds: frozenset[str]) -> bool:
        name = op.site.module
        return op.site.op in kinds and structure.is_leaf(name) and hasattr(structure.modules[name], "weight")

    def sharers(name: str) -> set[str]:
        others = structure.tied_to(name) if through_ties else set()
        return others if all(isinstance(structure.modules[other], nn.Embedding) for other in others) else set()

    # Inside a norm, it is the square that overflows.
    peaks = {op: plain.peak(op) for op in ops if op.format == format}
    degrees = {op: 2 if epsilon(op) else 1 for op, peak in peaks.items() if limit < peak < math.inf}
    power = max((math.ceil(math.log2(peaks[op] / limit) / degree) for op, degree in degrees.items()), default=0)
    pending = [op for op, degree in degrees.items() if degree == 1]
    pending += [s for op in degrees if epsilon(op) for s in in_module[op.site.module][0].inputs]

    scaled: set[OpRecord] = set()
    writers, readers, epsilons = set(), set(), {}
    while pending:
        if (op := pending.pop()) in scaled:
            continue
        scaled.add(op)
        op_name, name = op.site.op, op.site.module
        if is_layer(op, _LINEAR | {"embedding", "layer_norm", "rms_norm"}):
            writers.add(name)
            pending += [other for other in in_module[name] if other.site == op.site]
            pending += [each for other in sharers(name) for each in in_module[other]]
        elif op_name in _OF_ALL_INPUTS:
            pending += op.inputs
        elif op_name in _OF_FIRST_INPUT | {"mul"} and op.inputs:
            factors = op.inputs if op_name == "mul" else op.inputs[:1]
            pending.append(max(factors, key=lambda factor: (factor in scaled, is_layer(factor, _LINEAR))))
        else:
            return None
        for reader in readers_of[op]:
            if (found := epsilon(reader)) and reader.site.module != name:
                epsilons[reader.site.module] = found
            elif is_layer(reader, _LINEAR):
                readers.add(reader.site.module)
            else:
                pending.append(reader)

    tied = {name for name in writers if structure.tied_to(name) and not sharers(name)}
    if not writers or not 0 < power <= _MOST_POWER or any(map(structure.tied_to, readers)):
        return None
    degrees |= {op: int(op.site.module not in tied) for op in scaled}
    peak = max(peak / 2 ** (power * degrees.get(op, 0)) for op, peak in peaks.items() if peak < math.inf)
    attributes = tuple(epsilons[norm] for norm in structure.in_order(epsilons))
    groups = map(structure.in_order, (writers - tied, tied, readers))
    rescale = Rescale(power, next(groups), next(groups), next(groups), attributes, _settings(structure, attributes))
    return rescale, math.log2(format.largest / peak)


def _settings(structure: Structure, epsilons: tuple[str, ...]) -> tuple[str, ...]:
    """A config's setting can be changed only if every norm that has its value is scaled."""
    held = {
        f"{name}.{attribute}": value
        for name, module in structure.modules.items()
        for attribute in _EPSILON_NAMES
        if isinstance(value := getattr(module, attribute, None), float)
    }
    values, config = {held[name] for name in epsilons}, getattr(structure.modules[""], "config", None)
    named = {
        key: value
        for key, value in getattr(config, "__dict__", {}).items()
        if "eps" in key and isinstance(value, float)
    }
    is_whole = values <= set(named.values()) and all(name in epsilons for name, own in held.items() if own in values)
    return tuple(key for key, value in named.items() if value in values) if is_whole else ()
