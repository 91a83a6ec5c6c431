"""Answers "which precision should I train in?" from a recording, by the rules in precision_rules.py.

The tests train a small model in each way, and check that a way is safe exactly where it keeps nine tenths of what fp32
gains.
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from numstab_core.numerics.formats import FORMATS, FP16
from numstab_core.numerics.measures import DB_PER_BIT, plain_rounding_db
from numstab_core.results.details import PrecisionForecast
from numstab_core.results.run import Run
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Role, Severity
from numstab_core.rules.training.precision_rules import TRAINED_IN, TrainedIn
from numstab_core.rules.training.update_rules import lost_by_layer, overall_share
from numstab_core.training.analysis import what_if

_E4M3 = FORMATS["fp8_e4m3"]
_OF_RANGE = ("overflow", "headroom", "headroom_running_out", "mask", "non_finite")  # kinds of finding


def precision_forecasts(run: Run) -> list[PrecisionForecast]:
    """Forecast each way of training for which the recording has the figures.

    The run's findings must still have their own severity in the formats that it does not use.
    """
    recent = what_if.recent_rows(run)
    if not (recent["role"] == Role.ACTIVATION).any() or not (recent["role"] == Role.GRADIENT).any():
        return []
    ways = {}
    if "bf16" in run.verdicts:
        in_bf16 = TrainedIn("Every value is in range, and fp32 weights keep each update.", _forward(run, "bf16"))
        ways["bf16 autocast"] = in_bf16
    if "fp16" in run.verdicts:
        reason = "Each module's output is in range, and a loss scale keeps the gradients."
        ways["fp16 with a scaler"] = TrainedIn(reason, _forward(run, "fp16"), gradient_bits_lost=_bits_lost(run))
    if "bf16" in run.verdicts:
        rows = what_if.sound_rows(run)
        lost = overall_share(lost_by_layer(rows[rows["format"] == "bf16"]), "lost_updates")
        reason = f"Only {lost:.0%} of the updates would be rounded away."
        ways["pure bf16"] = replace(in_bf16, if_safe=reason, lost_updates=lost)
        name, flushed = _most_flushed(recent[recent["format"] == "bf16"])
        reason = "With a scale for each tensor, the weights and activations fit e4m3."
        ways["scaled fp8"] = replace(in_bf16, if_safe=reason, flushed=flushed, flushed_tensor=name)
    is_partial = any(entry.unread for entry in run.skipped)
    findings = {name: TRAINED_IN.choose(replace(way, is_partial=is_partial)) for name, way in ways.items()}
    return [
        PrecisionForecast(name, Severity(finding.severity).verdict, finding.message)
        for name, finding in findings.items()
    ]


def _forward(run: Run, format: str) -> Finding | None:
    """Return the worst finding about the range of a weight or an activation in the format, if it is serious."""
    overflowed = run.details.get("overflowed_format") == format
    for finding in run.findings:
        is_in_format = finding.format == format or (overflowed and finding.kind == "non_finite")
        if finding.is_serious and finding.kind in _OF_RANGE and is_in_format and not finding.name.endswith(".grad"):
            return finding
    return None


def _bits_lost(run: Run) -> float:
    """Return what the worst of the latest gradients loses in fp16, at the scale that a dynamic scaler would reach."""
    swept = what_if.swept_lately(run, FP16)
    best_db = swept["sqnr_db"].max() if len(swept) else math.nan
    return 0.0 if math.isnan(best_db) else (plain_rounding_db(FP16) - best_db) / DB_PER_BIT


def _most_flushed(rows: pd.DataFrame) -> tuple[str, float]:
    """Return the matrix or activation with the largest share of values that e4m3 flushes when its peak just fits.

    What is never negative is left out, since most probabilities and gates are rightly near zero.
    """
    is_operand = rows["role"].isin([Role.WEIGHT, Role.ACTIVATION]) & (rows["shape"].list.len().to_numpy() > 1)
    rows = rows[is_operand & (rows["min"] < 0) & (rows["peak"] > 0) & ~rows["is_mask"]]
    shares = {"": 0.0}
    for name, peak, first, counts in rows[["name", "peak", "first_exponent", "exponents"]].itertuples(index=False):
        limit = math.log2(peak / _E4M3.largest * _E4M3.smallest / 2)
        below = np.clip(limit - first - np.arange(len(counts)), 0, 1)  # the part of each binade
        shares[name] = max(shares.get(name, 0.0), float(below @ counts / np.sum(counts)))
    return max(shares.items(), key=lambda item: item[1])
