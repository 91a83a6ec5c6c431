"""Writes a diffusers model under a fix, as a folder that plain from_pretrained loads."""

import shutil
from pathlib import Path
from typing import Any

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.diffusion.autoencoder import is_autoencoder, with_both_halves
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.diffusion.library import diffusers_silenced
from numstab_core.backends.torch.diffusion.loading_rules import components_of
from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.backends.torch.workload import copied
from numstab_core.base.progress import Progress
from numstab_core.engine.executable import Executable
from numstab_core.engine.precision import Precision
from numstab_core.files.sources import loader_files
from numstab_core.files.writers.carrying import Notes, copy_companions
from numstab_core.models.sources.diffusion.components import weight_files
from numstab_core.models.sources.diffusion.loading import component_folder
from numstab_core.models.sources.hugging_face.pretrained import explaining


class DiffusersExporter:
    """The `RunnableExporter` for a pipeline or one of its components. `folder` is the one that it was loaded from."""

    def __init__(self, model: DiffusersModel, folder: Path) -> None:
        self._model = model
        self._folder = folder

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        with explaining(f"This plan cannot be applied to {self._model.label}"):
            fixed = components_of(self._model.under(formats).build_module())
        originals = {name: self._folder_of(name) for name in fixed}
        # A safety checker has weights too, and is neither run nor changed.
        others = set(loader_files.component_folders(self._folder)) - set(originals.values())
        carried = [
            file for folder in others for file in weight_files(folder) if loader_files.stays_inside(file, self._folder)
        ]
        converted = [file for folder in originals.values() for file in weight_files(folder)]
        notes = copy_companions(self._folder, destination, [*converted, *carried])
        for file in carried:
            shutil.copyfile(file, destination / file.relative_to(self._folder))
        for index, (name, component) in enumerate(fixed.items()):
            progress(index / len(fixed), f"Writing {name or self._model.label}")
            whole: Any = copied(component, in_memory)
            with diffusers_silenced():
                whole.save_pretrained(self._written_folder(name, destination))
        return notes

    def open(self, precision: Precision, destination: Path) -> Executable:
        """Load each model with its library's from_pretrained, in the precision's format."""
        original = self._model.module
        with explaining("The written folder cannot be loaded"), diffusers_silenced():
            loaded = {
                name: self._load(type(component), self._written_folder(name, destination), precision)
                for name, component in components_of(original).items()
            }
        if isinstance(original, PipelineModule):
            module: Any = PipelineModule(original.pipeline_class, loaded, original.other_arguments())
        else:
            module = with_both_halves(loaded[""]) if is_autoencoder(original) else loaded[""]
        written = DiffusersModel(module, destination.name, stored_in=precision.narrow)
        return written.under(written.own_precision())

    @staticmethod
    def _load(model_class: Any, folder: Path, precision: Precision) -> Any:
        return model_class.from_pretrained(folder, dtype=dtype_of(precision.narrow)).eval()

    def _folder_of(self, component: str) -> Path:
        return component_folder(self._folder, component) if component else self._folder

    def _written_folder(self, component: str, destination: Path) -> Path:
        return destination / self._folder_of(component).relative_to(self._folder)
