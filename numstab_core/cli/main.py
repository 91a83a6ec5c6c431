"""The `numstab` command's entry point."""

import typer

from numstab_core.cli import converting, dashboard, gradients, models, reporting, tensors

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    dashboard.dashboard,
    tensors.scan,
    tensors.compare,
    models.trace,
    models.check,
    gradients.gradcheck,
    models.plan,
    converting.convert,
    reporting.report,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """Does a model survive fp16, bf16 or fp8? With no command, starts the dashboard."""
    if context.invoked_subcommand is None:
        dashboard.dashboard()
