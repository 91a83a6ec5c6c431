"""Sorts a folder's files into those to read and those left out, with how much each of those leaves unknown."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from numstab_core.base.damaged import reading_file
from numstab_core.files import limits
from numstab_core.files.readers import dispatch, leftovers, polygraphy_outputs
from numstab_core.files.readers.arrays import arrow_table
from numstab_core.files.sources import shards, variants
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.files.storage.unpacking import plain_head, plain_name
from numstab_core.results.skipped import Skipped

# What version control, caches and desktops keep for themselves, and our own unfinished conversions.
_CLUTTER = re.compile(
    r"\.(git|hg|svn|dvc|venv|\w*cache|ipynb_checkpoints|DS_Store|_.*)|__pycache__|__MACOSX|numstab-draft-.*"
)
_LOG_NAME = re.compile(r"(?<![a-z])(logs?|metrics?|loss(es)?|results?|history|progress|emissions)(?![a-z])")
_LOG_HEADER = re.compile(rb"[^\n]*\b(epoch|steps?|global_step|iter|iteration)\b", re.IGNORECASE)
_SAMPLE_BYTES = 1 << 14


def sort_out(folder: Path) -> tuple[list[Path], list[Skipped]]:
    """The files to read, at any depth, and what is left out, named by its path within the folder."""
    paths_by_name: dict[str, Path] = {}
    for path in walk(folder):
        paths_by_name[path.relative_to(folder).as_posix()] = path
        limits.check_count(len(paths_by_name), folder.name)
    choice = variants.choose(paths_by_name)
    files = [paths_by_name[name] for name in choice.chosen]
    has_model = any(not plain_name(path.name).lower().endswith(dispatch.ARRAY_SUFFIXES) for path in files)
    onnx_data = shards.external_data(files) if len(paths_by_name) > 1 else set()
    files = [path for path in files if path not in onnx_data]
    left_out = [
        Skipped(name, "left out: the folder has the same model in another file")
        for name in _sizes_by_folder(choice.copies, paths_by_name)
    ] + [
        Skipped(name, "left out: a training checkpoint beside the final model; open it by itself", unread=size)
        for name, size in _sizes_by_folder(choice.earlier, paths_by_name).items()
    ]
    for name in sorted(paths_by_name.keys() - {*choice.chosen, *choice.copies, *choice.earlier}):
        path = paths_by_name[name]
        if path in onnx_data:
            continue
        if not has_model and not _is_hidden(name) and is_table(path):
            files.append(path)
            continue
        entry = _left_out(name, path)
        if entry:
            left_out.append(entry)
    raw = set(filter(dispatch.is_raw, files))
    if len(raw) < len(files):  # else reading them says what they lack
        left_out += [leftovers.unread_bytes(name, _size(path)) for name, path in paths_by_name.items() if path in raw]
        files = [path for path in files if path not in raw]
    return sorted(files), left_out


def is_table(path: Path) -> bool:
    """Whether a file is numbers as text, Parquet, Feather or Polygraphy's outputs, and not notes or a config."""
    name = plain_name(path.name).lower()
    if name.endswith((".json", ".txt", ".dat")) and path.is_file():
        head = _head(path)
        return bool(polygraphy_outputs.START.match(head)) if name.endswith(".json") else leftovers.is_numeric(head)
    return name.endswith((".csv", ".tsv", *arrow_table.SUFFIXES))


def is_clutter(name: str) -> bool:
    return _CLUTTER.fullmatch(name) is not None


def could_hold_values(path: Path) -> bool:
    with reading_file(path.name):
        return leftovers.could_hold_values(path.name, FileRegion.whole(path))


def walk(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, and the subfolders that lie too deep.

    A folder that links lead to again is walked once.
    """
    return _walk(folder, limits.FOLDER_DEPTH, set())


def _walk(folder: Path, depth: int, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir(), key=lambda path: (path.is_symlink(), path)):
        if is_clutter(path.name):
            continue
        if not path.is_dir() or not depth:
            yield path
        elif path.resolve() not in seen and not folder.resolve().is_relative_to(path.resolve()):
            yield from _walk(path, depth - 1, seen)


def _sizes_by_folder(names: list[str], paths_by_name: dict[str, Path]) -> Counter[str]:
    """The bytes of these files, by name. A subfolder that holds nothing else stands for its files."""
    mixed = {PurePosixPath(name).parent for name in paths_by_name.keys() - set(names)} | {PurePosixPath()}
    sizes = Counter[str]()
    for name in names:
        parent = PurePosixPath(name).parent
        sizes[name if parent in mixed else f"{parent}/"] += _size(paths_by_name[name])
    return sizes


def _left_out(name: str, path: Path) -> Skipped | None:
    """Say why a file is left out, and how much that leaves unread. None for a config, a tokenizer or the like."""
    if path.is_dir():
        return Skipped(f"{name}/", f"left out: more than {limits.FOLDER_DEPTH} folders deep", unread=1)
    if not path.is_file():
        return Skipped(name, "left out: a broken link, or not a regular file", unread=1)
    if path.name.lower() == variants.TRAINER_SETTINGS:
        return Skipped(name, "left out: the Trainer's settings")
    if _is_hidden(name):
        is_readable = path.name.lower().endswith(dispatch.SUFFIXES)
        return Skipped(name, "left out: hidden; open it by itself", unread=_size(path)) if is_readable else None
    if is_table(path):
        head = _head(path)
        is_log = _LOG_NAME.search(path.name.lower()) or _LOG_HEADER.match(head)
        unread = 0 if is_log or not leftovers.has_fractions(head) else _size(path)
        return Skipped(name, "left out: a table beside a model; open it by itself", unread=unread)
    if not could_hold_values(path):
        return None
    reason = "an archive; open it by itself" if name.lower().endswith(".zip") else "its kind is not known by its name"
    return Skipped(name, f"left out: {reason}", unread=_size(path))


def _is_hidden(name: str) -> bool:
    return "/." in f"/{name}"


def _head(path: Path) -> bytes:
    with reading_file(path.name):
        return plain_head(FileRegion.whole(path), _SAMPLE_BYTES)


def _size(path: Path) -> int:
    """A file's bytes, but at least 1, so that leaving it out always counts as something unread."""
    return max(path.stat().st_size, 1) if path.is_file() else 1
