"""`numstab report`."""

from pathlib import Path
from typing import Annotated

import typer

from numstab_core.base.saving import write_file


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
