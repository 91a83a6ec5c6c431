"""The layers of a model that can be quantised: which are chosen, which belong together, and their formats."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine.module_names import lineage
from numstab_core.engine.precision import LayerFormats, Operand, Precision, WeightLayout
from numstab_core.engine.schemes import Scheme, is_calibrated
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.scaled.grid import Range
from numstab_core.numerics.scaled.targets import Scaled, Target, fitted
from numstab_core.results.vocabulary import Word
from numstab_core.results.wording import agreeing

# Runtimes multiply by each of these sets in one kernel.
_FUSED = [
    names.split()
    for names in (
        *("q_proj k_proj v_proj", "query key value", "q_lin k_lin v_lin", "q k v", "wq wk wv"),
        *("gate_proj up_proj", "w1 w3", "wi_0 wi_1", "q_a_proj kv_a_proj_with_mqa", "in_proj_qkv in_proj_z"),
        "in_proj_b in_proj_a",
    )
]


class LayerKind(Word):
    """What a layer is in its model."""

    LINEAR = "linear layer"
    CONVOLUTION = "convolution"
    EXPERTS = "expert stack"
    HEAD = "head"
    EMBEDDING = "embedding"
    ROUTER = "router"
    NORM = "norm"
    ADAPTER = "adapter"

    @property
    def is_usually_quantised(self) -> bool:
        return self in (LayerKind.LINEAR, LayerKind.CONVOLUTION, LayerKind.EXPERTS)


@dataclass(frozen=True)
class Layer:
    weight: str  # the parameter's name
    module_class: str
    part: LayerKind
    form: WeightLayout
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """What users call it."""
        return self.weight.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """How many it has, and the outputs and the inputs of each."""
        count = self.shape[0] if self.form in (WeightLayout.STACKED_ROWS, WeightLayout.STACKED_COLUMNS) else 1
        axis = {WeightLayout.COLUMNS: 1, WeightLayout.STACKED_ROWS: 1, WeightLayout.STACKED_COLUMNS: 2}.get(
            self.form, 0
        )
        outputs = self.shape[axis] if len(self.shape) > 1 else 1
        return count, outputs, self.size // (count * outputs)

    def format_in(self, format: Target) -> Target:
        return fitted(format, self.matrices[2])

    def matches(self, pattern: str) -> bool:
        """A pattern may name the layer or any module round it, in full or by the end of its name."""
        names = filter(None, lineage(self.weight))
        return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}") for name in names)


@dataclass(frozen=True)
class Calibration:
    """What running a model has shown of its layers, as far as scales that cover a whole tensor need it."""

    inputs: dict[str, Range] = field(default_factory=dict)  # by the weight's name
    caches: dict[str, tuple[Range, Range]] = field(default_factory=dict)  # keys and values, by attention module
    weights: dict[str, Range] = field(default_factory=dict)  # over all that are fused with each


def chosen_layers(layers: Sequence[Layer], keep: Iterable[str]) -> list[Layer]:
    """A pattern keeps layers wide, and one that starts with ! quantises them. The last that matches decides."""
    chosen = {layer: layer.part.is_usually_quantised for layer in layers}
    for pattern in keep:
        if not (matches := [layer for layer in layers if layer.matches(pattern.removeprefix("!"))]):
            example = f" A layer's name looks like {layers[len(layers) // 2].name}." if layers else ""
            raise NumstabError(f"No layer matches {pattern}. In a pattern, * stands for any text.{example}")
        chosen |= dict.fromkeys(matches, pattern.startswith("!"))
    return [layer for layer in layers if chosen[layer]]


def fused_groups(layers: Iterable[Layer], with_experts: bool = True) -> dict[str, list[Layer]]:
    """Those that a runtime needs in one format, under a name such as `attention.{q,k,v}`."""
    groups: dict[tuple[str, object], list[Layer]] = defaultdict(list)
    for layer in layers:
        parent, _, leaf = layer.name.rpartition(".")
        experts = re.match(r"(.*\bexperts)\.", layer.name) if with_experts else None
        fused = next((index for index, names in enumerate(_FUSED) if leaf in names), leaf)
        groups[(experts[1], None) if experts else (parent, fused)].append(layer)

    def name(parent: str, fused: object, members: list[Layer]) -> str:
        if fused is None or len(members) == 1:
            return members[0].name if fused is not None else parent
        return f"{parent}.{{{','.join(layer.name.rpartition('.')[2] for layer in members)}}}".lstrip(".")

    return {name(parent, fused, members): members for (parent, fused), members in groups.items()}


def formats_of(layer: Layer, scheme: Scheme, calibration: Calibration, scale_type: Format = FP32) -> LayerFormats:
    """`scale_type` is that of the scales that are stored."""
    is_nv = isinstance(scheme.weights, Scaled) and scheme.weights.rule.has_tensor_scale
    fused = calibration.weights.get(layer.weight) if is_nv else None
    inputs = None
    if scheme.activations and layer.part not in (LayerKind.EMBEDDING, LayerKind.NORM):
        format = scheme.activations if layer.part is LayerKind.CONVOLUTION else layer.format_in(scheme.activations)
        inputs = _calibrated(format, calibration.inputs.get(layer.weight), scale_type)
    return LayerFormats(Operand(layer.format_in(scheme.weights).name, fused, scale_type.name), inputs, layer.form.value)


def _calibrated(format: Target, seen: Range | None, scale_type: Format = FP32) -> Operand:
    return Operand(format.name, seen, scale_type.name) if is_calibrated(format) else Operand(format.name)


def precision_of(scheme: Scheme, layers: Iterable[Layer], calibration: Calibration, rest: Precision) -> Precision:
    """`rest` is how all else is held and computed. Weights that it already holds in the format need no rounding."""
    formats = {layer.weight: formats_of(layer, scheme, calibration) for layer in layers}
    if scheme.weights.name == rest.format:
        formats = {name: replace(own, weights=None) for name, own in formats.items() if own.inputs}
    caches = {}
    if format := scheme.kv_cache:
        caches = {name: (_calibrated(format, k), _calibrated(format, v)) for name, (k, v) in calibration.caches.items()}
    return replace(rest, layers=formats, caches=caches, scheme=scheme.name)


def refitted_notes(wanted: Iterable[tuple[Layer, Target]]) -> list[str]:
    """Sentences on the formats whose groups do not divide some layer's rows."""
    changes: defaultdict[int, list[tuple[str, str]]] = defaultdict(list)
    for (asked, got), count in Counter((format.name, layer.format_in(format).name) for layer, format in wanted).items():
        changes[count] += [(asked, got)] * (asked != got)
    return [
        f"The groups of {listed(asked for asked, _ in own)} do not divide the rows of {counted(count, 'layer')}, so "
        f"{listed(got for _, got in own)} {agreeing(len(own), 'is', 'are')} used there."
        for count, own in changes.items()
        if own
    ]


def parts_text(layers: Iterable[Layer]) -> str:
    """Such as "12 linear layers and 1 convolution"."""
    counts: Mapping[LayerKind, int] = Counter(layer.part for layer in layers)
    return listed(counted(count, part) for part, count in counts.items())
