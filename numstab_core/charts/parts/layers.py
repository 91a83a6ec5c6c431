"""Splits names into a layer and a component, and pools them until they fit on an axis."""

import re

import pandas as pd

# Up to the first number, and on through a nested one as in "stages.2.layers.5".
_NUMBERED = re.compile(r"(.*?\d+(?:\.(?:layers|blocks)\.\d+)?)[./](.+)", re.DOTALL)
# What belongs to a tensor stays in its layer, as in "lm_head.weight.grad".
_DERIVED = re.compile(r"(.+)\.((?:weight|bias|output)\.\w+)", re.DOTALL)


def split_name(name: str) -> tuple[str, str]:
    """`model.layers.3.mlp.up.weight` is the component `mlp.up.weight` of the layer `model.layers.3`."""
    if found := _NUMBERED.fullmatch(name) or _DERIVED.fullmatch(name):
        return found[1], found[2]
    layer, _, component = name.rpartition(".")
    return (layer, component) if layer else (name, "values")


def layers_and_components(table: pd.DataFrame, most_components: int) -> tuple["pd.Series[str]", "pd.Series[str]"]:
    codes, names = pd.factorize(table["name"])
    layers, components = (pd.Series([parts[i] for parts in map(split_name, names)], dtype="str") for i in (0, 1))
    if components.nunique() > most_components:  # experts.0.w1, experts.1.w1, ...
        components = components.str.replace(r"\.\d+(?=\.|$)", ".*", regex=True)
    return layers.take(codes).set_axis(table.index), components.take(codes).set_axis(table.index)


def pooled_axis(labels: "pd.Series[str]", most: int) -> tuple["pd.Series[int]", list[str]]:
    """Each label's place on an axis of at most `most` places, in order of appearance, and the places' names."""
    codes, distinct = pd.factorize(labels)
    size = max(-(-len(distinct) // most), 1)
    groups = [distinct[start : start + size] for start in range(0, len(distinct), size)]
    names = [group[0] if len(group) == 1 else f"{group[0]} +{len(group) - 1}" for group in groups]
    return pd.Series(codes // size, labels.index), names
