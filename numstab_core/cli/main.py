"""The `numstab` command's entry point.

Each command imports its work only once it is called, so that `--help` and a mistyped option answer at once.
"""

import atexit
import gc
import signal
import traceback
from typing import Any

import typer
from typer.core import TyperGroup

from numstab_core.base.phrases import printable
from numstab_core.cli import (
    convert_command,
    dashboard_command,
    diff_command,
    gradcheck_command,
    model_commands,
    quantize_command,
    saved_commands,
    tensor_commands,
)
from numstab_core.cli.console import reporting_errors

_USAGE_ERROR: type[Exception] = typer.BadParameter.__bases__[0]  # its own name differs between releases of typer


class _Commands(TyperGroup):
    def invoke(self, context: Any) -> Any:
        """Run a command, and end any failure with status 2.

        Status 1 means unsafe, and an uncaught error or a closed pipe would give that.
        """
        try:
            with reporting_errors():
                return super().invoke(context)
        except (typer.Exit, _USAGE_ERROR):
            raise
        except BrokenPipeError:
            pass  # the reader, such as `head`, has all that it wants
        except OSError as error:
            typer.echo(f"numstab: {printable(error)}", err=True)
        except Exception:
            typer.echo(f"{traceback.format_exc()}numstab: this is a fault in numstab. There is no verdict.", err=True)
        raise typer.Exit(2)


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    dashboard_command.dashboard,
    tensor_commands.scan,
    tensor_commands.compare,
    model_commands.trace,
    diff_command.diff,
    model_commands.check,
    gradcheck_command.gradcheck,
    model_commands.plan,
    quantize_command.quantize,
    convert_command.convert,
    saved_commands.show,
    saved_commands.report,
):
    app.command()(command)


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """Does a model survive fp16, bf16 or fp8? With no command, starts the dashboard."""
    if context.invoked_subcommand is None:
        dashboard_command.dashboard()


def run() -> None:
    """Start the command, as the `numstab` script does.

    Loading libraries makes a million objects and no garbage, so the collector waits until the work begins.
    """
    gc.disable()
    atexit.register(gc.freeze)  # nor need it visit them all on the way out
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a half-written draft is removed
    app()
