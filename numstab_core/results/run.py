"""The result of every analysis."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from numstab_core.base.damaged import DamagedError
from numstab_core.base.phrases import counted
from numstab_core.base.saving import write_file
from numstab_core.results.checks import Check, checks_in, checks_of_values
from numstab_core.results.details import DETAILS
from numstab_core.results.skipped import Skipped
from numstab_core.results.storage import container
from numstab_core.results.table import from_arrow, to_arrow, values_in
from numstab_core.results.training.training_checks import checks_of_training
from numstab_core.results.verdicts import Finding, Thresholds, verdict_of, worst_verdict
from numstab_core.results.vocabulary import RunKind, Verdict

# The key of the one verdict of a Run that measured no format, such as a trainer's log. Programs rely on it.
ANY_FORMAT = "training"


@dataclass(frozen=True)
class Coverage:
    """How much of what the user gave was measured, counted in values."""

    values: int = 0  # that a format could change, in all that the user gave
    measured: int = 0

    @property
    def complete(self) -> bool:
        return self.measured == self.values


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What an analysis measured and what it concludes.

    `scan`, `compare`, `trace`, `load` and the trackers return one, and every page, report and export is written
    against it. Its `table` has the same columns whatever made it.
    """

    kind: str  # a RunKind
    source: str
    table: pd.DataFrame  # one row for each tensor, format and step
    verdicts: Mapping[str, str]  # a dict of Verdicts by format, or under ANY_FORMAT
    findings: tuple[Finding, ...]  # worst first
    evidence: str  # what was and was not looked at
    skipped: tuple[Skipped, ...] = ()
    thresholds: Thresholds = field(default_factory=Thresholds)
    details: dict[str, Any] = field(default_factory=dict)  # particular to `kind`; results/details.py has the types
    coverage: Coverage = field(default_factory=Coverage)

    def __post_init__(self) -> None:
        RunKind.store(self, "kind")
        verdicts = {format: Verdict(verdict).value for format, verdict in self.verdicts.items()}
        object.__setattr__(self, "verdicts", verdicts)

    @property
    def verdict(self) -> str:
        """The worst of the formats' verdicts. Of a training run, only the formats that it uses count."""
        unused = self.details.get("unused_formats")
        if unused:
            used = (verdict for format, verdict in self.verdicts.items() if format not in unused)
            return worst_verdict([*used, verdict_of(self.findings)]).value
        return worst_verdict(self.verdicts.values()).value

    @property
    def checks(self) -> tuple[Check, ...]:
        """What the verdict rests on. It is safe only if all of these have passed.

        Those of stored values follow from the findings, since their formats and thresholds can be changed afterwards.
        """
        if "output" in self.details:  # a trace or a diff, whose checks are the judge's
            return checks_in(self.details)
        if self.kind == RunKind.TRAINING:
            has_norms = "grad_norm" in self.details["curves"]
            return checks_of_training(self.findings, self.details.get("followed", ()), has_norms)
        return checks_of_values(self.findings, self.coverage.measured, list(self.details.get("outputs", ())))

    @property
    def ran_a_model(self) -> bool:
        """Whether it rests on what a model computed, and not on stored values alone."""
        outputs = self.details.get("outputs", {})
        return (
            "output" in self.details or self.kind == RunKind.TRAINING or any(name in outputs for name in self.verdicts)
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .numstab file, which `load` and the dashboard open."""
        write_file(Path(path), to_bytes(self), container.objection_to_replacing)

    def text(self, verbose: bool = False) -> str:
        """The verdict, its cause and the fix, as the command prints them. `verbose` adds all findings and checks."""
        from numstab_core.results.showing.run_text import run_text  # which is written against this class

        return run_text(self, verbose)

    def __repr__(self) -> str:
        return self.text()


def formats_of(run: Run) -> list[str]:
    """List the formats that a Run has a verdict on."""
    return [format for format in run.verdicts if format != ANY_FORMAT]


def only_formats(run: Run, formats: Collection[str]) -> Run:
    """Narrow a Run to these formats. Findings that hold in every format stay."""
    return replace(
        run,
        table=run.table[run.table["format"].isin(formats)],
        verdicts={format: verdict for format, verdict in run.verdicts.items() if format in formats},
        findings=tuple(finding for finding in run.findings if finding.format is None or finding.format in formats),
    )


def conclusions(run: Run) -> dict[str, Any]:
    """Return all of a Run but its table and details, as plain values."""
    return {
        "kind": run.kind,
        "source": run.source,
        "verdicts": run.verdicts,
        "evidence": run.evidence,
        "coverage": vars(run.coverage),
        "thresholds": vars(run.thresholds),
        "findings": [vars(finding) for finding in run.findings],
        "skipped": [vars(skipped) for skipped in run.skipped],
    }


def to_bytes(run: Run) -> bytes:
    """Encode a Run as a .numstab file."""
    return container.encode(to_arrow(run.table), conclusions(run) | {"details": run.details, "rows": len(run.table)})


def from_content(content: container.Content) -> Run:
    """Decode what `to_bytes` wrote. Of a file that is cut off or damaged, the verdict and the sound batches open."""
    header = content.header
    table = from_arrow(container.joined(content.batches, content.schema))
    if "coverage" in header:
        coverage = Coverage(**header["coverage"])
    else:
        values = values_in(table)
        coverage = Coverage(values=values, measured=values)
    run = Run(
        kind=header["kind"],
        source=str(header["source"]),
        table=table,
        verdicts=dict(header["verdicts"]),
        findings=tuple(Finding(**finding) for finding in header["findings"]),
        evidence=str(header["evidence"]),
        skipped=tuple(Skipped(**skipped) for skipped in header["skipped"]),
        thresholds=Thresholds(**header["thresholds"]),
        details=dict(header["details"]),
        coverage=coverage,
    )
    DETAILS[run.kind].of(run)  # raises if they are not of their types
    if {*table["verdict"].unique()} - {*Verdict}:
        raise DamagedError("it holds an unknown verdict")
    if {*table["format"].unique()} - {*run.verdicts}:
        raise DamagedError("it has rows in a format that has no verdict")
    missing_rows = header["rows"] - len(table)
    return _with_missing_rows(run, missing_rows) if missing_rows > 0 else run


def _with_missing_rows(run: Run, rows: int) -> Run:
    """Note in a Run that its file has lost rows.

    Its verdict was reached on all the rows, and stands. Any new verdict on the rest must know what is missing.
    """
    lost = max(run.coverage.measured - values_in(run.table), 1)
    return replace(
        run,
        evidence=f"{run.evidence} The file is cut off or damaged, and lacks {counted(rows, 'row')}.",
        skipped=(*run.skipped, Skipped(counted(rows, "row"), "the file is cut off or damaged", unread=lost)),
        coverage=replace(run.coverage, measured=max(run.coverage.measured - lost, 0)),
    )
