"""Imports a library that is installed only with one of numstab's extras."""

import importlib
from typing import Any

from numstab_core.base.errors import NumstabError


def extra_library(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NumstabError(
            f"{purpose} needs {module}, which is not installed. Run `pip install {module}`, or in numstab's "
            f"folder `pip install '.[{extra}]'`."
        ) from error
