"""Chooses, by names alone, which files of a folder or a Hub repository hold its weights.

Repositories often hold one model several times over: for several frameworks, in several precisions, and as exports.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from numstab_core.files.readers import onnx_proto
from numstab_core.files.readers.dispatch import ARRAY_SUFFIXES, MODEL_SUFFIXES
from numstab_core.files.readers.pytorch.torch_distributed import DATA_SUFFIX, METADATA
from numstab_core.files.sources.loader_files import PIPELINE_INDEX
from numstab_core.files.storage.unpacking import plain_name

TRAINER_SETTINGS = "training_args.bin"

# The Hub's names for a folder's one model, in order of preference.
_HUB_NAMES = (
    "pytorch_model", "diffusion_pytorch_model", "consolidated", "flax_model", "diffusion_flax_model", "tf_model",
    "rust_model", "openvino_model",
)  # fmt: skip
_EXPORT_SUFFIXES = (".ot", ".tflite", ".mlmodel")  # never read, but known for copies when they lie beside their model
_EXPORT_FOLDERS = {"onnx", "openvino", "coreml", "tflite", "original", "metal"}
_STEP_FOLDER = re.compile(r"(checkpoint|ckpt|(global_?)?step|iter|epoch)[-_=]?\d+|last-checkpoint")
_INDEX = re.compile(r"(.*)\.index(\.\w+)?\.json|(.*\.weights)\.json")
_SHARD_NUMBER = re.compile(r"[-_]\d+-of-\d+|_\d{5}(?=\.weights\.h5)|(?<=^consolidated)\.\d\d")
_VARIANT = re.compile(r"\.(fp32|bf16|fp16|non_ema|ema)(?=\.|-\d+-of-|$)")
# Only in these formats does such an ending mark a copy. out_fp16.pt beside out.pt is as likely another run's output.
_QUANTISED_VARIANT = {
    ".onnx": re.compile(r"_(fp16|quantized|q?u?int[48]\w*|q[248](?:f16)?|bnb4|o[1-4])$"),
    ".gguf": re.compile(r"[-_.](?:ud-)?(fp?32|bf16|fp?16|[it]?q\d\w*)$"),
}
_NOT_A_GGUF_MODEL = re.compile(r"mmproj|imatrix\.gguf$")  # a vision tower, or llama-imatrix's statistics
_WIDEST_FIRST = ("", "fp32", "f32", "ema", "bf16", "fp16", "f16", "q8_0")
_COMPANION = re.compile(
    r".*\.(json|txt|model(\.v\d+)?|md|jinja|ya?ml|toml|py|tiktoken|spm|vocab|codes)"
    r"|(licen[cs]e|notice|readme)[\w-]*|training_args\.bin"
)
_ONNX_DATA = re.compile(r"weights\.pb|onnx__\w+|.*(\.weight|\.bias|_attr__value)")  # as torch's exporter names it


@dataclass(frozen=True)
class FileChoice:
    """A listing, sorted out. What is in none of the three is not known by its name to hold weights."""

    chosen: list[str]
    copies: list[str]  # the same model again, with everything in a folder of exports
    earlier: list[str]  # everything in the folders of training checkpoints that lie beside a final model


@dataclass(frozen=True)
class _Variant:
    """One way in which a model is stored. Its shards and their index share it."""

    stem: str
    variant: str
    suffix: str

    @property
    def model(self) -> str:
        return "model" if self.stem in _HUB_NAMES else self.stem

    @property
    def is_export(self) -> bool:
        return self.suffix in (*_EXPORT_SUFFIXES, *_QUANTISED_VARIANT) or self.stem == "openvino_model"

    @property
    def rank(self) -> tuple[bool, int, bool, int, str]:
        """A sort key, of which the lowest is preferred.

        The widest values come first, since a narrower copy has already lost what we measure.
        """
        width = _WIDEST_FIRST.index(self.variant) if self.variant in _WIDEST_FIRST else len(_WIDEST_FIRST)
        name = _HUB_NAMES.index(self.stem) if self.stem in _HUB_NAMES else -1
        return self.is_export, width, self.suffix != ".safetensors", name, self.variant

    @property
    def is_standard(self) -> bool:
        """Whether the Hub's conventions say that a file of this name is its folder's one model."""
        if self.stem in (*_HUB_NAMES, "adapter_model"):
            return True
        return self.stem == "model" and self.suffix == ".safetensors" and "ema" not in self.variant

    def repeats(self, other: "_Variant") -> bool:
        """Whether this is a less preferred copy of the other, by the Hub's conventions. model.pt beside
        model.safetensors may well hold other values.
        """
        if self.is_export:
            return other.rank < self.rank and (other.is_standard or other.suffix in (".safetensors", self.suffix))
        return other.rank < self.rank and self.is_standard and other.is_standard


def choose(names: Iterable[str]) -> FileChoice:
    """Of these relative POSIX paths, those to read: one variant of each model, folder by folder.

    Shards come with their index, and an ONNX graph with its external data. Configs and tokenizers are not included.
    """
    paths = {name: PurePosixPath(folded(name)) for name in sorted(names)}
    visible = {name: path for name, path in paths.items() if not any(part.startswith(".") for part in path.parts)}
    parsed = {name: _variant_of(plain_name(path.name)) for name, path in visible.items()}
    variants = {name: variant for name, variant in parsed.items() if variant}
    # The folders of models in the Hub's style, which is what gives the names of their subfolders a meaning.
    model_folders = {paths[name].parent for name, variant in variants.items() if variant.suffix == ".safetensors"}
    model_folders |= {paths[name].parent for name, variant in variants.items() if variant.stem in _HUB_NAMES}
    model_folders |= {path.parent for path in visible.values() if path.name == PIPELINE_INDEX}

    def subfolders_of_a_model(path: PurePosixPath) -> list[str]:
        return [folder.name for folder in path.parents[:-1] if folder.parent in model_folders]

    earlier = {name for name, path in visible.items() if any(map(_STEP_FOLDER.fullmatch, subfolders_of_a_model(path)))}
    copies = {
        name for name, path in visible.items() if _EXPORT_FOLDERS.intersection(subfolders_of_a_model(path))
    } - earlier
    rivals: dict[tuple[PurePosixPath, str], set[_Variant]] = {}
    for name, variant in variants.items():
        rivals.setdefault((paths[name].parent, variant.model), set()).add(variant)
    copies |= {
        name
        for name, variant in variants.items()
        if name not in earlier and any(map(variant.repeats, rivals[paths[name].parent, variant.model]))
    }
    chosen = {name for name, variant in variants.items() if variant.suffix in MODEL_SUFFIXES}
    chosen |= {name for name, path in visible.items() if plain_name(path.name).endswith(ARRAY_SUFFIXES)}
    chosen -= copies | earlier
    chosen |= _needed_by({paths[name] for name in chosen}, paths)
    copies |= _needed_by({paths[name] for name in copies}, paths) - chosen
    return FileChoice(sorted(chosen), sorted(copies), sorted(earlier))


def with_its_parts(file: str, names: Iterable[str]) -> list[str]:
    """A file, with its shards if it is an index or a split GGUF, and its external data if it is a graph."""
    paths = {name: PurePosixPath(folded(name)) for name in names}
    file_path = paths[file]
    beside = [name for name, path in paths.items() if path.parent == file_path.parent]
    shards = [
        name
        for name in beside
        if is_index(file_path.name) and _variant_of(paths[name].name) == _variant_of(file_path.name)
    ]
    shards += next((parts for parts in gguf_models(beside).values() if file in parts), [])
    return sorted({file, *shards, *_needed_by({file_path}, paths)})


def gguf_models(names: Iterable[str]) -> dict[str, list[str]]:
    """The language models among these GGUF files: the name of each one's first file, with all of its files."""
    by_model: dict[str, list[str]] = {}
    for name in sorted(names):
        if folded(name).endswith(".gguf") and not _NOT_A_GGUF_MODEL.search(folded(PurePosixPath(name).name)):
            by_model.setdefault(_SHARD_NUMBER.sub("", name), []).append(name)
    return {parts[0]: parts for parts in by_model.values()}


def is_companion(name: str) -> bool:
    """Whether a name is of the kind that lies beside a model's weights: its config, tokenizer, code or notes."""
    return _COMPANION.fullmatch(PurePosixPath(name).name.lower()) is not None and not is_index(name)


def folded(name: str) -> str:
    """A name without the differences that file systems ignore."""
    return unicodedata.normalize("NFC", name).casefold()


def is_index(name: str) -> bool:
    """Whether a file's name is that of a list of shards, in the Hub's style or in Keras's."""
    return _INDEX.fullmatch(name.lower()) is not None


def indexed_name(index: str) -> str:
    """What the shards of this index would be called as one file."""
    name = re.sub(r"\.index(\.\w+)?\.json$", "", index, flags=re.IGNORECASE)
    return name if name != index else f"{index[: -len('.json')]}.h5"


def _variant_of(name: str) -> _Variant | None:
    """Parse a file's name as that of a stored model. None if it is not."""
    match = _VARIANT.search(name)
    variant = match[1] if match else ""
    whole = _VARIANT.sub("", _SHARD_NUMBER.sub("", indexed_name(name) if is_index(name) else name))
    suffix = max(filter(whole.endswith, (*MODEL_SUFFIXES, *_EXPORT_SUFFIXES)), key=len, default="")
    if name == TRAINER_SETTINGS or not (suffix or is_index(name)):
        return None
    stem = whole.removesuffix(suffix).removesuffix(suffix)  # some shards are named model.safetensors-1-of-2.safetensors
    match = _QUANTISED_VARIANT[suffix].search(stem) if suffix in _QUANTISED_VARIANT else None
    if match:
        stem = stem[: match.start()]
        variant = match[1]
    return _Variant(stem, variant, suffix or ".safetensors")


def _needed_by(files: set[PurePosixPath], paths: dict[str, PurePosixPath]) -> set[str]:
    """The external data of the ONNX graphs among these files, and the metadata of distributed checkpoints."""
    graphs = {file for file in files if file.suffix == onnx_proto.SUFFIX}
    with_graph = {graph.parent for graph in graphs}
    with_ranks = {file.parent for file in files if file.suffix == DATA_SUFFIX}

    def is_needed(path: PurePosixPath) -> bool:
        data = re.fullmatch(r"(.+?)(?:\.onnx)?[._]data(?:_\d+)?", path.name)
        return bool(
            (data and path.with_name(data[1] + onnx_proto.SUFFIX) in graphs)
            or (path.parent in with_graph and _ONNX_DATA.fullmatch(path.name))
            or (path.parent in with_ranks and path.name == METADATA)
        )

    return {name for name, path in paths.items() if is_needed(path)}
