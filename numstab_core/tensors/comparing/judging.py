"""Puts measured pairs before the rules, as weights or as the activations of a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from numstab_core.results.verdicts import Finding, Thresholds, verdict_of
from numstab_core.results.vocabulary import Verdict
from numstab_core.rules import dumps
from numstab_core.rules import pairs as rules
from numstab_core.rules.pairs import MeasuredPair
from numstab_core.tensors.comparing.activations import activation_cases
from numstab_core.tensors.comparing.matching import TensorPair

_MOST_DESCRIBED = 5  # tensors, each of which is read whole for it

RowsAndFindings = tuple[list[dict[str, Any]], list[Finding]]


def judge_weights(measured: list[MeasuredPair], thresholds: Thresholds) -> RowsAndFindings:
    """Judge each pair by itself, as weights that may differ by one rounding."""
    rows = []
    findings: list[Finding] = []
    for position, pair in enumerate(measured):
        pair_findings = list(rules.PAIR.findings(rules.PairCase(**vars(pair), thresholds=thresholds)))
        rows.append(pair.row | {"position": position, "verdict": verdict_of(pair_findings)})
        findings += pair_findings
    return rows, findings


def judge_activations(
    measured: list[MeasuredPair], pairs: Mapping[str, TensorPair], thresholds: Thresholds
) -> RowsAndFindings:
    """Judge the pairs in the order of their run. A tensor that only inherits an earlier fault's error is risky."""
    rows = []
    findings: list[Finding] = []
    inheriting = []
    first_fault = None
    for position, case in enumerate(activation_cases(measured, pairs, thresholds)):
        case_findings = list(dumps.ACTIVATION.findings(case))
        findings += case_findings
        verdict = verdict_of(case_findings)
        if first_fault and not case_findings:
            has_recovered = case.row["sqnr_db"] >= first_fault.level - dumps.FALL_DB  # never, if it is NaN
            if not has_recovered:
                inheriting.append(case.row["name"])
                verdict = Verdict.RISKY
        rows.append(case.row | {"position": position, "verdict": verdict})
        if case_findings and not first_fault:
            first_fault = case
    if first_fault:
        findings += dumps.INHERITED_ERRORS.findings(dumps.InheritedErrors(inheriting, first_fault.location))
    return rows, findings


def describe_divergences(findings: list[Finding], pairs: Mapping[str, TensorPair]) -> list[Finding]:
    """Add to the first few divergences a sentence on how the two tensors differ."""
    to_describe = [finding for finding in findings if finding.kind == rules.divergence.kind][:_MOST_DESCRIBED]
    described = []
    for finding in findings:
        if finding in to_describe:
            finding = replace(finding, message=f"{finding.message} {pairs[finding.name].how_it_differs()}".strip())
        described.append(finding)
    return described
