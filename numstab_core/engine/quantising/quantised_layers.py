"""The layers of a model that can be quantised: which are chosen, which belong together, and their formats."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.engine import name_guesses
from numstab_core.engine.module_names import lineage
from numstab_core.engine.precision import LayerFormats, Operand, Precision, WeightLayout
from numstab_core.engine.quantising.schemes import Scheme, is_calibrated
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.scaled.grid import Range
from numstab_core.numerics.scaled.targets import ScaledFormat, Target, fitted_to_row
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Word
from numstab_core.results.wording import verb_for_count

_OUTPUT_AXES = {WeightLayout.COLUMNS: 1, WeightLayout.STACKED_ROWS: 1, WeightLayout.STACKED_COLUMNS: 2}  # else 0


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
    """A weight that can be quantised, with what it is and how it is laid out. A back end lists them for a model."""

    weight: str  # the parameter's name, or in a graph the node's
    module_class: str  # or that node's op
    part: LayerKind
    form: WeightLayout
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        """What users call the layer: its weight's name without `.weight`."""
        return self.weight.removesuffix(".weight")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def matrices(self) -> tuple[int, int, int]:
        """How many matrices the weight holds, and the number of outputs and of inputs of each."""
        count = self.shape[0] if self.form in (WeightLayout.STACKED_ROWS, WeightLayout.STACKED_COLUMNS) else 1
        outputs = self.shape[_OUTPUT_AXES.get(self.form, 0)] if len(self.shape) > 1 else 1
        return count, outputs, self.size // (count * outputs)

    def format_in(self, format: Target) -> Target:
        """The format as this layer gets it, with groups that divide its rows."""
        return fitted_to_row(format, self.matrices[2])


@dataclass(frozen=True)
class Calibration:
    """What running a model has shown of its layers, as far as scales that cover a whole tensor need it."""

    inputs: dict[str, Range] = field(default_factory=dict)  # by the weight's name
    caches: dict[str, tuple[Range, Range]] = field(default_factory=dict)  # keys and values, by attention module
    weights: dict[str, Range] = field(default_factory=dict)  # over all that are fused with each
    results: dict[str, Range] = field(default_factory=dict)  # of a graph's convolutions, after their activations
    left_out: tuple[Skipped, ...] = ()  # weights that a real quantiser may round, and that are in no layer here


def quantised_names(usually: Mapping[str, bool], keep: Iterable[str]) -> set[str]:
    """Which of these weights or KV caches to quantise: those that `usually` are, as changed by the patterns in `keep`.

    A cache has the name of its attention module. A pattern keeps what it matches wide, and one that starts with !
    quantises it. The last that matches decides. Raises NumstabError for a pattern that matches nothing.
    """
    is_chosen = dict(usually)
    for pattern in keep:
        matches = [name for name in usually if _matches(name, pattern.removeprefix("!"))]
        if not matches:
            names = [name.removesuffix(".weight") for name in usually if name]
            example = f" A layer's name looks like {names[len(names) // 2]}." if names else ""
            raise NumstabError(f"No layer matches {pattern}. In a pattern, * stands for any text.{example}")
        is_chosen |= dict.fromkeys(matches, pattern.startswith("!"))
    return {name for name in usually if is_chosen[name]}


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern names this or any module round it, in full or by the end of its name.

    In a node's name, a slash parts the modules as a dot does.
    """
    if name == pattern:
        return True
    pattern = pattern.replace("/", ".").strip(".")
    paths = filter(None, lineage(name.replace("/", ".").strip(".")))
    return any(fnmatchcase(path, pattern) or fnmatchcase(path, f"*.{pattern}") for path in paths)


def fused_groups(layers: Iterable[Layer], with_experts: bool = True) -> dict[str, list[Layer]]:
    """Groups the layers that a runtime needs in one format, under names such as `attention.{q,k,v}`.

    `with_experts`, all the layers in one list of experts are a group too.
    """
    groups: dict[tuple[str, tuple[str, ...] | None], list[Layer]] = defaultdict(list)
    for layer in layers:
        experts = name_guesses.experts_holding(layer.name) if with_experts else None
        if experts is not None:
            groups[experts, None].append(layer)
        else:
            parent, _, last_part = layer.name.rpartition(".")
            groups[parent, name_guesses.fused_siblings(last_part)].append(layer)

    named = {}
    for (parent, siblings), members in groups.items():
        if siblings is None:
            name = parent
        elif len(members) == 1:
            name = members[0].name
        else:
            last_parts = ",".join(layer.name.rpartition(".")[2] for layer in members)
            name = f"{parent}.{{{last_parts}}}".lstrip(".")
        named[name] = members
    return named


def formats_of(layer: Layer, scheme: Scheme, calibration: Calibration, scale_type: Format = FP32) -> LayerFormats:
    """The formats of a layer's weights and inputs under a scheme. `scale_type` is that of the stored scales."""
    weight_range = None
    if isinstance(scheme.weights, ScaledFormat) and scheme.weights.rule.has_tensor_scale:
        weight_range = calibration.weights.get(layer.weight)
    weights = Operand(layer.format_in(scheme.weights).name, weight_range, scale_type.name)
    inputs = None
    if scheme.activations and layer.part not in (LayerKind.EMBEDDING, LayerKind.NORM):
        format = scheme.activations if layer.part is LayerKind.CONVOLUTION else layer.format_in(scheme.activations)
        inputs = _activation_operand(format, calibration.inputs.get(layer.weight), scale_type)
    return LayerFormats(weights=weights, inputs=inputs, form=layer.form.value)


def with_tied_names(formats: Mapping[str, LayerFormats], ties: Mapping[str, str]) -> dict[str, LayerFormats]:
    """The layers' formats, also under each further name that `ties` gives one of their weights."""
    return {**formats, **{name: formats[weight] for name, weight in ties.items() if weight in formats}}


def _activation_operand(format: Target, seen: Range | None, scale_type: Format = FP32) -> Operand:
    """Activations in a format, with the range that was seen if the format's scale is fixed beforehand."""
    return Operand(format.name, seen, scale_type.name) if is_calibrated(format) else Operand(format.name)


def precision_of(scheme: Scheme, layers: Iterable[Layer], calibration: Calibration, rest: Precision) -> Precision:
    """The Precision that applies a scheme to these layers. `rest` is how all else is held and computed."""
    by_weight = {layer.weight: formats_of(layer, scheme, calibration) for layer in layers}
    if scheme.weights.name == rest.format:  # the weights are in the format already
        by_weight = {name: replace(formats, weights=None) for name, formats in by_weight.items() if formats.inputs}
    caches = {}
    if scheme.kv_cache:
        for module, (key_range, value_range) in calibration.caches.items():
            keys = _activation_operand(scheme.kv_cache, key_range)
            values = _activation_operand(scheme.kv_cache, value_range)
            caches[module] = keys, values
    return replace(rest, layers=by_weight, caches=caches, scheme=scheme.name)


def refitted_notes(wanted: Iterable[tuple[Layer, Target]]) -> list[str]:
    """Sentences on the formats whose groups do not divide some layer's rows."""
    layer_counts = Counter((format.name, layer.format_in(format).name) for layer, format in wanted)
    by_count: dict[int, list[tuple[str, str]]] = {count: [] for count in layer_counts.values()}
    for (asked, used), count in layer_counts.items():
        if asked != used:
            by_count[count].append((asked, used))
    return [
        f"The groups of {listed(asked for asked, _ in changes)} do not divide the rows of {counted(count, 'layer')}, "
        f"so {listed(used for _, used in changes)} {verb_for_count(len(changes), 'is', 'are')} used there."
        for count, changes in by_count.items()
        if changes
    ]


def parts_text(layers: Iterable[Layer]) -> str:
    """Counts the layers of each kind, as in "12 linear layers and 1 convolution"."""
    counts: Mapping[LayerKind, int] = Counter(layer.part for layer in layers)
    return listed(counted(count, kind) for kind, count in counts.items())
