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
from numstab_core.results.run import Run, Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Thresholds, verdict_of
from numstab_core.results.vocabulary import Role, RunKind
from numstab_core.rules import pairs as rules
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.bookkeeping import without_bookkeeping
from numstab_core.tensors.comparing.activations import are_activations, held_in
from numstab_core.tensors.comparing.judging import described, judge_activations, judge_weights
from numstab_core.tensors.comparing.matching import Pair, match, parse_map
from numstab_core.tensors.comparing.ordering import inferred_order, keeps_its_order
from numstab_core.tensors.comparing.pair_rows import compare_chunk, measured_pair
from numstab_core.tensors.naming import label_all
from numstab_core.tensors.parallel.chunks import HERE, Compute, reduce_chunks

TREATMENTS = ("weights", "activations")
_MEANINGS = {
    "weights": "weights, which may differ by one rounding",
    "activations": "activations, in which error builds up, so the noise was estimated from the run",
}


@dataclass(frozen=True)
class Manner:
    computed_in: Format | None
    treat_as: str | None
    renames: dict[str, str]


def manner_of(format: str | None, treat_as: str | None, renames: Mapping[str, str] | Iterable[str] | None) -> Manner:
    if treat_as not in (None, *TREATMENTS):
        raise NumstabError(f"treat_as must be {' or '.join(TREATMENTS)}, not {treat_as!r}.")
    return Manner(parse_format(format) if format else None, treat_as, parse_map(renames))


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
    manner, thresholds = manner_of(format, treat_as, map), Thresholds(max_excess_bits)
    compute, options = Compute(workers, scheduler), ReadOptions(parse_formats(untyped) if untyped else (), progress)
    sources = open_source(reference, options), open_source(candidate, options)
    return compare_sources(*sources, manner, thresholds, compute, progress)


def compare_sources(
    reference: Source,
    candidate: Source,
    manner: Manner,
    thresholds: Thresholds,
    compute: Compute = HERE,
    progress: Progress = silent,
) -> Run:
    for source in (reference, candidate):
        compute.check(source)
        if len(source.checkpoints) > 1:
            raise NumstabError(f"{source.label} holds {len(source.checkpoints)} steps. Choose one to compare.")
    left, right = (without_bookkeeping(source).checkpoints[0] for source in (reference, candidate))
    pairs, unmatched = match(left, right, manner.renames)
    if not pairs:
        raise NumstabError(
            f"{reference.label} and {candidate.label} have no tensor of the same name and shape. "
            f"For example, {unmatched[0].name}: {unmatched[0].reason}; {unmatched[-1].name}: {unmatched[-1].reason}."
        )
    treated_as = manner.treat_as or TREATMENTS[are_activations(pairs)]
    of_a_run = treated_as == "activations"
    measured = _measured(pairs, manner.computed_in, of_a_run, compute, progress)
    order, is_inferred = _order(measured, of_a_run, left, right, pairs)
    if of_a_run and not manner.treat_as and _is_a_cast(pairs, measured):  # no run made it, so nothing has built up
        of_a_run, treated_as = False, "weights"
    in_order, by_name = [measured[name] for name in order], {pair.name: pair for pair in pairs}
    rows, findings = (
        judge_activations(in_order, by_name, thresholds) if of_a_run else judge_weights(in_order, thresholds)
    )
    first = next((f.name for f in findings if f.kind in (rules.mismatch.kind, rules.divergence.kind)), None)
    findings = described(findings, by_name)
    findings += rules.MATCHING.findings(rules.UnmatchedTensors(unmatched))
    verdicts = {name: verdict_of(findings, name) for name in dict.fromkeys(row["format"] for row in rows)}
    size = f"{counted(sum(pair.size for pair in pairs), 'value')} of {counted(len(pairs), 'tensor')}"
    skipped = _skipped((reference, left), (candidate, right), {entry.name for entry in unmatched})
    read = f"Compared {'' if unmatched or any(entry.unread for entry in skipped) else 'all '}{size}."
    scope = "Stored values only: no model was run, and integer tensors were not compared."
    inferred = ["Neither side keeps their order, so that was inferred from their names and errors."] * is_inferred
    assumed = f"They were {'judged as' if manner.treat_as else 'taken for'} {_MEANINGS[treated_as]}."
    evidence = " ".join(dict.fromkeys((read, assumed, *inferred, scope, *reference.notes, *candidate.notes)))
    label, details = (
        f"{candidate.label} against {reference.label}",
        CompareDetails(first, unmatched, treated_as, is_inferred).as_dict(),
    )
    run = Run(
        RunKind.COMPARE, label, from_rows(rows), verdicts, tuple(findings), evidence, skipped, thresholds, details
    )
    tensors = right.tensors | right.ties | left.tensors | left.ties
    return with_coverage(run, sum(tensors[entry.name].size if entry.name in tensors else 1 for entry in unmatched))


def _measured(
    pairs: list[Pair], computed_in: Format | None, of_a_run: bool, compute: Compute, progress: Progress
) -> dict[str, MeasuredPair]:
    """In layer order. A run's values may show what they were computed in."""
    labels = label_all(
        [replace(pair.reference, role=Role.ACTIVATION) if of_a_run else pair.reference for pair in pairs]
    )
    held = {pair.name: computed_in or (held_in(pair) if of_a_run else None) for pair in pairs}
    compared = reduce_chunks(pairs, partial(compare_chunk, computed_in), progress, compute)
    found = {
        p.name: measured_pair(p, own, held[p.name], labels[p.name]) for p, own in zip(pairs, compared, strict=True)
    }
    return {name: found[name] for name in labels}


def _is_a_cast(pairs: list[Pair], measured: dict[str, MeasuredPair]) -> bool:
    is_narrower = all(pair.candidate.format != pair.reference.format for pair in pairs)
    return is_narrower and all(each.row["max_ulp_error"] <= 0.5 for each in measured.values())


def _order(
    measured: dict[str, MeasuredPair], of_a_run: bool, left: Checkpoint, right: Checkpoint, pairs: list[Pair]
) -> tuple[list[str], bool]:
    """The reference's names, and whether a run's order had to be inferred."""
    for side, ours in ((left, {p.name: p.name for p in pairs}), (right, {p.candidate.name: p.name for p in pairs})):
        stored = [name for name in side.tensors | side.ties if name in ours]
        if len(stored) == len(pairs) and keeps_its_order(side, stored) and (of_a_run or side is left):
            return [ours[name] for name in stored], False
    if of_a_run:
        return inferred_order({name: each.row["sqnr_db"] for name, each in measured.items()}), len(pairs) > 1
    return list(measured), False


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
