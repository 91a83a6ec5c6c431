"""Finds the folder that a loader would be pointed at, and which of a source's weights belong to the model there."""

from pathlib import Path

from numstab_core.files.readers.dispatch import ARRAY_SUFFIXES
from numstab_core.files.sources import folders, loader_files, variants
from numstab_core.files.sources.loader_files import PIPELINE_INDEX
from numstab_core.files.sources.screening import read_unscreened
from numstab_core.files.sources.shards import Part

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_MARKERS = (CONFIG, PIPELINE_INDEX, "modules.json", ADAPTER_CONFIG, "params.json", "model_config.yaml")
# The names under which a loader looks for weights, each with the settings that must lie beside them.
_SETTINGS_FOR_WEIGHTS = {
    "model": CONFIG,
    "pytorch_model": CONFIG,
    "diffusion_pytorch_model": CONFIG,
    "adapter_model": ADAPTER_CONFIG,
}


def home_of(part: Part) -> Path | None:
    """The folder of the model that `part` is in. None for a file that was opened by itself and has no config."""
    folder = part.files[0].parent
    if part.root is None:
        return folder if _is_marked(folder) else None
    outermost_first = (path for path in reversed(part.files[0].parents) if path.is_relative_to(part.root))
    return next(filter(_is_marked, outermost_first), folder)


def diffusers_class_in(folder: Path) -> str | None:
    """The class of the diffusers pipeline or component in a folder, or None if it holds neither."""
    for name in (PIPELINE_INDEX, CONFIG):
        settings = read_unscreened(folder, name)
        if isinstance(settings, dict) and "_class_name" in settings and "model_type" not in settings:
            return str(settings["_class_name"])
    return None


def is_companion(path: Path) -> bool:
    return variants.is_companion(path.name) and not folders.is_table(path)


def stray_parts(parts: list[Part]) -> list[Part]:
    """The parts that lie in a model's folder but that its loader would never read.

    Such are an optimizer's state, arrays of data, and a conversion of the model that was saved in a subfolder.
    """
    loaded = [part for part in parts if _is_loaded(part)]
    homes = {home_of(part) for part in loaded}
    return [part for part in parts if part not in loaded and (home_of(part) in homes or part.root in homes)]


def _is_loaded(part: Part) -> bool:
    """Whether these are the weights of the model in their home, or of one of its components."""
    home, folder = home_of(part), part.files[0].parent
    settings = _SETTINGS_FOR_WEIGHTS.get(Path(part.label).name.lower().partition(".")[0])
    if home is None or settings is None:
        return False
    if not _is_marked(home):  # the weights of a model that has no config
        return folder == part.root and not part.label.lower().endswith(ARRAY_SUFFIXES)
    if not (folder / settings).is_file():
        return False
    if folder == home or folder in loader_files.component_folders(home):
        return True
    # A model's own code may load a helper, such as a speech tokenizer, from a subfolder that nothing lists.
    model_types = {loader_files.model_type_in(place / CONFIG) for place in (home, folder)}
    return folder.parent == home and len(model_types - {None}) == 2


def _is_marked(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _MARKERS)
