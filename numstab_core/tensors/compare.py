"""Compares two checkpoints or dumps, and names the first tensor that differs by more than rounding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted
from numstab_core.base.progress import Progress, silent
from numstab_core.files.sources.checkpoint import Checkpoint, Source, open_source
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.formats import Format, parse_format
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.results.details import CompareDetails
from numstab_core.results.run import Run
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Thresholds, verdict_of
from numstab_core.results.vocabulary import Role, RunKind
from numstab_core.rules import pairs as rules
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.dump_thresholds import ONE_ROUNDING_ULP
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.comparing.activations import are_activations, detect_compute_format
from numstab_core.tensors.comparing.beyond_floats import integer_pairs, unmeasured_activations
from numstab_core.tensors.comparing.judging import describe_divergences, judge_activations, judge_weights
from numstab_core.tensors.comparing.matching import TensorPair, match_tensors, parse_map
from numstab_core.tensors.comparing.ordering import inferred_order, keeps_its_order
from numstab_core.tensors.comparing.pair_rows import compare_chunk, measured_pair, with_worst_slices
from numstab_core.tensors.naming import label_all
from numstab_core.tensors.parallel.chunks import LOCAL_THREADS, ComputeOptions, reduce_chunks

TREATMENTS = ("weights", "activations")
_MEANINGS = {
    "weights": "weights, which may differ by one rounding",
    "activations": "activations, in which error builds up, so the noise was estimated from the run",
}


@dataclass(frozen=True)
class CompareOptions:
    """The checked options of a comparison, as `parse_compare_options` makes them from what the user gave."""

    computed_in: Format | None  # the candidate's format while it ran, if it is stored wider
    treat_as: str | None  # one of TREATMENTS, or None to tell from the tensors
    renames: dict[str, str]  # parts of names to replace before the two sides are matched


def parse_compare_options(
    format: str | None, treat_as: str | None, renames: Mapping[str, str] | Iterable[str] | None
) -> CompareOptions:
    """Check and parse the options of a comparison. Raises NumstabError for a bad one."""
    if treat_as not in (None, *TREATMENTS):
        raise NumstabError(f"treat_as must be {' or '.join(TREATMENTS)}, not {treat_as!r}.")
    return CompareOptions(parse_format(format) if format else None, treat_as, parse_map(renames))


def compare(
    reference: Any,
    candidate: Any,
    *,
    format: str | None = None,
    treat_as: str | None = None,
    map: Mapping[str, str] | Iterable[str] | None = None,
    max_excess_bits: float = Thresholds.max_excess_bits,
    untyped: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Run:
    """Match the tensors of two sources by name, and measure the candidate's against the reference's.

    Each is anything that `scan` takes. `format` is what the candidate was computed in, if it is stored wider.
    `treat_as` says that they are "weights", which may differ by one rounding, or "activations", in which error builds
    up; by default their names and shapes tell. `map` replaces parts of either side's names.
    """
    options = parse_compare_options(format, treat_as, map)
    thresholds = Thresholds(max_excess_bits=max_excess_bits)
    compute = ComputeOptions(workers, scheduler)
    read_options = ReadOptions(parse_formats(untyped) if untyped else (), progress)
    reference_source = open_source(reference, read_options)
    candidate_source = open_source(candidate, read_options)
    return compare_sources(reference_source, candidate_source, options, thresholds, compute, progress)


def compare_sources(
    reference: Source,
    candidate: Source,
    options: CompareOptions,
    thresholds: Thresholds,
    compute: ComputeOptions = LOCAL_THREADS,
    progress: Progress = silent,
) -> Run:
    """Compare two sources that are already open: pair their tensors, measure each pair, and judge them in order."""
    for source in (reference, candidate):
        compute.check(source)
        if len(source.checkpoints) > 1:
            raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Choose one to compare.")
    left, right = (without_bookkeeping(source).checkpoints[0] for source in (reference, candidate))
    pairs, unmatched = match_tensors(left, right, options.renames)
    if not pairs:
        raise NumstabError(
            f"{reference.label} and {candidate.label} have no tensor of the same name and shape. "
            f"For example, {unmatched[0].name}: {unmatched[0].reason}; {unmatched[-1].name}: {unmatched[-1].reason}."
        )
    as_activations = options.treat_as == "activations" if options.treat_as else are_activations(pairs)
    measured = _measure_pairs(pairs, options.computed_in, as_activations, compute, progress)
    order, is_order_inferred = _order(measured, as_activations, left, right, pairs)
    if as_activations and not options.treat_as and _is_a_cast(pairs, measured):
        as_activations = False  # no run made the candidate, so no error has built up
    treated_as = "activations" if as_activations else "weights"

    in_order = [measured[name] for name in order]
    pairs_by_name = {pair.name: pair for pair in pairs}
    if as_activations:
        rows, findings = judge_activations(in_order, pairs_by_name, thresholds)
    else:
        rows, findings = judge_weights(with_worst_slices(in_order, pairs_by_name, compute), thresholds)
    fault_kinds = (rules.mismatch.kind, rules.divergence.kind)
    first_fault = next((finding.name for finding in findings if finding.kind in fault_kinds), None)
    findings = describe_divergences(findings, pairs_by_name)
    findings += rules.MATCHING.findings(rules.UnmatchedTensors(unmatched))
    findings += rules.INTEGERS.findings(*integer_pairs(left, right, options.renames))
    format_names = dict.fromkeys(row["format"] for row in rows)

    skipped = _skipped((reference, left), (candidate, right), {entry.name for entry in unmatched})
    skipped += unmeasured_activations(left, right)
    is_complete = not unmatched and not any(entry.unread for entry in skipped)
    sentences = _evidence(pairs, treated_as, options, is_complete=is_complete, is_order_inferred=is_order_inferred)
    run = Run(
        kind=RunKind.COMPARE,
        source=f"{candidate.label} against {reference.label}",
        table=from_rows(rows),
        verdicts={name: verdict_of(findings, name) for name in format_names},
        findings=tuple(findings),
        evidence=" ".join(dict.fromkeys((*sentences, *reference.notes, *candidate.notes))),
        skipped=skipped,
        thresholds=thresholds,
        details=CompareDetails(first_fault, unmatched, treated_as, is_order_inferred).as_dict(),
    )
    tensors = right.tensors | right.ties | left.tensors | left.ties
    unmatched_values = sum(tensors[entry.name].size if entry.name in tensors else 1 for entry in unmatched)
    return with_coverage(run, unmatched_values)


def _evidence(
    pairs: list[TensorPair], treated_as: str, options: CompareOptions, *, is_complete: bool, is_order_inferred: bool
) -> list[str]:
    """The sentences that say what was compared, and what was assumed."""
    size = f"{counted(sum(pair.size for pair in pairs), 'value')} of {counted(len(pairs), 'tensor')}"
    sentences = [
        f"Compared {'all ' if is_complete else ''}{size}.",
        f"They were {'judged as' if options.treat_as else 'taken for'} {_MEANINGS[treated_as]}.",
    ]
    if is_order_inferred:
        sentences.append("Neither side keeps their order, so that was inferred from their names and errors.")
    sentences.append("Stored values only: no model was run.")
    return sentences


def _measure_pairs(
    pairs: list[TensorPair],
    computed_in: Format | None,
    as_activations: bool,
    compute: ComputeOptions,
    progress: Progress,
) -> dict[str, MeasuredPair]:
    """Measure each pair, and return them by name in layer order."""
    references = [pair.reference for pair in pairs]
    if as_activations:
        references = [replace(tensor, role=Role.ACTIVATION) for tensor in references]
    labels = label_all(references)
    run_formats = {pair.name: computed_in for pair in pairs}
    if as_activations and not computed_in:  # the values themselves may show what they were computed in
        run_formats = {pair.name: detect_compute_format(pair) for pair in pairs}
    comparisons = reduce_chunks(pairs, partial(compare_chunk, computed_in), progress, compute)
    measured = {
        pair.name: measured_pair(pair, comparison, run_formats[pair.name], labels[pair.name])
        for pair, comparison in zip(pairs, comparisons, strict=True)
    }
    return {name: measured[name] for name in labels}


def _is_a_cast(pairs: list[TensorPair], measured: dict[str, MeasuredPair]) -> bool:
    """Whether the candidate is just the reference, rounded once to another format."""
    formats_differ = all(pair.candidate.format != pair.reference.format for pair in pairs)
    return formats_differ and all(pair.row["max_ulp_error"] <= ONE_ROUNDING_ULP for pair in measured.values())


def _order(
    measured: dict[str, MeasuredPair],
    as_activations: bool,
    left: Checkpoint,
    right: Checkpoint,
    pairs: list[TensorPair],
) -> tuple[list[str], bool]:
    """Choose the order in which the pairs are judged. Returns the reference's names, and whether it was inferred."""
    left_names = {pair.name: pair.name for pair in pairs}
    right_names = {pair.candidate.name: pair.name for pair in pairs}
    for side, reference_names in ((left, left_names), (right, right_names)):
        stored = [name for name in side.tensors | side.ties if name in reference_names]
        if len(stored) == len(pairs) and keeps_its_order(side, stored) and (as_activations or side is left):
            return [reference_names[name] for name in stored], False
    if as_activations:
        return inferred_order({name: pair.row["sqnr_db"] for name, pair in measured.items()}), len(pairs) > 1
    return list(measured), False


def _skipped(
    reference: tuple[Source, Checkpoint], candidate: tuple[Source, Checkpoint], unmatched: set[str]
) -> tuple[Skipped, ...]:
    """List what either side skipped, each name once.

    What one side could not read is already counted, if the other side has it as unmatched.
    """
    by_name: dict[str, Skipped] = {}
    for source, checkpoint in (reference, candidate):
        for entry in (*source.left_out, *checkpoint.skipped):
            if entry.name in checkpoint.ties:
                continue
            if entry.name not in by_name or entry.unread >= by_name[entry.name].unread:
                by_name[entry.name] = entry
    return tuple(replace(entry, unread=0) if entry.name in unmatched else entry for entry in by_name.values())
