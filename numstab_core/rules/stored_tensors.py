"""Verdicts and findings for stored tensors, from their table alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from numstab_core.base.phrases import counted
from numstab_core.numerics.formats import FORMATS
from numstab_core.numerics.scaled_formats import Scaled, Target, parse_target
from numstab_core.results.measures import MEASURES
from numstab_core.results.run import Run
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import SEVERITIES, VERDICTS, Finding, Thresholds
from numstab_core.rules.training.updates import update_findings

_NOTABLE_UNDERFLOW_PERCENT = 1.0
_OUTLIER_RATIO = 20.0  # the size of the outlier features in LLM.int8() (Dettmers et al., 2022)
_NOISE = 2.0**-14  # of the largest gradient in the same module
_COMPUTED = ("activation", "gradient")

_TEXTS = ("name", "module", "op", "role", "format", "dtype", "outlier_channel")
_NUMBERS = (
    "count", "nan", "inf", "zeros", "max", "peak", "is_mask", "overflow", "underflow", "sqnr_db", "max_rel_error",
    "excess_bits", "headroom_bits", "outlier_ratio", "expected_db", "mean", "std",
)  # fmt: skip

Row = SimpleNamespace  # those columns of one row, with its step and percentage flushed
Words = tuple[str, str]  # a message and its advice


@dataclass(frozen=True)
class Rule:
    kind: str
    severity: str
    applies: NDArray[np.bool_]  # to each row
    badness: NDArray[Any]
    describe: Callable[[Row], Words]
    per_format: bool = True


def judge_tensors(run: Run, thresholds: Thresholds, scaled_gradients: bool = False) -> Run:
    """The run with each row's verdict, each format's verdict and the findings for these thresholds.

    With `scaled_gradients`, a loss scale lifts the gradients, and it is no fault that they would underflow without.
    """
    table = run.table
    # NumPy arrays, since each pandas operation has a fixed cost that adds up to more than a small scan's.
    columns = {name: table[name].to_numpy() for name in _NUMBERS} | {"step": table["step"].fillna(-1).to_numpy("int64")}
    nan, inf, zeros, count, is_mask = (columns[name] for name in ("nan", "inf", "zeros", "count", "is_mask"))
    excess, headroom, ratio = (columns[name] for name in ("excess_bits", "headroom_bits", "outlier_ratio"))
    flushed = columns["flushed"] = MEASURES["underflow_percent"].of(table).to_numpy()
    format_index, names = pd.factorize(table["format"])
    formats = [parse_target(name) for name in names]
    half_step = np.array([2.0**-format.precision for format in formats])[format_index]
    has_infinity = np.array([format.has_infinity for format in formats], bool)[format_index]
    scaled = np.array([isinstance(format, Scaled) for format in formats], bool)[format_index]

    stray_inf, overflow = (inf > 0) & ~is_mask, columns["overflow"] > 0
    # A scalar, or one massive value among many, can round as well as the format allows, and still fall 1.24 bits
    # short of the average. That is no underflow: below the normal range, no error exceeds half the smallest value.
    smallest = np.array([math.inf if isinstance(format, Scaled) else format.smallest for format in formats])
    rms_error = np.hypot(columns["mean"], columns["std"]) * 10 ** (-columns["sqnr_db"] / 20)
    by_chance = (columns["max_rel_error"] <= half_step) | (rms_error > 2 * smallest[format_index])
    lossy = (excess > thresholds.max_excess_bits) & ~by_chance & ~overflow
    sinks = ~(table["role"] == "gradient").to_numpy() if scaled_gradients else np.True_
    sinks = sinks & ~_cancelled_biases(table)
    lossy &= sinks
    tensors = pd.factorize(table["name"])[0]
    rules = (
        Rule("nan", "unsafe", nan > 0, nan, _nan, per_format=False),
        Rule("inf", "unsafe", stray_inf, inf, _inf, per_format=False),
        Rule("overflow", "unsafe", overflow, -headroom, _overflow),
        Rule("underflow", "risky", lossy & ~scaled, excess, _underflow),
        Rule("outliers", "risky", lossy & scaled, excess, _crowded_out),
        Rule("headroom", "risky", (headroom <= thresholds.min_headroom_bits) & ~overflow, -headroom, _headroom),
        Rule("mask", "risky", is_mask & ~has_infinity, inf, _lost_mask),
        Rule(
            "underflow", "info", (flushed >= _NOTABLE_UNDERFLOW_PERCENT) & ~lossy & ~scaled & sinks, flushed, _flushing
        ),
        Rule("short_blocks", "info", _in_short_blocks(table, formats, format_index), count, _short_blocks),
        Rule("outlier_channel", "info", ratio >= _OUTLIER_RATIO, ratio, _outlier, per_format=False),
        Rule("all_zero", "info", zeros == count, count, _all_zero, per_format=False),
    )
    levels = np.max([rule.applies * SEVERITIES.index(rule.severity) for rule in rules], axis=0)
    findings = [
        finding
        for rule in rules
        for finding in _findings(table, columns, rule, tensors * len(names) + format_index * rule.per_format)
    ]
    if run.kind == "scan" and "eps" in run.details:
        findings += update_findings(at_step(table), run.details["eps"], training=False)
    return replace(
        run,
        table=table.assign(verdict=pd.array(VERDICTS, "str").take(levels)),
        verdicts={name: VERDICTS[levels[format_index == index].max()] for index, name in enumerate(names)},
        findings=tuple(findings),
        thresholds=thresholds,
    )


def _cancelled_biases(table: pd.DataFrame) -> NDArray[np.bool_]:
    """Before a batch norm, or of attention's keys, a bias has no gradient. What is computed for it is only noise."""
    found = np.zeros(len(table), bool)
    if (rows := np.flatnonzero(table["role"] == "gradient")).size:
        own = table[["name", "module", "step", "peak"]].iloc[rows]
        largest = own.groupby(["module", "step"], dropna=False)["peak"].transform("max")
        found[rows] = own["name"].str.contains("bias") & (own["peak"] < _NOISE * largest)
    return found


def _in_short_blocks(table: pd.DataFrame, formats: list[Target], format_index: NDArray[Any]) -> NDArray[np.bool_]:
    """As with a convolution, whose last axis is its kernel's."""
    spans = np.array([f.span if isinstance(f, Scaled) and isinstance(f.span, int) else 0 for f in formats])
    found = np.zeros(len(table), bool)
    if (rows := np.flatnonzero(spans[format_index])).size:
        widths = [shape[-1] if len(shape) > 1 else math.inf for shape in table["shape"].iloc[rows]]
        found[rows] = np.array(widths) <= spans[format_index[rows]] / 2
    return found


def _findings(
    table: pd.DataFrame, columns: dict[str, NDArray[Any]], rule: Rule, subjects: NDArray[Any]
) -> Iterator[Finding]:
    """One for each subject, worst first. Along steps, it is that of the first step at which the rule applies."""
    if not (rows := np.flatnonzero(rule.applies)).size:
        return
    rows = np.sort(rows[np.unique(subjects[rows], return_index=True)[1]])
    rows = rows[np.argsort(-rule.badness[rows], kind="stable")]
    cells = {key: values[rows].tolist() for key, values in columns.items()}
    cells |= {key: table[key].array.take(rows).to_numpy().tolist() for key in _TEXTS}
    for values in zip(*cells.values(), strict=True):
        row = SimpleNamespace(**dict(zip(cells, values, strict=True)))
        message, advice = rule.describe(row)
        step, format = None if row.step < 0 else row.step, row.format if rule.per_format else None
        message = message if step is None else f"First at step {step:,}: {message}"
        yield Finding(rule.kind, rule.severity, message, advice, row.name, row.module, row.op, format, step)


def _nan(row: Row) -> Words:
    return (
        f"{row.name} holds {row.nan:,} NaN among {counted(row.count, 'value')}.",
        "No format can repair this. "
        + (
            "Look at the op that made it, and at any infinity before that."
            if row.role in _COMPUTED
            else "Go back to a checkpoint from before the NaN appeared."
        ),
    )


def _inf(row: Row) -> Words:
    return (
        f"{row.name} holds {counted(row.inf, 'infinite value')} among {row.count:,}, and is not a mask.",
        "If the op that made it overflowed, run that in a wider format, or scale its input down."
        if row.role in _COMPUTED
        else "Unless it is a placeholder, it overflowed before it was saved: go back to an earlier or a wider copy.",
    )


def _wider(row: Row) -> str:
    """The cheapest format in which the row's range is comfortable."""
    if parse_target(row.format).bits <= 8 and 2**-8 < row.peak < FORMATS["fp16"].largest / 2:
        return "fp16 or bf16"
    return "bf16" if row.format != "bf16" and 2**-120 < row.peak < FORMATS["bf16"].largest / 2 else str(row.dtype)


def _overflow(row: Row) -> Words:
    format = parse_target(row.format)
    message = (
        f"{row.name} has {counted(row.overflow, 'value')} beyond {format.name}'s largest, {format.largest:.6g}: "
        f"it reaches {row.peak:.6g}."
    )
    if row.max <= 0 and (row.role == "buffer" or row.zeros):
        return message, "This looks like a mask's fill value. Build it from torch.finfo(dtype).min of the dtype in use."
    if row.role == "optimizer":
        return message, "Leave optimizer state out of the cast, and keep it in fp32."
    if format.bits == 8:
        return message, f"Scale this tensor into range before the cast, or keep it in {_wider(row)}."
    return message, f"Keep this tensor in {_wider(row)}, or scale it down and fold the factor into the next op."


def _underflow(row: Row) -> Words:
    format = FORMATS[row.format]
    flushed = f", and {row.flushed:.3g}% of them become zero" if row.underflow else ""
    message = (
        f"{row.name} loses {row.excess_bits:.1f} bits more than plain rounding in {format.name} ({row.sqnr_db:.1f} dB, "
        f"not {row.expected_db:.1f}): its values sink below the smallest normal, "
        f"{format.smallest_normal:.3g}{flushed}."
    )
    if row.role == "optimizer":
        return message, "Keep optimizer state in fp32: a second moment that becomes zero makes the update explode."
    if row.role == "gradient" and format.name == "fp16":
        return message, "Scale the loss up before the backward pass, or train in bf16."
    if format.bits == 8:
        room = int(row.headroom_bits)
        return message, f"Cast with a scale: it has room to grow by 2^{room}. Or keep it in {_wider(row)}."
    return message, f"Keep this tensor in {_wider(row)}, or scale it up and fold the factor into the next op."


def _crowded_out(row: Row) -> Words:
    return (
        f"{row.name} loses {row.excess_bits:.1f} bits more than a well-behaved tensor in {row.format} "
        f"({row.sqnr_db:.1f} dB, not {row.expected_db:.1f}): its largest values set a scale that is "
        "coarse for the rest.",
        "Use smaller blocks, or keep this tensor in a wider format.",
    )


def _short_blocks(row: Row) -> Words:
    return (
        f"The last axis of {row.name} is too short for the blocks of {row.format}, so it gets many more scales than "
        "usual: its error is smaller, and its size larger.",
        "Use a scale for each channel, or store it with a long axis last.",
    )


def _flushing(row: Row) -> Words:
    return (
        f"{row.flushed:.3g}% of the nonzero values of {row.name} become zero in {row.format}, "
        f"though they carry little of its energy ({row.sqnr_db:.1f} dB).",
        "Usually harmless in a matmul. It matters if these values are divided by, or if their logarithm is taken.",
    )


def _headroom(row: Row) -> Words:
    largest = parse_target(row.format).largest
    return (
        f"{row.name} reaches {row.peak:.6g}, or {row.peak / largest:.0%} of {row.format}'s largest, {largest:.6g}.",
        f"It fits, but one sum or some more training may not. Keep it in {_wider(row)}, or scale it down.",
    )


def _lost_mask(row: Row) -> Words:
    return (
        f"{row.name} is a mask with {counted(row.inf, 'infinite value')}, and {row.format} has no infinity.",
        "A cast gives NaN or a finite fill. Keep the mask in a wider format, or store it as booleans.",
    )


def _outlier(row: Row) -> Words:
    return (
        f"In {row.name}, {row.outlier_channel} peaks at {row.outlier_ratio:.3g} times the typical one.",
        "A plain cast is not affected. One scale for the whole tensor would be, so scale it per channel or block.",
    )


def _all_zero(row: Row) -> Words:
    return (
        f"{row.name} is all zeros ({counted(row.count, 'value')}).",
        "Expected of a fresh bias or adapter. Otherwise it never trained, or was flushed by an earlier cast.",
    )
