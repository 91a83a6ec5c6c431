"""Results as short tables for people."""

import errno
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from numstab_core.analyses.plan import saved_plan as plans
from numstab_core.base.phrases import size_text
from numstab_core.cli.console import printable
from numstab_core.results.checks import Check
from numstab_core.results.outcome import OutputFigures
from numstab_core.results.run import Run
from numstab_core.results.showing.kinds import headline, output_text, presentation
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import (
    format_summaries,
    group_findings,
    loss_statistics,
    ranked_ops,
    unread_first,
    worst_rows,
)
from numstab_core.results.table import at_step
from numstab_core.results.verdicts import Finding
from numstab_core.results.vocabulary import Status
from numstab_core.results.wording import decibels_text, figure_text

if TYPE_CHECKING:
    from numstab_core.analyses.stability.stability_report import StabilityReport

_STYLES = {"safe": "green", "risky": "yellow", "unsafe": "bold red", "info": "dim", "pass": "green", "fail": "bold red"}
_STYLES |= {"passed": "green", "open": "yellow", "failed": "bold red"}
_SHOWN_OF_EACH_KIND = 3
_SKIPPED_SHOWN = 3
_ROWS_SHOWN = 6


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise, where Rich would exit with 1, which means unsafe."""
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def say(text: str = "", style: str = "") -> None:
    """Print one line, with no markup and no control characters."""
    _Console().print(Text(printable(text), style), soft_wrap=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], text_columns: int = 1) -> None:
    """Print a table. The first `text_columns` are aligned left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, header in enumerate(headers):
        table.add_column(header, justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell), _STYLES.get(str(cell), "")) for cell in row))
    _Console().print(table)


def print_findings(findings: Iterable[Finding]) -> None:
    """Print the findings in groups, with the first few of each and their advice."""
    console = _Console()
    for group in group_findings(findings):
        worst = group[0]
        shown = group[: 1 if worst.severity == "info" else _SHOWN_OF_EACH_KIND]
        where = f" in {worst.format}" if worst.format else ""
        console.print(
            Text.assemble((worst.severity, _STYLES[worst.severity]), f": {worst.kind.replace('_', ' ')}{where}")
        )
        for finding in shown:
            say(f"  {finding.message}")
        if len(group) > len(shown):
            say(f"  And {len(group) - len(shown):,} more like it; --json lists them all.")
        say(f"  {worst.advice}", "italic")
        say()


def print_checks(checks: Sequence[Check]) -> None:
    """Print each check on a line of its own, with what it found."""
    console = _Console()
    for check in checks:
        status = (f"{check.status:7}", _STYLES[check.status])
        console.print(Text.assemble(status, (f"{check.name}. ", "bold"), printable(check.text)), soft_wrap=True)
    if checks:
        say()


def print_scan(run: Run) -> None:
    say(f"{run.source}: {headline(run)}", "bold")
    rows = [
        (
            summary.format,
            summary.verdict,
            summary.unsafe,
            summary.risky,
            decibels_text(summary.min_sqnr_db),
            size_text(summary.bytes_before),
            size_text(summary.bytes_after),
        )
        for summary in format_summaries(run)
    ]
    print_table(("format", "verdict", "unsafe", "risky", "lowest SQNR", "before", "after"), rows, text_columns=2)
    _print_bits_lost(run)
    print_findings(run.findings)
    print_checks(run.checks)
    print_evidence(run)


def _print_bits_lost(run: Run) -> None:
    last = at_step(run.table)
    by_format = [
        loss_statistics(last[last["format"] == format], MEASURES["bits_lost"], "op_type", run.thresholds)
        for format in run.verdicts
    ]
    rows = []
    for index, group in enumerate(by_format[0].to_dict("records")):
        cells = [group["op_type"], group["count"]]
        for statistics in by_format:
            mean = figure_text(statistics["mean"][index], ".1f")
            worst = figure_text(statistics["max"][index], ".1f")
            cells.append(f"{mean} / {worst}")
        rows.append(cells)
    say("Bits lost, mean / worst:")
    print_table(("op type", "tensors", *run.verdicts), rows)


def print_compare(run: Run) -> None:
    remarks = presentation(run).remarks(run)
    verdict = "" if remarks else f"{run.verdict}. "  # with an output to remark on, the headline has the verdict
    say(f"{run.source}: {verdict}{headline(run)}", "bold")
    for remark in remarks:
        say(remark)
    if len(run.table):
        _print_worst_pairs(run)
    print_findings(run.findings)
    print_checks(run.checks)
    print_evidence(run)


def _print_worst_pairs(run: Run) -> None:
    worst = worst_rows(run.table, MEASURES["sqnr_db"], _ROWS_SHOWN)
    print_table(
        ("worst tensors", "verdict", "SQNR", "cosine", "abs error", "ULP"),
        (
            (
                row["name"],
                row["verdict"],
                decibels_text(row["sqnr_db"]),
                figure_text(row["cosine"], ".6f"),
                figure_text(row["max_abs_error"], ".3g"),
                figure_text(row["max_ulp_error"], ".3g"),
            )
            for row in worst.to_dict("records")
        ),
        text_columns=2,
    )


def print_trace(run: Run) -> None:
    say(f"{run.source}: {headline(run)}", "bold")
    say(f"Output: {output_text(run)}.")
    for remark in presentation(run).remarks(run):
        say(remark)
    _print_worst_ops(run)
    print_findings(run.findings)
    print_checks(run.checks)
    print_evidence(run)


def _print_worst_ops(run: Run) -> None:
    ranked = ranked_ops(run.table).query("share > 0").head(_ROWS_SHOWN)
    is_quantised = "weights_share" in ranked
    rows = []
    for op in ranked.to_dict("records"):
        if is_quantised:
            details = [f"{share:.1%}" if share >= 0 else "" for share in (op["weights_share"], op["inputs_share"])]
        else:
            details = [
                figure_text(op["peak"], ".5g"),
                figure_text(op["bits_in"], ".1f"),
                figure_text(op["bits"], ".1f"),
            ]
        rows.append([op["name"], f"{op['share']:.1%}", op["share_basis"], *details])
    headers = ("weights", "inputs") if is_quantised else ("peak", "bits in", "bits out")
    print_table(("op", "share", "", *headers), rows)


def print_stability(report: "StabilityReport") -> None:
    say(f"{report.source}: {report.headline}", "bold")
    rows = (
        (name, "pass" if test.passed else "fail", f"{test.score:.2f}", test.message)
        for name, test in report.tests.items()
    )
    print_table(("test", "", "score", ""), rows, text_columns=4)
    print_findings(report.findings)


def print_plan(plan: plans.Plan, output: Path | None, code: Path | None) -> None:
    """Print a plan's fixes, and how to apply the first. `output` and `code` are the files being saved, if any."""
    say(f"{plan.source}: {plans.headline(plan)}", "bold")
    say(plans.budget_text(plan))

    def figures(measured: OutputFigures | None) -> str:
        """Format the figures that the budget is in."""
        if measured is None:
            return ""
        if measured.status != Status.SCORED:
            return measured.status.replace("_", " ")
        if measured.kl is None:
            return decibels_text(measured.sqnr_db)
        if plan.min_sqnr_db is None:
            return f"KL {measured.kl:.2g}"
        return f"KL {measured.kl:.2g}, {decibels_text(measured.sqnr_db)}"

    rows = [
        (
            f"{fix.kind} {fix.format}",
            "pass" if fix.met else "fail",
            figures(fix.searched),
            figures(fix.held_out),
            f"{fix.bytes / plan.fp32_bytes:.1%}" if plan.fp32_bytes else "no weights",
            f"{fix.fp32_matmul_share:.1%}",
            "overflows" if fix.headroom_bits < 0 else MEASURES["headroom_bits"].text(fix.headroom_bits, ".1f"),
        )
        for fix in plan.fixes
    ]
    print_table(("fix", "", "searched", "held out", "size", "fp32 matmuls", "headroom"), rows, text_columns=2)
    print_checks(plan.checks)
    sizes = f"Sizes are shares of the {size_text(plan.fp32_bytes)} in fp32. " if plan.fp32_bytes else ""
    say(sizes + plan.evidence)
    if not plan.met:
        return
    if plans.is_for_a_graph(plan.fixes[0]):
        writing = f"`numstab convert MODEL out.onnx --plan {output or 'plan.json'}` writes the first fix."
        say(writing if output else f"Save it with -o plan.json. Then {writing}", "dim")
    elif not code:
        say("--code fix.py writes the first fix as a function, apply(model).", "dim")


def print_evidence(run: Run) -> None:
    """Print what was skipped, and what the verdict rests on."""
    for skipped in unread_first(run)[:_SKIPPED_SHOWN]:
        say(f"Skipped {skipped.name}: {skipped.reason}.", "dim")
    if len(run.skipped) > _SKIPPED_SHOWN:
        say(f"Skipped {len(run.skipped) - _SKIPPED_SHOWN:,} more; --json lists them all.", "dim")
    say(run.evidence)
