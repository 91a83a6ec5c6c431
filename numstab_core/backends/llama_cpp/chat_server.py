"""Lays conversations out with llama.cpp's own template engine, which is not quite Jinja. Its server offers that."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError

_LOADING_SECONDS, _REPLY_SECONDS = 600, 20
_OPTIONS = ("--jinja", "--ctx-size", "256", "--parallel", "1", "--no-warmup", "--no-webui", "--offline")

Messages = Sequence[dict[str, Any]]


def chats_in_llama_cpp(library: Path, file: Path, conversations: Sequence[Messages]) -> list[str | None]:
    """Each conversation as llama-server would prompt the model with it, or None where the template fails there.

    The server listens on a socket in a private folder. Raises NumstabError, with a clause, if it cannot be started.
    """
    places = os.pathsep.join(map(str, (library.parent, library.parent.parent / "bin")))
    program = shutil.which("llama-server", path=places)
    if program is None or not hasattr(socket, "AF_UNIX"):
        raise NumstabError("that takes llama-server, on Linux or macOS")
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_"))
    }
    with tempfile.TemporaryDirectory() as folder:
        address = os.path.join(folder, "llama.sock")
        command = [program, "--model", str(file), "--host", address, *_OPTIONS]
        quiet = subprocess.DEVNULL
        server = subprocess.Popen(command, stdout=quiet, stderr=quiet, env=environment | {"GGML_NO_BACKTRACE": "1"})
        try:
            deadline = time.monotonic() + _LOADING_SECONDS
            while server.poll() is None and time.monotonic() < deadline and _ask(address, "/health") is None:
                time.sleep(0.05)
            replies = (_ask(address, "/apply-template", {"messages": messages}) for messages in conversations)
            return [reply and reply["prompt"] for reply in replies]
        finally:
            server.kill()
            server.wait()


def _ask(address: str, path: str, body: Any = None) -> Any:
    """The server's reply, or None if it is not ready, refuses or has ended."""
    with suppress(OSError, http.client.HTTPException), closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_REPLY_SECONDS)
        connection.sock.connect(address)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        response = connection.getresponse()
        return json.load(response) if response.status == http.HTTPStatus.OK else None
    return None
