"""The commands for results that were saved."""

from pathlib import Path
from typing import Annotated

import typer

from numstab_core.base.saving import write_file
from numstab_core.cli import console
from numstab_core.results.vocabulary import Verdict


def show(
    run: Annotated[Path, typer.Argument(help="A .numstab file, a recording, a trainer_state.json or a plan.")],
    verbose: console.VerboseOption = False,
    as_json: console.JsonOption = False,
    fail_on: console.FailOnOption = console.FailOn.UNSAFE,
) -> None:
    """Print a saved result or a recording, and exit by its verdict."""
    from numstab_core.analyses.plan.saved_plan import Plan
    from numstab_core.cli.printing import print_result
    from numstab_core.saved_results import is_loadable, load

    if is_loadable(run) or run.suffix.lower() != ".json":
        console.report(load(run), as_json, verbose, None, fail_on)
        return
    plan = Plan.load(run)
    if as_json:
        typer.echo(plan.to_json())
    else:
        print_result(plan.text(verbose))
    console.exit_for(Verdict.SAFE if plan.met else Verdict.UNSAFE, fail_on)


def report(
    run: Annotated[Path, typer.Argument(help="A .numstab file, or a trainer_state.json.")],
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION.html", help="Only a report is written over.")],
    include_text: Annotated[
        bool, typer.Option("--include-text", help="Quote the worst inputs. By default your text is left out.")
    ] = False,
) -> None:
    """Write saved results as one HTML file that needs no network."""
    from numstab_core.charts.report import objection_to_replacing, report_html
    from numstab_core.cli.printing import say
    from numstab_core.saved_results import load

    write_file(destination, report_html(load(run), include_text), objection_to_replacing)
    say(f"Wrote {destination}.")
