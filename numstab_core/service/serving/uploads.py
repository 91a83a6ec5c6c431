"""Writes uploads into a temporary folder, under names that are safe and that keep them apart."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources.checkpoint import label_for
from numstab_core.files.sources.grouping import without_companions
from numstab_core.service.requests import Upload

NamedBytes = tuple[str, bytes]  # a file's name as the browser sent it, and its content


def write_upload(folder: Path, files: Sequence[NamedBytes], is_folder: bool, earlier: Upload | None = None) -> Upload:
    """Write files into a new folder. Those of `earlier` are copied in too, unless new ones take their names."""
    paths = [_safe_parts(name) for name, _ in files]
    is_folder = is_folder and _lie_in_one_folder(paths)
    new_names = _kept_apart(["/".join(parts) if is_folder else parts[-1] for parts in paths])
    try:
        folder.mkdir()
        if earlier:
            shutil.copytree(folder.with_name(earlier.folder), folder, dirs_exist_ok=True)
        for name, (_, content) in zip(new_names, files, strict=True):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except OSError as error:
        raise NumstabError(f"The upload could not be stored in the temporary folder: {error.strerror}.") from error
    earlier_names = [name for name in earlier.names if name not in new_names] if earlier else []
    names = (*earlier_names, *new_names)
    label = paths[0][0] if is_folder else _label_of_files(folder, names)
    return Upload(folder=folder.name, names=names, label=label, is_folder=is_folder)


def _safe_parts(name: str) -> list[str]:
    """Split a browser's name for a file into its parts, without any that could lead out of a folder on any system."""
    path = PureWindowsPath(name.replace("\0", "").replace(":", "_"))
    parts = [part.strip().rstrip(". ") for part in path.parts]
    return [part for part in parts if part and "\\" not in part] or ["upload"]


def _lie_in_one_folder(paths: Sequence[Sequence[str]]) -> bool:
    return len({parts[0] for parts in paths}) == 1 and all(len(parts) > 1 for parts in paths)


def _kept_apart(names: Sequence[str]) -> list[str]:
    """Put files that share a name into numbered folders."""
    uses = Counter(names)
    return [f"{number}/{name}" if uses[name] > 1 else name for number, name in enumerate(names, 1)]


def _label_of_files(folder: Path, names: Sequence[str]) -> str:
    """Name an upload for its files of tensors, and not for a config or a tokenizer beside them."""
    if not names:
        return ""
    tensor_files = [path.name for path in without_companions([folder / name for name in names])]
    return label_for(tensor_files or list(names))
