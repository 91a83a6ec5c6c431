"""Where a conversion writes: which tensors go into which file, and the draft that makes it all or nothing."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from numstab_core.base import locking
from numstab_core.base.errors import NumstabError
from numstab_core.base.saving import check_takes_files, writing
from numstab_core.files.quantised.config import config_in
from numstab_core.files.readers import gguf_model
from numstab_core.files.sources import companions, layout
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.onnx_files import is_graph
from numstab_core.files.sources.shards import Part
from numstab_core.files.writers.safetensors_writer import TensorSlot

SUFFIX = ".safetensors"
_DRAFT_PREFIX = "numstab-draft-"

# For each source file, its tensors' names in the checkpoint and in that file. Tensors in memory are under None.
_NamesByFile = dict[Path | None, dict[str, str]]


@dataclass(frozen=True)
class OutputFile:
    """One safetensors file that a conversion is to write."""

    path: Path  # within the destination
    names: dict[str, str]  # each tensor's name in the checkpoint, with the name to write it under
    metadata: dict[str, str]
    parts: tuple[Part, ...]  # of the source, that it comes from
    index: Path | None = None  # the index that lists it, if it is a shard
    unread: tuple[str, ...] = ()  # the tensors that are copied although their values are not known


def is_gguf(destination: Path) -> bool:
    return destination.name.lower().endswith(gguf_model.SUFFIX)


def names_a_file(destination: Path) -> bool:
    """Whether the destination is a file of any kind that numstab writes, and not a folder."""
    return is_one_file(destination) or is_gguf(destination) or is_graph(destination)


def is_one_file(destination: Path) -> bool:
    """Whether the destination names a safetensors file, and not a folder."""
    return destination.name.lower().endswith(SUFFIX)


def output_files(checkpoint: Checkpoint, destination: Path) -> list[OutputFile]:
    """The files to write: one for each of the source's files, unless the destination is itself a file.

    Raises NumstabError if one file would part undecoded weights from the config that says that they are quantised.
    """
    files = _files_for(checkpoint, destination)
    unread = {name for name, tensor in checkpoint.verbatim.items() if tensor.unread}
    for shard in checkpoint.shards if is_one_file(destination) else ():
        undecoded = sorted(unread.intersection(shard.names))
        if undecoded and config_in(shard.path.parent).is_given:
            raise NumstabError(
                f"{undecoded[0]} cannot be read: {checkpoint.verbatim[undecoded[0]].reason}. In one file, without its "
                "config, its codes would pass for the weight itself. Convert to a folder instead."
            )
    return [replace(file, unread=tuple(sorted(unread.intersection(file.names)))) for file in files]


def _files_for(checkpoint: Checkpoint, destination: Path) -> list[OutputFile]:
    names_by_file = _names_by_source_file(checkpoint)
    if is_one_file(destination):
        return [_merged_file(Path(destination.name), checkpoint, names_by_file)]
    if not checkpoint.shards:
        return [_merged_file(Path(f"model{SUFFIX}"), checkpoint, names_by_file)]

    files = []
    for part, shards in groupby(checkpoint.shards, lambda shard: shard.part):
        part_path = _path_in_destination(part)
        is_sharded = len(part.files) > 1
        index = part_path.with_name(f"{_as_safetensors(part_path.name)}.index.json") if is_sharded else None
        for shard in shards:
            source_name = shard.path.name if is_sharded else part_path.name
            file = OutputFile(
                path=part_path.with_name(_as_safetensors(source_name)),
                names=names_by_file.get(shard.path, {}),
                metadata=shard.metadata,
                parts=(part,),
                index=index,
            )
            files.append(file)
    if len({file.path for file in files}) < len(files):
        raise NumstabError(f"Two of the source's files would get the same name. Convert to one {SUFFIX} file instead.")
    return [file for file in files if file.names]


def _names_by_source_file(checkpoint: Checkpoint) -> _NamesByFile:
    shard_of = {name: shard for shard in checkpoint.shards for name in shard.names}
    names_by_file: _NamesByFile = {}
    tensors = [name for name, tensor in (checkpoint.tensors | checkpoint.ties).items() if not tensor.is_in_code]
    for name in (*tensors, *checkpoint.verbatim):
        shard = shard_of.get(name)
        if shard:
            names_by_file.setdefault(shard.path, {})[name] = shard.names[name]
        else:
            names_by_file.setdefault(None, {})[name] = name
    return names_by_file


def _merged_file(path: Path, checkpoint: Checkpoint, names_by_file: _NamesByFile) -> OutputFile:
    """One file for all tensors. Those of several parts keep their names in the checkpoint, which cannot clash."""
    shards = checkpoint.shards
    if not shards:
        return OutputFile(path, names=names_by_file[None], metadata={}, parts=())
    parts = tuple(dict.fromkeys(shard.part for shard in shards))
    names = {}
    for shard in shards:
        for name, name_in_file in names_by_file.get(shard.path, {}).items():
            names[name] = name_in_file if len(parts) == 1 else name
    metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
    return OutputFile(path, names=names, metadata=metadata, parts=parts)


def _path_in_destination(part: Part) -> Path:
    """The part's label as a path, with all the folders that lie between the model's home and the file."""
    label = Path(part.label)
    home = companions.home_of(part)
    inner_folders = part.files[0].parent.relative_to(home).parts if home else ()
    if not inner_folders:
        return label
    outer_folders = label.parent.parts[: -len(inner_folders)]
    return Path(*outer_folders, *inner_folders, label.name)


def _as_safetensors(file_name: str) -> str:
    """The name that loaders look for: pytorch_model.bin becomes model.safetensors."""
    stem = layout.stem(file_name) or "model"
    if stem.startswith("pytorch_model"):
        stem = stem.removeprefix("pytorch_")
    return stem + SUFFIX


def write_indexes(folder: Path, written: Sequence[tuple[OutputFile, Mapping[str, TensorSlot]]]) -> None:
    """Write the index of each set of shards. `written` has each file with the slots of its tensors."""
    slots_by_index: dict[Path, dict[str, TensorSlot]] = {}
    for file, file_slots in written:
        if file.index:
            slots_by_index.setdefault(file.index, {}).update(file_slots)
    for index, slots in slots_by_index.items():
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
    if not path.is_dir() or names_a_file(path):
        return False
    return all(child.name.startswith(_DRAFT_PREFIX) for child in path.iterdir())


@contextmanager
def scratch_folder_in(folder: Path) -> Iterator[Path]:
    """Give an empty, temporary folder inside `folder`. If its process is killed, the next call there removes it."""
    with (
        tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder) as scratch,
        Path(scratch, "lock").open("wb") as lock,
    ):
        locks_work_here = locking.try_lock(lock) and _is_in_use(Path(scratch))
        if locks_work_here:
            _remove_abandoned(folder)
        draft = Path(scratch, "draft")
        draft.mkdir()
        yield draft


@contextmanager
def draft_for(destination: Path) -> Iterator[Path]:
    """Give a folder to write into, whose content appears at `destination` only if all goes well.

    For a destination that is a file, write it under its own name, with any files that must lie beside it.
    A destination that is an empty folder is filled, so that it keeps its permissions and whoever is in it.
    """
    is_file = names_a_file(destination)
    fills_existing_folder = destination.is_dir() and not is_file
    folder = destination if fills_existing_folder else destination.parent
    with writing(destination):
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder_in(folder) as draft:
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


def absolute_destination(destination: str | os.PathLike[str]) -> Path:
    """The destination as an absolute path, with `~` expanded. Links are not followed."""
    return Path(os.path.abspath(os.path.expanduser(destination)))


def _remove_abandoned(folder: Path) -> None:
    """Remove the drafts of conversions that were killed. The system lifts a lock when its process ends."""
    for scratch in folder.glob(f"{_DRAFT_PREFIX}*"):
        with suppress(OSError):  # such as for another user's draft
            if (scratch / "draft").is_dir() and not _is_in_use(scratch):
                shutil.rmtree(scratch)


def _is_in_use(scratch: Path) -> bool:
    with (scratch / "lock").open("r+b") as lock:
        return not locking.try_lock(lock)
