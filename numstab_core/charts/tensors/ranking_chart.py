"""Size against error for several candidates of one model, with what the model itself loses in 16 bits."""

import math
import re
from itertools import takewhile

import plotly.graph_objects as go

from numstab_core.base.phrases import size_text
from numstab_core.charts.parts.style import NEUTRAL, VERDICT_COLOURS, finish, plain
from numstab_core.results.outputs.output_error import error_of, error_text
from numstab_core.results.ranking import RankedCandidate, Ranking
from numstab_core.results.verdicts import Thresholds

_SYMBOLS = {"safe": "circle", "risky": "diamond", "unsafe": "square"}
_SIDES = ("top right", "bottom right", "top left", "bottom left")
_LEAST_ERROR = 1e-9  # what is closer than this, or exact, is drawn here


def drawn_candidates(ranking: Ranking) -> list[RankedCandidate]:
    """Those that have a size and an error, the smallest first."""
    drawn = (candidate for candidate in ranking.candidates if candidate.bytes and math.isfinite(candidate.error))
    return sorted(drawn, key=lambda candidate: candidate.bytes or 0)


def ranking_chart(ranking: Ranking, thresholds: Thresholds) -> go.Figure:
    """Draw each candidate, where better is down and to the left. A line joins those that no other beats."""
    candidates = drawn_candidates(ranking)
    has_kl = all(candidate.output.kl is not None for candidate in candidates)
    unit, scale = ("GB", 1e9) if any((candidate.bytes or 0) >= 2e9 for candidate in candidates) else ("MB", 1e6)

    def height(error: float) -> float:
        return max(error, _LEAST_ERROR) if has_kl else -10 * math.log10(max(error, _LEAST_ERROR))

    def positions(group: list[RankedCandidate]) -> dict[str, list[float]]:
        return {"x": [(each.bytes or 0) / scale for each in group], "y": [height(each.error) for each in group]}

    figure = go.Figure()
    unbeaten = [each for each in candidates if not each.fault and not any(other.beats(each) for other in candidates)]
    line = {"color": NEUTRAL, "width": 1.5, "shape": "hv"}
    figure.add_scatter(**positions(unbeaten), name="best for their size", mode="lines", line=line, hoverinfo="skip")
    labels = _short_names([candidate.name for candidate in candidates])
    sides = _sides(candidates)
    for verdict, symbol in _SYMBOLS.items():
        for has_fault in (False, True):
            group = [each for each in candidates if each.verdict == verdict and bool(each.fault) == has_fault]
            if group:
                figure.add_scatter(
                    **positions(group),
                    name=f"{verdict}, with a fault" if has_fault else verdict,
                    mode="markers+text",
                    marker={"color": VERDICT_COLOURS[verdict], "size": 12, "symbol": "x" if has_fault else symbol},
                    text=[f" {plain(labels[each.name])}" for each in group],
                    textposition=[sides[each.name] for each in group],
                    hovertext=[
                        f"{plain(each.name)}: {size_text(each.bytes or 0)}, {error_text(each.output)}" for each in group
                    ],
                    hoverinfo="text",
                    cliponaxis=False,
                )

    sizes = positions(candidates)["x"] or [0.0]
    margin = max(max(sizes) - min(sizes), 0.05 * max(sizes))
    ends = [min(sizes) - 0.05 * margin, max(sizes) + 0.2 * margin]  # with room for the last label
    limit = thresholds.risky_kl if has_kl else 10 ** (-thresholds.risky_sqnr_db / 10)
    levels = {"risky above this": (limit, VERDICT_COLOURS["risky"])}
    if ranking.floor and math.isfinite(error_of(ranking.floor.output)):
        levels[f"the reference in {ranking.floor.format}"] = error_of(ranking.floor.output), NEUTRAL
    for name, (error, colour) in levels.items():
        line = {"color": colour, "dash": "dash", "width": 1.2}
        figure.add_scatter(x=ends, y=[height(error)] * 2, name=name, mode="lines", line=line, hoverinfo="skip")

    figure.update_xaxes(title=f"Size ({unit})", range=ends)
    if has_kl:
        heights = [height(error) for error in (limit, *(each.error for each in candidates))]
        ticks = "D2" if max(heights) < 1000 * min(heights) else 1
        figure.update_yaxes(
            title="KL (nats), worse →", type="log", dtick=ticks, tickformat=".1~g", minorloglabels="complete"
        )
    else:
        figure.update_yaxes(title="Output's SQNR (dB), worse →", autorange="reversed")
    return finish(figure, 400).update_layout(margin={"t": 44})


def _sides(candidates: list[RankedCandidate]) -> dict[str, str]:
    """Where each label goes. Marks that lie on top of each other take the sides in turn."""
    sides = {}
    for index, each in enumerate(candidates):
        beneath = sum(
            math.isclose(each.bytes or 0, other.bytes or 0, rel_tol=0.03)
            and math.isclose(each.error, other.error, rel_tol=0.3)
            for other in candidates[:index]
        )
        sides[each.name] = _SIDES[beneath % len(_SIDES)]
    return sides


def _short_names(names: list[str]) -> dict[str, str]:
    """Each name without its suffix, and without the words that all of them start with, such as the model's name."""
    stems = {name: name.removesuffix(".gguf") for name in names}
    words = [re.findall(r"[^-.]*[-.]", stem) for stem in stems.values()]
    shared = takewhile(lambda alike: len(set(alike)) == 1, zip(*words, strict=False))
    start = sum(len(alike[0]) for alike in shared)
    return {name: stem[start:] or name for name, stem in stems.items()}
