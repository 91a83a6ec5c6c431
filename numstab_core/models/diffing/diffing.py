"""Runs two models on the same inputs: a verdict from their outputs, and each module that is to blame."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import CPU, Effort
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, part_of, silent
from numstab_core.execution.schemes import activations_name
from numstab_core.execution.tally import pooled
from numstab_core.models.diffing.asking import check_question
from numstab_core.models.diffing.candidates import Candidate, candidate_from, itself_as_candidate
from numstab_core.models.diffing.measuring import measure_modules
from numstab_core.models.diffing.outputs import Swept, run_both
from numstab_core.models.diffing.report import judged
from numstab_core.models.diffing.sides import as_it_is
from numstab_core.models.inputs.prompt import Place, Prompt
from numstab_core.models.loading.resolve import resolve
from numstab_core.models.loading.subject import Subject
from numstab_core.models.tasks.registry import Judging
from numstab_core.numerics.formats import Format
from numstab_core.numerics.scaled_formats import parse_target
from numstab_core.results.details import CompareDetails, OutputScore
from numstab_core.results.figures import score_text
from numstab_core.results.run import Run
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
        tallies = (swept := run_both(subject, reference, other, part_of(progress, 0, _SWEEP_SHARE))).tallies
        outcome = subject.task.outcome(tallies)
        harms = [pooled([tally]).harm for tally in tallies]
        worst = max(range(len(harms)), key=lambda place: (harms[place], subject.positions[place]))
        progress(_SWEEP_SHARE, "Giving each module the reference's input")
        measured, unknown = measure_modules(subject, reference, other, subject.batches[worst], renames, swept.tape)
    output = Output(outcome, Thresholds(), other.format)
    severity = Severity.of(OUTPUT.verdict(output))
    rows, findings = judged(measured, other.side.precision.narrow, other.format, severity)
    first = next((f.name for f in findings if f.kind in (ports.other_mathematics.kind, ports.fewer_bits.kind)), None)
    findings += _of_the_output(output, other, rows, swept, is_explained=first is not None or bool(unknown))
    details = CompareDetails(first, measured.unmatched, output=OutputScore.of(outcome))
    evidence = (
        f"{outcome.extent}, against the reference in fp32, on CPU.",
        *_about(other),
        f"{counted(len(rows), 'pair')} of modules each got the reference's input, on input {worst + 1:,}"
        + f", the worst of {len(tallies):,}" * (len(tallies) > 1)
        + ".",
        *filter(None, [other.note]),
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
        (*subject.unread, *other.unread, *swept.skipped, *unknown),
        details=details.as_dict(),
    )
    return with_coverage(run)


def _of_the_output(
    output: Output, candidate: Candidate, rows: list[dict[str, Any]], swept: Swept, is_explained: bool
) -> list[Finding]:
    severity, outcome = Severity.of(OUTPUT.verdict(output)), output.outcome
    if outcome.status is Status.REFERENCE_NOT_FINITE:
        return [OUTPUT.choose(output)]
    figures = f"it raises {swept.raised.rstrip('.')}" if swept.raised else score_text(OutputScore.of(outcome), {})
    figures += ", {} for the reference's {}".format(*outcome.shapes) if outcome.shapes else ""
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
        swept.other_integers / max(swept.integers, 1),
    )
    return list(ports.PORT_OUTPUT.findings(case))[:1]


def _about(candidate: Candidate) -> list[str]:
    precision = candidate.side.precision
    if not candidate.quantised_in:
        return [f"The candidate ran in {precision.format}."]
    declared = {own.inputs.format for own in precision.layers.values() if own.inputs}
    inputs = sorted(activations_name(parse_target(name)) for name in declared)
    activations = f"with the activations in {listed(inputs)} that it declares" if inputs else "with wide activations"
    formats = listed(candidate.quantised_in)
    return [f"The candidate's {formats} ran in {precision.format}, as the values that it stands for, {activations}."]
