"""Splits names into a layer and a component, and pools them until they fit on an axis."""

import math
import re
from collections.abc import Collection, Sequence
from itertools import takewhile

import pandas as pd

from numstab_core.results.vocabulary import OpType, Role

OPTIMIZER = "optimizer state"  # the layer of whatever state has no known parameter

# Up to the first number, and on through a nested one as in "stages.2.layers.5".
_NUMBERED = re.compile(r"(.*?\d+(?:\.(?:layers|blocks)\.\d+)?+)(?:[./](.+))?", re.DOTALL)
# What belongs to a tensor stays in its layer, as in "lm_head.weight.grad".
_DERIVED = re.compile(r"(.+)\.((?:weight|bias|output)\.\w+)", re.DOTALL)


def split_name(name: str) -> tuple[str, str]:
    """Split a name into its layer and component, as `model.layers.3.mlp.up` into `model.layers.3` and `mlp.up`."""
    numbered = _NUMBERED.fullmatch(name)
    if numbered and (numbered[2] or name.rpartition(".")[2].isdecimal()):
        return numbered[1], numbered[2] or "values"
    if name.startswith("/"):  # an exported node, as in "/embeddings/LayerNorm/Sqrt.Sqrt"
        layer, _, component = name[1:].partition("/")
        return (f"/{layer}", component) if component else ("/", layer)
    derived = _DERIVED.fullmatch(name)
    if derived:
        return derived[1], derived[2]
    layer, _, component = name.rpartition(".")
    return (layer, component) if layer else (name, "values")


def layers_and_components(table: pd.DataFrame, most_components: int) -> tuple["pd.Series[str]", "pd.Series[str]"]:
    """Return each row's layer and component. If there are too many components, numbered ones are merged."""
    codes = pd.factorize(table["name"])[0]  # each name is split once, however many rows it has
    rows = table[["name", "role", "parameter", "layer_class", "op_type"]][~pd.Series(codes).duplicated().to_numpy()]
    pairs = [
        _layer_and_component(name, role, parameter)
        for name, role, parameter in rows[["name", "role", "parameter"]].itertuples(index=False)
    ]
    layers = pd.Series([layer for layer, _ in pairs], rows.index, "str")
    components = pd.Series([component for _, component in pairs], rows.index, "str")
    if components.nunique() > most_components:  # experts.0.w1, experts.1.w1, ...
        components = components.str.replace(r"\.\d+(?=\.|$)", ".*", regex=True)
    # A number alone says nothing. Stored tensors have no class, and their op type is the next best.
    kinds = rows["layer_class"].where(rows["layer_class"] != "", rows["op_type"]).groupby(layers).transform("first")
    layers = layers.mask(layers.str.isdecimal() & (kinds != OpType.OTHER), layers + " (" + kinds + ")")
    return layers.take(codes).set_axis(table.index), components.take(codes).set_axis(table.index)


def _layer_and_component(name: str, role: str, parameter: str) -> tuple[str, str]:
    """Split a row's name. An optimizer's state goes into the layer of its parameter."""
    if role != Role.OPTIMIZER:
        return split_name(name)
    part = name.rpartition(".")[2]
    if not parameter:
        return OPTIMIZER, part
    layer, component = split_name(parameter)
    return layer, f"{component}.{part}"


def short_labels(labels: Sequence[str], longest: int) -> list[str]:
    """Shorten labels that are too long: first by the start that all share, then by their middles.

    What tells two of them apart is never cut, even if they then stay longer.
    """
    if all(len(label) <= longest for label in labels):
        return list(labels)
    paths = [label.split(".")[:-2] for label in labels if label.count(".") > 1]  # "layers.3" says more than "3"
    shared = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
    labels = [label.removeprefix(f"{shared}.") for label in labels]
    while True:
        cut = [_without_middle(label, longest) for label in labels]
        if len(set(cut)) == len(set(labels)):
            return cut
        longest += 3


def _without_middle(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    head = length // 3
    tail = length - head - 1
    return f"{text[:head]}…{text[-tail:]}"


def pooled_axis(
    labels: "pd.Series[str]", most: int, notable: Collection[str] = ()
) -> tuple["pd.Series[int]", list[str]]:
    """Lay labels out on an axis of at most `most` slots, in order of appearance, pooling neighbours if need be.

    Returns each label's slot, and the slots' names. A pool is named after a `notable` label if it has one.
    """
    codes, distinct = pd.factorize(labels)
    size = max(math.ceil(len(distinct) / most), 1)
    groups = [distinct[start : start + size] for start in range(0, len(distinct), size)]
    names = [
        max(group, key=notable.__contains__) + (f" +{len(group) - 1}" if len(group) > 1 else "") for group in groups
    ]
    return pd.Series(codes // size, labels.index), names
