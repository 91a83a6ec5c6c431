"""Size against error, for each format alone and for the best mixes of them. See docs/converting.md."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.numerics.formats import stored_format
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.results.table import at_step
from numstab_core.rules.stored.stored_tensor import is_quantised_by_default
from numstab_core.tensors.converting.format_patterns import KEEP, matching_patterns

FormatIndices = NDArray[np.int64]  # for each tensor, the index of its format
REST = "everything else"  # the search's name for all that has no format to choose


@dataclass(frozen=True)
class Sensitivity:
    """What rounding each tensor alone does to a model's output."""

    harms: dict[str, dict[str, float]]  # by tensor and format: KL, or the error's energy over the output's
    logits: bool
    evidence: str
    made_up: bool = False  # whether the inputs were


@dataclass(frozen=True)
class WrittenSizes:
    """What a written checkpoint holds beyond one copy of each floating-point tensor. Sizes are upper bounds."""

    copies: dict[str, int]  # of each tensor: two for a tied one, and none for one that is left out
    other_bytes: int  # of integer tensors and headers
    companion_bytes: int  # of the config, the tokenizer and the like, which a folder has too
    component_bytes: int  # of the weights in subfolders, which a quantised folder gets as they are


@dataclass(frozen=True)
class FormatCosts:
    """Each tensor's size and error in each format. Errors add up. The first format leaves the tensor as it is."""

    names: list[str]
    formats: list[str]
    sizes: NDArray[np.int64]
    errors: NDArray[np.float64]  # infinite where the format is out of the question
    offered: NDArray[np.bool_]  # what may be chosen unasked
    pins: FormatIndices  # -1 where there is none
    stored_bytes: int
    values: int
    basis: Literal["weights", "output", "kl"] = "weights"

    def of(self, choice: FormatIndices) -> tuple[int, float]:
        """The total bytes and the total error of a choice of formats."""
        rows = np.arange(len(choice))
        return int(self.sizes[rows, choice].sum()), float(self.errors[rows, choice].sum())

    def shown(self, error: Any) -> Any:
        """An error as people read it: KL as it is, and otherwise as SQNR in dB."""
        with np.errstate(divide="ignore"):
            return error if self.basis == "kl" else -10 * np.log10(error)

    def error_at(self, shown: float) -> float:
        """The error behind a figure as people read it: the inverse of `shown`."""
        return shown if self.basis == "kl" else 10 ** (-shown / 10)


@dataclass(frozen=True)
class Frontier:
    """The best mixes, from the smallest to the most exact.

    Each step moves one tensor to a larger format, and the steps that remove most error per byte come first.
    """

    start: FormatIndices
    steps: pd.DataFrame  # tensor, before, after, bytes, gain
    sizes: NDArray[np.int64]  # before the first step, and after each
    errors: NDArray[np.float64]

    def after(self, count: int) -> FormatIndices:
        """The choice of formats after the first `count` steps."""
        last_steps = self.steps[:count].drop_duplicates("tensor", keep="last")
        choice = self.start.copy()
        choice[last_steps["tensor"]] = last_steps["after"]
        return choice


def format_costs(table: pd.DataFrame, formats: Collection[str], sensitivity: Sensitivity | None = None) -> FormatCosts:
    """Work out each tensor's size and error in each format, from a scan's table.

    Without a sensitivity, a tensor's error is its relative error times its share of all values.
    """
    table = at_step(table)
    formats = list(formats)
    tensors = table[table["format"] == formats[0]]
    names = tensors["name"].tolist()
    count = tensors["count"].to_numpy()
    widths = {name: stored_format(name).bits // 8 for name in tensors["reference"].unique()}
    narrow = is_quantised_by_default(tensors["shape"].list.len().to_numpy(), tensors["role"])
    # A column for each format. The first leaves the tensor as it is.
    sizes = [count * tensors["reference"].map(widths).to_numpy()]
    errors = [np.zeros(len(names))]
    offered = [np.ones(len(names), bool)]
    for name in formats:
        format = parse_target(name)
        rows = table.loc[table["format"] == name, ["sqnr_db", "overflow", "inf", "bytes_after"]]
        error = 10 ** (-rows["sqnr_db"].to_numpy() / 10) * count / count.sum()
        if sensitivity:  # a tensor whose harm is not known can only be cast where that is exact
            harms = np.array([sensitivity.harms.get(tensor, {}).get(name, math.inf) for tensor in names])
            error = np.where(error == 0, 0.0, harms)
        lost = (rows["overflow"] > 0) | ((rows["inf"] > 0) & (not format.has_infinity)) | rows["sqnr_db"].isna()
        sizes.append(rows["bytes_after"].to_numpy())
        errors.append(np.where(lost | np.isnan(error), math.inf, error))
        offered.append(np.isfinite(errors[-1]) & (narrow | (format.bits >= 16)))
    costs = FormatCosts(
        names=names,
        formats=[KEEP, *formats],
        sizes=np.column_stack(sizes),
        errors=np.column_stack(errors),
        offered=np.column_stack(offered),
        pins=np.full(len(names), -1),
        stored_bytes=int(tensors["bytes_before"].sum()),
        values=int(count.sum()),
    )
    if not sensitivity:
        return costs
    return replace(costs, basis="kl" if sensitivity.logits else "output")


def changed_wherever_possible(costs: FormatCosts, format: str) -> FormatCosts:
    """The costs, where no tensor that can take this format may stay as it is."""
    offered = costs.offered.copy()
    offered[:, 0] &= ~offered[:, costs.formats.index(format)]
    return replace(costs, offered=offered)


def with_rest(costs: FormatCosts, size: int, error: float = 0.0) -> FormatCosts:
    """The costs with a last row for REST, which can only stay as it is."""
    is_keep = np.arange(len(costs.formats)) == 0
    return replace(
        costs,
        names=[*costs.names, REST],
        sizes=np.vstack([costs.sizes, np.where(is_keep, size, 0)]),
        errors=np.vstack([costs.errors, np.where(is_keep, error, 0.0)]),
        offered=np.vstack([costs.offered, is_keep]),
        pins=np.append(costs.pins, -1),
    )


def as_written(costs: FormatCosts, copies: Mapping[str, int]) -> FormatCosts:
    """The costs of the tensors that a file gets, each counted as often as it is written."""
    times = np.array([copies.get(name, 0) for name in costs.names])
    is_written = times > 0
    return replace(
        costs,
        names=[name for name in costs.names if copies.get(name)],
        sizes=(costs.sizes * times[:, None])[is_written],
        errors=costs.errors[is_written],
        offered=costs.offered[is_written],
        pins=costs.pins[is_written],
    )


def pinned(costs: FormatCosts, by_pattern: Mapping[str, str]) -> FormatCosts:
    """The costs with some tensors pinned to a format, by name or by pattern.

    A pattern leaves alone the tensors that its format is not offered for. A full name overrides that.
    """
    unknown = set(by_pattern.values()) - set(costs.formats)
    if unknown:
        raise NumstabError(f"These results do not cover {min(unknown)}. Choose from {', '.join(costs.formats)}.")
    pins = costs.pins.copy()
    patterns = matching_patterns(costs.names, by_pattern)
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
    """Sort out the pins. Returns those that can hold, and a sentence on each that cannot or that has no effect."""
    usable, problems = {}, []
    for pattern, format in by_pattern.items():
        try:
            pinned(costs, {pattern: format})
            usable[pattern] = format
        except NumstabError as error:
            problems.append(f"{error} This pin was left out.")
    pattern_by_name = matching_patterns(costs.names, usable)
    pins = pinned(costs, usable).pins
    for pattern, format in usable.items():
        pinned_columns = pins[[pattern_by_name.get(name) == pattern for name in costs.names]]
        if not pinned_columns.size:
            problems.append(f"The pin {pattern} has no effect: other pins come first for all that it matches.")
        elif costs.formats.index(format) not in pinned_columns:
            problems.append(
                f"The pin {pattern} puts nothing in {format}. What it matches stays as it is, being a vector or a "
                "buffer, or overflowing, or of unknown error. A full name can pin a vector or a buffer."
            )
    return usable, problems


def uniform(costs: FormatCosts, format: str) -> FormatIndices:
    """The choice that uses one format wherever it is offered and nothing is pinned."""
    column = costs.formats.index(format)
    return np.where(costs.pins >= 0, costs.pins, column * costs.offered[:, column])


def uniform_table(costs: FormatCosts) -> pd.DataFrame:
    """A row for each format used alone, with its bytes and its error."""
    points = [costs.of(uniform(costs, format)) for format in costs.formats[1:]]
    return pd.DataFrame(points, columns=["bytes", "error"]).assign(format=costs.formats[1:])


def frontier_of(costs: FormatCosts, formats: Collection[str]) -> Frontier:
    """Find the best mixes of these formats.

    It walks the lower convex hull of each tensor's choices, so that no mix beats any point that it passes.
    """
    rows, columns = np.arange(len(costs.names)), np.arange(len(costs.formats))
    free = costs.offered & np.isin(costs.formats, [KEEP, *formats])
    allowed = np.where(costs.pins[:, None] >= 0, columns == costs.pins[:, None], free)
    sizes, errors = np.where(allowed, costs.sizes, math.inf), np.where(allowed, costs.errors, math.inf)
    start = np.where(sizes == sizes.min(1, keepdims=True), errors, math.inf).argmin(1)
    current = start
    rounds = []
    best_rate = np.full(len(rows), math.inf)
    for _ in range(len(formats) + 1):
        extra_bytes = costs.sizes - costs.sizes[rows, current, None]
        gain = errors[rows, current, None] - errors
        gain_per_byte = np.where((extra_bytes > 0) & (gain > 0), gain / extra_bytes.clip(1), 0)
        best = gain_per_byte.argmax(1)
        # A tensor's rate never rises, so that rounding cannot reorder its steps.
        best_rate = np.minimum(best_rate, gain_per_byte[rows, best])
        step = {
            "tensor": rows,
            "before": current,
            "after": best,
            "bytes": extra_bytes[rows, best],
            "gain": gain[rows, best],
            "rate": best_rate,
        }
        rounds.append(pd.DataFrame(step)[best_rate > 0])
        current = np.where(best_rate > 0, best, current)
    steps = pd.concat(rounds).sort_values("rate", ascending=False, kind="stable").drop(columns="rate")
    least_size, _ = costs.of(start)
    _, least_error = costs.of(current)
    # Summed from the exact end, where subtracting from the total would cancel.
    errors_left = np.append(steps["gain"].to_numpy()[::-1].cumsum()[::-1], 0) + least_error
    return Frontier(
        start=start, steps=steps, sizes=least_size + np.append(0, steps["bytes"].cumsum()), errors=errors_left
    )


class _CostedChoice(NamedTuple):
    size: int
    error: float
    choice: FormatIndices


def _with_uniform(costs: FormatCosts, formats: Collection[str], mix: FormatIndices) -> list[_CostedChoice]:
    """Cost a mix and each format alone, since between two points of the frontier one format can beat the mix."""
    costed = []
    for choice in (mix, *(uniform(costs, format) for format in formats)):
        size, error = costs.of(choice)
        costed.append(_CostedChoice(size, error, choice))
    return costed


def within_size(costs: FormatCosts, frontier: Frontier, formats: Collection[str], size: float) -> FormatIndices:
    """The least error that fits, or the smallest mix if none does."""
    count = max(int(np.searchsorted(frontier.sizes, size, "right")) - 1, 0)
    choice = frontier.after(count)
    spare = size - frontier.sizes[count]
    for tensor, before, after, extra, _ in frontier.steps[count:].query("bytes <= @spare").itertuples(False):
        if extra <= spare and choice[tensor] == before:
            choice[tensor], spare = after, spare - extra
    options = _with_uniform(costs, formats, choice)
    return min(options, key=lambda option: (max(option.size, size), option.error, option.size)).choice


def within_error(costs: FormatCosts, frontier: Frontier, formats: Collection[str], error: float) -> FormatIndices:
    """The least size that is exact enough, or the most exact mix if none is."""
    count = min(int(np.count_nonzero(frontier.errors > error)), len(frontier.steps))
    choice = frontier.after(count)
    spare = error - frontier.errors[count]
    for tensor, before, after, _, gain in frontier.steps[:count][::-1].query("gain <= @spare").itertuples(False):
        if gain <= spare and choice[tensor] == after:
            choice[tensor], spare = before, spare - gain
    options = _with_uniform(costs, formats, choice)
    return min(options, key=lambda option: (max(option.error, error), option.size, option.error)).choice


def choice_table(costs: FormatCosts, choice: FormatIndices) -> pd.DataFrame:
    """A row for each tensor: its chosen format, its bytes, and its share of the error."""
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
