"""Opens a diffusers pipeline, or one of its components, with its inputs and its task. See docs/diffusers.md."""

import inspect
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from numstab_core.backends.torch.diffusion.autoencoder import asks_for_fp32, is_autoencoder, with_both_halves
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.diffusion.library import diffusers_silenced, library
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import MissingFileError
from numstab_core.base.phrases import listed
from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.files.sources.loader_files import PIPELINE_INDEX
from numstab_core.files.sources.screening import read_settings
from numstab_core.models.inputs.diffusion.autoencoder_inputs import autoencoder_inputs
from numstab_core.models.inputs.diffusion.denoiser_inputs import denoiser_inputs
from numstab_core.models.inputs.diffusion.pipeline_inputs import pipeline_inputs
from numstab_core.models.inputs.diffusion.sizes import compression, native_side
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.diffusion.components import build_component, known_class, other_variants
from numstab_core.models.sources.hugging_face.pretrained import explaining
from numstab_core.models.sources.loaded_model import LoadedModel, StoredModel, batches_of
from numstab_core.models.sources.model_source import ModelSource, fetched
from numstab_core.models.tasks.diffusion import DiffusionTask
from numstab_core.numerics.formats import FP32, Format
from numstab_core.results.skipped import Skipped

# They look at the finished picture, and have no part in drawing it.
_AFTER_DRAWING = ("safety_checker", "feature_extractor", "watermarker")


@dataclass(frozen=True)
class OpenedModel:
    """A pipeline or a component that is ready to run, before it has inputs."""

    executable: DiffusersModel
    origin: StoredModel | None
    has_force_upcast: bool  # which has been turned off
    left_out: tuple[str, ...] = ()  # the components that are not run
    unread: tuple[Skipped, ...] = ()


def load(source: ModelSource, input_options: InputOptions, run_options: RunOptions, progress: Progress) -> LoadedModel:
    """Load a model in fp32, or take one that is in memory, and run it to make its inputs."""
    input_options.check_data_is_alone()
    opened = open_without_inputs(source, progress)
    model, label = opened.executable, opened.executable.label
    with explaining(f"The inputs for {label} cannot be made"), diffusers_silenced():
        running = model.with_options(run_options)
        if isinstance(model.module, PipelineModule):
            inputs = pipeline_inputs(running, input_options, progress)
        elif is_autoencoder(model.module):
            inputs = autoencoder_inputs(running, input_options, progress)
        else:
            inputs = denoiser_inputs(running, input_options)
    is_pipeline = isinstance(model.module, PipelineModule)
    task = DiffusionTask(native_side(model.module), compression(model.module), is_pipeline, opened.has_force_upcast)
    batches = tuple(inputs.batches) if is_pipeline else batches_of(inputs.batches)
    unread = () if input_options.ignores_other_variants else opened.unread
    loaded = LoadedModel(model, batches, label, task, unread=unread, origin=opened.origin).described_by(inputs)
    if opened.left_out:
        return replace(loaded, notes=(*loaded.notes, f"Not run: its {listed(opened.left_out)}."))
    return loaded


def open_without_inputs(source: ModelSource, progress: Progress) -> OpenedModel:
    """Build the model of a folder or an id, or wrap one that is in memory."""
    if source.is_in_memory:
        return _from_memory(source.module, source.label or type(source.module).__name__)
    label = source.place_label
    with explaining(f"{label} cannot be built"), diffusers_silenced():
        folder = fetched(source.places[0], "model", progress)
        index = read_settings(folder, PIPELINE_INDEX)
        if index is not None:
            return _pipeline(source.places[0], folder, index, label, progress)
        component, stored_in = build_component("diffusers", diffusers_class_in(folder), folder, label)
        opened = _lone_component(component, label, StoredModel(folder, stored_in or FP32))
        return replace(opened, unread=tuple(other_variants(folder, label)))


def _from_memory(model: Any, label: str) -> OpenedModel:
    if isinstance(model, nn.Module):
        return _lone_component(model, label, origin=None)
    return _assembled(type(model), model.components, model.config, label, origin=None)


def _lone_component(component: nn.Module, label: str, origin: StoredModel | None) -> OpenedModel:
    module = with_both_halves(component) if is_autoencoder(component) else component
    executable = DiffusersModel(module, label, stored_in=origin.dtype if origin else None)
    return OpenedModel(executable, origin, asks_for_fp32(component))


def _pipeline(place: Path | str, folder: Path, index: dict[str, Any], label: str, progress: Progress) -> OpenedModel:
    """Build the components that the pipeline's class takes, whatever else its index names."""
    pipeline_class = known_class(index.get("_class_name"), library().DiffusionPipeline)
    names = [name for name in inspect.signature(pipeline_class).parameters if _names_a_component(index.get(name))]
    if isinstance(place, str):
        hub.download(place, progress, "model", subfolders=names)
    components: dict[str, Any] = {}
    stored_sizes = Counter[Format]()
    unread: list[Skipped] = []
    for name in [name for name in names if name not in _AFTER_DRAWING]:
        progress(0, f"Loading the {name} of {label}")
        package_name, class_name = index[name]
        own_folder = component_folder(folder, name)
        components[name], stored_in = build_component(package_name, class_name, own_folder, f"{label}'s {name}")
        if stored_in:
            unread += other_variants(own_folder, f"{label}'s {name}")
            stored_sizes[stored_in] += sum(weight.numel() for weight in components[name].parameters())
    origin = StoredModel(folder, max(stored_sizes, key=stored_sizes.__getitem__, default=FP32))
    return replace(_assembled(pipeline_class, components, index, label, origin), unread=tuple(unread))


def _names_a_component(entry: Any) -> bool:
    """Whether an entry of a pipeline's index is a library's name and a class's."""
    return isinstance(entry, list | tuple) and len(entry) == 2 and entry[1] is not None


def component_folder(folder: Path, name: str) -> Path:
    """Where a pipeline keeps a component. The oldest keep a UNet and a scheduler in the folder itself."""
    if (folder / name).is_dir():
        return folder / name
    if name in ("unet", "scheduler"):
        return folder
    raise MissingFileError(
        f"There is no folder {name}, which {PIPELINE_INDEX} names. Give the whole folder.", names=[name]
    )


def _assembled(
    pipeline_class: Any, components: dict[str, Any], index: Any, label: str, origin: StoredModel | None
) -> OpenedModel:
    """A pipeline of these components. `index` is its model_index.json, or the config that it has in memory."""
    left_out = tuple(name for name in _AFTER_DRAWING if _names_a_component(index.get(name)))
    running = {name: part for name, part in components.items() if part is not None and name not in _AFTER_DRAWING}
    settings: dict[str, Any] = {}
    for name, parameter in inspect.signature(pipeline_class).parameters.items():
        if name in ("requires_safety_checker", "add_watermarker"):
            settings[name] = False
        elif isinstance(index.get(name), bool | int | float):
            settings[name] = index[name]
        elif name not in running and parameter.default is parameter.empty:
            settings[name] = None
    module = PipelineModule(pipeline_class, running, settings)
    executable = DiffusersModel(module, label, stored_in=origin.dtype if origin else None)
    return OpenedModel(executable, origin, any(map(asks_for_fp32, running.values())), left_out)
