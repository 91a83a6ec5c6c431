"""The budget of the Trade-offs page: a size or its name in llama.cpp, bits for each weight, or an error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import streamlit as st

from numstab_core.base.phrases import size_text
from numstab_core.results.verdicts import Thresholds
from numstab_core.tensors.converting.mix_search import MixSearch
from numstab_core.tensors.converting.tradeoffs import FormatCosts
from numstab_core.ui.state.choices import linked
from numstab_core.ui.views import widgets

SIZE, BITS, ERROR, NAME = "size", "bits", "error", "name"

_USUAL_BITS = 5.0
_USUAL_NAME = "Q4_K_M"
_ANY_TIME = "any"
_TIME_LIMITS = (_ANY_TIME, "1", "0.9", "0.75", "0.6", "0.5", "0.4")
_USUAL_DB = 40.0
_USUAL_PART_OF_LIMIT = 0.5  # an estimate can be off by a factor of two


@dataclass(frozen=True)
class ChosenBudget:
    """A limit of one kind: bytes, bits for each weight, or an error as people read it, which is a KL or an SQNR."""

    kind: str
    value: float
    words: str
    name: str | None = None  # of the llama.cpp file whose size it is
    max_time: float | None = None  # of a graph, as a share of its time in fp32

    def __str__(self) -> str:
        return self.words


def limit_of(costs: FormatCosts, thresholds: Thresholds) -> float | None:
    """The error past which an output is risky. That of the weights alone has no such limit."""
    if costs.basis == "weights":
        return None
    return costs.error_at(thresholds.risky_kl if costs.basis == "kl" else thresholds.risky_sqnr_db)


def choose_budget(
    search: MixSearch,
    kinds: Sequence[str],
    thresholds: Thresholds,
    beside: int = 0,
    named_sizes: Mapping[str, int] | None = None,
) -> ChosenBudget:
    """Draw the controls, which open on the smallest mix that adds little error. A size has room for `beside` bytes."""
    costs = search.costs
    limit = limit_of(costs, thresholds)
    floor = float(costs.errors[:, 0].sum())
    usual_error = floor + _USUAL_PART_OF_LIMIT * limit if limit else costs.error_at(_USUAL_DB)
    kind = widgets.choose_one("Choose by", "budget", kinds)
    if kind == NAME:
        assert named_sizes
        names = sorted(named_sizes, key=named_sizes.__getitem__)
        options = linked("like", _USUAL_NAME)
        name = st.selectbox("As small and as fast as", names, index=names.index(_USUAL_NAME), width=190, **options)
        return ChosenBudget(kind, named_sizes[name], f"the size of {name}", name)
    if kind == SIZE:
        usual = _rounded_up((search.within_error(costs.shown(usual_error)).bytes + beside) / 1e6)
        size = 1e6 * _number("Download at most (MB)", "mb", usual, least=0.0, owner=costs.stored_bytes)
        return ChosenBudget(kind, round(size), size_text(size))
    if kind == BITS:
        bits = _number("Bits per weight, at most", "bits", _USUAL_BITS, least=1.0, step=0.25)
        return ChosenBudget(kind, bits, f"{bits:g} bits per weight")
    if costs.basis == "kl":
        kl = _number("KL at most", "max_kl", _rounded_up(usual_error), least=1e-9)
        return ChosenBudget(kind, kl, f"a KL of {kl:g}")
    decibels = _number("SQNR at least (dB)", "min_sqnr_db", float(round(costs.shown(usual_error))), least=0.0, step=1.0)
    return ChosenBudget(kind, min(decibels, 400), f"an SQNR of {decibels:g} dB")


def choose_time() -> float | None:
    """Draw the field that asks for speed."""
    limit = st.selectbox(
        "Time, at most",
        _TIME_LIMITS,
        format_func=lambda share: f"{share} of fp32's" if share != _ANY_TIME else share,
        width=190,
        **linked("max_time", _ANY_TIME),
    )
    return None if limit == _ANY_TIME else float(limit)


def _rounded_up(number: float) -> float:
    """Round up to three significant digits."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 2)
    return float(f"{math.ceil(number / unit) * unit:.3g}")


def _number(label: str, key: str, usual: float, least: float, step: float = 0.0, owner: Any = None) -> float:
    """Draw a field for a number. By default, its buttons change the second digit of the usual one."""
    step = step or 10 ** (math.floor(math.log10(usual)) - 1.0)
    options = linked(key, usual, owner)
    return float(st.number_input(label, min_value=least, value=usual, step=step, format="%g", width=190, **options))
