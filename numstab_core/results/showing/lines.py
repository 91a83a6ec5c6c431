"""The parts of any result as lines of plain text. The command prints them, and so does `print(result)`."""

from collections.abc import Iterable, Iterator, Sequence

from numstab_core.base.phrases import counted, printable
from numstab_core.results.checks import Check, CheckStatus, all_passed
from numstab_core.results.showing.summaries import finding_title, group_findings
from numstab_core.results.verdicts import Finding, worst_first

INDENT = "  "  # of a table's rows, and of what belongs to the line above
_SHOWN_OF_EACH_KIND = 3
_NODES_SHOWN = 10


def as_text(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))


def table_lines(rows: Iterable[Sequence[object]], text_columns: int = 1) -> list[str]:
    """Align the rows' cells, the first `text_columns` to the left and the others to the right. No cell is ever cut."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        aligned = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        lines.append((INDENT + "  ".join(aligned)).rstrip())
    return lines


def cause_and_fix(findings: Iterable[Finding]) -> Iterator[str]:
    """The worst serious finding with its advice, and what kinds of others there are."""
    findings = worst_first(findings)
    serious = [finding for finding in findings if finding.is_serious]
    if not serious:
        return
    worst, *others = serious
    yield f"Cause: {worst.message}"
    about_an_op = next((finding for finding in findings if finding.op), None)
    if worst.kind in ("task_measure", "as_served") and about_an_op:
        yield f"Where: {about_an_op.message}"
    yield f"Fix: {worst.advice}"
    if others:
        kinds = dict.fromkeys(finding.kind.replace("_", " ") for finding in others)
        yield f"Also: {counted(len(others), 'more finding')} ({', '.join(kinds)}), which --verbose lists."


def checks_in_brief(checks: Sequence[Check]) -> Iterator[str]:
    """Name the checks that failed, and say what would close each open one."""
    if checks and all_passed(checks):
        yield f"All {len(checks)} checks passed."
    failed = [check.name for check in checks if check.status == CheckStatus.FAILED]
    if failed:
        yield f"Failed: {'. '.join(failed)}."
    for check in checks:
        if check.status == CheckStatus.OPEN:
            yield f"Open: {check.name}. {check.text}"


def checks_in_full(checks: Sequence[Check]) -> Iterator[str]:
    for check in checks:
        yield f"{check.status:7}{check.name}. {check.text}"


def findings_in_full(findings: Iterable[Finding]) -> Iterator[str]:
    """The findings in groups, with the first few of each and their advice."""
    for group in group_findings(findings):
        worst = group[0]
        shown = group[: _SHOWN_OF_EACH_KIND if worst.is_serious else 1]
        yield f"{worst.severity}: {finding_title(worst)}"
        yield from (INDENT + finding.message for finding in shown)
        if len(group) > len(shown):
            yield f"{INDENT}And {len(group) - len(shown):,} more like it; --json lists them all."
        yield INDENT + worst.advice
        yield ""


def fp32_node_lines(nodes: Sequence[str]) -> list[str]:
    """A line on the nodes that a written graph has in fp32, if there are any."""
    rest = len(nodes) - _NODES_SHOWN
    more = f", and {rest:,} more that --json lists" if rest > 0 else ""
    return [f"In fp32: {', '.join(nodes[:_NODES_SHOWN])}{more}."] if nodes else []
