"""Looks for a power of two that brings large activations into range, and leaves the model's function as it is.

Sums and the like pass a scale on. It can enter through the weights of the layers that write the values, and leave
through those that read them, or through a norm.
"""

import math
from collections import defaultdict

from torch import nn

from numstab_core.analyses.plan.saved_plan import HEADROOM_BITS
from numstab_core.backends.torch.structure import ModuleTree
from numstab_core.engine import name_guesses
from numstab_core.engine.ops import op_names
from numstab_core.engine.ops.op_records import OpRecord
from numstab_core.engine.precision import Rescale
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import Format

_LINEAR = op_names.CONVOLUTIONS | {"linear", "addmm"}
_SCALED_BY_WEIGHTS = _LINEAR | {"embedding", "layer_norm", "rms_norm"}  # dividing their weights divides their results
# The results of these ops are scaled if their first input is, or else if all their inputs are.
_SCALED_BY_FIRST_INPUT = (
    op_names.CASTS
    | op_names.CLAMPS
    | op_names.names("dropout relu leaky_relu neg mean sum clone contiguous reshape flatten getitem div")
    | op_names.names("pad upsample_nearest2d avg_pool2d")
)
_SCALED_BY_ALL_INPUTS = op_names.names("add sub cat stack")
_PEAK_ERROR = 1.1  # the peaks are measured in bf16, and can be this much higher in fp16
_MOST_POWER = 24  # of two. Dividing by more would take a value of 1 below fp16's smallest.


def find_rescale(structure: ModuleTree, plain: TracedRun, format: Format) -> tuple[Rescale, float] | None:
    """A Rescale that brings a plain cast's large values into the format's range, and the headroom that it leaves.

    None if there is none. It is only a proposal: a constant term would spoil it, so it must be run.
    """
    through_ties = _rescale(structure, plain, format, through_ties=True)
    return through_ties or _rescale(structure, plain, format, through_ties=False)


def _rescale(
    structure: ModuleTree, plain: TracedRun, format: Format, through_ties: bool
) -> tuple[Rescale, float] | None:
    limit = format.largest / 2**HEADROOM_BITS
    region = _ScaledRegion(structure, plain.ops, through_ties)
    peaks = {op: plain.peak(op) for op in plain.ops if op.format == plain.precision.narrow}
    # How many times over the scale divides each op's peak. Inside a norm, it is the square that overflows.
    degrees = {op: 2 if region.epsilon_of(op) else 1 for op, peak in peaks.items() if limit < peak < math.inf}
    excess_bits = (math.log2(_PEAK_ERROR * peaks[op] / limit) / degree for op, degree in degrees.items())
    power = math.ceil(max(excess_bits, default=0))

    too_large = [op for op, degree in degrees.items() if degree == 1]
    norm_inputs = [source for op, degree in degrees.items() if degree == 2 for source in region.module_inputs(op)]
    if not region.grow_from(too_large + norm_inputs):
        return None
    if not region.writers or not 0 < power <= _MOST_POWER or any(map(structure.tied_to, region.readers)):
        return None

    tied_writers = {name for name in region.writers if structure.tied_to(name) and not region.tied_embeddings(name)}
    # A tied writer's result is divided only after it has been made.
    degrees |= {op: 0 if op.site.module in tied_writers else 1 for op in region.scaled}
    new_peak = max(peak / 2 ** (power * degrees.get(op, 0)) for op, peak in peaks.items() if peak < math.inf)
    epsilons = tuple(region.epsilons[norm] for norm in structure.in_order(region.epsilons))
    rescale = Rescale(
        power=power,
        writers=structure.in_order(region.writers - tied_writers),
        tied_writers=structure.in_order(tied_writers),
        readers=structure.in_order(region.readers),
        epsilons=epsilons,
        settings=_config_settings(structure, epsilons),
    )
    return rescale, math.log2(format.largest / new_peak)


class _ScaledRegion:
    """The ops whose results must all be scaled together, and the layers through which the scale enters and leaves.

    `through_ties`, an embedding that is shared only with others is divided itself, and so scales what they feed.
    """

    def __init__(self, structure: ModuleTree, ops: list[OpRecord], through_ties: bool) -> None:
        self.scaled: set[OpRecord] = set()
        self.writers: set[str] = set()  # the layers through which the scale enters
        self.readers: set[str] = set()  # the linear layers through which it leaves
        self.epsilons: dict[str, str] = {}  # the norms through which it leaves, each with its epsilon's full name
        self._structure = structure
        self._through_ties = through_ties
        self._users_of: defaultdict[OpRecord, list[OpRecord]] = defaultdict(list)
        self._ops_in: defaultdict[str, list[OpRecord]] = defaultdict(list)
        for op in ops:
            self._ops_in[op.site.module].append(op)
            for source in op.inputs:
                self._users_of[source].append(op)

    def grow_from(self, ops: list[OpRecord]) -> bool:
        """Adds these ops and all that must be scaled with them. False if one of those cannot pass a scale on."""
        pending = list(ops)
        while pending:
            op = pending.pop()
            if op in self.scaled:
                continue
            self.scaled.add(op)
            sources = self._follow_back(op)
            if sources is None:
                return False
            pending += sources
            pending += self._follow_forward(op)
        return True

    def _follow_back(self, op: OpRecord) -> list[OpRecord] | None:
        """The other ops that are scaled if this one is to be. None if nothing can scale it."""
        module = op.site.module
        if self._is_layer(op, _SCALED_BY_WEIGHTS):
            self.writers.add(module)
            repeats = [other for other in self._ops_in[module] if other.site == op.site]
            return repeats + [other for tied in self.tied_embeddings(module) for other in self._ops_in[tied]]
        if op.site.op in _SCALED_BY_ALL_INPUTS:
            return op.inputs
        if op.site.op in _SCALED_BY_FIRST_INPUT and op.inputs:
            return op.inputs[:1]
        if op.site.op == "mul" and op.inputs:  # one factor is enough
            return [max(op.inputs, key=lambda factor: (factor in self.scaled, self._is_layer(factor, _LINEAR)))]
        return None

    def _follow_forward(self, op: OpRecord) -> list[OpRecord]:
        """Notes the norms and layers that take the scale out of this op's result. Returns its other users."""
        passing_on = []
        for user in self._users_of[op]:
            epsilon = self.epsilon_of(user)
            if epsilon and user.site.module != op.site.module:
                self.epsilons[user.site.module] = epsilon
            elif self._is_layer(user, _LINEAR):
                self.readers.add(user.site.module)
            else:
                passing_on.append(user)
        return passing_on

    def epsilon_of(self, op: OpRecord) -> str | None:
        """The full name of the epsilon of the op's module, if that is a norm."""
        name = op.site.module
        if not name or not self._structure.is_leaf(name):
            return None
        return next(iter(_epsilons_in(name, self._structure.modules[name])), None)

    def module_inputs(self, op: OpRecord) -> list[OpRecord]:
        """The ops that feed the first op of this op's module."""
        return self._ops_in[op.site.module][0].inputs

    def tied_embeddings(self, name: str) -> set[str]:
        """The modules that are divided along with this one, since they share its weight and are all embeddings."""
        tied = self._structure.tied_to(name) if self._through_ties else set()
        return tied if all(isinstance(self._structure.modules[other], nn.Embedding) for other in tied) else set()

    def _is_layer(self, op: OpRecord, kinds: frozenset[str]) -> bool:
        """Whether it is one of these ops, in a module that has a weight and no parts."""
        name = op.site.module
        return (
            op.site.op in kinds and self._structure.is_leaf(name) and hasattr(self._structure.modules[name], "weight")
        )


def _epsilons_in(name: str, module: nn.Module) -> dict[str, float]:
    """The epsilons among a module's attributes, by their full names."""
    values = {attribute: getattr(module, attribute, None) for attribute in name_guesses.EPSILON_ATTRIBUTES}
    return {f"{name}.{attribute}": value for attribute, value in values.items() if isinstance(value, float)}


def _config_settings(structure: ModuleTree, epsilons: tuple[str, ...]) -> tuple[str, ...]:
    """The keys of the model's config that these epsilons come from.

    Empty unless all of them come from there and no other norm's does, since only then can the config be changed.
    """
    in_model: dict[str, float] = {}
    for name, module in structure.modules.items():
        in_model |= _epsilons_in(name, module)
    values = {in_model[name] for name in epsilons}
    config = getattr(structure.modules[""], "config", None)
    in_config = {
        key: value
        for key, value in getattr(config, "__dict__", {}).items()
        if name_guesses.is_epsilon_setting(key) and isinstance(value, float)
    }
    if not values <= set(in_config.values()):
        return ()
    if any(value in values and name not in epsilons for name, value in in_model.items()):
        return ()
    return tuple(key for key, value in in_config.items() if value in values)
