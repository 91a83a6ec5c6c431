"""Writes uploads into a temporary folder, under names that are safe and that keep them apart."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import label_for
from numstab_core.files.sources.grouping import without_companions
from numstab_core.service.requests import Upload

File = tuple[str, bytes]  # its name as the browser sent it, and its content


def _parts(name: str) -> list[str]:
    """Nothing that could lead out of the folder, on any system."""
    parts = (part.strip().rstrip(". ") for part in PureWindowsPath(name.replace("\0", "").replace(":", "_")).parts)
    return [part for part in parts if part and "\\" not in part] or ["upload"]


def write_upload(folder: Path, files: Sequence[File], is_folder: bool, earlier: Upload | None = None) -> Upload:
    """Files of one name go into numbered folders. Those of `earlier` come along, unless their names are taken."""
    paths = [_parts(name) for name, _ in files]
    is_folder = is_folder and len({parts[0] for parts in paths}) == 1 and min(map(len, paths)) > 1
    names = ["/".join(parts if is_folder else parts[-1:]) for parts in paths]
    uses = Counter(names)
    names = [f"{number}/{name}" if uses[name] > 1 else name for number, name in enumerate(names, 1)]
    kept = [name for name in earlier.names if name not in names] if earlier else []
    try:
        folder.mkdir()
        if earlier:
            shutil.copytree(folder.with_name(earlier.folder), folder, dirs_exist_ok=True)
        for name, (_, content) in zip(names, files, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise NumstabError(f"The upload could not be stored in the temporary folder: {error.strerror}.") from error
    names = kept + names
    if is_folder:
        return Upload(folder.name, tuple(names), paths[0][0], is_folder=True)
    with_values = [path.name for path in without_companions([folder / name for name in names])]
    return Upload(folder.name, tuple(names), label_for(with_values or names) if names else "")
