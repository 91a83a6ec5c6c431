"""`numstab report`."""

from pathlib import Path
from typing import Annotated

import typer

from numstab_core.base.saving import write_text


def report(
    run: Annotated[Path, typer.Argument(help="A .numstab file, or a trainer_state.json.")],
    destination: Annotated[Path, typer.Argument(metavar="DESTINATION.html", help="Only a report is written over.")],
) -> None:
    """Write saved results as one HTML file that needs no network."""
    from numstab_core.charts.report import OPENING, report_html
    from numstab_core.cli.printing import say
    from numstab_core.loading import load

    write_text(destination, report_html(load(run)), OPENING, "a report")
    say(f"Wrote {destination}.")
