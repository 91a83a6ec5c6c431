"""A trace's ops and gradients as a Run's table."""

import math
from typing import Any

import pandas as pd

from numstab_core.engine.blame import Blame
from numstab_core.engine.op_records import GradientRecord, LayerRecord, OpRecord, gradient_name, row_names
from numstab_core.engine.op_trace import TracedRun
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

_USUAL_SHAPE = (1024, 1024)


def tabulate(
    trial: TracedRun,
    blame: Blame,
    gradients: list[tuple[GradientRecord, OpType]],
    findings: list[Finding],
    reference: Format,
    classes: dict[str, str],
) -> pd.DataFrame:
    """A row has the verdict of its worst finding. In a run that has any, so has what a NaN has reached."""
    names = row_names(trial.ops)
    rows = [_op_row(op, trial, blame, reference) | {"name": names[op.key]} for op in trial.ops]
    rows += [
        _gradient_row(each, op_type, reference) | {"name": gradient_name(each, names)} for each, op_type in gradients
    ]
    flagged = {
        finding.name: Severity(finding.severity).verdict
        for finding in reversed(worst_first(findings))
        if finding.is_serious
    }
    shared = {"format": trial.precision.name, "recipe": trial.precision.recipe, "reference": reference.name}

    def verdict(row: dict[str, Any]) -> Verdict:
        return flagged.get(row["name"], Verdict.UNSAFE if row["mismatched"] and flagged else Verdict.SAFE)

    return from_rows(
        row
        | shared
        | {"position": place, "verdict": verdict(row), "layer_class": classes.get(row["module"].split(".")[0])}
        for place, row in enumerate(rows)
    )


def _op_row(op: OpRecord, trial: TracedRun, blame: Blame, reference: Format) -> dict[str, Any]:
    own, harmful = op.own, op in blame.overflows
    in_tf32 = trial.precision.narrow is TF32 and op.inexact
    expected_db = _expected_db(op.layer) if op.layer else plain_rounding_db(TF32 if in_tf32 else op.format)
    row = value_measures(op.values) | difference_measures(op.accumulated, reference, op.format)
    row |= bit_measures(op.sqnr_db, reference, expected_db)
    bits_in = bit_measures(op.sqnr_in_db, reference, expected_db)["bits"]
    peak = trial.own_peak(op) if op.sensitive or not trial.differentiable else 0.0  # nothing of it reaches the output
    own_sqnr = sqnr_db(SumOfSquares(own.signal), SumOfSquares(own.noise))
    is_mask = infinities_are_mask(op.values, op.site.module, Role.ACTIVATION, running=True)
    if op.layer:
        row |= zip(("weights_share", "inputs_share"), op.layer.split(blame.shares.get(op, 0.0)), strict=True)
    return row | {
        **op.site._asdict(),
        "op_type": op.op_type,
        "role": Role.ACTIVATION,
        "dtype": op.format.name,
        "shape": op.shape,
        "overflow": own.overflow + own.hidden_overflow if harmful else 0,
        "underflow": own.underflow,
        "is_mask": is_mask and not op.accumulated.mismatched and not harmful,
        "peak": peak,
        "headroom_bits": headroom_bits(peak, op.format),
        "bits_in": bits_in,
        "bits_dropped": math.nan if math.isnan(row["bits"] + bits_in) else max(bits_in - row["bits"], 0.0),
        "excess_bits": bit_measures(own_sqnr, reference, expected_db)["excess_bits"],
        "share": blame.shares.get(op, 0.0),
        "share_basis": "measured" if op in blame.measured else "estimated",
    }


def _expected_db(layer: LayerRecord) -> float:
    """What its formats cost a product of well-behaved operands."""
    formats = (parse_target(side.format) for side in (layer.weights, layer.inputs) if side and side.format)
    each = (plain_rounding_db(f) if isinstance(f, Format) else scaling.expected_db(f, _USUAL_SHAPE) for f in formats)
    return -10 * math.log10(sum(10 ** (-decibels / 10) for decibels in each) or 1e-15)


def _gradient_row(gradient: GradientRecord, op_type: OpType, reference: Format) -> dict[str, Any]:
    peak = gradient.reference.peak
    return (
        value_measures(gradient.values)
        | difference_measures(gradient.accumulated, reference, gradient.format)
        | gradient.site._asdict()
        | {"op_type": op_type, "role": Role.GRADIENT, "dtype": gradient.format.name, "shape": gradient.shape}
        | {"peak": peak, "headroom_bits": headroom_bits(peak, gradient.format), "share": 0.0}
    )
