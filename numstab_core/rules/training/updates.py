"""The rules for updates and Adam moments that a narrow format loses."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from numstab_core.numerics.formats import FORMATS
from numstab_core.results.verdicts import Finding

NOTABLE_UPDATES, _NOTABLE_MOMENTS = 0.5, 0.01


def lost_by_layer(table: pd.DataFrame) -> pd.DataFrame:
    """Each weight's shares in each format, as their means over the table's steps."""
    rows = table[table["lost_updates"].notna() | table["lost_moments"].notna()]
    weights = rows.groupby(["name", "module", "dtype", "format"], sort=False)
    return weights[["count", "lost_updates", "lost_moments"]].mean().reset_index()


def overall(layers: pd.DataFrame, column: str) -> float:
    """Over all elements of the layers that have a figure."""
    counts = layers["count"][layers[column].notna()]
    return float((layers[column] * counts).sum() / counts.sum()) if len(counts) else np.nan


def update_findings(table: pd.DataFrame, eps: float | None, training: bool = True) -> Iterator[Finding]:
    """They count against a run whose weights are stored in the format. For any other they say what would happen."""
    for name, layers in lost_by_layer(table).groupby("format", sort=False):
        format = FORMATS[str(name)]
        real = training and bool((layers["dtype"] == name).any())
        for column, notable, where, what, advice in (
            (
                "lost_updates",
                NOTABLE_UPDATES,
                f"In the {name} weights" if real else f"If training kept no fp32 copy of {name} weights",
                "updates are rounded away",
                "Keep fp32 master weights, or use stochastic rounding or Kahan summation.",
            ),
            (
                "lost_moments",
                _NOTABLE_MOMENTS,
                f"With {name} state" if real else f"If the optimizer's state were in {name}",
                "Adam's moments become zero",
                "Keep the optimizer's state in fp32 or bf16.",
            ),
        ):
            if not (layers[column] >= notable).any():
                continue
            worst, share = layers.iloc[layers[column].argmax()], overall(layers, column)
            message = (
                f"{where}, {share:.1%} of {what}. {(layers[column] >= notable).sum():,} of {len(layers):,} tensors "
                f"lose {notable:.0%} or more, and {worst['name']} loses {worst[column]:.1%}."
            )
            severity = "info" if not real else "unsafe" if column == "lost_updates" and share >= 0.9 else "risky"
            yield Finding(column, severity, message, advice, str(worst["name"]), str(worst["module"]), "", format.name)
        if eps is not None and 0 < eps <= format.smallest / 2:
            message = (
                f"Adam's eps, {eps:g}, is zero in {name}, so with {name} state a zero moment gives a division by zero."
            )
            advice = f"Keep the optimizer's state in fp32, or raise eps to {format.smallest_normal:.0e}."
            yield Finding("eps_underflow", "risky" if real else "info", message, advice, format=format.name)
