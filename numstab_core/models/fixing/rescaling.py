"""Looks for a power of two that brings large activations into range, and leaves the model's function as it is.

Sums and the like pass a scale on. It can enter through the weights of the layers that write the values, and leave
through those that read them, or through a norm.
"""

import math
from collections import defaultdict

from numstab_core.backends.torch.precision.python_code import Rescale
from numstab_core.backends.torch.structure import Structure
from numstab_core.execution import op_names
from numstab_core.execution.records import OpRecord
from numstab_core.models.fixing.budget import Traced
from numstab_core.models.fixing.plan import HEADROOM_BITS
from numstab_core.numerics.formats import Format

_LINEAR = op_names.CONVOLUTIONS | {"linear", "addmm"}
_OF_FIRST_INPUT = (
    op_names.CASTS
    | op_names.CLAMPS
    | frozenset("dropout relu leaky_relu neg mean sum clone contiguous reshape flatten getitem div".split())
)
_OF_ALL_INPUTS = frozenset("add sub cat stack".split())
_EPSILON_NAMES = ("eps", "variance_epsilon", "epsilon")
_MOST_POWER = 24


def find_rescale(structure: Structure, format: Format, plain: Traced) -> tuple[Rescale, float] | None:
    """With the headroom that it leaves. It is only a proposal: a constant term would spoil it, so it must be run."""
    steps, limit = plain.steps, format.largest / 2**HEADROOM_BITS
    readers_of: defaultdict[OpRecord, list[OpRecord]] = defaultdict(list)
    in_module: defaultdict[str, list[OpRecord]] = defaultdict(list)
    for step in steps:
        in_module[step.key.site.module].append(step)
        for source in step.inputs:
            readers_of[source].append(step)

    def epsilon(step: OpRecord) -> str | None:
        name = step.key.site.module
        found = (a for a in _EPSILON_NAMES if isinstance(getattr(structure.modules[name], a, None), float))
        return next((f"{name}.{attribute}" for attribute in found), None) if name and structure.is_leaf(name) else None

    def is_layer(step: OpRecord, kinds: frozenset[str]) -> bool:
        name = step.key.site.module
        return step.key.site.op in kinds and structure.is_leaf(name) and hasattr(structure.modules[name], "weight")

    # Inside a norm, it is the square that overflows.
    peaks = {step: plain.peak(step) for step in steps if step.format == format}
    degrees = {step: 2 if epsilon(step) else 1 for step, peak in peaks.items() if limit < peak < math.inf}
    power = max((math.ceil(math.log2(peaks[step] / limit) / degree) for step, degree in degrees.items()), default=0)
    pending = [step for step, degree in degrees.items() if degree == 1]
    pending += [s for step in degrees if epsilon(step) for s in in_module[step.key.site.module][0].inputs]

    scaled: set[OpRecord] = set()
    writers, readers, epsilons = set(), set(), set()
    while pending:
        if (step := pending.pop()) in scaled:
            continue
        scaled.add(step)
        op, name = step.key.site.op, step.key.site.module
        if is_layer(step, _LINEAR | {"embedding", "layer_norm", "rms_norm"}):
            writers.add(name)
            pending += [other for other in in_module[name] if other.key.site == step.key.site]
        elif op in _OF_ALL_INPUTS:
            pending += step.inputs
        elif op in _OF_FIRST_INPUT | {"mul"} and step.inputs:
            factors = step.inputs if op == "mul" else step.inputs[:1]
            pending.append(max(factors, key=lambda factor: (factor in scaled, is_layer(factor, _LINEAR))))
        else:
            return None
        for reader in readers_of[step]:
            if (found := epsilon(reader)) and reader.key.site.module != name:
                epsilons.add(found)
            elif is_layer(reader, _LINEAR):
                readers.add(reader.key.site.module)
            else:
                pending.append(reader)

    tied = {name for name in writers if structure.tied_to(name)}
    if not writers or not 0 < power <= _MOST_POWER or any(map(structure.tied_to, readers)):
        return None
    degrees |= {step: int(step.key.site.module not in tied) for step in scaled}
    peak = max(peak / 2 ** (power * degrees.get(step, 0)) for step, peak in peaks.items() if peak < math.inf)
    rescale = Rescale(power, *map(frozenset, (writers - tied, tied, readers, epsilons)))
    return rescale, math.log2(format.largest / peak)
