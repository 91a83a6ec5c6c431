"""Makes the Run of a diff, from its outputs and from what its modules or nodes have shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numstab_core.analyses.diff.output_matching import Swept
from numstab_core.engine.batch_metrics import pooled
from numstab_core.models.sources.subject import EvalSet
from numstab_core.results.details import CompareDetails, OutputScore, Unmatched
from numstab_core.results.run import Run, Skipped
from numstab_core.results.showing.figures import score_text
from numstab_core.results.table import from_rows
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_verdict
from numstab_core.results.vocabulary import RunKind, Severity, Status
from numstab_core.results.wording import module_text
from numstab_core.rules import ports
from numstab_core.rules.coverage import with_coverage
from numstab_core.rules.outputs import OUTPUT, Output
from numstab_core.rules.rule import Location
from numstab_core.rules.task_measures import beyond_limits

_PARTING = (ports.other_mathematics.kind, ports.fewer_bits.kind, ports.overflows.kind)


@dataclass(frozen=True)
class Explanation:
    rows: Sequence[dict[str, Any]] = ()
    findings: Sequence[Finding] = ()
    evidence: tuple[str, ...] = ()
    unread: tuple[Skipped, ...] = ()
    unmatched: Sequence[Unmatched] = ()
    is_quantised: bool = False
    is_unknown: bool = False  # the modules could not be judged
    clears_all: bool = True  # without a finding, it shows that nothing computes anything else


def as_run(
    subject: EvalSet, source: str, format: str, swept: Swept, explain: Callable[[Severity, int], Explanation]
) -> Run:
    """`explain` gets the output's severity and the place of the worst batch."""
    outcome, harms = subject.task.outcome(swept.tallies), [pooled([tally]).harm for tally in swept.tallies]
    output = Output(outcome, Thresholds(), format)
    severity = Severity.of(OUTPUT.verdict(output))
    found = explain(severity, max(range(len(harms)), key=lambda place: (harms[place], subject.positions[place])))
    first = next((finding.name for finding in found.findings if finding.kind in _PARTING), None)
    findings = (*found.findings, *_of_the_output(output, found, swept, first is not None or found.is_unknown))
    details = CompareDetails(first, list(found.unmatched), output=OutputScore.of(outcome), made_up=subject.is_made_up)
    evidence = (
        f"{outcome.extent}, against the reference in fp32, on CPU.",
        *found.evidence,
        *subject.notes,
        "Other inputs were not checked.",
    )
    run = Run(
        RunKind.COMPARE,
        source,
        from_rows(found.rows),
        {format: worst_verdict([severity.verdict, verdict_of(findings)])},
        findings,
        " ".join(evidence),
        (*subject.unread, *found.unread, *swept.skipped),
        details=details.as_dict(),
    )
    return with_coverage(run)


def _of_the_output(output: Output, found: Explanation, swept: Swept, is_explained: bool) -> list[Finding]:
    severity, outcome = Severity.of(OUTPUT.verdict(output)), output.outcome
    if outcome.status is Status.REFERENCE_NOT_FINITE:
        return [OUTPUT.choose(output)]
    figures = f"it raises {swept.raised.rstrip('.')}" if swept.raised else score_text(OutputScore.of(outcome), {})
    figures += ", {} for the reference's {}".format(*outcome.shapes) if outcome.shapes else ""
    figures += "".join(f". {each.sentence[:-1]}" for each in beyond_limits(outcome.metrics, output.thresholds)[:1])
    by_harm = sorted(
        found.rows, key=lambda row: (-row["share"] if row["share"] >= 0 else 0, row["sqnr_db"] >= -1e9, row["sqnr_db"])
    )
    case = ports.PortOutput(
        Location(format=output.format),
        severity,
        outcome.status,
        figures,
        is_explained,
        found.is_quantised,
        module_text(by_harm[0]["name"]) if by_harm else "",
        swept.other_integers / max(swept.integers, 1),
        found.clears_all,
    )
    return list(ports.PORT_OUTPUT.findings(case))[:1]
