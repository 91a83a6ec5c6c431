"""Aggregates of a Run that the pages and the command both show."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from numstab_core.results.run import ANY_FORMAT, Run
from numstab_core.results.showing.shown_measures import Measure
from numstab_core.results.skipped import Skipped
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Verdict

NOT_JUDGED = "not judged"


@dataclass(frozen=True)
class FormatSummary:
    """The figures behind one format's verdict."""

    format: str
    verdict: str
    tensors: int  # distinct names; the next two count a tensor once, at its worst step
    unsafe: int
    risky: int
    min_sqnr_db: float  # of those that the format would be applied to
    bytes_before: int  # of the measured tensors, at the last step
    bytes_after: int

    @property
    def title(self) -> str:
        return "The run" if self.format == ANY_FORMAT else self.format


def format_summaries(run: Run) -> list[FormatSummary]:
    summaries = []
    for format, verdict in run.verdicts.items():
        rows = run.table.loc[
            run.table["format"] == format,
            ["step", "name", "verdict", "sqnr_db", "exempt", "bytes_before", "bytes_after"],
        ]
        unsafe = set(rows["name"][rows["verdict"] == Verdict.UNSAFE].unique())
        risky = set(rows["name"][rows["verdict"] == Verdict.RISKY].unique())
        last_step = at_step(rows)
        # A tensor that is not judged in the format is not in it, so the size is that of the model that was judged.
        sizes_after = last_step["bytes_after"].mask(last_step["exempt"], last_step["bytes_before"])
        summaries.append(
            FormatSummary(
                format=format,
                verdict=verdict,
                tensors=rows["name"].nunique(),
                unsafe=len(unsafe),
                risky=len(risky - unsafe),
                min_sqnr_db=float(rows["sqnr_db"][~rows["exempt"]].min(skipna=False)),
                bytes_before=int(last_step["bytes_before"].sum()),
                bytes_after=int(sizes_after.sum()),
            )
        )
    return summaries


def shown_verdicts(rows: pd.DataFrame) -> "pd.Series[str]":
    """Return the rows' verdicts as people should see them.

    An exempt row is stored as safe, since it costs its format nothing, but it was never tried in that format.
    """
    return rows["verdict"].mask(rows["exempt"] & (rows["verdict"] == Verdict.SAFE), NOT_JUDGED)


def unread_first(run: Run) -> list[Skipped]:
    """List what was skipped, with what leaves most unknown first."""
    return sorted(run.skipped, key=lambda entry: -entry.unread)


def group_findings(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Group the findings of one kind, severity and format, keeping the worst first."""
    groups: dict[tuple[str, str, str | None], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.kind, finding.severity, finding.format), []).append(finding)
    return list(groups.values())


def finding_title(finding: Finding) -> str:
    titles = {"nan": "NaN", "inf": "Infinity", "non_finite": "First NaN or infinity"}
    title = titles.get(finding.kind, finding.kind.replace("_", " ").capitalize())
    return f"{title} in {finding.format}" if finding.format else title


def worst_rows(table: pd.DataFrame, measure: Measure, most: int | None = None) -> pd.DataFrame:
    """Sort the rows from worst to best: by verdict, then by the measure, then by SQNR."""
    codes, verdicts = pd.factorize(table["verdict"], use_na_sentinel=False)
    level = pd.Index(list(Verdict)).get_indexer(pd.Index(verdicts))[codes]
    keys = np.array([-level, -measure.badness(table), table["sqnr_db"].fillna(-np.inf)])
    rows = np.arange(len(table))
    if most == 1:  # a sort of millions would be slow
        for key in keys:
            rows = rows[key[rows] == key[rows].min(initial=np.inf)]
    return table.iloc[rows[np.lexsort(keys[::-1, rows])[:most]]]


def ranked_ops(table: pd.DataFrame) -> pd.DataFrame:
    """Rank a trace's ops by their share of the error. One that runs many times is one row, with its worst figures."""
    ops = table[table["role"] == "activation"].groupby(["module", "op", "line"], sort=False)
    ranked = ops.agg(
        name=("name", "first"), op_type=("op_type", "first"), share=("share", "sum"), share_basis=("share_basis", "max")
    )
    if table["weights_share"].notna().any():
        ranked[["weights_share", "inputs_share"]] = ops[["weights_share", "inputs_share"]].sum(min_count=1)
    ranked = ranked.assign(executions=ops.size(), peak=ops["peak"].max())
    for column in ("headroom_bits", "bits_in", "bits"):
        ranked[column] = ops[column].min().where(ops[column].count() == ops.size())
    ranked = ranked.reset_index().sort_values("share", ascending=False, kind="stable")
    first = [name for name in ("name", "share", "share_basis", "weights_share", "inputs_share") if name in ranked]
    return ranked[[*first, *ranked.columns.drop(first)]]
