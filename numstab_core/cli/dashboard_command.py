"""`numstab dashboard`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from numstab_core.base.errors import NumstabError
from numstab_core.base.serving import ROOT_VARIABLE, SOURCE_VARIABLE, app_script, is_loopback


def dashboard(
    source: Annotated[
        str | None, typer.Argument(help="A path, folder, Hugging Face id or .numstab file to open.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="By default 8501, or the next that is free.")
    ] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. On any but the default, local paths need --root.")
    ] = "127.0.0.1",
    root: Annotated[Path | None, typer.Option(help="Allow local paths inside this folder, and no others.")] = None,
) -> None:
    """Start the dashboard."""
    if root and not root.is_dir():
        raise NumstabError(f"--root must be a folder, and {root} is not one.")
    if source and not os.path.exists(os.path.expanduser(source)):
        from numstab_core.files.sources import hub

        if not hub.looks_like_id(source):
            raise NumstabError(f"{source} does not exist.")
    command = [sys.executable, "-m", "numstab_core.ui.launch", "run", str(app_script()), f"--server.address={host}"]
    if port:
        command.append(f"--server.port={port}")
    if host not in ("127.0.0.1", "localhost"):
        command.append(f"--server.allowedHosts={_allowed_hosts(host)}")
    settings = {ROOT_VARIABLE: str(root.resolve()) if root else "", SOURCE_VARIABLE: source or ""}
    os.execve(sys.executable, command, os.environ | settings)


def _allowed_hosts(host: str) -> str:
    if not is_loopback(host):
        return "*"  # other machines may know this one by any name
    return f"[{host}]" if host == "::1" else host
