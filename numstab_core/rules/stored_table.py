"""Puts a whole table before the rules for stored tensors at once, and collects what they say."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_target
from numstab_core.results.details import ScanDetails
from numstab_core.results.run import Run
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.table import COLUMNS, TEXT, at_step
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Role, RunKind, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.rule import Location, Rule
from numstab_core.rules.stored_tensors import BADNESS, CAST, REMARKS, VALUES, StoredTensor, is_quantised_by_default
from numstab_core.rules.training.update_rules import update_findings

_SHARED = [field.name for field in fields(StoredTensor) if field.name in COLUMNS]
_TEXTS = [name for name in _SHARED if COLUMNS[name] == TEXT]
_NOISE = 2.0**-14  # of the largest gradient in the same module: what an fp32 sum of a million terms leaves behind

Arrays = dict[str, NDArray[Any]]


def judge_tensors(run: Run, thresholds: Thresholds, scaled_gradients: bool = False) -> Run:
    """The run with each row's verdict, each format's verdict and the findings for these thresholds.

    With `scaled_gradients`, a loss scale lifts the gradients, and it is no fault that they would underflow without.
    """
    table = run.table
    format_index, names = pd.factorize(table["format"])
    # NumPy arrays, since each pandas operation has a fixed cost that adds up to more than a small scan's.
    arrays = _figures(table, scaled_gradients) | _of_formats(table, list(map(parse_target, names)), format_index)
    arrays["exempt"] = _exempt(table, arrays["format_bits"])
    arrays["can_condemn"] = np.full(len(table), run.kind != RunKind.TRAINING)
    everything = StoredTensor(thresholds, Location(), **arrays, **{name: table[name] for name in _TEXTS})
    tensors, levels = pd.factorize(table["name"])[0] * len(names), np.zeros(len(table), int)
    findings: list[Finding] = []
    for rules in (VALUES, CAST, REMARKS):
        for rule in rules.rules:
            if (rows := np.flatnonzero(rule.when(everything) & ~(arrays["exempt"] & (rules is CAST)))).size:
                levels[rows] = np.maximum(levels[rows], rule.severity_for(everything).rank)
                # Along steps, a tensor's finding is that of the first step at which the rule fires.
                subjects = (tensors + format_index * (rules is CAST))[rows]
                rows = np.sort(rows[np.unique(subjects, return_index=True)[1]])
                badness = BADNESS[rule](everything) if rule in BADNESS else everything.count
                rows = rows[np.argsort(-badness[rows], kind="stable")]
                findings += _findings(rule, table, arrays, rows, thresholds, per_format=rules is CAST)
    if run.kind == RunKind.SCAN and (eps := ScanDetails.of(run).eps) is not None:
        findings += update_findings(at_step(table), eps, training=False)
    verdicts = list(Verdict)
    judged = replace(
        run,
        table=table.assign(exempt=arrays["exempt"], verdict=pd.array(verdicts, "str").take(levels)),
        verdicts={name: verdicts[levels[format_index == index].max()] for index, name in enumerate(names)},
        findings=tuple(findings),
        thresholds=thresholds,
    )
    return with_coverage(judged)


def _figures(table: pd.DataFrame, scaled_gradients: bool) -> Arrays:
    is_gradient = (table["role"] == Role.GRADIENT).to_numpy()
    return {name: table[name].to_numpy() for name in _SHARED if name not in _TEXTS} | {
        "flushed": MEASURES["underflow_percent"].of(table).to_numpy(),
        "small_values_matter": ~(is_gradient if scaled_gradients else _cancelled_biases(table, is_gradient)),
    }


def _exempt(table: pd.DataFrame, bits: NDArray[Any]) -> NDArray[np.bool_]:
    """The rows of tensors that no tool would put in that format. If there are no others, they are the question."""
    if not (narrow := bits < 16).any():
        return narrow
    computed = table["role"].isin([Role.ACTIVATION, Role.GRADIENT])
    taken = (is_quantised_by_default(table["shape"].list.len().to_numpy(), table["role"]) | computed).to_numpy(bool)
    return np.asarray(narrow & ~taken & taken.any())


def _cancelled_biases(table: pd.DataFrame, is_gradient: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Before a batch norm, or of attention's keys, a bias has no gradient. What is computed for it is only noise."""
    found = np.zeros(len(table), bool)
    if (rows := np.flatnonzero(is_gradient)).size:
        own = table[["name", "module", "step", "peak"]].iloc[rows]
        largest = own.groupby(["module", "step"], dropna=False)["peak"].transform("max")
        found[rows] = own["name"].str.contains("bias") & (own["peak"] < _NOISE * largest)
    return found


def _of_formats(table: pd.DataFrame, formats: list[Target], format_index: NDArray[Any]) -> Arrays:
    each = {
        "scaled": np.array([isinstance(f, ScaledFormat) for f in formats], bool),
        "block": np.array([f.span if isinstance(f, ScaledFormat) and isinstance(f.span, int) else 0 for f in formats]),
        "format_bits": np.array([f.bits for f in formats]),
        "precision": np.array([f.precision for f in formats]),
        "smallest": np.array([math.inf if isinstance(f, ScaledFormat) else f.smallest for f in formats]),
        "has_infinity": np.array([f.has_infinity for f in formats], bool),
    }
    arrays = {name: values[format_index] for name, values in each.items()} | {"width": np.full(len(table), math.inf)}
    if (rows := np.flatnonzero(arrays["block"])).size:
        arrays["width"][rows] = [shape[-1] if len(shape) > 1 else math.inf for shape in table["shape"].iloc[rows]]
    return arrays


def _findings(
    rule: Rule[StoredTensor],
    table: pd.DataFrame,
    arrays: Arrays,
    rows: NDArray[Any],
    thresholds: Thresholds,
    per_format: bool,
) -> Iterator[Finding]:
    cells = {key: values[rows].tolist() for key, values in arrays.items()}
    cells |= {
        key: table[key].array.take(rows).to_numpy().tolist() for key in (*_TEXTS, "name", "module", "op", "parameter")
    }
    for step, *values in zip(table["step"].array.take(rows).tolist(), *cells.values(), strict=True):
        row, step = dict(zip(cells, values, strict=True)), None if step is pd.NA else step
        location = Location(
            row.pop("name"), row.pop("module"), row.pop("op"), row["format"] if per_format else None, step
        )
        parameter = row.pop("parameter")
        finding = rule.finding(StoredTensor(thresholds, location, **row))
        if parameter:
            finding = replace(finding, message=f"{finding.message} It is the optimizer's state for {parameter}.")
        yield finding if step is None else replace(finding, message=f"First at step {step:,}: {finding.message}")
