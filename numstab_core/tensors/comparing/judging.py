"""Puts measured pairs before the rules, as weights or as the activations of a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numstab_core.results.verdicts import Finding, Thresholds, verdict_of
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules import dumps
from numstab_core.rules import pairs as rules
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.activations import along_the_run
from numstab_core.tensors.comparing.matching import Pair

_MOST_DESCRIBED = 5  # tensors, each of which is read whole for it

Judged = tuple[list[dict[str, Any]], list[Finding]]


def judge_weights(measured: list[MeasuredPair], thresholds: Thresholds) -> Judged:
    found = [list(rules.PAIR.findings(rules.PairCase(**vars(each), thresholds=thresholds))) for each in measured]
    rows = [each.row | {"position": at, "verdict": verdict_of(found[at])} for at, each in enumerate(measured)]
    return rows, [finding for own in found for finding in own]


def judge_activations(measured: list[MeasuredPair], pairs: Mapping[str, Pair], thresholds: Thresholds) -> Judged:
    rows, findings, heirs = list[dict[str, Any]](), list[Finding](), []
    fault = None
    for case in along_the_run(measured, pairs, thresholds):
        findings += (own := list(dumps.ACTIVATION.findings(case)))
        inherits = fault is not None and not own and not case.row["sqnr_db"] >= fault.level - dumps.FALL_DB
        heirs += [case.row["name"]] * inherits
        rows.append(case.row | {"position": len(rows), "verdict": Verdict.RISKY if inherits else verdict_of(own)})
        fault = fault or (case if own else None)
    return rows, findings + list(
        dumps.INHERITED_ERRORS.findings(dumps.InheritedErrors(heirs, fault.location)) if fault else ()
    )


def described(findings: list[Finding], pairs: Mapping[str, Pair]) -> list[Finding]:
    first = [finding for finding in findings if finding.kind == rules.divergence.kind][:_MOST_DESCRIBED]
    return [
        replace(f, message=f"{f.message} {pairs[f.name].how_it_differs()}".strip()) if f in first else f
        for f in findings
    ]
