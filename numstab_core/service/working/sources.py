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
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.files.sources.exported_files import export_in
from numstab_core.files.sources.file_versions import FileVersions, files_behind, versions_of
from numstab_core.files.sources.grouping import model_files, model_folder, open_in_groups
from numstab_core.files.sources.onnx_files import companions_folder, graph_at, graph_in, is_graph
from numstab_core.files.tensor import ReadOptions
from numstab_core.numerics.scaled.targets import parse_formats
from numstab_core.saved_results import split_results_and_tensors
from numstab_core.service.access import Access
from numstab_core.service.requests import SourceSpec
from numstab_core.training.analysis.recordings import rank_files

_EXAMPLE_WEIGHTS = {
    catalogue.TRANSFORMER: example_checkpoints.example_weights,
    catalogue.FAULTY_EXPORT: example_checkpoints.faulty_export,
}
_MOST_NAMED = 6


@dataclass(frozen=True)
class OpenedFiles:
    """What a SourceSpec turned out to name: checkpoints, saved results, or both."""

    sources: dict[str, Source] = field(default_factory=dict)  # by label
    saved_results: Sequence[Path] = ()
    stamps: FileVersions = ()  # of every file that was read
    model: SourceSpec | None = None  # if the files are one model that can be run
    is_graph: bool = False  # that model is ONNX
    draws: bool = False  # it is one of diffusers'
    opened_as: str = ""  # a sentence on how several files were put together
    joinable: bool = False  # they could be the steps of one run


def open_source_spec(spec: SourceSpec, access: Access, progress: Progress, apart: bool = True) -> OpenedFiles:
    """Open what the user gave, without reading any tensor's values.

    With `apart`, uploaded files that do not belong together each become a source. A folder is always one.
    """
    options = ReadOptions(parse_formats(spec.npy_format) if spec.npy_format else (), progress)
    if spec.location in _EXAMPLE_WEIGHTS:
        source = replace(open_source(_EXAMPLE_WEIGHTS[spec.location](), options), label=spec.label)
        model = spec if spec.location == catalogue.TRANSFORMER else None
        return OpenedFiles(sources={spec.label: source}, model=model)
    opened = _open_files(spec, access, options, progress, apart)
    return replace(opened, stamps=()) if spec.upload else opened  # an upload can go, but not change


def _open_files(spec: SourceSpec, access: Access, options: ReadOptions, progress: Progress, apart: bool) -> OpenedFiles:
    location: Path | str | None = None  # a local path, or a hub id; an upload has none
    if spec.upload:
        paths = access.paths(spec.upload)
    else:
        location = access.resolve(spec.location)
        paths = [location] if isinstance(location, Path) else []

    saved_results, tensor_paths = split_results_and_tensors(paths)
    result_files = [file for path in saved_results for file in rank_files(path)]
    if isinstance(location, Path):
        access.check(spec.location, result_files)
    if saved_results and not tensor_paths:
        return OpenedFiles(saved_results=saved_results, stamps=versions_of(result_files))

    tensor_paths, file_layout = locate([location] if location else tensor_paths, progress)
    if isinstance(location, Path):
        _check_access_to_parts(spec.location, file_layout, access)
    if spec.as_steps:
        file_layout = layout.as_steps(file_layout)
    if apart and spec.upload and not spec.upload.is_folder:
        sources = list(open_in_groups(tensor_paths, file_layout, options))
    else:
        sources = [open_layout(place_label(location) if location else spec.label, file_layout, options)]
    if spec.as_steps:
        sources = [replace(source, label=spec.label) for source in sources]

    is_one_checkpoint = len(sources) == 1 and len(sources[0].checkpoints) == 1 and not saved_results
    model_file = _graph_or_export_in(tensor_paths) if is_one_checkpoint else None
    model = None
    if model_file:
        model = with_absolute_path(spec, access)
    elif is_one_checkpoint:
        model = _torch_model_of(spec, tensor_paths[0], access, is_from_hub=isinstance(location, str))
    return OpenedFiles(
        sources={source.label: source for source in sources},
        saved_results=saved_results,
        stamps=versions_of([*result_files, *_files_read(tensor_paths, sources, is_model=model is not None)]),
        model=model,
        is_graph=model_file is not None and is_graph(model_file),
        draws=model is not None and diffusers_class_in(_folder_of(tensor_paths[0])) is not None,
        opened_as=_opened_as(file_layout.parts, len(sources)),
        joinable=len(sources) > 1 or _look_like_steps(file_layout),
    )


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _files_read(paths: Sequence[Path], sources: Sequence[Source], is_model: bool) -> list[Path]:
    """The files whose change would put an answer out of date. For a model, its config and tokenizer count too."""
    files = [path for path in paths if path.is_file()]
    for source in sources:
        files += files_behind(source)
    folder = model_folder(paths[0]) if is_model else None
    if folder:
        files += model_files(folder)
    return files


def _check_access_to_parts(typed: str, file_layout: layout.SourceLayout, access: Access) -> None:
    """Refuse a checkpoint if any of its files, or of the settings beside them, is outside the server's root."""
    parts_on_disk = [part for part in file_layout.parts if not part.owner]
    access.check(typed, (file for part in parts_on_disk for file in part.files))
    for folder in {companions.home_of(part) for part in parts_on_disk}:
        if folder:
            access.check(typed, loader_files.settings_and_vocabularies(folder))


def _graph_or_export_in(paths: Sequence[Path]) -> Path | None:
    """The .pt2 or .onnx file that would be run. None if there is none, or several, which can still be scanned."""
    try:
        return export_in(paths) or graph_in(paths, silent)
    except NumstabError:
        return None


def onnx_file_of(spec: SourceSpec, access: Access, progress: Progress) -> Path | None:
    """The model's .onnx file, or None if it is not an ONNX graph."""
    if spec.upload:
        return graph_in(access.paths(spec.upload), progress)
    location = access.resolve(spec.location)
    path = graph_at(location, progress)
    if path and isinstance(location, Path):
        access.check(spec.location, [path, *companions_folder(path).glob("*"), *path.parent.glob("*")])
    return path


def _torch_model_of(spec: SourceSpec, path: Path, access: Access, is_from_hub: bool) -> SourceSpec | None:
    """The model that the checkpoint at `path` belongs to, or None if it has no config."""
    if spec.upload and not spec.upload.is_folder:
        return spec if "config.json" in spec.upload.names else None
    folder = model_folder(path)
    if folder is None:
        return None
    if is_from_hub and folder != path:
        return SourceSpec(str(folder))
    return with_absolute_path(spec, access)


def with_absolute_path(spec: SourceSpec, access: Access) -> SourceSpec:
    """Make a local path absolute. A relative one would name another file for a server started in another folder."""
    if spec.upload or spec.location in catalogue.EXAMPLES or access.root or not os.path.exists(spec.location):
        return spec
    return with_fields(spec, location=os.path.abspath(spec.location))


def _look_like_steps(file_layout: layout.SourceLayout) -> bool:
    """Whether several files, which were not taken as steps, have names that differ only in their numbers."""
    parts = file_layout.parts
    names_without_numbers = {re.sub(r"\d+", "", part.label) for part in parts}
    return len(parts) > 1 and parts[0].step is None and len(names_without_numbers) == 1


def _opened_as(parts: Sequence[layout.Part], source_count: int) -> str:
    """Say whether several files were opened separately, as one checkpoint, or as the steps of a run."""
    if len(parts) == 1:
        return ""
    if source_count > 1:
        return (
            f"These {source_count:,} files were opened separately, as their names do not say that they belong together."
        )
    if parts[0].step is None:
        return f"{label_for([part.label for part in parts])} were opened as one checkpoint."
    common_folder = os.path.commonpath([part.files[0].absolute().parent for part in parts])
    steps = []
    for part in parts[:_MOST_NAMED]:
        name = part.label if part.owner else os.path.relpath(part.files[0], common_folder)
        steps.append(f"{name} as step {part.step:,}")
    if len(parts) > _MOST_NAMED:
        steps.append(counted(len(parts) - _MOST_NAMED, "more file"))
    return f"Opened as one run: {listed(steps)}."


@lru_cache(maxsize=2)  # the two sides of a comparison, whose error maps are asked for click by click
def _open_cached(spec: SourceSpec, access: Access, apart: bool, stamps: FileVersions) -> OpenedFiles:
    """Open files once for each version of them. `stamps` is only part of the cache's key."""
    return open_source_spec(spec, access, silent, apart)


def reopen(spec: SourceSpec, stamps: FileVersions, access: Access, apart: bool = True) -> dict[str, Source]:
    """Open the sources behind an answer. Raises NumstabError if their files are no longer those in its `stamps`."""
    opened = _open_cached(spec, access, apart, stamps)
    if spec.upload:
        access.paths(spec.upload)  # which raises if it has gone since
    when_opened = set(opened.stamps)
    now = set(versions_of(Path(path) for path, _ in opened.stamps))
    if now != when_opened or not when_opened <= set(stamps):
        raise NumstabError(f"{spec.label} has changed since it was opened. Open it again.")
    return opened.sources


def allowed_place(source: SourceSpec, access: Access) -> Path | str:
    """The model's folder or hub id. Raises NumstabError if the server may not read it."""
    if source.upload:
        first = access.paths(source.upload)[0]
        return first if source.upload.is_folder else first.parent
    if not source.location:
        raise NumstabError(
            "Give a Hugging Face id or a folder, or upload a model's config and weights, or an .onnx or .pt2 file."
        )
    if ".py:" in source.location or source.location.endswith(".py"):
        raise NumstabError("The dashboard runs no code of yours. Use `numstab trace` for that, and open its results.")
    place = access.resolve(source.location)
    if isinstance(place, str):
        return place
    folder = model_folder(place) or place
    access.check(source.location, folder.rglob("*"))
    return folder
