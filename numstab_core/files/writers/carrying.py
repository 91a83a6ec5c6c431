"""Carries a model's config, tokenizer and code over to its converted copy, and says what it could not carry."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.files.sources import variants
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.sources.companions import CONFIG, Home, home_of
from numstab_core.files.writers.destination import OutputFile

Notes = dict[str, list[str]]  # each with the names that it is about

_QUANTISATION_KEYS = ("quantization_config", "compression_config")
# transformers skips a method that it does not know, so a config with this also names weights that do not exist.
UNLOADABLE = {"quant_method": "numstab", "note": "Multiply each fp8 tensor by its NAME_scale."}
_NO_WEIGHTS = "these-weights-need-their-scales-which-from_pretrained-would-ignore.safetensors"
_QUANTISATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


def left_behind(files: Sequence[OutputFile]) -> Notes:
    """For a destination that is one file."""
    homes = {home for file in files for part in file.parts if (home := home_of(part))}
    names = sorted(path.relative_to(home.path).as_posix() for home in homes for path in home.sort_out()[0])
    return {"One file cannot hold what lay beside the weights; convert to a folder to keep": names}


def carry_over(
    folder: Path, files: Sequence[OutputFile], checkpoint: Checkpoint, dtype: str | None, scaled: set[str]
) -> Notes:
    """Each config names `dtype`, if there is one, and no quantisation that was undone. Beside `scaled` tensors, it
    keeps from_pretrained from loading them.
    """
    read = {file for shard in checkpoint.shards for file in shard.part.files}
    not_carried = []
    for home, place in dict(_homes(files)).items():
        others = copy_companions(home, folder / place)
        not_carried += [
            (place / path.relative_to(home.path)).as_posix()
            for path in others
            if path not in read and not variants.is_index(path.name) and not path.name.startswith(".")
        ]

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
    return {
        "Not carried over": sorted(not_carried),
        "The weights were decoded, so their old quantisation settings were taken out": undone,
        "These are still quantised in a layout that is not known, so the model will not load as it is": mixed,
    }


def copy_companions(home: Home, folder: Path) -> list[Path]:
    """Returns the other files of the home."""
    carried, others = home.sort_out()
    for path in carried:
        if path.name != variants.TRAINER_SETTINGS:
            (target := folder / path.relative_to(home.path)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    return others


def _homes(files: Sequence[OutputFile]) -> Iterator[tuple[Home, Path]]:
    """Each with its place in the destination."""
    for file in files:
        for part in file.parts:
            if home := home_of(part):
                depth = len(part.files[0].parent.relative_to(home.path).parts)
                yield home, file.path.parents[depth]


def rewrite_config(folder: Path, dtype: str | None, is_decoded: bool, has_scales: bool = False) -> list[str]:
    """Returns the settings that it removed."""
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
    changed = {key: value for key, value in config.items() if key not in dropped and value != _NO_WEIGHTS}
    if has_scales and "model_type" in config:
        changed |= {"quantization_config": UNLOADABLE, "transformers_weights": _NO_WEIGHTS}
    if dtype:  # other loaders pass every key to a constructor, which would refuse a new one
        keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"] * ("model_type" in config)
        changed |= dict.fromkeys(keys, dtype)
    if changed != config:
        (folder / CONFIG).write_text(json.dumps(changed, indent=2) + "\n")
    return removed + [f"{CONFIG}'s {key}" for key in dropped]
