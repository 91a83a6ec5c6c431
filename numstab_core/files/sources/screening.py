"""The one guard between a model's folder and the libraries that load it.

transformers, PEFT and timm pass the keys of a settings file to their constructors, and some of those keys name a
file to read, a repository to fetch or a module to import. So no library is ever given a user's folder. It gets
settings from `read_settings`, or a folder from `screened_copy`, and neither has such a key.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numstab_core.base.errors import NumstabError
from numstab_core.files import limits
from numstab_core.files.sources import loader_files

# Keys whose text names a file, a folder or a repository. With a number they mean something else, as `drop_path` does,
# and so do a vocabulary's entries. tests/files/sources/test_screening.py holds this to the libraries' signatures.
_NAMES_A_PLACE = re.compile(r"(.*_)?(files?|paths?|dir|spm|repo|repo_id|url)|mecab_option")
_VALUES_OR_A_FILE = ("vocab", "entity_vocab", "merges")  # a file, if it is a string
_NAMES_CODE_OR_ARGUMENTS = re.compile(
    r"auto_map(ping)?|custom_pipelines|megatron_(config|core)|.*_implementation.*|init_inputs|transformers_weights"
)
# transformers looks these up among all its classes, and a retriever or a config would load more than a tokenizer does.
_CLASS_NAMES = {
    "tokenizer_class": re.compile(r"\w*(Tokenizer(Fast)?|Backend)"),
    "image_processor_type": re.compile(r"\w+(ImageProcessor|FeatureExtractor)\w*"),
    "feature_extractor_type": re.compile(r"\w+(ImageProcessor|FeatureExtractor)\w*"),
}


def read_settings(folder: Path, name: str) -> Any:
    """The content of a JSON file in a model's folder, with nothing in it that could lead a library elsewhere.

    Returns None if there is no such file. Raises NumstabError if it is not JSON, or is a link to some other file.
    """
    return _parsed(folder, name, screen=True)


def read_unscreened(folder: Path, name: str) -> Any:
    """The same with nothing taken out, for a caller that reads it itself and gives it to no library."""
    return _parsed(folder, name, screen=False)


@contextmanager
def screened_copy(folder: Path) -> Iterator[Path]:
    """Give a temporary folder with the model's vocabularies and screened settings, for `from_pretrained`."""
    with tempfile.TemporaryDirectory(prefix="numstab-") as temporary:
        for path in loader_files.settings_and_vocabularies(folder):
            name = path.relative_to(folder).as_posix()
            copy = Path(temporary, name)
            copy.parent.mkdir(exist_ok=True)
            if path.suffix == ".json":
                copy.write_text(json.dumps(read_settings(folder, name)))
            else:
                shutil.copyfile(_checked(folder, name), copy)
        yield Path(temporary)


def _parsed(folder: Path, name: str, screen: bool) -> Any:
    if not (folder / name).is_file():
        return None
    content = _checked(folder, name).read_bytes()
    try:
        return json.loads(content, object_hook=_screened if screen else None)
    except (ValueError, RecursionError) as error:
        raise NumstabError(f"{name} is not JSON, or it is cut off. Copy or download it again.") from error


def _checked(folder: Path, name: str) -> Path:
    """The file's path. It may be a link to another model's file of the same name, or into the Hub's cache."""
    path = folder / name
    target = path.resolve()
    if not (target.name == path.name or loader_files.is_hub_blob(target) or loader_files.stays_inside(path, folder)):
        raise NumstabError(
            f"{name} is a link to another file outside the model's folder, so it is not read. Copy the file there."
        )
    if path.stat().st_size > limits.HEADER_BYTES:
        raise NumstabError(f"{name} is larger than the limit of {limits.HEADER_BYTES:,} bytes.")
    return path


def _screened(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if _is_harmless(key, value)}


def _is_harmless(key: str, value: Any) -> bool:
    if value is None or isinstance(value, int | float):
        return True
    if key in _CLASS_NAMES:
        return isinstance(value, str) and _CLASS_NAMES[key].fullmatch(value) is not None
    if key in _VALUES_OR_A_FILE:
        return not isinstance(value, str)
    if _NAMES_A_PLACE.fullmatch(key):
        return isinstance(value, list) and all(isinstance(item, int | float) for item in value)
    return _NAMES_CODE_OR_ARGUMENTS.fullmatch(key) is None
