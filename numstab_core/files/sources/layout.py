"""Works out which files make up a source: shards, the files of a folder, the steps of a run."""

import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from numstab_core.base.damaged import blaming
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.files import limits
from numstab_core.files.readers import onnx_model, polygraphy_outputs
from numstab_core.files.readers.dispatch import NUMPY_SUFFIXES, SUFFIXES
from numstab_core.files.readers.pytorch import torch_save
from numstab_core.files.readers.pytorch.torch_distributed import DATA_SUFFIX, METADATA
from numstab_core.files.readers.text import text_table
from numstab_core.files.storage import archive
from numstab_core.files.storage.mapped import Region
from numstab_core.results.run import Skipped

_SHARD = re.compile(r"(.*?)[-_](\d+)-of-(\d{1,6})(\.\w+)", re.IGNORECASE)
# In order of preference: "epoch=3-step=1200" is step 1200.
_STEPS = [
    re.compile(rf"[-_ .]?(?<![a-z])(?:{words})[-_= ]?(\d{{1,15}})(?!\d|-of-|[a-z])", re.IGNORECASE)
    for words in ("global_?step|steps?|iter|iteration", "checkpoint|ckpt", "epoch|model")
]
_FOLDER_DEPTH = 3
# The Hub's names for one model in several frameworks, in order of preference.
_TWINS = [
    re.compile(start) for start in (r"model.*\.safetensors", "pytorch_model", "consolidated", "flax_model", "tf_model")
]


@dataclass(frozen=True)
class Part:
    """One file, or the shards of one."""

    label: str
    files: tuple[Path, ...]
    step: int | None = None
    note: str = ""
    owner: object = field(default=None, compare=False)  # the temporary folder that a zip was unpacked into


@dataclass(frozen=True)
class Layout:
    parts: tuple[Part, ...]  # either all have a step or none has
    left_out: tuple[Skipped, ...]


def find(paths: Sequence[Path], progress: Progress = silent) -> Layout:
    """The parts behind these files and folders, labelled by what tells them apart."""
    left_out: list[Skipped] = []
    scratch = None
    try:
        for path in paths:
            if not path.exists():
                raise NumstabError(f"{path} does not exist.")
            if not path.is_dir() and not path.is_file():
                raise NumstabError(f"{path} is not a regular file.")
        folders = [path for path in dict.fromkeys(paths) if path.is_dir() or _is_zipped_folder(path)]
        files = [path for path in dict.fromkeys(paths) if path not in folders]
        parts = _group(files, whole=len(files) > 1)
        for given in folders:
            folder = given
            if not given.is_dir():
                scratch = scratch or TemporaryDirectory(prefix="numstab-")
                folder = Path(scratch.name, given.stem)
                folder = folder.with_name(f"{given.stem} ({folders.index(given) + 1})") if folder.exists() else folder
                folder.mkdir()
                with blaming(given.name):
                    archive.extract(Region.whole(given), folder, progress)
            if not (found := _in_folder(folder, left_out, _FOLDER_DEPTH)):
                raise NumstabError(f"{given} holds no checkpoint. Expected files ending in {', '.join(SUFFIXES)}.")
            parts += found if folder is given else [replace(part, owner=scratch) for part in found]
    except OSError as error:
        raise NumstabError(f"{error.filename} cannot be read: {error.strerror}.") from error
    return Layout(_with_steps(_labelled(parts)), tuple(left_out))


def _is_zipped_folder(path: Path) -> bool:
    if path.suffix.lower() != ".zip":
        return False
    with blaming(path.name):
        file = Region.whole(path)
        return bytes(file.map()[:4]) in archive.MAGIC and not torch_save.pickle_member(archive.member_names(file))


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(".index.json")


def is_companion(path: Path) -> bool:
    """Whether a file is one of those that lie beside a model's weights: its config, tokenizer or notes."""
    endings = ".json", ".txt", ".model", ".md", ".jinja", "training_args.bin"
    return path.name.lower().endswith(endings) and not is_index(path) and not is_loose_dump(path)


def is_loose_dump(path: Path) -> bool:
    """Whether it is NumPy arrays, numbers as text or Polygraphy's outputs."""
    name = path.name.lower()
    if name.endswith(".json") and path.is_file():
        return polygraphy_outputs.START.match(Region.whole(path).map()[:64]) is not None
    if name.endswith((".txt", ".dat")) and path.is_file():
        return text_table.looks_numeric(path)
    return name.endswith((*NUMPY_SUFFIXES, ".csv", ".tsv"))


def stem(name: str) -> str:
    suffix = max((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), key=len, default="")
    return name[: len(name) - len(suffix)]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_model_file(path: Path) -> bool:
    name = path.name.lower()
    return is_index(path) or (name.endswith(SUFFIXES) and not name.endswith((*NUMPY_SUFFIXES, *text_table.SUFFIXES)))


def _in_folder(folder: Path, left_out: list[Skipped], depth: int) -> list[Part]:
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    subfolders, plain = [path for path in entries if path.is_dir()], [path for path in entries if not path.is_dir()]
    models, dumps = list(filter(_is_model_file, plain)), list(filter(is_loose_dump, plain))
    arrays = [path for path in dumps if path.name.lower().endswith(NUMPY_SUFFIXES)]
    # Beside checkpoints, or above them, text is a log.
    below = [path for path in subfolders if any(map(_is_model_file, path.iterdir()))]
    files = sorted(models + (arrays if models or below else dumps))
    left_out += [
        Skipped(path.name, "left out: text beside a model; open it by itself")
        for path in dumps
        if (models or below) and path not in arrays
    ]
    if not files:
        return [part for path in subfolders if depth for part in _in_folder(path, left_out, depth - 1)]
    names = {_folded(path.name) for path in models}
    twins = [path for path in models if _is_twin(_folded(path.name), names)]
    left_out += [Skipped(path.name, "left out: the folder has the same model in another file") for path in twins]
    left_out += [
        Skipped(f"{path.name}/", "left out: a subfolder; open it by itself")
        for path in subfolders
        if path in below or any(map(is_loose_dump, path.iterdir()))
    ]
    return _group([path for path in files if path not in twins], whole=True)


def _is_twin(name: str, names: set[str]) -> bool:
    """Whether a file repeats, by the Hub's conventions, weights that the folder has in a better form."""
    if rank := next((rank for rank, pattern in enumerate(_TWINS) if pattern.match(name)), 0):
        return any(pattern.match(other) for pattern in _TWINS[:rank] for other in names)
    return f"{stem(name).removesuffix('.fp16')}.safetensors" in names - {name}


def _group(files: list[Path], whole: bool) -> list[Part]:
    """Join shards, by their index or else by their names. With `whole`, a missing shard is an error."""
    parts = [Part(path.name[: -len(".index.json")], _indexed_shards(path)) for path in files if is_index(path)]
    taken = {path for part in parts for path in part.files}
    ranks = [path for path in files if path.name.lower().endswith((DATA_SUFFIX, METADATA))]
    for folder in dict.fromkeys(path.parent for path in ranks):
        if not (folder / METADATA).is_file():
            raise NumstabError(f"The hidden file {METADATA} is missing. The {DATA_SUFFIX} files need it beside them.")
        parts.append(Part(f"model{DATA_SUFFIX}", (folder / METADATA,)))
    graphs = [path for path in files if path.name.lower().endswith(onnx_model.SUFFIX)]
    taken = taken.union(ranks, *(map(onnx_model.data_files, graphs) if len(graphs) < len(files) else ()))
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
