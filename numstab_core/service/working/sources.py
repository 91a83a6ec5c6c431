"""Opens what the user gave, within what the server allows."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace as with_fields

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import counted, listed
from numstab_core.base.progress import Progress, silent
from numstab_core.examples import catalogue, example_checkpoints
from numstab_core.files.sources import companions, layout, loader_files
from numstab_core.files.sources.checkpoint import Source, label_for, locate, open_layout, open_source, place_label
from numstab_core.files.sources.file_versions import Stamps, files_behind, stamps_of
from numstab_core.files.sources.grouping import model_files, model_folder, open_in_groups
from numstab_core.files.sources.onnx_files import companions_folder, graph_at, graph_in
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.saved_results import sort_files
from numstab_core.service.access import Access
from numstab_core.service.requests import SourceSpec
from numstab_core.training.analysis.recordings import files_of

_EXAMPLE_WEIGHTS = {
    catalogue.TRANSFORMER: example_checkpoints.example_weights,
    catalogue.FAULTY_EXPORT: example_checkpoints.faulty_export,
}
_MOST_NAMED = 6


@dataclass(frozen=True)
class Found:
    sources: dict[str, Source] = field(default_factory=dict)  # by label
    saved: Sequence[Path] = ()
    stamps: Stamps = ()
    model: SourceSpec | None = None
    opened_as: str = ""
    joinable: bool = False
    is_graph: bool = False


def find(given: SourceSpec, access: Access, progress: Progress, apart: bool = True) -> Found:
    """With `apart`, uploaded files that do not belong together each become a source. A folder is always one."""
    found = _find(given, access, progress, apart)
    return replace(found, stamps=()) if given.upload else found  # an upload can go, but not change


def _find(given: SourceSpec, access: Access, progress: Progress, apart: bool) -> Found:
    options = ReadOptions(parse_formats(given.npy_format) if given.npy_format else (), progress)
    if given.location in _EXAMPLE_WEIGHTS:
        source = replace(open_source(_EXAMPLE_WEIGHTS[given.location](), options), label=given.label)
        return Found({given.label: source}, model=given if given.location == catalogue.TRANSFORMER else None)
    place = None if given.upload else access.resolve(given.location)
    paths = access.paths(given.upload) if given.upload else [place] if isinstance(place, Path) else []
    saved, rest = sort_files(paths)
    recorded = [file for path in saved for file in files_of(path)]
    if isinstance(place, Path):
        access.check(given.location, recorded)
    if saved and not rest:
        return Found(saved=saved, stamps=stamps_of(recorded))

    rest, files = locate([place] if place else rest, progress)
    if isinstance(place, Path):
        _check_parts(given.location, files, access)
    joined = layout.as_steps(files) if given.as_steps else files
    if apart and given.upload and not given.upload.is_folder:
        sources = list(open_in_groups(rest, joined, options))
    else:
        sources = [open_layout(place_label(place) if place else given.label, joined, options)]
    if given.as_steps:
        sources = [replace(source, label=given.label) for source in sources]
    read = [*filter(Path.is_file, rest), *(file for source in sources for file in files_behind(source))]
    is_one = len(sources) == len(sources[0].checkpoints) == 1 and not saved
    is_graph = is_one and _has_one_graph(rest)
    model = pinned(given, access) if is_graph else _model(given, place, rest[0], access) if is_one else None
    if model and (folder := model_folder(rest[0])):
        read += model_files(folder)
    return Found(
        {source.label: source for source in sources},
        saved,
        stamps_of([*recorded, *read]),
        model,
        _opened_as(joined.parts, len(sources)),
        len(sources) > 1 or _look_like_steps(joined),
        is_graph,
    )


def _check_parts(text: str, files: layout.Layout, access: Access) -> None:
    on_disk = [part for part in files.parts if not part.owner]
    access.check(text, (file for part in on_disk for file in part.files))
    for home in {home for part in on_disk if (home := companions.home_of(part))}:
        access.check(text, loader_files.settings_and_vocabularies(home))


def _has_one_graph(paths: Sequence[Path]) -> bool:
    try:
        return graph_in(paths, silent) is not None
    except NumstabError:
        return False


def graph_of(given: SourceSpec, access: Access, progress: Progress) -> Path | None:
    """Its file, if the model is an ONNX graph."""
    if given.upload:
        return graph_in(access.paths(given.upload), progress)
    if (path := graph_at(place := access.resolve(given.location), progress)) and isinstance(place, Path):
        access.check(given.location, [path, *companions_folder(path).glob("*"), *path.parent.glob("*")])
    return path


def _model(given: SourceSpec, place: Path | str | None, path: Path, access: Access) -> SourceSpec | None:
    if given.upload and not given.upload.is_folder:
        return given if "config.json" in given.upload.names else None
    if (folder := model_folder(path)) is None:
        return None
    return SourceSpec(str(folder)) if isinstance(place, str) and folder != path else pinned(given, access)


def pinned(given: SourceSpec, access: Access) -> SourceSpec:
    """A relative path would name another file for a server that is started in another folder."""
    if given.upload or given.location in catalogue.EXAMPLES or access.root or not os.path.exists(given.location):
        return given
    return with_fields(given, location=os.path.abspath(given.location))


def _look_like_steps(files: layout.Layout) -> bool:
    labels = {re.sub(r"\d+", "", part.label) for part in files.parts}
    return len(files.parts) > 1 and files.parts[0].step is None and len(labels) == 1


def _opened_as(parts: Sequence[layout.Part], sources: int) -> str:
    if len(parts) == 1:
        return ""
    if sources > 1:
        return f"These {sources:,} files were opened separately, as their names do not say that they belong together."
    if parts[0].step is None:
        return f"{label_for([part.label for part in parts])} were opened as one checkpoint."
    home = os.path.commonpath([part.files[0].absolute().parent for part in parts])
    named = [
        f"{part.label if part.owner else os.path.relpath(part.files[0], home)} as step {part.step:,}"
        for part in parts[:_MOST_NAMED]
    ]
    more = [counted(len(parts) - _MOST_NAMED, "more file")] * (len(parts) > _MOST_NAMED)
    return f"Opened as one run: {listed(named + more)}."


@lru_cache(maxsize=2)  # the two sides of a comparison, whose error maps are asked for click by click
def _remembered(given: SourceSpec, access: Access, apart: bool, stamps: Stamps) -> Found:
    return find(given, access, silent, apart)


def reopened(given: SourceSpec, stamps: Stamps, access: Access, apart: bool = True) -> dict[str, Source]:
    """The sources behind an answer, if their files are still the ones that it read."""
    found = _remembered(given, access, apart, stamps)
    if given.upload:
        access.paths(given.upload)  # which says so if it has gone since
    if not set(stamps_of(Path(path) for path, _ in found.stamps)) == set(found.stamps) <= set(stamps):
        raise NumstabError(f"{given.label} has changed since it was opened. Open it again.")
    return found.sources
