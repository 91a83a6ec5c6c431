"""Finds the ONNX graph that a file, a folder or a hub id stands for."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.readers.onnx_model import SUFFIX
from numstab_core.files.sources import hub
from numstab_core.files.sources.grouping import LOADED_NAMES

_EXPORT_FOLDER = "onnx"  # as on the Hub, where the tokenizer is in the folder above


def is_graph(name: object) -> bool:
    return str(name).lower().endswith(SUFFIX)


def graph_among(names: Iterable[str]) -> str | None:
    """Of a model's files, by their paths. None if they have weights for transformers, or no graph."""
    paths = list(map(PurePosixPath, names))
    if any(str(path) in LOADED_NAMES or path.name.startswith("adapter_config") for path in paths):
        return None
    graphs = sorted(path for path in paths if is_graph(path) and str(path.parent) in (".", _EXPORT_FOLDER))
    if len(chosen := [path for path in graphs if path.stem == "model"][:1] or graphs) > 1:
        raise NumstabError(f"There are several graphs: {listed(map(str, graphs[:6]))}. Give the one that you mean.")
    return str(chosen[0]) if chosen else None


def graph_at(place: Path | str, progress: Progress) -> Path | None:
    """A string is a hub id, and its graph is fetched with what belongs to it."""
    if isinstance(place, Path):
        if is_graph(place) and not place.is_dir():
            return place
        inner = (*place.glob("*"), *place.glob(f"{_EXPORT_FOLDER}/*"))
        name = graph_among(path.relative_to(place).as_posix() for path in inner)
        return place / name if name else None
    address = hub.parse(place) or hub.Address(place)
    name = address.path if is_graph(address.path) else graph_among(hub.names_in(place))
    if name is None:
        return None
    if PurePosixPath(name).parent.name == _EXPORT_FOLDER:
        hub.download(str(hub.Address(address.repo, address.revision)), progress, "config")
    within = name if name == address.path else str(PurePosixPath(address.path, name))
    return hub.download(str(hub.Address(address.repo, address.revision, within)), progress).path


def graph_in(places: Sequence[Path | str], progress: Progress) -> Path | None:
    """Of one place, or of several files that were given together."""
    if len(places) == 1:
        return graph_at(places[0], progress)
    files = {Path(place).name: Path(place) for place in places}
    return files.get(graph_among(files) or "")


def companions_folder(graph: Path) -> Path:
    """Where its config, tokenizer and preprocessor are, if it has any."""
    is_below = graph.parent.name == _EXPORT_FOLDER and not any(graph.parent.glob("*config.json"))
    return graph.parent.parent if is_below else graph.parent
