"""Combines what each test of the stability suite found on each input into the report's results and findings."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from numstab_core.analyses.stability.stability_report import TESTS, CheckResult, LayerFinding, TestResult
from numstab_core.base.phrases import counted
from numstab_core.results.vocabulary import Severity

ResultsByInput = Mapping[str, Mapping[str, CheckResult]]  # by the input's label, and then by the test's name

# How a metric is combined over the inputs. Any other is the maximum.
_COMBINE_METRIC: dict[str, Callable[[Any], Any]] = {
    "successful_passes": np.sum,
    "min_norm": np.min,
    "finite": np.min,
    "output_variance": np.mean,
    "mean_variance": np.mean,
    "mean_relative_error": np.mean,
    "mean": np.mean,
}


@dataclass(frozen=True)
class _Summary:
    """The sentence that gives a test's figures."""

    template: str
    metrics: tuple[str, ...]  # that fill the template, in order


_SUMMARIES = {
    "parameters": _Summary(
        "Parameters: {:,.0f}, with {:,.0f} NaN, {:,.0f} infinite and {:,.0f} extreme.",
        metrics=("total", "nan", "inf", "extreme"),
    ),
    "forward": _Summary(
        "The output was finite in {:.0f} of the runs. The output's variance is {:.3g}.",
        metrics=("successful_passes", "output_variance"),
    ),
    "activations": _Summary(
        "The peak is {:.3g}. Ops that overflow: {:.0f}. Ops that underflow: {:.0f}.",
        metrics=("peak", "overflow", "underflow"),
    ),
    "precision": _Summary(
        "fp32 is within {:.2g} of float64, and repeats to within {:.2g}.",
        metrics=("max_relative_error", "repeat_error"),
    ),
    "loss": _Summary(
        "Under small perturbations the loss varies by {:.2g} of itself.", metrics=("coefficient_of_variation",)
    ),
    "gradients": _Summary("The layers' gradient norms run from {:.3g} to {:.3g}.", metrics=("min_norm", "max_norm")),
}


def combine_test(test: str, by_input: ResultsByInput) -> TestResult:
    """One test's result over all inputs. It passes if it passed on each, and its score is their mean."""
    results = [by_test[test] for by_test in by_input.values()]
    failures = [result for result in results if not result.passed]
    metrics = _combined_metrics(results)

    sentences = []
    if metrics:
        summary = _SUMMARIES[test]
        figures = [metrics[name] for name in summary.metrics]
        if not failures or all(map(math.isfinite, figures)):  # a failure's own sentence tells of a NaN
            sentences.append(summary.template.format(*figures))
    unreached = int(metrics.get("unreached", 0))
    if unreached:
        sentences.append(f"No gradient at all reaches {counted(unreached, 'layer')}: unused, or behind a detach.")
    if failures:
        findings = failures[0].findings
        cause = findings[0].message if findings else "It could not run, as the forward pass raised."
        if test == "parameters":  # which depend on no input
            sentences.append(cause)
        else:
            sentences.append(f"Fails on {len(failures)} of {counted(len(results), 'input')}: {cause}")

    score = float(np.mean([result.score for result in results]))
    return TestResult(passed=not failures, score=score, message=" ".join(sentences), metrics=metrics)


def _combined_metrics(results: list[CheckResult]) -> dict[str, float]:
    measured = [result.metrics for result in results if result.metrics]
    if not measured:
        return {}
    combined = {}
    with np.errstate(all="ignore"):
        for name in measured[0]:
            combine = _COMBINE_METRIC.get(name, np.max)
            combined[name] = float(combine([metrics[name] for metrics in measured]))
    return combined


def distinct_findings(of_parameters: CheckResult, by_input: ResultsByInput) -> tuple[LayerFinding, ...]:
    """All findings, the worst first. Each names the first input that showed it, and is not repeated for others.

    A module has at most one finding of a kind, except that each parameter and each op's activation has its own.
    """
    firsts: dict[tuple[str, str, str | None], LayerFinding] = {}
    for test in TESTS:
        if test == "parameters":
            continue
        for label, by_test in by_input.items():
            for finding in by_test[test].findings:
                key = (finding.kind, finding.module, finding.op if test == "activations" else None)
                if key not in firsts:
                    firsts[key] = replace(finding, message=f"{finding.message} Input: {label}.")
    findings = [*of_parameters.findings, *firsts.values()]
    return tuple(sorted(findings, key=lambda finding: -Severity(finding.severity).rank))
