"""Runs two models on the same inputs: a verdict from their outputs, and each module that is to blame."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, Effort
from numstab_core.backends.torch.runner import TorchRunner
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.execution.tally import Tally, check_scorable, pooled
from numstab_core.models.diffing.asking import check_question
from numstab_core.models.diffing.candidates import Candidate, candidate_from, itself_as_candidate
from numstab_core.models.diffing.costs import with_costs
from numstab_core.models.diffing.isolating import Isolation
from numstab_core.models.diffing.report import Measured, judged, name_of
from numstab_core.models.diffing.sides import Side, as_it_is
from numstab_core.models.inputs.prompt import Place, Prompt
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.loading.subject import Subject
from numstab_core.models.tasks.picking import numbers_in
from numstab_core.models.tasks.registry import Judging
from numstab_core.numerics.formats import FP32, Format
from numstab_core.numerics.measures import plain_rounding_db
from numstab_core.results.details import CompareDetails, OutputScore, Unmatched
from numstab_core.results.figures import score_text
from numstab_core.results.run import Run, Skipped
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_verdict
from numstab_core.results.vocabulary import RunKind, Severity, Status
from numstab_core.rules import ports
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.outputs import OUTPUT, Output
from numstab_core.rules.rule import Location
from numstab_core.tensors.comparing.matching import parse_map

DIFFING = Effort()
_SWEEP_SHARE = 0.5  # of the progress bar


def diff(
    reference: Any,
    candidate: Any = None,
    inputs: Any = None,
    *,
    format: str | None = None,
    map: Mapping[str, str] | Iterable[str] | None = None,
    itself: str | None = None,
    data: Place | Sequence[Place] | None = None,
    output_kind: str | None = None,
    progress: Progress = silent,
) -> Run:
    """Run two models on the same inputs, and name each module of the candidate that computes something else.

    `reference` and `inputs` are as for `trace`. `candidate` is such a model too, or a quantised checkpoint. It runs in
    its own types, or in `format`. `map` replaces parts of either side's module names. Without a candidate, `itself`
    runs the reference with another "attention" kernel, "batched" with padding, or "cached".

        run = diff(model, port, torch.randn(8, 16))
        print(run.verdict, run.details["first_divergence"])
    """
    in_format, renames = check_question(candidate is not None, itself, format), parse_map(map)
    subject = resolve(reference, Prompt(inputs, data=data), Judging(output_kind), DIFFING, progress)
    with isolated(CPU):
        other = None if candidate is None else candidate_from(candidate, subject, progress)
    return diff_subject(subject, other, itself, in_format, renames, progress)


def diff_subject(
    subject: Subject,
    candidate: Candidate | None,
    itself: str | None,
    format: Format | None,
    renames: Mapping[str, str],
    progress: Progress,
) -> Run:
    with isolated(CPU):
        reference = as_it_is(subject.model).widened()
        other = (candidate or itself_as_candidate(subject, reference, itself)).in_format(format)
        tallies, raised = _swept(subject, reference, other, part_of(progress, 0, _SWEEP_SHARE))
        outcome = subject.task.outcome(tallies)
        harms = [pooled([tally]).harm for tally in tallies]
        worst = max(range(len(harms)), key=lambda place: (harms[place], subject.positions[place]))
        progress(_SWEEP_SHARE, "Giving each module the reference's input")
        measured, unknown = _isolated(subject, reference, other, subject.batches[worst], renames)
    output = Output(outcome, Thresholds(), other.format)
    severity = Severity.of(OUTPUT.verdict(output))
    rows, findings = judged(measured, other.side.precision.narrow, other.format, severity)
    first = next((f.name for f in findings if f.kind in (ports.other_mathematics.kind, ports.fewer_bits.kind)), None)
    findings += _of_the_output(output, other, rows, raised, is_explained=first is not None or bool(unknown))
    details = CompareDetails(first, measured.unmatched, output=OutputScore.of(outcome))
    evidence = (
        f"{outcome.extent}, against the reference in fp32, on CPU.",
        *_about(other),
        f"{counted(len(rows), 'pair')} of modules each got the reference's input, on {subject.label_of(worst)!r}"
        + f", the worst of {len(tallies):,} inputs" * (len(tallies) > 1)
        + ".",
        *subject.notes,
        "Other inputs were not checked.",
    )
    run = Run(
        RunKind.COMPARE,
        f"{other.label} against {subject.label}" if candidate else other.label,
        from_rows(rows),
        {other.format: worst_verdict([severity.verdict, verdict_of(findings)])},
        tuple(findings),
        " ".join(evidence),
        (*subject.unread, *other.unread, *unknown),
        details=details.as_dict(),
    )
    return with_coverage(run)


def _swept(subject: Subject, reference: Side, candidate: Candidate, progress: Progress) -> tuple[list[Tally], str]:
    """With what the candidate raised, if anything."""
    tallies, raised = list[Tally](), ""
    for number, batch in enumerate(subject.batches):
        progress(number / len(subject.batches), f"Running both on input {number + 1:,} of {len(subject.batches):,}")
        try:
            expected = reference.run(batch)
        except Exception as error:
            raise NumstabError(f"The reference fails on input {number + 1:,}: {one_line(error)}") from error
        try:
            expected, found = _alike(expected, candidate.side.run(batch))
        except NumstabError:
            raise
        except Exception as error:
            raised, found = raised or one_line(error), None
        check_scorable((scorer := subject.task.scorer([expected], [batch])).extent)
        if not scorer.finite or found is None:
            tallies += scorer.unscored(Status.RAISED if scorer.finite else Status.REFERENCE_NOT_FINITE)
        else:
            tallies += scorer.tally([found])
    return tallies, raised


def _alike(expected: Any, found: Any) -> tuple[Any, Any]:
    """A port may return its outputs under other names, or only the main one."""
    ours, theirs = numbers_in(expected), numbers_in(found)
    if [name for name, _ in ours] == [name for name, _ in theirs] or not ours or not theirs:
        return expected, found if found is not None else ()
    if shared := dict(ours).keys() & dict(theirs).keys() - {""}:
        return {n: v for n, v in ours if n in shared}, {n: v for n, v in theirs if n in shared}
    pairs = [(name or str(place), x, y) for place, ((name, x), (_, y)) in enumerate(zip(ours, theirs, strict=False))]
    pairs = [(name, x, y.view(x.shape) if x.squeeze().shape == y.squeeze().shape else y) for name, x, y in pairs]
    pairs = pairs[:1] + [(name, x, y) for name, x, y in pairs[1:] if x.shape == y.shape]
    return {name: x for name, x, _ in pairs}, {name: y for name, _, y in pairs}


def _isolated(
    subject: Subject, reference: Side, candidate: Candidate, batch: Batch, renames: Mapping[str, str]
) -> tuple[Measured, tuple[Skipped, ...]]:
    """What could not be told is unknown, and so never fine."""
    side, format, measured = candidate.side, candidate.side.precision.narrow, Measured()
    try:
        isolation = Isolation(reference, side, batch, renames, bool(candidate.quantised_in))
        faults = {fault.pairing.ours.key: fault for fault in isolation.faults()}
        cancelling = {name for name, _ in isolation.unforced}
        theirs, ours = (isolation.outside(cancelling, each) for each in (isolation.partners, isolation.with_itself))
        pairings = {key: own for key, own in isolation.pairings.items() if key[0] in ours.known}
        measured = Measured(pairings | isolation.unforced, faults, unmatched=_unmatched(isolation))
        if candidate.quantised_in:
            runner = TorchRunner(subject, CPU).with_batches([batch])
            return replace(measured, as_it_is=with_costs(isolation, side, runner, subject.task)), ()
        if format is FP32 and not isolation.has_narrowed:
            return measured, ()
        measured = replace(measured, as_it_is=isolation.forced(side, theirs).pairings)
        limit = min(plain_rounding_db(format), ports.FLOOR_DB) - ports.NOTABLE_DB
        if doubtful := [
            key for key, own in measured.as_it_is.items() if own.worst.sqnr_db < limit and key not in faults
        ]:
            narrow = reference if format is FP32 else reference.in_format(format, side.precision.recipe)
            measured = replace(measured, reference_as_narrow=isolation.forced(narrow, ours, until=doubtful).pairings)
    except NumstabError:
        raise
    except Exception as error:
        return measured, (
            Skipped("Each module by itself", f"running it raised {one_line(error).rstrip('.')}", unread=1),
        )
    return measured, ()


def _unmatched(isolation: Isolation) -> list[Unmatched]:
    theirs = {pairing.theirs[0] for pairing in isolation.pairings.values()}
    ours = [key for key, call in isolation.tape.recorded.items() if key not in isolation.pairings and call.results]
    return [
        *(Unmatched(name_of(key), "only in the reference") for key in ours if key[0]),
        *(Unmatched(name, "only in the candidate") for name in isolation.their_calls if name and name not in theirs),
    ]


def _of_the_output(
    output: Output, candidate: Candidate, rows: list[dict[str, Any]], raised: str, is_explained: bool
) -> list[Finding]:
    severity, outcome = Severity.of(OUTPUT.verdict(output)), output.outcome
    if outcome.status is Status.REFERENCE_NOT_FINITE:
        return [OUTPUT.choose(output)]
    figures = f"it raises {raised.rstrip('.')}" if raised else score_text(OutputScore.of(outcome), {})
    by_harm = sorted(
        rows, key=lambda row: (-row["share"] if row["share"] >= 0 else 0, row["sqnr_db"] >= -1e9, row["sqnr_db"])
    )
    case = ports.PortOutput(
        Location(format=output.format),
        severity,
        outcome.status,
        figures,
        is_explained,
        bool(candidate.quantised_in),
        by_harm[0]["name"] if rows else "",
    )
    return list(ports.PORT_OUTPUT.findings(case))[:1]


def _about(candidate: Candidate) -> list[str]:
    precision = candidate.side.precision
    if not candidate.quantised_in:
        return [f"The candidate ran in {precision.format}."]
    inputs = sorted(
        {own.inputs.format.replace(":channel", ":token") for own in precision.layers.values() if own.inputs}
    )
    activations = f"with the activations in {listed(inputs)} that it declares" if inputs else "with wide activations"
    formats = listed(candidate.quantised_in)
    return [f"The candidate's {formats} ran in {precision.format}, as the values that it stands for, {activations}."]
