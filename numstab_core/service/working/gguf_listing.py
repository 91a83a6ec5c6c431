"""Lists the GGUF files that Compare can offer as candidates."""

import os
from dataclasses import replace
from pathlib import Path, PurePosixPath

from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.variants import gguf_models
from numstab_core.service.access import Access


def gguf_files_at(location: str, access: Access, progress: Progress) -> dict[str, str]:
    """The GGUF models in a folder or a Hub repository, each with its own location. A split file counts once."""
    place = access.resolve(location)
    if isinstance(place, Path):
        names = [path.name for path in place.iterdir()] if place.is_dir() else []
        return {name: os.path.join(location, name) for name in gguf_models(names)}
    address = hub.parse(place)
    assert address
    names = list(gguf_models(hub.names_in(place)))
    return {name: str(replace(address, path=PurePosixPath(address.path, name).as_posix())) for name in names}
