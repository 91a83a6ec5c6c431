"""The result of every analysis."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from numstab_core.base.damaged import DamagedError
from numstab_core.base.saving import write_file
from numstab_core.results import container
from numstab_core.results.table import from_arrow
from numstab_core.results.verdicts import SEVERITIES, VERDICTS, Finding, Thresholds, worst_verdict


@dataclass(frozen=True)
class Skipped:
    """Something in the source that was not measured."""

    name: str
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What an analysis measured and what it concludes."""

    kind: str  # the analysis that made it
    source: str
    table: pd.DataFrame  # one row for each tensor, format and step
    verdicts: dict[str, str]  # by format
    findings: tuple[Finding, ...]  # worst first
    evidence: str  # what was and was not looked at
    skipped: tuple[Skipped, ...] = ()
    thresholds: Thresholds = field(default_factory=Thresholds)
    details: dict[str, Any] = field(default_factory=dict)  # particular to `kind`, as plain JSON values

    @property
    def verdict(self) -> str:
        """The worst of the formats' verdicts."""
        return worst_verdict(self.verdicts.values())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .numstab file, which `load` and the dashboard open."""
        write_file(Path(path), to_bytes(self), container.objection_to_replacing)

    def __repr__(self) -> str:
        verdicts = ", ".join(f"{format} {verdict}" for format, verdict in self.verdicts.items())
        return f"<Run: {self.kind} of {self.source}: {verdicts}; {len(self.findings)} findings>"


def only_formats(run: Run, formats: Collection[str]) -> Run:
    return replace(
        run,
        table=run.table[run.table["format"].isin(formats)],
        verdicts={format: verdict for format, verdict in run.verdicts.items() if format in formats},
        findings=tuple(finding for finding in run.findings if finding.format is None or finding.format in formats),
    )


def conclusions(run: Run) -> dict[str, Any]:
    """All of a Run but its table and details, as plain values."""
    return {
        "kind": run.kind,
        "source": run.source,
        "verdicts": run.verdicts,
        "evidence": run.evidence,
        "thresholds": vars(run.thresholds),
        "findings": [vars(finding) for finding in run.findings],
        "skipped": [vars(skipped) for skipped in run.skipped],
    }


def to_bytes(run: Run) -> bytes:
    return container.encode(run.table, conclusions(run) | {"details": run.details, "rows": len(run.table)})


def from_batches(batches: list[container.StoredBatch]) -> Run:
    """What `to_bytes` wrote. If its end is cut off, the complete batches open, and `evidence` says so."""
    header, table = batches[0].header, from_arrow(container.joined(batches, batches[0].rows.schema))
    run = Run(
        kind=str(header["kind"]),
        source=str(header["source"]),
        table=table,
        verdicts=dict(header["verdicts"]),
        findings=tuple(Finding(**finding) for finding in header["findings"]),
        evidence=str(header["evidence"]),
        skipped=tuple(Skipped(**skipped) for skipped in header["skipped"]),
        thresholds=Thresholds(**header["thresholds"]),
        details=dict(header["details"]),
    )
    severities = {finding.severity for finding in run.findings}
    if {*run.verdicts.values(), *table["verdict"].unique()} - {*VERDICTS} or severities - {*SEVERITIES}:
        raise DamagedError("it holds an unknown verdict")
    if {*table["format"].unique()} - {*run.verdicts}:
        raise DamagedError("it has rows in a format that has no verdict")
    if (missing := header["rows"] - len(table)) > 0:
        return replace(run, evidence=f"{run.evidence} The file is cut off: the last {missing:,} rows are missing.")
    return run
