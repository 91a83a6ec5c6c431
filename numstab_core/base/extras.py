"""What a feature needs beyond numstab's own requirements: one of its extras, or a newer release of a library."""

import importlib
import re
from importlib import metadata
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed

# The oldest releases on which the features that call `check_versions` have been tested.
TESTED_VERSIONS = {
    "compressed-tensors": "0.21.0",
    "diffusers": "0.44.0",
    "peft": "0.22.0",
    "torch": "2.13.0",
    "transformers": "5.27.1",
}


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library. If it is missing, raise NumstabError with the `extra` that `purpose` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NumstabError(
            f"{purpose} needs {module}, which is not installed. Run `pip install {module}`, or in numstab's "
            f"folder `pip install '.[{extra}]'`."
        ) from error


def check_versions(feature: str, *libraries: str) -> None:
    """Raises NumstabError unless each library is installed, in its `TESTED_VERSIONS` release or a later one."""
    installed = {name: _installed_version(name) for name in libraries}
    lacking = [name for name, version in installed.items() if _numbers(version) < _numbers(TESTED_VERSIONS[name])]
    if lacking:
        needed = listed(f"{name} {TESTED_VERSIONS[name]} or newer" for name in lacking)
        present = listed(f"{name} {installed[name]}" if installed[name] else f"no {name}" for name in lacking)
        arguments = " ".join(f'"{name}>={TESTED_VERSIONS[name]}"' for name in lacking)
        raise NumstabError(
            f"{feature} needs {needed}, but this environment has {present}. Run `pip install {arguments}`, "
            "or install numstab in an environment of its own."
        )


def _installed_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return ""


def _numbers(version: str) -> list[int]:
    """A version as numbers that can be compared.

    A build such as 2.10.0a0+nv25 counts as the release that it leads to.
    """
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
