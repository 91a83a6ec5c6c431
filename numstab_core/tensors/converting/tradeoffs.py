"""Size against error, for each format alone and for the best mixes of them. See docs/converting.md."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import stored_format
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.table import at_step
from numstab_core.rules.stored_tensors import is_quantised_by_default
from numstab_core.tensors.converting.format_patterns import KEEP, matching_patterns

Choice = NDArray[np.int64]  # for each tensor, the index of its format


@dataclass(frozen=True)
class Sensitivity:
    """What rounding each tensor alone does to a model's output."""

    harms: dict[str, dict[str, float]]  # by tensor and format: KL, or the error's energy over the output's
    logits: bool
    evidence: str


@dataclass(frozen=True)
class FormatCosts:
    """Each tensor's size and error in each format. Errors add up. The first format leaves the tensor as it is."""

    names: list[str]
    formats: list[str]
    sizes: NDArray[np.int64]
    errors: NDArray[np.float64]  # infinite where the format is out of the question
    offered: NDArray[np.bool_]  # what may be chosen unasked
    pins: Choice  # -1 where there is none
    stored_bytes: int
    values: int
    basis: Literal["weights", "output", "kl"] = "weights"

    def of(self, choice: Choice) -> tuple[int, float]:
        rows = np.arange(len(choice))
        return int(self.sizes[rows, choice].sum()), float(self.errors[rows, choice].sum())

    def shown(self, error: Any) -> Any:
        """An error as people read it: KL as it is, and otherwise as SQNR in dB."""
        with np.errstate(divide="ignore"):
            return error if self.basis == "kl" else -10 * np.log10(error)

    def error_at(self, shown: float) -> float:
        return shown if self.basis == "kl" else 10 ** (-shown / 10)


@dataclass(frozen=True)
class Frontier:
    """From the smallest mix to the most exact. Each step moves one tensor to a larger format, the best buy first."""

    start: Choice
    steps: pd.DataFrame  # tensor, before, after, bytes, gain
    sizes: NDArray[np.int64]  # before the first step, and after each
    errors: NDArray[np.float64]

    def after(self, count: int) -> Choice:
        choice, taken = self.start.copy(), self.steps[:count].drop_duplicates("tensor", keep="last")
        choice[taken["tensor"]] = taken["after"]
        return choice


def format_costs(table: pd.DataFrame, formats: Collection[str], sensitivity: Sensitivity | None = None) -> FormatCosts:
    """From a scan's table. Without a sensitivity, a tensor's error is its relative error times its share of values."""
    table, formats = at_step(table), list(formats)
    first = table[table["format"] == formats[0]]
    names, count = first["name"].tolist(), first["count"].to_numpy()
    widths = {name: stored_format(name).bits // 8 for name in first["reference"].unique()}
    narrow = is_quantised_by_default(first["shape"].list.len().to_numpy(), first["role"])
    sizes, errors = [count * first["reference"].map(widths).to_numpy()], [np.zeros(len(names))]
    offered = [np.ones(len(names), bool)]
    for name in formats:
        format = parse_target(name)
        rows = table.loc[table["format"] == name, ["sqnr_db", "overflow", "inf", "bytes_after"]]
        error = 10 ** (-rows["sqnr_db"].to_numpy() / 10) * count / count.sum()
        if sensitivity:  # a tensor that was not weighed can only be cast where that is exact
            harms = np.array([sensitivity.harms.get(tensor, {}).get(name, math.inf) for tensor in names])
            error = np.where(error == 0, 0.0, harms)
        lost = (rows["overflow"] > 0) | ((rows["inf"] > 0) & (not format.has_infinity)) | rows["sqnr_db"].isna()
        sizes.append(rows["bytes_after"].to_numpy())
        errors.append(np.where(lost | np.isnan(error), math.inf, error))
        offered.append(np.isfinite(errors[-1]) & (narrow | (format.bits >= 16)))
    matrices: list[Any] = [np.column_stack(columns) for columns in (sizes, errors, offered)]
    totals = int(first["bytes_before"].sum()), int(count.sum())
    costs = FormatCosts(
        names, [KEEP, *formats], matrices[0], matrices[1], matrices[2], np.full(len(names), -1), *totals
    )
    return replace(costs, basis="kl" if sensitivity.logits else "output") if sensitivity else costs


def pinned(costs: FormatCosts, by_pattern: Mapping[str, str]) -> FormatCosts:
    """A pattern leaves alone the tensors that its format is not offered for. A full name overrides that."""
    if unknown := set(by_pattern.values()) - set(costs.formats):
        raise NumstabError(f"These results do not cover {min(unknown)}. Choose from {', '.join(costs.formats)}.")
    pins, patterns = costs.pins.copy(), matching_patterns(costs.names, by_pattern)
    for row, name in enumerate(costs.names):
        if name in patterns:
            column = costs.formats.index(by_pattern[patterns[name]])
            if name in by_pattern and costs.errors[row, column] == math.inf:
                raise NumstabError(
                    f"{name} cannot be pinned to {costs.formats[column]}: it overflows, or its error is not known. "
                    f"Pin it to {KEEP} or to a wider format."
                )
            pins[row] = column if name in by_pattern or costs.offered[row, column] else 0
    return replace(costs, pins=pins)


def usable_pins(costs: FormatCosts, by_pattern: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Those that can hold, and a sentence on each that cannot, or that has no effect."""
    usable, problems = {}, []
    for pattern, format in by_pattern.items():
        try:
            pinned(costs, {pattern: format})
            usable[pattern] = format
        except NumstabError as error:
            problems.append(f"{error} This pin was left out.")
    owners, pins = matching_patterns(costs.names, usable), pinned(costs, usable).pins
    for pattern, format in usable.items():
        own = pins[[owners.get(name) == pattern for name in costs.names]]
        if not own.size:
            problems.append(f"The pin {pattern} has no effect: other pins come first for all that it matches.")
        elif costs.formats.index(format) not in own:
            problems.append(
                f"The pin {pattern} puts nothing in {format}. What it matches stays as it is, being a vector or a "
                "buffer, or overflowing, or of unknown error. A full name can pin a vector or a buffer."
            )
    return usable, problems


def uniform(costs: FormatCosts, format: str) -> Choice:
    """That format wherever it is offered and nothing is pinned."""
    column = costs.formats.index(format)
    return np.where(costs.pins >= 0, costs.pins, column * costs.offered[:, column])


def uniform_table(costs: FormatCosts) -> pd.DataFrame:
    points = [costs.of(uniform(costs, format)) for format in costs.formats[1:]]
    frame = pd.DataFrame(points, columns=["bytes", "error"]).assign(format=costs.formats[1:])
    return frame.assign(left_wide=np.isinf(costs.errors[:, 1:]).sum(0))


def frontier_of(costs: FormatCosts, formats: Collection[str]) -> Frontier:
    """Walks the lower convex hull of each tensor's choices, so that no mix beats any point that it passes."""
    rows, columns = np.arange(len(costs.names)), np.arange(len(costs.formats))
    free = costs.offered & np.isin(costs.formats, [KEEP, *formats])
    allowed = np.where(costs.pins[:, None] >= 0, columns == costs.pins[:, None], free)
    sizes, errors = np.where(allowed, costs.sizes, math.inf), np.where(allowed, costs.errors, math.inf)
    now = start = np.where(sizes == sizes.min(1, keepdims=True), errors, math.inf).argmin(1)
    rounds, ceiling = [], np.full(len(rows), math.inf)
    for _ in range(len(formats) + 1):
        extra, gain = costs.sizes - costs.sizes[rows, now, None], errors[rows, now, None] - errors
        worth = np.where((extra > 0) & (gain > 0), gain / extra.clip(1), 0)
        best = worth.argmax(1)
        ceiling = np.minimum(ceiling, worth[rows, best])  # so that rounding cannot reorder one tensor's steps
        step = {"tensor": rows, "before": now, "after": best, "bytes": extra[rows, best], "gain": gain[rows, best]}
        rounds.append(pd.DataFrame(step | {"worth": ceiling})[ceiling > 0])
        now = np.where(ceiling > 0, best, now)
    steps = pd.concat(rounds).sort_values("worth", ascending=False, kind="stable").drop(columns="worth")
    # Summed from the exact end, where subtracting from the total would cancel.
    left = np.append(steps["gain"].to_numpy()[::-1].cumsum()[::-1], 0) + costs.of(now)[1]
    return Frontier(start, steps, costs.of(start)[0] + np.append(0, steps["bytes"].cumsum()), left)


def _with_uniform(costs: FormatCosts, formats: Collection[str], choice: Choice) -> list[tuple[int, float, Choice]]:
    """Between two points of the frontier, one format can beat the mix."""
    return [(*costs.of(found), found) for found in (choice, *(uniform(costs, format) for format in formats))]


def within_size(costs: FormatCosts, frontier: Frontier, formats: Collection[str], size: float) -> Choice:
    """The least error that fits, or the smallest mix if none does."""
    count = max(int(np.searchsorted(frontier.sizes, size, "right")) - 1, 0)
    choice, spare = frontier.after(count), size - frontier.sizes[count]
    for tensor, before, after, extra, _ in frontier.steps[count:].query("bytes <= @spare").itertuples(False):
        if extra <= spare and choice[tensor] == before:
            choice[tensor], spare = after, spare - extra
    return min(_with_uniform(costs, formats, choice), key=lambda found: (max(found[0], size), found[1], found[0]))[2]


def within_error(costs: FormatCosts, frontier: Frontier, formats: Collection[str], error: float) -> Choice:
    """The least size that is exact enough, or the most exact mix if none is."""
    count = min(int(np.count_nonzero(frontier.errors > error)), len(frontier.steps))
    choice, spare = frontier.after(count), error - frontier.errors[count]
    for tensor, before, after, _, gain in frontier.steps[:count][::-1].query("gain <= @spare").itertuples(False):
        if gain <= spare and choice[tensor] == after:
            choice[tensor], spare = before, spare - gain
    return min(_with_uniform(costs, formats, choice), key=lambda found: (max(found[1], error), found[0], found[1]))[2]


def choice_table(costs: FormatCosts, choice: Choice) -> pd.DataFrame:
    rows = np.arange(len(choice))
    errors = costs.errors[rows, choice]
    return pd.DataFrame(
        {
            "name": costs.names,
            "format": np.array(costs.formats, object)[choice],
            "pinned": costs.pins >= 0,
            "bytes": costs.sizes[rows, choice],
            "share": errors / (errors.sum() or 1),
        }
    )
