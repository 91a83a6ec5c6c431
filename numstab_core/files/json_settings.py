"""Reads a JSON file of settings that a folder may or may not have."""

import json
from pathlib import Path
from typing import Any

from numstab_core.files import limits


def json_in(path: Path) -> Any:
    """A file's JSON value, or None if the file is missing, too large or damaged."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() and path.stat().st_size <= limits.HEADER_BYTES else None
    except (OSError, ValueError, RecursionError):
        return None


def object_in(path: Path) -> dict[str, Any]:
    """The JSON object in a file. It is empty if there is none."""
    content = json_in(path)
    return content if isinstance(content, dict) else {}
