"""The files of a converted checkpoint: which tensors go where, and all or nothing."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from numstab_core.base import locking
from numstab_core.base.errors import NumstabError
from numstab_core.base.saving import check_takes_files, writing
from numstab_core.files.sources import companions, layout
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.files.sources.shards import Part
from numstab_core.files.writers.safetensors_writer import TensorSlot

SUFFIX = ".safetensors"
_DRAFT = "numstab-draft-"


@dataclass(frozen=True)
class OutputFile:
    path: Path  # within the destination
    names: dict[str, str]  # in the checkpoint, each with the name to write it under
    metadata: dict[str, str]
    parts: tuple[Part, ...]  # of the source, that it comes from
    index: Path | None = None  # that lists it, if it is a shard


def is_one_file(destination: Path) -> bool:
    return destination.name.lower().endswith(SUFFIX)


def output_files(checkpoint: Checkpoint, destination: Path) -> list[OutputFile]:
    """One for each of the source's files, unless the destination is itself a file."""
    present = dict.fromkeys((*checkpoint.tensors, *checkpoint.ties, *checkpoint.verbatim))
    shards = checkpoint.shards
    stored_in = {name: shard for shard in checkpoint.shards for name in shard.names}
    names: dict[Path | None, dict[str, str]] = {}
    for name in present:
        shard = stored_in.get(name)
        names.setdefault(shard.path if shard else None, {})[name] = shard.names[name] if shard else name

    if is_one_file(destination) or not shards:
        one_part = len({shard.part for shard in shards}) <= 1
        chosen = [names.get(shard.path, {}) for shard in shards] or [names[None]]
        merged = {name: own if one_part else name for group in chosen for name, own in group.items()}
        metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
        path = Path(destination.name if is_one_file(destination) else f"model{SUFFIX}")
        return [OutputFile(path, merged, metadata, tuple(dict.fromkeys(shard.part for shard in shards)))]

    files = []
    for part, members in groupby(shards, lambda shard: shard.part):
        label = _place(part)
        index = label.with_name(f"{_renamed(label.name)}.index.json") if len(part.files) > 1 else None
        for shard in members:
            path = label.with_name(_renamed(shard.path.name if index else label.name))
            files.append(OutputFile(path, names.get(shard.path, {}), shard.metadata, (part,), index))
    if len({file.path for file in files}) < len(files):
        raise NumstabError(f"Two of the source's files would get the same name. Convert to one {SUFFIX} file instead.")
    return [file for file in files if file.names]


def _place(part: Part) -> Path:
    """Its label, with all the folders that lie between the model's home and the file."""
    label = Path(part.label)
    home = companions.home_of(part)
    inner = part.files[0].parent.relative_to(home).parts if home else ()
    return Path(*label.parent.parts[: -len(inner) or None], *inner, label.name)


def _renamed(name: str) -> str:
    stem = layout.stem(name)
    return (stem.removeprefix("pytorch_") if stem.startswith("pytorch_model") else stem or "model") + SUFFIX


def write_indexes(folder: Path, written: Sequence[tuple[OutputFile, Mapping[str, TensorSlot]]]) -> None:
    for index in {file.index for file, _ in written if file.index}:
        slots = {name: slot for file, own in written if file.index == index for name, slot in own.items()}
        content = {
            "metadata": {"total_size": sum(slot.nbytes for slot in slots.values())},
            "weight_map": {name: slot.path.name for name, slot in slots.items()},
        }
        (folder / index).write_text(json.dumps(content, indent=2))


def check_free(destination: Path) -> None:
    """Raise NumstabError unless `destination` can be written, and is a new name or an empty folder."""
    with writing(destination):
        if os.path.lexists(destination) and not _is_empty_folder(destination):
            raise NumstabError(f"{destination} exists, and a conversion never writes over anything. Choose a new name.")
        check_takes_files(next(folder for folder in (destination, *destination.parents) if folder.exists()))


def _is_empty_folder(path: Path) -> bool:
    """Whether it is a folder with nothing but drafts in it. One that is named like a file is in that file's way."""
    if not path.is_dir() or is_one_file(path) or is_graph(path):
        return False
    return all(child.name.startswith(_DRAFT) for child in path.iterdir())


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty folder. If its process is killed, the next one that is made there removes it."""
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as scratch, Path(scratch, "lock").open("wb") as lock:
        if locking.try_lock(lock) and _is_in_use(Path(scratch)):  # so locks work here
            _remove_abandoned(folder)
        (draft := Path(scratch, "draft")).mkdir()
        yield draft


@contextmanager
def drafting(destination: Path) -> Iterator[Path]:
    """Give a folder to write into, whose content appears at `destination` only if all goes well.

    For a destination that is a file, write it under its own name, with any files that must lie beside it.
    A destination that is an empty folder is filled, so that it keeps its permissions and whoever is in it.
    """
    is_file = is_one_file(destination) or is_graph(destination)
    is_filled = destination.is_dir() and not is_file
    folder = destination if is_filled else destination.parent
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_in(folder) as draft:
            yield draft
            check_free(destination)
            if is_file or destination.is_dir():
                _move_all(list(draft.iterdir()), destination.parent if is_file else destination)
            else:
                draft.replace(destination)


def _move_all(paths: list[Path], folder: Path) -> None:
    """Move these into `folder`: all of them, or none."""
    for path in paths:
        if os.path.lexists(folder / path.name):
            raise NumstabError(f"{folder / path.name} exists, and a conversion never writes over anything.")
    with ExitStack() as undo:
        for path in paths:
            moved = path.rename(folder / path.name)
            undo.callback(moved.rename, path)
        undo.pop_all()


def absolute(destination: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(destination)))


def _remove_abandoned(folder: Path) -> None:
    """The drafts of conversions that were killed. The system lifts a lock when its process ends."""
    for scratch in folder.glob(f"{_DRAFT}*"):
        with suppress(OSError):  # as for another user's
            if (scratch / "draft").is_dir() and not _is_in_use(scratch):
                shutil.rmtree(scratch)


def _is_in_use(scratch: Path) -> bool:
    with (scratch / "lock").open("r+b") as lock:
        return not locking.try_lock(lock)
