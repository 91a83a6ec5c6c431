"""Works out which files make up a source: those of its folders and archives, and the steps of a run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from numstab_core.base.damaged import reading_file
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.files.readers.dispatch import PLAIN_SUFFIXES, SUFFIXES
from numstab_core.files.readers.pytorch import torch_save
from numstab_core.files.sources import folders, shards
from numstab_core.files.sources.shards import Part as Part
from numstab_core.files.storage import archive, tar
from numstab_core.files.storage.mapped import FileRegion
from numstab_core.results.skipped import Skipped

# In order of preference: "epoch=3-step=1200" is step 1200.
_STEPS = [
    re.compile(rf"[-_ .]?(?<![a-z])(?:{words})[-_= ]?(\d{{1,15}})(?!\d|-of-|[a-z])", re.IGNORECASE)
    for words in ("global_?step|steps?|iter|iteration", "checkpoint|ckpt", "epoch|model")
]

# A part with the folder that the user knows it by, which for an archive is not where it lies.
_LocatedPart = tuple[Path, Part]


@dataclass(frozen=True)
class SourceLayout:
    """The files that make up a source, before any is read. `find` makes it, and `open_layout` reads it."""

    parts: tuple[Part, ...]  # either all have a step or none has
    left_out: tuple[Skipped, ...]


def find(paths: Sequence[Path], progress: Progress = silent) -> SourceLayout:
    """Find the parts behind these files, folders and archives, and label them by what tells them apart."""
    paths = list(dict.fromkeys(paths))
    left_out: list[Skipped] = []
    try:
        for path in paths:
            if not path.exists():
                raise NumstabError(f"{path} does not exist.")
            if not path.is_dir() and not path.is_file():
                raise NumstabError(f"{path} is not a regular file.")
        containers = [path for path in paths if path.is_dir() or _is_archive(path)]
        files = [path for path in paths if path not in containers]
        onnx_data = shards.external_data(files) if len(files) > 1 else set()
        parts = _located([path for path in files if path not in onnx_data], whole=len(files) > 1)
        for container in containers:
            list_parts = _in_folder if container.is_dir() else _in_archive
            inner_parts, inner_left_out = list_parts(container, progress)
            if not inner_parts:
                raise NumstabError(_nothing_in(container, inner_left_out))
            parts += inner_parts
            left_out += _within(container.name, inner_left_out) if len(paths) > 1 else inner_left_out
    except OSError as error:
        raise NumstabError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return SourceLayout(_with_steps(_labelled(parts)), tuple(left_out))


def stem(name: str) -> str:
    """A file's name without the longest ending that a reader knows."""
    suffix = max((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), key=len, default="")
    return name[: len(name) - len(suffix)]


def _nothing_in(given: Path, left_out: list[Skipped]) -> str:
    first = next((f" {entry.name} was {entry.reason}." for entry in left_out if entry.unread), "")
    return f"{given} holds no checkpoint. Expected files ending in {', '.join(PLAIN_SUFFIXES)}.{first}"


def _is_archive(path: Path) -> bool:
    """Whether a file is a packed folder. Torch's own files are zips, and are often called .tar."""
    with reading_file(path.name):
        file = FileRegion.whole(path)
        if path.suffix.lower() == ".zip" and file.read(0, 4) in archive.MAGIC:
            return not torch_save.pickle_member(archive.member_names(file))
        return tar.is_tar(file)


def _located(files: list[Path], whole: bool) -> list[_LocatedPart]:
    return [(part.files[0].absolute().parent, part) for part in shards.group_into_parts(files, whole)]


def _within(folder: str, entries: list[Skipped]) -> list[Skipped]:
    return [replace(entry, name=f"{folder}/{entry.name}") for entry in entries]


def _in_folder(folder: Path, progress: Progress, is_unpacked: bool = False) -> tuple[list[_LocatedPart], list[Skipped]]:
    """List a folder's parts, and what is left out. Archives in it are unpacked, unless it came from one itself."""
    files, left_out = folders.sort_out(folder)
    archives = [path for path in files if path.is_file() and _is_archive(path)]
    parts = _located([path for path in files if path not in archives], whole=True)
    parts = [(parent, replace(part, root=folder)) for parent, part in parts]
    for path in archives:
        name = path.relative_to(folder).as_posix()
        if is_unpacked:  # each level could multiply the size
            left_out.append(Skipped(name, "left out: an archive inside an archive", unread=path.stat().st_size))
        else:
            inner_parts, inner_left_out = _in_archive(path, progress)
            parts += inner_parts
            left_out += _within(name, inner_left_out)
    return parts, left_out


def _in_archive(path: Path, progress: Progress) -> tuple[list[_LocatedPart], list[Skipped]]:
    """Unpack an archive into a temporary folder, which lasts as long as its parts do, and list those."""
    scratch = TemporaryDirectory(prefix="numstab-")
    folder = Path(scratch.name).absolute()
    links: list[str] = []
    with reading_file(path.name):
        file = FileRegion.whole(path)
        if tar.is_tar(file):
            names, links = tar.extract(file, folder, progress)
        else:
            archive.extract(file, folder, progress)
            names = archive.member_names(file)
    parts, left_out = _in_folder(folder, progress, is_unpacked=True)
    positions = {folder / name: position for position, name in enumerate(names)}
    parts.sort(key=lambda located: positions.get(located[1].files[0], 0))  # a dump's order may be that of its run
    left_out += [
        Skipped(name, "left out: a link in an archive, which is never followed", unread=1)
        for name in links
        if name.lower().endswith(SUFFIXES)
    ]
    shown = path.absolute().parent / (stem(path.name).removesuffix(path.suffix) or path.name)
    return [(shown / parent.relative_to(folder), replace(part, owner=scratch)) for parent, part in parts], left_out


def _labelled(parts: list[_LocatedPart]) -> list[Part]:
    """Put in front of each label the folders that the parts do not share."""
    folder_paths = [parent.parts for parent, _ in parts]
    shared = next(
        (depth for depth, names in enumerate(zip(*folder_paths, strict=False)) if len(set(names)) > 1),
        min(map(len, folder_paths)),
    )
    return [replace(part, label="/".join((*parent.parts[shared:], part.label))) for parent, part in parts]


def _with_steps(parts: list[Part]) -> tuple[Part, ...]:
    """If every label names a step and they are not all the same, move the steps out of the labels."""
    for pattern in _STEPS:
        matches = [pattern.search(part.label) for part in parts]
        steps = [int(match[1]) for match in matches if match]
        if len(steps) == len(parts) and len(set(steps)) > 1:
            stepped = (
                replace(part, step=step, label=pattern.sub("", part.label).lstrip("/-_ "))
                for part, step in zip(parts, steps, strict=True)
            )
            return tuple(sorted(stepped, key=lambda part: part.step or 0))
    return tuple(parts)


def as_steps(source_layout: SourceLayout) -> SourceLayout:
    """Make each part one step of a run: by the last number that tells all their labels apart, or else in order."""
    numbers = [re.findall(r"\d{1,15}", stem(part.label))[::-1] for part in source_layout.parts]
    columns = ([int(number) for number in column] for column in zip(*numbers, strict=False))
    steps = next((column for column in columns if len(set(column)) == len(column)), range(1, len(numbers) + 1))
    # One label for all, since a file that is one bare tensor gives it its name.
    label = re.sub(r"[-_ .]?\d+", "", source_layout.parts[0].label).strip("/")
    parts = (replace(part, step=step, label=label) for part, step in zip(source_layout.parts, steps, strict=True))
    return replace(source_layout, parts=tuple(sorted(parts, key=lambda part: part.step or 0)))
