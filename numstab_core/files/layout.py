"""Works out which files make up a source: shards, the files of a folder, the steps of a run."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from numstab_core.files import limits
from numstab_core.files.reader import SUFFIXES
from numstab_core.numerics.errors import NumstabError
from numstab_core.results.run import Skipped

_SHARD = re.compile(r"(.*?)[-_](\d+)-of-(\d{1,6})(\.\w+)", re.IGNORECASE)
# In order of preference: "epoch=3-step=1200" is step 1200.
_STEPS = [
    re.compile(rf"[-_ .]?(?<![a-z])(?:{words})[-_= ]?(\d{{1,15}})(?!\d|-of-|[a-z])", re.IGNORECASE)
    for words in ("global_?step|steps?|iter|iteration", "checkpoint|ckpt", "epoch|model")
]
_FOLDER_DEPTH = 3


@dataclass(frozen=True)
class Part:
    """One file, or the shards of one."""

    label: str
    files: tuple[Path, ...]
    step: int | None = None
    note: str = ""


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]  # either all have a step or none has
    left_out: tuple[Skipped, ...]


def find(paths: Sequence[Path]) -> Layout:
    """The parts behind these files and folders, labelled by what tells them apart."""
    left_out: list[Skipped] = []
    try:
        for path in paths:
            if not path.exists():
                raise NumstabError(f"{path} does not exist.")
            if not path.is_dir() and not path.is_file():
                raise NumstabError(f"{path} is not a regular file.")
        files = [path for path in dict.fromkeys(paths) if path.is_file()]
        parts = _group(files, whole=len(files) > 1)
        for folder in filter(Path.is_dir, dict.fromkeys(paths)):
            if not (found := _in_folder(folder, left_out, _FOLDER_DEPTH)):
                raise NumstabError(f"{folder} holds no checkpoint. Expected files ending in {', '.join(SUFFIXES)}.")
            parts += found
    except OSError as error:
        raise NumstabError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return Layout(_with_steps(_labelled(parts)), tuple(left_out))


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(".index.json")


def is_companion(path: Path) -> bool:
    """Whether a file is one of those that lie beside a model's weights: its config, tokenizer or notes."""
    name = path.name.lower()
    return name.endswith((".json", ".txt", ".model", ".md", ".jinja", "training_args.bin")) and not is_index(path)


def stem(name: str) -> str:
    suffix = max((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), key=len, default="")
    return name[: len(name) - len(suffix)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _in_folder(folder: Path, left_out: list[Skipped], depth: int) -> list[Part]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    files = [path for path in entries if not path.is_dir() and (is_index(path) or path.name.lower().endswith(SUFFIXES))]
    subfolders = [path for path in entries if path.is_dir()]
    if not files:
        return [part for path in subfolders if depth for part in _in_folder(path, left_out, depth - 1)]
    names = {_folded(path.name) for path in files}
    twins = [path for path in files if _is_twin(_folded(path.name), names)]
    left_out += [Skipped(path.name, "left out: the folder has the same model in another file") for path in twins]
    left_out += [
        Skipped(f"{path.name}/", "left out: a subfolder; open it by itself")
        for path in subfolders
        if any(inner.name.lower().endswith(SUFFIXES) for inner in path.iterdir())
    ]
    return _group([path for path in files if path not in twins], whole=True)


def _is_twin(name: str, names: set[str]) -> bool:
    """Whether a file repeats, by the Hub's conventions, weights that the folder also has as safetensors."""
    if name.startswith(("pytorch_model", "consolidated")):
        return any(other.startswith("model") and ".safetensors" in other for other in names)
    return f"{stem(name).removesuffix('.fp16')}.safetensors" in names - {name} and not name.endswith((".npy", ".npz"))


def _group(files: list[Path], whole: bool) -> list[Part]:
    """Join shards, by their index or else by their names. With `whole`, a missing shard is an error."""
    parts = [Part(path.name[: -len(".index.json")], _indexed_shards(path)) for path in files if is_index(path)]
    taken = {path for part in parts for path in part.files}
    sets: dict[tuple[Path, str, int], dict[int, Path]] = {}
    for path in files:
        if path in taken or is_index(path):
            continue
        if shard := _SHARD.fullmatch(path.name):
            sets.setdefault((path.parent, shard[1] + shard[4], int(shard[3])), {})[int(shard[2])] = path
        else:
            parts.append(Part(path.name, (path,)))
    for (_, label, total), shards in sets.items():
        first = shards[min(shards)]
        if len(shards) >= total:
            parts.append(Part(label, tuple(shards[number] for number in sorted(shards))))
        elif whole:
            missing = next(number for number in range(0 if 0 in shards else 1, total + 1) if number not in shards)
            name = re.sub(r"\d+(?=-of-)", lambda old, n=missing: str(n).zfill(len(old[0])), first.name, flags=re.I)  # type: ignore[misc]
            raise NumstabError(f"The shard {name} is missing: {len(shards)} of {total} are here. Add the rest.")
        else:
            parts.append(Part(first.name, (first,), note=f"This is one shard of {total}; the others were not checked."))
    return parts


def _indexed_shards(index: Path) -> tuple[Path, ...]:
    """Shards are looked up among the index's neighbours, so an index can name nothing outside its folder."""
    if index.stat().st_size > limits.HEADER_BYTES:
        raise NumstabError(f"{index.name} is larger than the limit of {limits.HEADER_BYTES:,} bytes for an index.")
    try:
        names = sorted({_folded(name): name for name in json.loads(index.read_bytes())["weight_map"].values()}.items())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise NumstabError(f"{index.name} is not a shard index: it should be JSON with a `weight_map`.") from error
    neighbours = {_folded(path.name): path for path in index.parent.iterdir() if path.is_file()}
    if missing := [name for folded, name in names if folded not in neighbours]:
        others = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        raise NumstabError(f"The shard {missing[0]} is missing{others}. {index.name} needs all its shards beside it.")
    if not names:
        raise NumstabError(f"{index.name} lists no shards.")
    return tuple(neighbours[folded] for folded, _ in names)


def _labelled(parts: list[Part]) -> list[Part]:
    """Put in front of each label the folders that the parts do not share."""
    folders = [part.files[0].absolute().parent.parts for part in parts]
    shared = next(
        (i for i, names in enumerate(zip(*folders, strict=False)) if len(set(names)) > 1), min(map(len, folders))
    )
    return [
        replace(part, label="/".join((*folder[shared:], part.label)))
        for part, folder in zip(parts, folders, strict=True)
    ]


def _with_steps(parts: list[Part]) -> tuple[Part, ...]:
    """If every label names a step and they are not all the same, move the steps out of the labels."""
    for pattern in _STEPS:
        steps = [int(match[1]) for part in parts if (match := pattern.search(part.label))]
        if len(steps) == len(parts) and len(set(steps)) > 1:
            stepped = (
                replace(part, step=step, label=pattern.sub("", part.label).lstrip("/-_ "))
                for part, step in zip(parts, steps, strict=True)
            )
            return tuple(sorted(stepped, key=lambda part: part.step or 0))
    return tuple(parts)
