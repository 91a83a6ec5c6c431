"""Finds the ONNX graph that a file, a folder or a hub id stands for."""

from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.readers.onnx_proto import SUFFIX
from numstab_core.files.sources import hub
from numstab_core.files.sources.grouping import LOADED_NAMES

_EXPORT_FOLDER = "onnx"  # as on the Hub, where the tokenizer is in the folder above


def is_graph(name: object) -> bool:
    return str(name).lower().endswith(SUFFIX)


def graph_among(names: Iterable[str]) -> str | None:
    """Choose the graph among a model's files, by their paths.

    None if they have weights for transformers, or no graph.
    """
    paths = list(map(PurePosixPath, names))
    if any(str(path) in LOADED_NAMES or path.name.startswith("adapter_config") for path in paths):
        return None
    graphs = sorted(path for path in paths if is_graph(path) and str(path.parent) in (".", _EXPORT_FOLDER))
    chosen = [path for path in graphs if path.stem == "model"][:1] or graphs
    if len(chosen) > 1:
        raise NumstabError(f"There are several graphs: {listed(map(str, graphs[:6]))}. Give the one that you mean.")
    return str(chosen[0]) if chosen else None


def graph_at(location: Path | str, progress: Progress) -> Path | None:
    """Find the graph at a path or a hub id. A string is a hub id, and its graph is fetched with what belongs to it."""
    if isinstance(location, Path):
        if is_graph(location) and not location.is_dir():
            return location
        inner = (*location.glob("*"), *location.glob(f"{_EXPORT_FOLDER}/*"))
        name = graph_among(path.relative_to(location).as_posix() for path in inner)
        return location / name if name else None
    address = hub.parse(location) or hub.Address(location)
    name = address.path if is_graph(address.path) else graph_among(hub.names_in(location))
    if name is None:
        return None
    if PurePosixPath(name).parent.name == _EXPORT_FOLDER:
        hub.download(str(hub.Address(address.repo, address.revision)), progress, "config")
    within = name if name == address.path else str(PurePosixPath(address.path, name))
    return hub.download(str(hub.Address(address.repo, address.revision, within)), progress).path


def graph_in(locations: Sequence[Path | str], progress: Progress) -> Path | None:
    """Find the graph at one location, or among several files that were given together."""
    if len(locations) == 1:
        return graph_at(locations[0], progress)
    files = {Path(location).name: Path(location) for location in locations}
    return files.get(graph_among(files) or "")


def companions_folder(graph: Path) -> Path:
    """The folder of a graph's config, tokenizer and preprocessor, if it has any."""
    is_below = graph.parent.name == _EXPORT_FOLDER and not any(graph.parent.glob("*config.json"))
    return graph.parent.parent if is_below else graph.parent
