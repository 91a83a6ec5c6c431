"""Aggregates of a Run that the pages and the command both show."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.base.phrases import counted, listed
from numstab_core.results.measures import Measure
from numstab_core.results.run import Run
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import VERDICTS, Finding, Thresholds, worst_verdict


@dataclass(frozen=True)
class FormatSummary:
    format: str
    verdict: str
    tensors: int  # distinct names; the next two count a tensor once, at its worst step
    unsafe: int
    risky: int
    min_sqnr_db: float
    bytes_before: int  # of the measured tensors, at the last step
    bytes_after: int


def format_summaries(run: Run) -> list[FormatSummary]:
    summaries = []
    for format, verdict in run.verdicts.items():
        rows = run.table.loc[
            run.table["format"] == format, ["step", "name", "verdict", "sqnr_db", "bytes_before", "bytes_after"]
        ]
        unsafe, risky = (set(rows["name"][rows["verdict"] == level].unique()) for level in ("unsafe", "risky"))
        before, after = (int(at_step(rows)[column].sum()) for column in ("bytes_before", "bytes_after"))
        lowest = float(rows["sqnr_db"].min(skipna=False))
        summaries.append(
            FormatSummary(
                format, verdict, rows["name"].nunique(), len(unsafe), len(risky - unsafe), lowest, before, after
            )
        )
    return summaries


def format_notes(run: Run, summary: FormatSummary) -> list[str]:
    """The figures behind one format's verdict, a line each."""
    if run.kind == "trace":
        return [output_text(run)]
    if run.kind == "training":
        serious = [f for f in run.findings if f.severity != "info" and f.format in (None, summary.format)]
        return [counted(len(serious), "finding")]
    trouble = [f"{n:,} {level}" for n, level in ((summary.unsafe, "unsafe"), (summary.risky, "risky")) if n]
    of_all = counted(summary.tensors, "tensor")
    return [
        f"{', '.join(trouble)} of {of_all}" if trouble else f"No unusual loss in {of_all}",
        "All exact" if summary.min_sqnr_db == math.inf else f"Lowest SQNR {summary.min_sqnr_db:.1f} dB",
    ]


def headline(run: Run) -> str:
    """The verdicts as one sentence, such as "The weights are safe in fp16 and bf16; unsafe in fp8_e4m3"."""
    if run.kind == "trace":
        return f"The model is {run.verdict} in {listed(run.verdicts)} under {run.details['recipe']}."
    if run.kind == "compare":
        first = run.details["first_divergence"]
        return f"They first part at {first}." if first else "All that was compared agrees to within rounding."
    if run.kind == "training":
        return _training_headline(run)
    if run.kind == "history" and (failures := [f for f in run.findings if f.kind in ("nan", "inf")]):
        failure = min(failures, key=lambda finding: finding.step or 0)
        return f"{failure.name} stops being finite at step {failure.step:,}, {failure.op}."
    is_weight = run.table["role"].isin(["weight", "buffer"])
    text = f"The {'weights' if is_weight.all() else 'tensors'} are {_verdicts_text(run.verdicts)}."
    if is_weight.all() or not is_weight.any():
        return text
    # In a training checkpoint it is mostly the optimizer's state that does not fit.
    weights = run.table.loc[is_weight, ["format", "verdict"]].drop_duplicates().groupby("format", sort=False)
    own = {str(format): worst_verdict(rows["verdict"]) for format, rows in weights}
    if own == run.verdicts:
        return text
    return f"{text} The weights alone are {'safe in all' if set(own.values()) == {'safe'} else _verdicts_text(own)}."


def _verdicts_text(verdicts: dict[str, str]) -> str:
    groups = {verdict: [format for format, found in verdicts.items() if found == verdict] for verdict in VERDICTS}
    return "; ".join(f"{verdict} in {listed(formats)}" for verdict, formats in groups.items() if formats)


def _training_headline(run: Run) -> str:
    if failure := next((finding for finding in run.findings if finding.kind == "non_finite"), None):
        return f"The run breaks at step {failure.step:,}" + (f", in {failure.module}." if failure.module else ".")
    if not (steps := run.details["curves"]["step"]):
        return "The run has not finished a step yet."
    worst = next((finding for finding in run.findings if finding.severity != "info"), None)
    if worst is None:
        return f"Nothing goes wrong up to step {steps[-1]:,}."
    return (
        f"The run is {worst.severity}{f' in {worst.format}' if worst.format else ''}: {worst.kind.replace('_', ' ')}."
    )


def group_findings(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings of one kind, severity and format together, keeping the worst first."""
    groups: dict[tuple[str, str, str | None], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.severity, finding.format), []).append(finding)
    return list(groups.values())


def finding_title(finding: Finding) -> str:
    titles = {"nan": "NaN", "inf": "Infinity", "non_finite": "First NaN or infinity"}
    title = titles.get(finding.kind, finding.kind.replace("_", " ").capitalize())
    return f"{title} in {finding.format}" if finding.format else title


def worst_rows(table: pd.DataFrame, measure: Measure) -> pd.DataFrame:
    """The rows from worst to best: by verdict, then by the measure, then by SQNR."""
    level = pd.Index(VERDICTS).get_indexer(pd.Index(table["verdict"]))
    return table.iloc[np.lexsort((table["sqnr_db"].fillna(-np.inf), -measure.badness(table), -level))]


def above_threshold(table: pd.DataFrame, thresholds: Thresholds) -> "pd.Series[bool]":
    return ~(table["excess_bits"] <= thresholds.max_excess_bits)  # NaN never passes


def loss_statistics(table: pd.DataFrame, measure: Measure, by: str, thresholds: Thresholds) -> pd.DataFrame:
    """One row for all tensors, then one for each value of the column `by`. A NaN spreads to its group's figures."""
    frame = pd.DataFrame({by: table[by], "value": measure.of(table), "above": above_threshold(table, thresholds)})
    return pd.DataFrame(
        {
            by: label,
            "count": len(group),
            "mean": group["value"].mean(skipna=False),
            "max": group["value"].max(skipna=False),
            "min": group["value"].min(skipna=False),
            "std": group["value"].std(ddof=0, skipna=False),
            "above_threshold": int(group["above"].sum()),
            "share_above": group["above"].mean(),
        }
        for label, group in [("all", frame), *frame.groupby(by)]
    )


def output_text(run: Run) -> str:
    """How a trace's output compares with the reference's."""
    output = run.details["output"]
    if math.isnan(output["sqnr_db"]):
        return "no finite output"
    if output["kl"] is None:
        return f"SQNR {output['sqnr_db']:.1f} dB"
    return f"KL {output['kl']:.2g}, top-1 {output['top1']:.0%} of {output['tokens']:,}, SQNR {output['sqnr_db']:.1f} dB"


def ranked_ops(table: pd.DataFrame) -> pd.DataFrame:
    """A trace's ops by their share of the error. One that runs many times is one row, with its worst figures."""
    ops = table[table["role"] == "activation"].groupby(["module", "op", "line"], sort=False)
    ranked = ops.agg(
        name=("name", "first"), op_type=("op_type", "first"), share=("share", "sum"), share_basis=("share_basis", "max")
    )
    ranked = ranked.assign(executions=ops.size(), peak=ops["peak"].max())
    for column in ("headroom_bits", "bits_in", "bits"):
        ranked[column] = ops[column].min(skipna=False)
    ranked = ranked.reset_index().sort_values("share", ascending=False, kind="stable")
    return ranked[["name", "share", "share_basis", *ranked.columns.drop(["name", "share", "share_basis"])]]
