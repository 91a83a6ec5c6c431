"""Colours rows by their verdict first, and by a measure second: calm blues for what is safe, and warm for trouble."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from numstab_core.charts.parts.cells import colours_at
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.vocabulary import Verdict

Scale = dict[float, tuple[int, int, int, float]]  # red, green, blue and opacity, at positions from 0 to 1

CALM: Scale = {0.0: (110, 150, 190, 0.12), 1.0: (70, 130, 190, 0.62)}  # translucent, to recede on any background
CALM_UNDER_TEXT: Scale = {0.0: (232, 240, 248, 1.0), 1.0: (140, 178, 216, 1.0)}
_RISKY: Scale = {0.0: (245, 190, 70, 1.0), 1.0: (232, 140, 10, 1.0)}
_UNSAFE: Scale = {0.0: (226, 88, 50, 1.0), 1.0: (226, 88, 50, 1.0)}
MOST_HEADROOM = 24  # bits that are drawn. bf16's 120 would flatten every other format.
_MOST_DECADES = 6  # of a logarithmic scale. What is smaller still is as good as none.


@dataclass(frozen=True)
class Shades:
    """The colours of some rows, with the colour bar that explains the calm ones, or else the risky ones."""

    colours: list[str]
    axis: dict[str, Any]  # Plotly's colour axis


def capped(values: "pd.Series[float]", measure: Measure) -> tuple["pd.Series[float]", str]:
    """The values as they are drawn, with their axis's title."""
    if measure.key == "headroom_bits" and (values > MOST_HEADROOM).any():
        return values.clip(upper=MOST_HEADROOM), f"Headroom (bits, up to {MOST_HEADROOM})"
    return values, measure.title


def shades_of(values: "pd.Series[float]", verdicts: "pd.Series[str]", measure: Measure, calm: Scale = CALM) -> Shades:
    """Colour each value within the hue of its verdict, so that nothing safe is as strong as any trouble."""
    values, title = capped(values, measure)
    with np.errstate(divide="ignore"):
        levels = pd.Series(np.log10(values), values.index) if measure.logarithmic else values
    colours = np.full(len(values), "", dtype=object)
    axes = []
    for verdict, scale in ((Verdict.SAFE, calm), (Verdict.RISKY, _RISKY), (Verdict.UNSAFE, _UNSAFE)):
        of_verdict = levels[verdicts == verdict]
        if len(of_verdict):
            low, high = _ends(of_verdict, measure)
            from_the_good_end = of_verdict - low if measure.higher_is_worse else high - of_verdict
            colours[(verdicts == verdict).to_numpy()] = colours_at((from_the_good_end / (high - low)).fillna(1), scale)
            axes.append(
                _axis(low, high, scale, measure, f"{title}, where {verdict}" if verdicts.nunique() > 1 else title)
            )
    return Shades(colours.tolist(), axes[0])


def _ends(levels: "pd.Series[float]", measure: Measure) -> tuple[float, float]:
    finite = levels[np.isfinite(levels)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    if measure.logarithmic:
        low = max(low, high - _MOST_DECADES)
    if low < high:
        return low, high
    return (low, high + 1) if measure.higher_is_worse else (low - 1, high)


def _axis(low: float, high: float, scale: Scale, measure: Measure, title: str) -> dict[str, Any]:
    ticks = np.linspace(low, high, 4)
    texts = [f"{10**tick:.2g}" if measure.logarithmic else f"{tick:.3g}" for tick in ticks]
    bar = {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}
    return {
        "colorscale": list(zip(scale, colours_at(list(scale), scale), strict=True)),
        "reversescale": not measure.higher_is_worse,
        "cmin": low,
        "cmax": high,
        "colorbar": bar | {"tickvals": ticks, "ticktext": texts},
    }
