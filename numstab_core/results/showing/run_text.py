"""A Run as text: its verdict, the cause and the fix in about ten lines, and on request all the rest."""

from collections.abc import Iterator

from numstab_core.base.phrases import size_text
from numstab_core.results.checks import CheckName, CheckStatus, all_passed
from numstab_core.results.details import TraceDetails, TrainingDetails
from numstab_core.results.run import Run
from numstab_core.results.showing import figures, lines
from numstab_core.results.showing.columns import label_of
from numstab_core.results.showing.format_rows import format_rows
from numstab_core.results.showing.groups import loss_statistics
from numstab_core.results.showing.kinds import headline, output_text, presentation
from numstab_core.results.showing.recommendation import recommend
from numstab_core.results.showing.shown_measures import MEASURES
from numstab_core.results.showing.summaries import unread_first
from numstab_core.results.table import at_step
from numstab_core.results.vocabulary import RunKind
from numstab_core.results.wording import figure_text

_SKIPPED_SHOWN = 3
_ROWS_SHOWN = 6


def run_text(run: Run, verbose: bool = False) -> str:
    return lines.as_text([*_brief(run), *(_details(run) if verbose else ())])


def _brief(run: Run) -> Iterator[str]:
    sentence = headline(run)
    says_verdict = run.kind == RunKind.SCAN or f" {run.verdict}" in sentence
    yield f"{run.source}: {sentence}" if says_verdict else f"{run.source}: {run.verdict}. {sentence}"
    yield from lines.cause_and_fix(run.findings)
    if run.kind == RunKind.TRACE:
        yield f"Output: {output_text(run)}."
        details = TraceDetails.of(run)
        yield from figures.layers_to_keep(details) or ()
        yield from figures.diffusion_sentences(details.diffusion)
        if details.loss_scale:
            yield details.loss_scale.advice
    elif run.kind == RunKind.COMPARE:
        yield from presentation(run).remarks(run)
    else:
        yield from _formats(run)
    if run.kind == RunKind.TRAINING:
        yield from (f"{way.name}: {way.verdict}. {way.reason}" for way in TrainingDetails.of(run).precisions)
    if run.ran_a_model or not all_passed(run.checks):
        yield from lines.checks_in_brief(run.checks)
    yield from (
        check.text for check in run.checks if check.name == CheckName.RAN and check.status == CheckStatus.PASSED
    )


def _formats(run: Run) -> Iterator[str]:
    """The smallest safe format with the way to get it, and a line for each format."""
    rows = format_rows(run)
    if not rows:
        return
    recommendation = recommend(rows, run)
    if recommendation.best:
        text, code = recommendation.steps[0]
        yield f"{text} `{code}`." if code else text
    cells = (
        (row.name, row.verdict, row.reason, row.error_text, size_text(row.bytes_after) if row.bytes_after else "")
        for row in rows
    )
    yield from lines.table_lines(cells, text_columns=4)


def _details(run: Run) -> Iterator[str]:
    yield ""
    if run.kind == RunKind.TRACE:
        yield from presentation(run).remarks(run)
    if len(run.table):
        yield from _bits_lost(run) if run.kind == RunKind.SCAN else _worst_rows(run)
        yield ""
    yield from lines.findings_in_full(run.findings)
    yield from lines.checks_in_full(run.checks)
    for skipped in unread_first(run)[:_SKIPPED_SHOWN]:
        yield f"Skipped {skipped.name}: {skipped.reason}."
    if len(run.skipped) > _SKIPPED_SHOWN:
        yield f"Skipped {len(run.skipped) - _SKIPPED_SHOWN:,} more; --json lists them all."
    yield run.evidence


def _bits_lost(run: Run) -> Iterator[str]:
    last = at_step(run.table)
    by_format = [loss_statistics(last[last["format"] == format], "op_type", run.thresholds) for format in run.verdicts]
    rows = [["op type", "tensors", *run.verdicts]]
    for index, group in enumerate(by_format[0].to_dict("records")):
        cells = ((figure_text(table[key][index], ".1f") for key in ("mean", "max")) for table in by_format)
        rows.append([group["op_type"], group["count"], *map(" / ".join, cells)])
    yield "Bits lost, mean / worst:"
    yield from lines.table_lines(rows)


def _worst_rows(run: Run) -> Iterator[str]:
    worst = presentation(run).worst(run.table).head(_ROWS_SHOWN)

    def cell(column: str, value: object) -> object:
        if not isinstance(value, float):
            return value
        spec = ".1%" if column.endswith("share") else ".4g"
        return figure_text(value, spec, infinite=MEASURES[column].infinite if column in MEASURES else "inf")

    rows = ([cell(str(column), value) for column, value in row.items()] for row in worst.to_dict("records"))
    yield from lines.table_lines([list(map(label_of, worst.columns)), *rows])
