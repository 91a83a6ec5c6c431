"""Copies a model's other files, such as its config, tokenizer and licence, to its converted weights."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import folders, loader_files, variants
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.companions import CONFIG, home_of
from numstab_core.files.writers.destination import OutputFile

Notes = dict[str, list[str]]  # the text of each note, with the names of the files or tensors that it is about

_STAYED_BEHIND = "These stayed behind, since no loader needs them"
_NEEDS_A_FOLDER = "One file cannot hold what lay beside the weights; convert to a folder to keep"
_LINKS_OUT = "These stayed behind, since they are links that lead out of the model's folder"
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "transformers_weights")
SCALES_WOULD_BE_IGNORED = (
    "from_pretrained would ignore scales that are stored beside the weights, and give a wrong model. To get those "
    "tensors without a config, end the destination's name in .safetensors."
)
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class _ModelFolder(NamedTuple):
    """One of the models' folders that a source has. A pipeline has several."""

    in_destination: Path  # relative to the destination
    weight_folders: set[Path]  # in the source: those that hold its converted weights


def left_behind(files: Sequence[OutputFile]) -> Notes:
    """A note on the files that a folder would have got, for a destination that is one file."""
    names = [
        path.relative_to(home).as_posix()
        for home, model in _model_folders(files).items()
        for path in _files_to_copy(home, model.weight_folders)
    ]
    return {_NEEDS_A_FOLDER: sorted(names)} | _unread(files)


def companions_of(files: Sequence[OutputFile]) -> list[Path]:
    """The files that a folder with these would get a copy of."""
    return [
        path for home, model in _model_folders(files).items() for path in _files_to_copy(home, model.weight_folders)
    ]


def _unread(files: Sequence[OutputFile]) -> Notes:
    names = [name for file in files for name in file.unread]
    return {"These could not be read, so they were copied as they are stored, and not converted": names}


def carry_over(
    folder: Path, files: Sequence[OutputFile], checkpoint: Checkpoint, dtype: str | None, scaled: set[str]
) -> Notes:
    """Put the companions of the converted `files` into `folder`, and return notes on what was left or changed.

    Each config names `dtype`, if there is one, and no quantisation that was undone. Raises NumstabError if `scaled`
    tensors would lie beside a config that from_pretrained loads.
    """
    converted = {file for shard in checkpoint.shards for file in shard.part.files}
    notes: Notes = {}
    for home, model in _model_folders(files).items():
        prefix = "" if model.in_destination == Path() else f"{model.in_destination.as_posix()}/"
        model_notes = copy_companions(home, folder / model.in_destination, converted, model.weight_folders)
        for note, names in model_notes.items():
            notes.setdefault(note, []).extend(prefix + name for name in names)
    return notes | _unread(files) | _rewrite_configs(folder, files, checkpoint, dtype, scaled)


def _rewrite_configs(
    folder: Path, files: Sequence[OutputFile], checkpoint: Checkpoint, dtype: str | None, scaled: set[str]
) -> Notes:
    """Rewrite the config in each folder that has converted weights, and return notes on what was taken out."""
    decoded = {name for name, tensor in (checkpoint.tensors | checkpoint.ties).items() if tensor.quantised}
    undecodable = {entry.name for entry in checkpoint.skipped if entry.unread}
    removed_settings = []
    still_quantised = []
    for subfolder in sorted({file.path.parent for file in files}):
        names = {name for file in files if file.path.parent == subfolder for name in file.names}
        removed = rewrite_config(
            folder / subfolder,
            dtype=None if names & undecodable else dtype,
            is_decoded=bool(names & decoded),
            has_scales=bool(names & scaled),
        )
        if removed:
            removed_settings += [(subfolder / name).as_posix() for name in removed]
            still_quantised += sorted(names & undecodable)
    return {
        "The weights were decoded, so their old quantisation settings were taken out": removed_settings,
        "These are still quantised in a layout that is not known, so the model will not load as it is": still_quantised,
    }


def copy_companions(
    home: Path, destination: Path, converted: Collection[Path], weight_folders: Collection[Path] = ()
) -> Notes:
    """Copy what the model in `home` needs beside its weights, and name everything else but the `converted` files.

    `weight_folders` are the subfolders from which weights were converted.
    """
    needed = _files_to_copy(home, weight_folders)
    links_out = [path for path in needed if not loader_files.stays_inside(path, home)]
    copied = [path for path in needed if path not in links_out]
    for path in copied:
        copy = destination / path.relative_to(home)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return {
        _LINKS_OUT: [path.relative_to(home).as_posix() for path in links_out],
        _STAYED_BEHIND: _names_of_rest(home, {*needed, *converted}),
    }


def _files_to_copy(home: Path, weight_folders: Collection[Path]) -> list[Path]:
    searched = {home, *loader_files.component_folders(home), *weight_folders}
    return sorted(path for folder in searched for path in loader_files.files_to_publish(folder))


def _names_of_rest(home: Path, handled: set[Path]) -> list[str]:
    """Name all else that is in `home`. A subfolder from which nothing was taken is named as a whole."""
    visited = {folder for path in handled for folder in path.parents if folder.is_relative_to(home)} | {home}
    rest = (path for folder in visited for path in folder.iterdir() if path not in handled and path not in visited)
    return sorted(
        path.relative_to(home).as_posix() + ("/" if path.is_dir() else "")
        for path in rest
        if not folders.is_clutter(path.name) and not variants.is_index(path.name)
    )


def _model_folders(files: Sequence[OutputFile]) -> dict[Path, _ModelFolder]:
    """The models' folders that these files come from, by their path in the source."""
    models: dict[Path, _ModelFolder] = {}
    for file in files:
        for part in file.parts:
            home = home_of(part)
            if not home:
                continue
            weight_folder = part.files[0].parent
            if home not in models:
                # The written file lies as deep in its model's folder as the source's did, if its path allows.
                depth = min(len(weight_folder.relative_to(home).parts), len(file.path.parents) - 1)
                models[home] = _ModelFolder(in_destination=file.path.parents[depth], weight_folders=set())
            models[home].weight_folders.add(weight_folder)
    return models


def rewrite_config(folder: Path, dtype: str | None, is_decoded: bool, has_scales: bool = False) -> list[str]:
    """Make a folder's config fit its converted weights, and return the names of the settings that were removed.

    `dtype` is the type for it to name, if any. With `is_decoded`, its quantisation settings are taken out. With
    `has_scales`, it raises NumstabError for a config that from_pretrained would load.
    """
    removed_files = [name for name in _QUANTISATION_FILES if is_decoded and (folder / name).is_file()]
    for name in removed_files:
        (folder / name).unlink()
    if not (folder / CONFIG).is_file():
        return removed_files
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise NumstabError(f"{CONFIG} is not a JSON object, so it cannot be carried over.") from error
    removed_keys = [key for key in _QUANTISATION_KEYS if is_decoded and key in config]
    new_config = {key: value for key, value in config.items() if key not in removed_keys}
    if has_scales and "model_type" in config:
        raise NumstabError(f"Nothing was written. {SCALES_WOULD_BE_IGNORED}")
    if dtype:
        dtype_keys = [key for key in ("dtype", "torch_dtype") if key in config]
        # Only transformers gets a new key. Other loaders pass every key to a constructor, which would refuse it.
        if not dtype_keys and "model_type" in config:
            dtype_keys = ["dtype"]
        new_config |= dict.fromkeys(dtype_keys, dtype)
    if new_config != config:
        (folder / CONFIG).write_text(json.dumps(new_config, indent=2) + "\n")
    return removed_files + [f"{CONFIG}'s {key}" for key in removed_keys]
