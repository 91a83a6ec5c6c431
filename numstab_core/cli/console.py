"""What all commands share: options, progress, errors and the exit status."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import printable
from numstab_core.base.progress import Progress, silent
from numstab_core.base.saving import check_can_save
from numstab_core.results.vocabulary import Verdict

if TYPE_CHECKING:
    from numstab_core.results.run import Run


class FailOn(StrEnum):
    """The choices of `--fail-on`: the mildest verdict that exits with 1."""

    UNSAFE = "unsafe"
    RISKY = "risky"
    NEVER = "never"


class FailOnCheck(StrEnum):
    """The choices of `--fail-on` for a gradient check."""

    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    NEVER = "never"


def _checked_output(path: Path | None) -> Path | None:
    """Refuse a file that could not be saved now, and not after the whole run."""
    if path:
        from numstab_core.results.storage.container import objection_to_replacing

        check_can_save(path, objection_to_replacing)
    return path


JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON for programs.")]
VerboseOption = Annotated[bool, typer.Option("--verbose", "-v", help="Print all the findings, checks and figures.")]
OutputOption = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="FILE.numstab", help="Save the results for the dashboard.", callback=_checked_output
    ),
]
FailOnOption = Annotated[FailOn, typer.Option(case_sensitive=False, help="The mildest verdict that exits with 1.")]


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns bad input into one line and status 2."""
    try:
        yield
    except NumstabError as error:
        typer.echo(f"numstab: {printable(error)}", err=True)
        for line in getattr(error, "pointer", "").splitlines():
            typer.echo(f"  {printable(line)}", err=True)
        raise typer.Exit(2) from None


@contextmanager
def working() -> Iterator[Progress]:
    """Wrap a command's work. Gives a progress callback, which draws a bar if standard error is a terminal."""
    if not gc.isenabled():  # see main.run
        gc.freeze()
        gc.enable()
    if not sys.stderr.isatty():
        yield silent
        return
    from rich.console import Console
    from rich.progress import BarColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn
    from rich.progress import Progress as ProgressBar
    from rich.table import Column

    console = Console(stderr=True)
    activity = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1))
    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), activity
    with ProgressBar(*columns, console=console, transient=True, expand=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=1)
        yield lambda share, text: bar.update(task, completed=share, description=printable(text))


def exit_for(verdict: str, fail_on: FailOn) -> None:
    """Exit with status 1 if the verdict is as bad as `fail_on`, or worse."""
    if fail_on is not FailOn.NEVER and Verdict(verdict).rank >= Verdict(fail_on).rank:
        raise typer.Exit(1)


def report(run: "Run", as_json: bool, verbose: bool, output: Path | None, fail_on: FailOn) -> None:
    """End a command: print its Run, save it if asked, and exit by its verdict.

    It prints first, so that results are not lost to a file that cannot be written.
    """
    from numstab_core.cli.printing import print_result
    from numstab_core.results.showing.export import to_json
    from numstab_core.rules.coverage import is_mostly_unknown

    if as_json:
        typer.echo(to_json(run))
    else:
        print_result(run.text(verbose))
    if output:
        run.save(output)
    exit_for(Verdict.UNSAFE if is_mostly_unknown(run.coverage) else run.verdict, fail_on)
