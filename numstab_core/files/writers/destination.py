"""The files of a converted checkpoint: which tensors go where, what is copied beside them, and all or nothing."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import layout
from numstab_core.files.sources.checkpoint import Checkpoint, Shard
from numstab_core.files.writers.safetensors_writer import Slot

SUFFIX = ".safetensors"
_CONFIG, _MODEL_FILES = "config.json", ("model", "pytorch_model", "diffusion_pytorch_model")


@dataclass(frozen=True)
class OutputFile:
    path: Path  # within the destination
    names: dict[str, str]  # in the checkpoint, each with the name to write it under
    metadata: dict[str, str]
    index: Path | None = None  # that lists it, if it is a shard
    beside: Path | None = None  # the source's folder, if that holds a model's config


def is_one_file(destination: Path) -> bool:
    return destination.name.lower().endswith(SUFFIX)


def output_files(checkpoint: Checkpoint, destination: Path) -> list[OutputFile]:
    """One for each of the source's files, unless the destination is itself a file."""
    present = dict.fromkeys((*checkpoint.tensors, *checkpoint.ties, *checkpoint.verbatim))
    # A trainer leaves its optimizer and random state in the model's folder.
    models = {shard.path.parent for shard in checkpoint.shards if _is_model(shard)}
    shards = [shard for shard in checkpoint.shards if _is_model(shard) or shard.path.parent not in models]
    home = {name: shard for shard in checkpoint.shards for name in shard.names}
    names: dict[Path | None, dict[str, str]] = {}
    for name in present:
        stored = next((n for n in (name, f"{name}.blocks", f"{name}_blocks") if n in home), None)
        own = home[stored].names[stored][: len(name) - len(stored) or None] if stored else name
        names.setdefault(home[stored].path if stored else None, {})[name] = own

    if is_one_file(destination) or not shards:
        one_part = len({shard.part for shard in shards}) <= 1
        chosen = [names.get(shard.path, {}) for shard in shards] or [names[None]]
        merged = {name: own if one_part else name for group in chosen for name, own in group.items()}
        metadata = {key: value for shard in shards for key, value in shard.metadata.items()}
        return [OutputFile(Path(destination.name if is_one_file(destination) else f"model{SUFFIX}"), merged, metadata)]

    files = []
    for part, members in groupby(shards, lambda shard: shard.part):
        label = Path(part.label)
        index = label.with_name(f"{_renamed(label.name)}.index.json") if len(part.files) > 1 else None
        for shard in members:
            path = label.with_name(_renamed(shard.path.name if index else label.name))
            beside = shard.path.parent if (shard.path.parent / _CONFIG).is_file() else None
            files.append(OutputFile(path, names.get(shard.path, {}), shard.metadata, index, beside))
    if len({file.path for file in files}) < len(files):
        raise NumstabError(f"Two of the source's files would get the same name. Convert to one {SUFFIX} file instead.")
    return [file for file in files if file.names]


def _is_model(shard: Shard) -> bool:
    return shard.path.name.lower().startswith(_MODEL_FILES) and shard.path.with_name(_CONFIG).is_file()


def _renamed(name: str) -> str:
    stem = layout.stem(name)
    return (stem.removeprefix("pytorch_") if stem.startswith("pytorch_model") else stem or "model") + SUFFIX


def write_indexes(folder: Path, written: Sequence[tuple[OutputFile, Mapping[str, Slot]]]) -> None:
    for index in {file.index for file, _ in written if file.index}:
        slots = {name: slot for file, own in written if file.index == index for name, slot in own.items()}
        content = {
            "metadata": {"total_size": sum(slot.nbytes for slot in slots.values())},
            "weight_map": {name: slot.path.name for name, slot in slots.items()},
        }
        (folder / index).write_text(json.dumps(content, indent=2))


def copy_companions(folder: Path, files: list[OutputFile], dtype: str | None, requantised: bool) -> None:
    """The config and tokenizer. The config names `dtype`, if there is one, and no quantisation that was undone."""
    for source, target in {(file.beside, folder / file.path.parent) for file in files if file.beside}:
        for path in source.iterdir():
            if path.is_file() and layout.is_companion(path) and not path.name.endswith(".bin"):
                shutil.copyfile(path, target / path.name)
        try:
            config = dict(json.loads((source / _CONFIG).read_bytes()))
        except (ValueError, TypeError, RecursionError) as error:
            raise NumstabError(f"{_CONFIG} is not a JSON object, so it cannot be carried over.") from error
        changed = {key: value for key, value in config.items() if not (requantised and key == "quantization_config")}
        if dtype:
            changed |= dict.fromkeys([key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"], dtype)
        if changed != config:
            (target / _CONFIG).write_text(json.dumps(changed, indent=2) + "\n")


def check_free(destination: Path) -> None:
    if os.path.lexists(destination) and not (destination.is_dir() and not any(destination.iterdir())):
        raise NumstabError(f"{destination} exists, and a conversion never writes over anything. Choose a new name.")


@contextmanager
def drafting(destination: Path) -> Iterator[Path]:
    """A folder to write into, which becomes the destination only if all goes well."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".numstab-", dir=destination.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            check_free(destination)
            (draft / destination.name if is_one_file(destination) else draft).replace(destination)
    except OSError as error:
        raise NumstabError(f"{destination} cannot be written: {error.strerror}.") from error
