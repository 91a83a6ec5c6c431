"""Judges a whole table of stored tensors by the rules in value_rules.py and cast_rules.py.

Each rule is asked once, about a StoredTensor whose fields are whole columns. Only a row that gets a finding is made
into a StoredTensor of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.numerics.scaled.targets import ScaledFormat, Target, parse_target
from numstab_core.results.bulk import bulk_rms
from numstab_core.results.details import ScanDetails
from numstab_core.results.run import Run
from numstab_core.results.schema import COLUMNS, TEXT
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import Finding, Thresholds
from numstab_core.results.vocabulary import Role, RunKind, Severity, Verdict
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.rule import Location, Rule
from numstab_core.rules.stored import cast_rules, value_rules
from numstab_core.rules.stored.stored_slices import level_may_hide_error, ruined_slice
from numstab_core.rules.stored.stored_tensor import StoredTensor, is_quantised_by_default
from numstab_core.rules.training.update_rules import update_findings

_BADNESS = value_rules.BADNESS | cast_rules.BADNESS

_FIELDS = StoredTensor.__struct_fields__[2:]  # after its thresholds and its location
# The columns that are also fields of a StoredTensor.
_CASE_COLUMNS = [name for name in _FIELDS if name in COLUMNS]
_TEXT_COLUMNS = [name for name in _CASE_COLUMNS if COLUMNS[name] == TEXT]
# A gradient is only noise below this share of its module's largest: what an fp32 sum of a million terms leaves behind.
_GRADIENT_NOISE = 2.0**-14

# The other fields of a StoredTensor, with a value for each row. These are NumPy arrays, since each pandas operation has
# a fixed cost, and those add up to more than a small scan takes.
Arrays = dict[str, NDArray[Any]]


def judge_tensors(run: Run, thresholds: Thresholds, scaled_gradients: bool = False) -> Run:
    """Return the run with each row's verdict, each format's verdict and the findings for these thresholds.

    With `scaled_gradients`, a loss scale lifts the gradients, and it is no fault that they would underflow without.
    """
    table = run.table
    format_index, format_names = pd.factorize(table["format"])
    formats = [parse_target(name) for name in format_names]
    arrays = _measured_fields(table, scaled_gradients) | _format_fields(table, formats, format_index)
    arrays["exempt"] = _exempt_rows(table, arrays["format_bits"])
    arrays["bulk_db"] = _bulk_db(table, arrays["scaled"])
    arrays["can_condemn"] = np.full(len(table), run.kind != RunKind.TRAINING)

    ranks, findings = _apply_rules(table, arrays, format_index, thresholds)
    findings += _slice_findings(run, arrays, ranks)
    if run.kind == RunKind.SCAN:
        adam_eps = ScanDetails.of(run).eps
        if adam_eps is not None:
            findings += update_findings(at_step(table), adam_eps, training=False)

    by_rank = list(Verdict)
    judged = replace(
        run,
        table=table.assign(exempt=arrays["exempt"], verdict=pd.array(by_rank, "str").take(ranks)),
        verdicts={name: by_rank[ranks[format_index == index].max()] for index, name in enumerate(format_names)},
        findings=tuple(findings),
        thresholds=thresholds,
    )
    return with_coverage(judged)


def _apply_rules(
    table: pd.DataFrame, arrays: Arrays, format_index: NDArray[Any], thresholds: Thresholds
) -> tuple[NDArray[Any], list[Finding]]:
    """Return the rank of each row's worst severity, and the findings of each rule with the worst first."""
    all_rows = StoredTensor(thresholds, Location(), **arrays, **{name: table[name] for name in _TEXT_COLUMNS})
    tensor_ids = pd.factorize(table["name"])[0]
    tensor_and_format_ids = tensor_ids * (format_index.max(initial=0) + 1) + format_index
    ranks = np.zeros(len(table), int)
    findings: list[Finding] = []
    for rule_table in (value_rules.VALUES, cast_rules.CAST, value_rules.REMARKS):
        per_format = rule_table is cast_rules.CAST  # the other tables say the same of a tensor in every format
        for rule in rule_table.rules:
            fires = rule.when(all_rows)
            rows = np.flatnonzero(fires & ~arrays["exempt"] if per_format else fires)
            if not rows.size:
                continue
            ranks[rows] = np.maximum(ranks[rows], rule.severity_for(all_rows).rank)
            # Along steps, a tensor's finding is that of the first step at which the rule fires.
            rows = _first_of_each(rows, tensor_and_format_ids if per_format else tensor_ids)
            badness = _BADNESS[rule](all_rows) if rule in _BADNESS else all_rows.count
            rows = rows[np.argsort(-badness[rows], kind="stable")]
            findings += _findings(rule, table, arrays, rows, thresholds, per_format)
    return ranks, findings


def _slice_findings(run: Run, arrays: Arrays, ranks: NDArray[Any]) -> list[Finding]:
    """Return the run's findings of ruined slices that count, and raise the `ranks` of their rows.

    These were made as the tensors were read, since the table has no slices. No threshold of the user's changes them.
    """
    by_place = {
        (finding.name, finding.format, finding.step): finding
        for finding in run.findings
        if finding.kind == ruined_slice.kind
    }
    if not by_place:
        return []
    counts = ~arrays["exempt"] & arrays["small_values_matter"]
    findings = []
    for row, (name, format, step) in enumerate(run.table[["name", "format", "step"]].itertuples(index=False)):
        finding = by_place.get((name, format, None if step is pd.NA else step))
        if finding and counts[row]:
            ranks[row] = max(ranks[row], Severity(finding.severity).rank)
            findings.append(finding)
    return findings


def _first_of_each(rows: NDArray[Any], ids: NDArray[Any]) -> NDArray[Any]:
    """The first of these rows with each id, in the table's order."""
    _, first_positions = np.unique(ids[rows], return_index=True)
    return np.sort(rows[first_positions])


def _measured_fields(table: pd.DataFrame, scaled_gradients: bool) -> Arrays:
    arrays = {name: table[name].to_numpy() for name in _CASE_COLUMNS if name not in _TEXT_COLUMNS}
    arrays["flushed"] = MEASURES["underflow_percent"].of(table).to_numpy()
    is_gradient = (table["role"] == Role.GRADIENT).to_numpy()
    may_underflow = is_gradient if scaled_gradients else _cancelled_biases(table, is_gradient)
    arrays["small_values_matter"] = ~may_underflow
    hides_error = level_may_hide_error(table["role"], table["op_type"], arrays["count"])
    arrays["level_may_hide_error"] = hides_error.to_numpy(bool)
    return arrays


def _bulk_db(table: pd.DataFrame, is_scaled: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Each row's SQNR without its outliers as signal. Only under a shared scale do those cost the other values."""
    sqnr_db = table["sqnr_db"].to_numpy(copy=True)
    if is_scaled.any():
        scaled = table.loc[is_scaled, ["first_exponent", "exponents", "count", "mean", "std"]]
        with np.errstate(divide="ignore", invalid="ignore"):
            sqnr_db[is_scaled] += 20 * np.log10(bulk_rms(scaled) / MEASURES["rms"].of(scaled).to_numpy())
    return sqnr_db


def _exempt_rows(table: pd.DataFrame, bits: NDArray[Any]) -> NDArray[np.bool_]:
    """Mark the rows of tensors that no tool would put in that format.

    If the table has only such tensors, none is exempt, since the user is then asking about those.
    """
    is_under_16_bits = bits < 16
    if not is_under_16_bits.any():
        return is_under_16_bits
    is_computed = table["role"].isin([Role.ACTIVATION, Role.GRADIENT])
    dimensions = table["shape"].list.len().to_numpy()
    is_quantised = (is_quantised_by_default(dimensions, table["role"]) | is_computed).to_numpy(bool)
    return np.asarray(is_under_16_bits & ~is_quantised & is_quantised.any())


def _cancelled_biases(table: pd.DataFrame, is_gradient: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the biases' gradients that are only noise. Before a batch norm, or on attention's keys, a bias has none."""
    is_cancelled = np.zeros(len(table), bool)
    rows = np.flatnonzero(is_gradient)
    if rows.size:
        gradients = table[["name", "module", "step", "peak"]].iloc[rows]
        largest_in_module = gradients.groupby(["module", "step"], dropna=False)["peak"].transform("max")
        is_noise = gradients["peak"] < _GRADIENT_NOISE * largest_in_module
        is_cancelled[rows] = gradients["name"].str.contains("bias") & is_noise
    return is_cancelled


def _format_fields(table: pd.DataFrame, formats: list[Target], format_index: NDArray[Any]) -> Arrays:
    """The fields that describe each row's format. `format_index` gives each row's place in `formats`."""
    by_format = {
        "scaled": np.array([isinstance(format, ScaledFormat) for format in formats], bool),
        "block": np.array([_block_size(format) for format in formats]),
        "format_bits": np.array([format.bits for format in formats]),
        "precision": np.array([format.precision for format in formats]),
        "smallest": np.array([math.inf if isinstance(format, ScaledFormat) else format.smallest for format in formats]),
        "has_infinity": np.array([format.has_infinity for format in formats], bool),
    }
    arrays = {name: values[format_index] for name, values in by_format.items()}
    arrays["width"] = np.full(len(table), math.inf)
    in_blocks = np.flatnonzero(arrays["block"])
    if in_blocks.size:
        shapes = table["shape"].iloc[in_blocks]
        arrays["width"][in_blocks] = [shape[-1] if len(shape) > 1 else math.inf for shape in shapes]
    return arrays


def _block_size(format: Target) -> int:
    """How many elements share a scale, or 0 if the format has no blocks of a fixed size."""
    return format.span if isinstance(format, ScaledFormat) and isinstance(format.span, int) else 0


def _findings(
    rule: Rule[StoredTensor],
    table: pd.DataFrame,
    arrays: Arrays,
    rows: NDArray[Any],
    thresholds: Thresholds,
    per_format: bool,
) -> Iterator[Finding]:
    """Yield the rule's finding for each of these rows. With `per_format`, it names the row's format."""

    def of_rows(name: str) -> list[Any]:
        values: list[Any] = (arrays[name][rows] if name in arrays else table[name].array.take(rows).to_numpy()).tolist()
        return values

    steps = [None if step is pd.NA else step for step in table["step"].array.take(rows).tolist()]
    formats = of_rows("format") if per_format else [None] * len(rows)
    locations = map(Location, of_rows("name"), of_rows("module"), of_rows("op"), formats, steps)
    cases = map(StoredTensor, repeat(thresholds), locations, *map(of_rows, _FIELDS))

    for case, step, parameter in zip(cases, steps, of_rows("parameter"), strict=True):
        finding = rule.finding(case)
        if parameter:
            finding = replace(finding, message=f"{finding.message} It is the optimizer's state for {parameter}.")
        if step is not None:
            finding = replace(finding, message=f"First at step {step:,}: {finding.message}")
        yield finding
