"""Carries what a loader needs, with the licence and the card, over to a converted model, and names all else."""

import json
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import folders, loader_files, variants
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.companions import CONFIG, home_of
from numstab_core.files.writers.destination import OutputFile

Notes = dict[str, list[str]]  # each with the names that it is about

_STAYED_BEHIND = "These stayed behind, since no loader needs them"
_LINKS_OUT = "These stayed behind, since they are links that lead out of the model's folder"
_QUANTISATION_KEYS = ("quantization_config", "compression_config", "transformers_weights")
SCALES_WOULD_BE_IGNORED = (
    "from_pretrained would ignore scales that are stored beside the weights, and give a wrong model. To get those "
    "tensors without a config, end the destination's name in .safetensors."
)
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def left_behind(files: Sequence[OutputFile]) -> Notes:
    """For a destination that is one file."""
    names = [
        path.relative_to(home).as_posix()
        for home, (_, weight_folders) in _homes(files).items()
        for path in _needed(home, weight_folders)
    ]
    return {"One file cannot hold what lay beside the weights; convert to a folder to keep": sorted(names)}


def carry_over(
    folder: Path, files: Sequence[OutputFile], checkpoint: Checkpoint, dtype: str | None, scaled: set[str]
) -> Notes:
    """Put the companions of the converted `files` into `folder`, and return notes on what was left or changed.

    Each config names `dtype`, if there is one, and no quantisation that was undone. Raises NumstabError if `scaled`
    tensors would lie beside a config that from_pretrained loads.
    """
    converted = {file for shard in checkpoint.shards for file in shard.part.files}
    notes: Notes = {}
    for home, (place, weight_folders) in _homes(files).items():
        prefix = "" if place == Path() else f"{place.as_posix()}/"
        for note, left in copy_companions(home, folder / place, converted, weight_folders).items():
            notes.setdefault(note, []).extend(prefix + name for name in left)

    decoded = {name for name, tensor in (checkpoint.tensors | checkpoint.ties).items() if tensor.quantised}
    unread = {entry.name for entry in checkpoint.skipped if entry.unread}
    undone, mixed = [], []
    for place in sorted({file.path.parent for file in files}):
        names = {name for file in files if file.path.parent == place for name in file.names}
        is_quantised = bool(names & unread)
        removed = rewrite_config(
            folder / place, None if is_quantised else dtype, bool(names & decoded), bool(names & scaled)
        )
        undone += [(place / name).as_posix() for name in removed]
        mixed += sorted(names & unread) if removed else []
    return notes | {
        "The weights were decoded, so their old quantisation settings were taken out": undone,
        "These are still quantised in a layout that is not known, so the model will not load as it is": mixed,
    }


def copy_companions(
    home: Path, destination: Path, converted: Collection[Path], weight_folders: Collection[Path] = ()
) -> Notes:
    """Copy what the model in `home` needs beside its weights, and name everything else but the `converted` files.

    `weight_folders` are the subfolders from which weights were converted.
    """
    needed = _needed(home, weight_folders)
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


def _needed(home: Path, weight_folders: Collection[Path]) -> list[Path]:
    places = {home, *loader_files.component_folders(home), *weight_folders}
    return sorted(path for place in places for path in loader_files.files_to_publish(place))


def _names_of_rest(home: Path, handled: set[Path]) -> list[str]:
    """Name all else that is in `home`. A subfolder from which nothing was taken is named as a whole."""
    visited = {folder for path in handled for folder in path.parents if folder.is_relative_to(home)} | {home}
    rest = (path for folder in visited for path in folder.iterdir() if path not in handled and path not in visited)
    return sorted(
        path.relative_to(home).as_posix() + ("/" if path.is_dir() else "")
        for path in rest
        if not folders.is_clutter(path.name) and not variants.is_index(path.name)
    )


def _homes(files: Sequence[OutputFile]) -> dict[Path, tuple[Path, set[Path]]]:
    """Each model's folder, with its place in the destination and the folders that hold its converted weights."""
    homes: dict[Path, tuple[Path, set[Path]]] = {}
    for file in files:
        for part in file.parts:
            home, weight_folder = home_of(part), part.files[0].parent
            if home:
                depth = min(len(weight_folder.relative_to(home).parts), len(file.path.parents) - 1)
                homes.setdefault(home, (file.path.parents[depth], set()))[1].add(weight_folder)
    return homes


def rewrite_config(folder: Path, dtype: str | None, is_decoded: bool, has_scales: bool = False) -> list[str]:
    """Make a folder's config fit its converted weights, and return the names of the settings that were removed."""
    removed = [name for name in _QUANTISATION_FILES if is_decoded and (folder / name).is_file()]
    for name in removed:
        (folder / name).unlink()
    if not (folder / CONFIG).is_file():
        return removed
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise NumstabError(f"{CONFIG} is not a JSON object, so it cannot be carried over.") from error
    dropped = [key for key in _QUANTISATION_KEYS if is_decoded and key in config]
    changed = {key: value for key, value in config.items() if key not in dropped}
    if has_scales and "model_type" in config:
        raise NumstabError(f"Nothing was written. {SCALES_WOULD_BE_IGNORED}")
    if dtype:  # other loaders pass every key to a constructor, which would refuse a new one
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"] * ("model_type" in config)
        changed |= dict.fromkeys(keys, dtype)
    if changed != config:
        (folder / CONFIG).write_text(json.dumps(changed, indent=2) + "\n")
    return removed + [f"{CONFIG}'s {key}" for key in dropped]
