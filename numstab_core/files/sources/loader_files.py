"""Names the files of a model's folder that a loader needs, beside its weights.

These lists say what is allowed. A training folder also holds data, logs and credentials, and no list could name all
of those.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numstab_core.files.json_settings import json_in, object_in

PIPELINE_INDEX = "model_index.json"  # which makes a folder a diffusers pipeline

# What transformers, PEFT, diffusers and sentence-transformers read.
_SETTINGS = re.compile(
    r"(config|modules|model_index|config_sentence_transformers|sentence_\w+_config)\.json"
    r"|(generation|tokenizer|(video_)?preprocessor|processor|audio_tokenizer|adapter|scheduler|router)_config\.json"
    r"|(hf_quant|quantize|quant|open_clip)_config\.json"
)
_IN_PLACE_OF_CONFIG = ("params.json", "model_config.yaml")  # for Llama's and Mistral's own loaders, and for NeMo
_TOKENIZER = re.compile(
    r"(tokenizer|tekken|special_tokens_map|added_tokens|normalizer|emoji|byte_maps|word_(pronunciation|shape))\.json"
    r"|((entity|target)_)?vocab(-src|-tgt)?\.json|(vocab|merges|dict)\.txt|bpe\.codes|(source|target)\.spm"
    r"|(\w*tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?|spm(_char)?)\.model(\.v\d+)?|prophetnet\.tokenizer"
    r"|\w+\.tiktoken|chat_template\.(jinja|json)"
)
_TEMPLATES_FOLDER = "additional_chat_templates"
_MODEL_CODE = re.compile(r"modeling(_\w+)?\.py")
# Only in capitals may these names say more, as LICENSE-APACHE does. license_server.txt is no licence.
_LICENCE_OR_CARD = re.compile(
    r"((?i:licen[cs]e|notice|copying|readme)|README[._](original|[a-z]{2})|USE_POLICY"
    r"|([A-Z]+[-_])?(LICEN[CS]E|NOTICE)([-_](?!KEY)[A-Z0-9]+(\.\d)?)*)(\.txt|\.md|\.rst)?"
)
# What a processor keeps in a subfolder, and the steps of sentence-transformers, which a router does not list.
_COMPONENT_FOLDER = re.compile(r"\w+_(tokenizer|processor)|(\w+_)?\d+_(Transformer|Pooling|Dense|Normalize)")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:(\w+)|\s+import\s+(\w+))", re.MULTILINE)


def settings_and_vocabularies(folder: Path) -> list[Path]:
    """The files in `folder` from which a library builds a config, a tokenizer or a processor."""
    named = (path for path in folder.iterdir() if _SETTINGS.fullmatch(path.name) or _TOKENIZER.fullmatch(path.name))
    return sorted(path for path in (*named, *folder.glob(f"{_TEMPLATES_FOLDER}/*.jinja")) if path.is_file())


def files_to_publish(folder: Path) -> list[Path]:
    """What a copy of the model in `folder` needs from there: settings, vocabularies, code, licence and card."""
    needed = settings_and_vocabularies(folder)
    if not (folder / "config.json").is_file():
        needed += (folder / name for name in _IN_PLACE_OF_CONFIG if (folder / name).is_file())
    documents = (path for path in folder.iterdir() if _LICENCE_OR_CARD.fullmatch(path.name) and path.is_file())
    return sorted({*needed, *_code(folder, needed), *documents})


def component_folders(folder: Path) -> list[Path]:
    """The subfolders that the model's loader goes into: a pipeline's components, or sentence-transformers' steps."""
    names = {*object_in(folder / PIPELINE_INDEX), *(str(step.get("path")) for step in _steps_in(folder))}
    subfolders = filter(Path.is_dir, folder.iterdir())
    return sorted(path for path in subfolders if path.name in names or _COMPONENT_FOLDER.fullmatch(path.name))


def model_type_in(config: Path) -> str | None:
    model_type = object_in(config).get("model_type")
    return model_type if isinstance(model_type, str) else None


def stays_inside(path: Path, folder: Path) -> bool:
    """Whether `path` is still in `folder` once its links are followed. A Hub snapshot's own blobs count as inside."""
    target, folder = path.resolve(), folder.resolve()
    own_blobs = [snapshots.with_name("blobs") for snapshots in folder.parents if snapshots.name == "snapshots"]
    return target.is_relative_to(folder) or (is_hub_blob(target) and target.parent in own_blobs)


def is_hub_blob(path: Path) -> bool:
    return path.parent.name == "blobs" and path.parent.parent.name.startswith("models--")


def _code(folder: Path, settings_files: list[Path]) -> set[Path]:
    """The model's own Python files: its definition, those that its settings name, and what they import."""
    waiting = [path for path in folder.iterdir() if _MODEL_CODE.fullmatch(path.name)]
    waiting += (
        folder / f"{module}.py" for module in _modules_named_in([step.get("type") for step in _steps_in(folder)])
    )
    for path in settings_files:
        if path.name.endswith("config.json"):
            waiting += (folder / f"{module}.py" for module in _modules_named_in(object_in(path).get("auto_map")))
    code: set[Path] = set()
    while waiting:
        path = waiting.pop()
        if path not in code and path.is_file():
            code.add(path)
            imports = _RELATIVE_IMPORT.findall(path.read_text("utf-8", errors="replace"))
            waiting += (folder / f"{module or submodule}.py" for module, submodule in imports)
    return code


def _modules_named_in(classes: Any) -> Iterator[str]:
    """The modules in a JSON value that names classes as "module.Class". Those of other repositories are skipped."""
    return (match[1] for match in re.finditer(r'"([\w-]+)\.\w+"', json.dumps(classes)))


def _steps_in(folder: Path) -> list[dict[str, Any]]:
    """The steps of a sentence-transformers model."""
    steps = json_in(folder / "modules.json")
    return [step for step in steps if isinstance(step, dict)] if isinstance(steps, list) else []
