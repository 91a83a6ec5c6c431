"""Splits names into a layer and a component, and pools them until they fit on an axis."""

import re
from collections.abc import Sequence
from itertools import takewhile

import pandas as pd

from numstab_core.results.vocabulary import OpType, Role

OPTIMIZER = "optimizer state"  # the layer of whatever state has no known parameter

# Up to the first number, and on through a nested one as in "stages.2.layers.5".
_NUMBERED = re.compile(r"(.*?\d+(?:\.(?:layers|blocks)\.\d+)?+)(?:[./](.+))?", re.DOTALL)
# What belongs to a tensor stays in its layer, as in "lm_head.weight.grad".
_DERIVED = re.compile(r"(.+)\.((?:weight|bias|output)\.\w+)", re.DOTALL)


def split_name(name: str) -> tuple[str, str]:
    """`model.layers.3.mlp.up.weight` is the component `mlp.up.weight` of the layer `model.layers.3`."""
    found = _NUMBERED.fullmatch(name)
    if found and (found[2] or name.rpartition(".")[2].isdecimal()):
        return found[1], found[2] or "values"
    if name.startswith("/"):  # an exported node, as in "/embeddings/LayerNorm/Sqrt.Sqrt"
        layer, _, component = name[1:].partition("/")
        return (f"/{layer}", component) if component else ("/", layer)
    if found := _DERIVED.fullmatch(name):
        return found[1], found[2]
    layer, _, component = name.rpartition(".")
    return (layer, component) if layer else (name, "values")


def layers_and_components(table: pd.DataFrame, most_components: int) -> tuple["pd.Series[str]", "pd.Series[str]"]:
    codes = pd.factorize(table["name"])[0]
    rows = table[["name", "role", "parameter", "layer_class", "op_type"]][~pd.Series(codes).duplicated().to_numpy()]
    places = [_place(*row) for row in rows[["name", "role", "parameter"]].itertuples(index=False)]
    layers, components = (pd.Series([place[i] for place in places], rows.index, "str") for i in (0, 1))
    if components.nunique() > most_components:  # experts.0.w1, experts.1.w1, ...
        components = components.str.replace(r"\.\d+(?=\.|$)", ".*", regex=True)
    # A number alone says nothing. Stored tensors have no class, and their op type is the next best.
    kinds = rows["layer_class"].where(rows["layer_class"] != "", rows["op_type"]).groupby(layers).transform("first")
    layers = layers.mask(layers.str.isdecimal() & (kinds != OpType.OTHER), layers + " (" + kinds + ")")
    return layers.take(codes).set_axis(table.index), components.take(codes).set_axis(table.index)


def _place(name: str, role: str, parameter: str) -> tuple[str, str]:
    if role != Role.OPTIMIZER:
        return split_name(name)
    part = name.rpartition(".")[2]
    if not parameter:
        return OPTIMIZER, part
    layer, component = split_name(parameter)
    return layer, f"{component}.{part}"


def short_labels(labels: Sequence[str], longest: int) -> list[str]:
    """Long ones lose the start that all share, then their middle, but never what tells two of them apart."""
    if all(len(label) <= longest for label in labels):
        return list(labels)
    paths = [label.split(".")[:-2] for label in labels if label.count(".") > 1]  # "layers.3" says more than "3"
    shared = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
    labels = [label.removeprefix(f"{shared}.") for label in labels]
    while True:
        cut = [
            text if len(text) <= longest else f"{text[: longest // 3]}…{text[longest // 3 + 1 - longest :]}"
            for text in labels
        ]
        if len(set(cut)) == len(set(labels)):
            return cut
        longest += 3


def pooled_axis(labels: "pd.Series[str]", most: int) -> tuple["pd.Series[int]", list[str]]:
    """Each label's place on an axis of at most `most` places, in order of appearance, and the places' names."""
    codes, distinct = pd.factorize(labels)
    size = max(-(-len(distinct) // most), 1)
    groups = [distinct[start : start + size] for start in range(0, len(distinct), size)]
    names = [group[0] if len(group) == 1 else f"{group[0]} +{len(group) - 1}" for group in groups]
    return pd.Series(codes // size, labels.index), names
