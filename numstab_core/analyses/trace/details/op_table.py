"""Builds a trace's table, with a row for each op and for each gradient."""

import math
from typing import Any

import pandas as pd

from numstab_core.engine.ops.op_records import GradientRecord, LayerRecord, OpRecord, gradient_name, row_names
from numstab_core.engine.tracing.blame import Blame
from numstab_core.engine.tracing.op_trace import TracedRun
from numstab_core.numerics.formats import TF32, Format
from numstab_core.numerics.masks import infinities_are_mask
from numstab_core.numerics.measures import (
    bit_measures,
    difference_measures,
    headroom_bits,
    plain_rounding_db,
    sqnr_db,
    value_measures,
)
from numstab_core.numerics.scaled import scaling
from numstab_core.numerics.scaled.targets import parse_target
from numstab_core.numerics.summary import SumOfSquares
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, worst_first
from numstab_core.results.vocabulary import OpType, Role, Severity, Verdict

_USUAL_SHAPE = (1024, 1024)  # of a matrix, for the error that is expected of a scaled format
_NOISE_WITHOUT_ROUNDING = 1e-15  # relative to the signal; about that of fp32


def trace_table(
    run: TracedRun,
    blame: Blame,
    gradients: list[tuple[GradientRecord, OpType]],
    findings: list[Finding],
    reference: Format,
    classes: dict[str, str],
) -> pd.DataFrame:
    """Build the table of a traced run. `classes` has the class of each top module, by its name.

    A row has the verdict of its worst finding. If any finding is serious, every row that a NaN has reached is unsafe.
    """
    names = row_names(run.ops)
    rows = [_op_row(op, run, blame, reference) | {"name": names[op.key]} for op in run.ops]
    for gradient, op_type in gradients:
        rows.append(_gradient_row(gradient, op_type, reference) | {"name": gradient_name(gradient, names)})
    verdicts: dict[str, Verdict] = {}
    for finding in worst_first(findings):
        if finding.is_serious:
            verdicts.setdefault(finding.name, Severity(finding.severity).verdict)

    for position, row in enumerate(rows):
        without_finding = Verdict.UNSAFE if row["mismatched"] and verdicts else Verdict.SAFE
        row.update(
            format=run.precision.name,
            recipe=run.precision.recipe,
            reference=reference.name,
            position=position,
            verdict=verdicts.get(row["name"], without_finding),
            layer_class=classes.get(row["module"].split(".")[0]),
        )
    return from_rows(rows)


def _op_row(op: OpRecord, run: TracedRun, blame: Blame, reference: Format) -> dict[str, Any]:
    op_error = op.own
    overflows_harmfully = op in blame.overflows
    if op.layer:
        expected_db = _expected_db(op.layer)
    elif run.precision.narrow is TF32 and op.inexact:
        expected_db = plain_rounding_db(TF32)
    else:
        expected_db = plain_rounding_db(op.format)
    row = value_measures(op.values) | difference_measures(op.accumulated, reference, op.format)
    row |= bit_measures(op.sqnr_db, reference, expected_db)
    bits_in = bit_measures(op.sqnr_in_db, reference, expected_db)["bits"]
    may_reach_output = op.sensitive or not run.differentiable
    peak = max([run.own_peak(op), *(value.peak for value in op.intermediates)]) if may_reach_output else 0.0
    own_sqnr = sqnr_db(SumOfSquares(op_error.signal), SumOfSquares(op_error.noise))
    is_mask = infinities_are_mask(op.values, op.site.module, Role.ACTIVATION, running=True)
    if op.layer:
        row["weights_share"], row["inputs_share"] = op.layer.split(blame.shares.get(op, 0.0))
    return row | {
        **op.site._asdict(),
        "op_type": op.op_type,
        "role": Role.ACTIVATION,
        "dtype": op.format.name,
        "shape": op.shape,
        "overflow": op_error.overflow + op_error.hidden_overflow if overflows_harmfully else 0,
        "underflow": op_error.underflow,
        "is_mask": is_mask and not op.accumulated.mismatched and not overflows_harmfully,
        "peak": peak,
        "headroom_bits": headroom_bits(peak, op.format),
        "bits_in": bits_in,
        "bits_dropped": math.nan if math.isnan(row["bits"] + bits_in) else max(bits_in - row["bits"], 0.0),
        "excess_bits": bit_measures(own_sqnr, reference, expected_db)["excess_bits"],
        "share": blame.shares.get(op, 0.0),
        "share_basis": "measured" if op in blame.measured else "estimated",
    }


def _expected_db(layer: LayerRecord) -> float:
    """The SQNR that the layer's formats would leave of a product of well-behaved operands."""
    relative_noise = 0.0
    for operand in (layer.weights, layer.inputs):
        if operand and operand.format:
            format = parse_target(operand.format)
            if isinstance(format, Format):
                decibels = plain_rounding_db(format)
            else:
                decibels = scaling.expected_db(format, _USUAL_SHAPE)
            relative_noise += 10 ** (-decibels / 10)
    return -10 * math.log10(relative_noise or _NOISE_WITHOUT_ROUNDING)


def _gradient_row(gradient: GradientRecord, op_type: OpType, reference: Format) -> dict[str, Any]:
    peak = gradient.reference.peak
    return {
        **value_measures(gradient.values),
        **difference_measures(gradient.accumulated, reference, gradient.format),
        **gradient.site._asdict(),
        "op_type": op_type,
        "role": Role.GRADIENT,
        "dtype": gradient.format.name,
        "shape": gradient.shape,
        "peak": peak,
        "headroom_bits": headroom_bits(peak, gradient.format),
        "share": 0.0,
    }
