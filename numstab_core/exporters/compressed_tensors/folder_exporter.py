"""Writes a Hugging Face model as a folder of compressed-tensors, and opens that again."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.allocator import give_back_memory
from numstab_core.base.progress import Progress
from numstab_core.engine.precision import Precision
from numstab_core.engine.quantising.quantised_layers import Layer
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout
from numstab_core.exporters.compressed_tensors.folder_loader import LoadedFolder, load_folder
from numstab_core.exporters.compressed_tensors.folder_writer import write_model
from numstab_core.files.writers.carrying import Notes

# Takes the quantised layers, and gives every other tensor with its name and the type to store it in.
OtherTensors = Callable[[Collection[Layer]], Iterable[tuple[str, Tensor, torch.dtype]]]


@dataclass(frozen=True)
class CompressedTensorsExporter:
    """The `RunnableExporter` for quantised folders. The Precision's `layers` say which are quantised, and how."""

    layout: CheckpointLayout
    original: TorchModel
    other_tensors: OtherTensors | None = None  # by default, each in the type that the layout gives it
    components: Sequence[Path] = ()  # weights in the model's subfolders, which are copied as they are

    def write(self, formats: Precision, destination: Path, progress: Progress) -> Notes:
        by_weight = {layer.weight: layer for layer in self.layout.layers}
        quantised = {by_weight[name]: layer_formats for name, layer_formats in formats.layers.items()}
        other_tensors = self.other_tensors or self.layout.other_tensors
        return write_model(destination, self.layout, quantised, other_tensors(quantised), progress, self.components)

    def open(self, precision: Precision, destination: Path) -> LoadedFolder:
        give_back_memory()
        return LoadedFolder(load_folder(destination, self.layout), precision, self.original)
