"""Compares two checkpoints or dumps, and names the first tensor that differs by more than rounding."""

from functools import partial
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent
from numstab_core.files.sources.checkpoint import Source, open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.formats import Format, parse_format
from numstab_core.numerics.scaled_formats import parse_formats, table_format
from numstab_core.results.details import (
    CompareDetails,
)
from numstab_core.results.run import Run
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, worst_first, worst_verdict
from numstab_core.results.vocabulary import RunKind, Severity
from numstab_core.tensors.comparing.matching import Pair, match
from numstab_core.tensors.comparing.pair_rows import compare_chunk, pair_row
from numstab_core.tensors.naming import label_all
from numstab_core.tensors.parallel.chunks import HERE, Compute, reduce_chunks

# Rounding once moves a value by half a step at most, and twice by one.
_ROUNDING_STEPS = 1.0
_STEPS_AT_PEAK = 4.0  # one element that is off by this much stands out, even if the sums do not show it


def compare(
    reference: Any,
    candidate: Any,
    *,
    format: str | None = None,
    max_excess_bits: float = Thresholds.max_excess_bits,
    untyped: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Run:
    """Match the tensors of two sources by name, and measure the candidate's against the reference's.

    Each is anything that `scan` takes. `format` is what the candidate was computed in, if it is stored wider.
    """
    computed_in, thresholds = parse_format(format) if format else None, Thresholds(max_excess_bits)
    compute, options = Compute(workers, scheduler), ReadOptions(parse_formats(untyped) if untyped else (), progress)
    sources = open_source(reference, options), open_source(candidate, options)
    return compare_sources(*sources, computed_in, thresholds, compute, progress)[0]


def compare_sources(
    reference: Source,
    candidate: Source,
    computed_in: Format | None,
    thresholds: Thresholds,
    compute: Compute = HERE,
    progress: Progress = silent,
) -> tuple[Run, list[Pair]]:
    for source in (reference, candidate):
        compute.check(source)
        if len(source.checkpoints) > 1:
            raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Choose one to compare.")
    left, right = reference.checkpoints[0], candidate.checkpoints[0]
    pairs, unmatched = match(left, right)
    if not pairs:
        raise NumstabError(
            f"{reference.label} and {candidate.label} have no tensor of the same name and shape. "
            f"For example, {unmatched[0].name}: {unmatched[0].reason}; {unmatched[-1].name}: {unmatched[-1].reason}."
        )
    labels = label_all([pair.reference for pair in pairs])
    # A dump's own order is the order of execution, unless its writer sorted it, as safetensors does for each type.
    by_format = [[p.name for p in pairs if p.reference.format == f] for f in {p.reference.format for p in pairs}]
    if all(names == sorted(names) for names in by_format):
        positions = {name: position for position, name in enumerate(labels)}
        pairs.sort(key=lambda pair: positions[pair.name])

    rows: list[dict[str, Any]] = []
    findings: list[Finding] = []
    first = None
    for pair, found in zip(
        pairs, reduce_chunks(pairs, partial(compare_chunk, computed_in), progress, compute), strict=True
    ):
        row = pair_row(pair, found, computed_in, labels[pair.name])
        finding = _finding(row, thresholds)
        if finding and finding.kind in ("mismatch", "divergence"):
            first = first or pair.name
        findings += filter(None, [finding])
        rows.append(row | {"position": len(rows), "verdict": finding.severity if finding else "safe"})
    if unmatched:
        message = (
            f"{counted(len(unmatched), 'tensor')} could not be compared, such as {unmatched[0].name}: "
            f"{unmatched[0].reason}."
        )
        findings.append(
            Finding("unmatched", Severity.RISKY, message, "Check that both hold the same model, under the same names.")
        )

    floor = ["risky"] if unmatched else []
    formats = dict.fromkeys(row["format"] for row in rows)
    verdicts = {name: worst_verdict([*floor, *(r["verdict"] for r in rows if r["format"] == name)]) for name in formats}
    size = f"{counted(sum(pair.size for pair in pairs), 'value')} of {counted(len(pairs), 'tensor')}"
    evidence = " ".join(
        dict.fromkeys((f"Compared all {size}. Integer tensors were not compared.", *reference.notes, *candidate.notes))
    )
    skipped = tuple({s.name: s for side in (right, left) for s in side.skipped if s.name not in side.ties}.values())
    details = CompareDetails(first, unmatched).as_dict()
    label = f"{candidate.label} against {reference.label}"
    return Run(
        RunKind.COMPARE, label, from_rows(rows), verdicts, worst_first(findings), evidence, skipped, thresholds, details
    ), pairs


def _finding(row: dict[str, Any], thresholds: Thresholds) -> Finding | None:
    name, format = row["name"], table_format(row["format"])

    def finding(kind: str, severity: Any, message: str, advice: str) -> Finding:
        return Finding(kind, severity, f"{name} {message}", advice, name, row["module"], row["op"], format.name)

    if row["mismatched"]:
        overflow = f" ({row['overflow']:,} overflowed)" if row["overflow"] else ""
        message = f"has {counted(row['mismatched'], 'value')} that only one side holds as NaN or infinite{overflow}."
        return finding("mismatch", "unsafe", message, "Look at the op that made it, or at the range of the cast.")
    lossy = row["excess_bits"] > thresholds.max_excess_bits
    stands_out = row["max_abs_error"] > _STEPS_AT_PEAK * row["peak"] * 2.0 ** (1 - format.precision)
    if not row["max_ulp_error"] <= _ROUNDING_STEPS and (lossy or stands_out):
        message = (
            f"differs by more than rounding to {format.name} explains: {row['sqnr_db']:.1f} dB, which is "
            f"{row['excess_bits']:.1f} bits in excess, and errors of up to {row['max_abs_error']:.3g}."
        )
        advice = (
            "The first such tensor is nearest to the cause. If the candidate was computed in a narrower format "
            "than it is stored in, say which."
        )
        unsafe = row["nan"] or row["sqnr_db"] < thresholds.unsafe_sqnr_db
        return finding("divergence", "unsafe" if unsafe else "risky", message, advice)
    if row["nan"]:
        return finding("nan", "unsafe", f"holds {row['nan']:,} NaN on both sides.", "The reference is broken too.")
    if row["inf"] and not row["is_mask"]:
        return finding(
            "inf",
            "unsafe",
            f"is infinite on both sides, in {counted(row['inf'], 'value')}.",
            "The reference is broken too.",
        )
    if lossy and row["max_rel_error"] > 2.0 ** (1 - format.precision):
        message = f"is rounded correctly, but sinks into subnormals, and loses {row['excess_bits']:.1f} bits in excess."
        return finding("underflow", "risky", message, "Keep it in a format with more range, or scale it up.")
    return None
