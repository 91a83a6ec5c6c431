"""Compares two checkpoints or dumps, and names the first tensor that differs by more than rounding."""

from dataclasses import replace
from functools import partial
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent
from numstab_core.files.sources.checkpoint import Checkpoint, Source, open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.formats import Format, parse_format
from numstab_core.numerics.scaled_formats import parse_formats
from numstab_core.results.details import CompareDetails
from numstab_core.results.run import Run, Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of
from numstab_core.results.vocabulary import RunKind
from numstab_core.rules import pairs as rules
from numstab_core.rules.coverage import with_coverage
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.comparing.matching import match
from numstab_core.tensors.comparing.pair_rows import compare_chunk, measured_pair
from numstab_core.tensors.naming import label_all
from numstab_core.tensors.parallel.chunks import HERE, Compute, reduce_chunks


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
    return compare_sources(*sources, computed_in, thresholds, compute, progress)


def compare_sources(
    reference: Source,
    candidate: Source,
    computed_in: Format | None,
    thresholds: Thresholds,
    compute: Compute = HERE,
    progress: Progress = silent,
) -> Run:
    for source in (reference, candidate):
        compute.check(source)
        if len(source.checkpoints) > 1:
            raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Choose one to compare.")
    left, right = (without_bookkeeping(source).checkpoints[0] for source in (reference, candidate))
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
    compared = reduce_chunks(pairs, partial(compare_chunk, computed_in), progress, compute)
    for pair, found in zip(pairs, compared, strict=True):
        measured = measured_pair(pair, found, computed_in, labels[pair.name])
        findings += (own := list(rules.PAIR.findings(rules.PairCase(**vars(measured), thresholds=thresholds))))
        rows.append(measured.row | {"position": len(rows), "verdict": verdict_of(own)})
    first = next((f.name for f in findings if f.kind in (rules.mismatch.kind, rules.divergence.kind)), None)
    findings += rules.MATCHING.findings(rules.Matching(unmatched))
    verdicts = {name: verdict_of(findings, name) for name in dict.fromkeys(row["format"] for row in rows)}
    size = f"{counted(sum(pair.size for pair in pairs), 'value')} of {counted(len(pairs), 'tensor')}"
    skipped = _skipped((reference, left), (candidate, right), {entry.name for entry in unmatched})
    read = f"Compared {'' if unmatched or any(entry.unread for entry in skipped) else 'all '}{size}."
    scope = "Stored values only: no model was run, and integer tensors were not compared."
    evidence = " ".join(dict.fromkeys((read, scope, *reference.notes, *candidate.notes)))
    label, details = f"{candidate.label} against {reference.label}", CompareDetails(first, unmatched).as_dict()
    run = Run(
        RunKind.COMPARE, label, from_rows(rows), verdicts, tuple(findings), evidence, skipped, thresholds, details
    )
    tensors = right.tensors | right.ties | left.tensors | left.ties
    return with_coverage(run, sum(tensors[entry.name].size for entry in unmatched))


def _skipped(
    reference: tuple[Source, Checkpoint], candidate: tuple[Source, Checkpoint], unmatched: set[str]
) -> tuple[Skipped, ...]:
    """Each name once. What one side could not read is already counted, if the other side has it as unmatched."""
    found: dict[str, Skipped] = {}
    for source, checkpoint in (reference, candidate):
        for entry in (*source.left_out, *checkpoint.skipped):
            if entry.name not in checkpoint.ties and entry.unread >= found.setdefault(entry.name, entry).unread:
                found[entry.name] = entry
    return tuple(replace(entry, unread=0) if entry.name in unmatched else entry for entry in found.values())
