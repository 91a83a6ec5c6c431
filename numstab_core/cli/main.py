"""The `numstab` command's entry point."""

import traceback
from typing import Any

import typer
from typer.core import TyperGroup

from numstab_core.cli import converting, dashboard, diffing, gradients, models, quantising, reporting, tensors
from numstab_core.cli.console import printable, reporting_errors


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Status 1 means unsafe, so no failure may end with it, as an uncaught error or a closed pipe would."""
        try:
            with reporting_errors():
                return super().invoke(context)
        except (typer.Exit, typer.TyperException):
            raise
        except OSError as error:
            typer.echo(f"numstab: {printable(error)}", err=True)
        except Exception:
            typer.echo(f"{traceback.format_exc()}numstab: this is a fault in numstab. There is no verdict.", err=True)
        raise typer.Exit(2)


app = typer.Typer(cls=_Commands, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    dashboard.dashboard,
    tensors.scan,
    tensors.compare,
    models.trace,
    diffing.diff,
    models.check,
    gradients.gradcheck,
    models.plan,
    quantising.quantize,
    converting.convert,
    reporting.report,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """Does a model survive fp16, bf16 or fp8? With no command, starts the dashboard."""
    if context.invoked_subcommand is None:
        dashboard.dashboard()
