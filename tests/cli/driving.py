from typer.testing import CliRunner

from numstab_core.cli.main import app


def numstab(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
