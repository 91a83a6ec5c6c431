"""Decides which of the files that were given at once belong together."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from numstab_core.files.readers.text import text_table
from numstab_core.files.sources import companions, folders, variants
from numstab_core.files.sources.checkpoint import Source, label_for, open_layout
from numstab_core.files.sources.layout import SourceLayout
from numstab_core.files.sources.loader_files import PIPELINE_INDEX, component_folders
from numstab_core.files.sources.shards import Part
from numstab_core.files.storage.unpacking import plain_name
from numstab_core.files.tensor import ReadOptions

# In transformers' order of preference.
LOADED_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_MODEL_FILES = (
    "*config.json",
    "*.safetensors*",
    "*tokens*.json",
    "*pytorch_model*",
    PIPELINE_INDEX,
    "adapter_model.*",
    "chat_template.*",
    "modules.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "*.model",
)
_ONE_ARRAY = (".npy", *text_table.SUFFIXES)


def without_companions(paths: Sequence[Path]) -> list[Path]:
    """Drop the config, tokenizer and the like, which often come along with a model's weights."""
    return [path for path in paths if not _holds_no_values(path)]


def _holds_no_values(path: Path) -> bool:
    if path.name.lower() == variants.TRAINER_SETTINGS:
        return True
    return companions.is_companion(path) and not folders.could_hold_values(path)


def open_in_groups(paths: Sequence[Path], source_layout: SourceLayout, options: ReadOptions) -> Iterator[Source]:
    """Open files that were given at once as one source or several.

    Shards, ranks, the steps of a run and loose arrays each open as one source; other files each as their own.
    """
    groups = [source_layout.parts]
    if not _belong_together(source_layout.parts):
        groups = [(part,) for part in source_layout.parts]
    for parts in groups:
        names = [part.files[0].name if len(parts) > 1 else part.label for part in parts]
        label = label_for([path.name for path in paths] if parts[0].owner else names)
        yield open_layout(label, replace(source_layout, parts=parts), options)


def _belong_together(parts: Sequence[Part]) -> bool:
    are_steps = parts[0].step is not None
    are_dumps = all(part.owner or plain_name(part.label).lower().endswith(_ONE_ARRAY) for part in parts)
    return are_steps or are_dumps or any(part.label.lower().startswith("optim") for part in parts)


def model_folder(path: Path) -> Path | None:
    """The folder of the Hugging Face model or pipeline that this is, or whose loader would read this very file."""
    loaded = next((name for name in LOADED_NAMES if (path.parent / name).is_file()), None)
    folder = path.parent if path.name == loaded else path
    return folder if any((folder / name).is_file() for name in (companions.CONFIG, PIPELINE_INDEX)) else None


def model_files(folder: Path) -> list[Path]:
    """The files of a folder that decide what its model does, and not the logs that may lie beside them."""
    folders = [folder, *component_folders(folder)] if folder.is_dir() else []
    return sorted({path for own in folders for pattern in _MODEL_FILES for path in own.glob(pattern) if path.is_file()})
