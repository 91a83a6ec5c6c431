"""Says where a model is, so that the command, a page and a program all open it in the same way."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.checkpoint import as_place, place_label


@dataclass(frozen=True)
class ModelSource:
    """Where a model is: in `places`, in a `script`, or else in memory as `module`."""

    places: tuple[Path | str, ...] = ()  # a file, a folder or a hub id; or several files that belong together
    script: str | None = None  # "file.py:function". It is run as code, so the dashboard never sets it.
    module: Any = None
    label: str | None = None  # what results call the model. By default, the name of its place or its class.
    locate_base: Callable[[str], Path | str] = as_place  # finds the base model that an adapter names

    @staticmethod
    def of(model: Any) -> "ModelSource":
        """The source of a model as the Python functions and the command take it."""
        if not isinstance(model, str | os.PathLike):
            return ModelSource(module=model)
        if str(model).lower().endswith(".py"):
            raise NumstabError(f"Name the function that returns (module, inputs): {model}:function")
        if str(model).rpartition(":")[0].lower().endswith(".py"):
            return ModelSource(script=str(model))
        return ModelSource(places=(as_place(model),))

    @property
    def is_in_memory(self) -> bool:
        return not self.places and not self.script

    @property
    def place_label(self) -> str:
        """The label of a model that is in `places`."""
        return self.label or place_label(self.places[0])

    def check_workers_can_open(self) -> None:
        if self.is_in_memory:
            raise NumstabError(
                "A cluster's workers open a model themselves, and this one is in memory. Save it and give its folder, "
                "or give file.py:function."
            )


def fetched(place: Path | str, scope: hub.Scope, progress: Progress) -> Path:
    """A model's folder, with as much of it downloaded as `scope` asks for."""
    return place if isinstance(place, Path) else hub.download(place, progress, scope).path
