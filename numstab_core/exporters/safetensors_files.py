"""Writes a checkpoint's tensors again as safetensors, each under its own name and with its scales beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.writers.carrying import Notes, carry_over, left_behind
from numstab_core.files.writers.destination import OutputFile, is_one_file, output_files, write_indexes
from numstab_core.files.writers.safetensors_writer import METADATA_KEY, reserve
from numstab_core.numerics.scaled.targets import ScaledFormat
from numstab_core.tensors.converting.chunk_cast import TensorCast, write_chunk
from numstab_core.tensors.parallel.chunks import reduce_chunks

Casts = Mapping[str, TensorCast]  # by the tensor's name in the checkpoint


@dataclass(frozen=True)
class SafetensorsExporter:
    """The `Exporter` for stored tensors. They have no model to run, so its formats are a cast for each tensor."""

    checkpoint: Checkpoint

    def write(self, formats: Casts, destination: Path, progress: Progress) -> Notes:
        """Write one .safetensors file, or else a folder that also has the model's other files, such as its config."""
        files = output_files(self.checkpoint, destination)
        copies = {name: TensorCast(tensor, format=None) for name, tensor in self.checkpoint.verbatim.items()}
        folder = destination.parent if is_one_file(destination) else destination
        write_tensors(folder, files, {**formats, **copies}, progress)
        if is_one_file(destination):
            return left_behind(files)
        scaled = {name for name, cast in formats.items() if isinstance(cast.format, ScaledFormat)}
        return carry_over(folder, files, self.checkpoint, dtype=_config_dtype(formats), scaled=scaled)


def _config_dtype(casts: Casts) -> str | None:
    """The type for the model's config to name: the one that all tensors have, if it has 16 bits or more."""
    dtypes = {cast.dtype for cast in casts.values()}
    if len(dtypes) != 1:
        return None
    (dtype,) = dtypes
    return dtype.name if dtype.itemsize > 1 else None


def write_tensors(folder: Path, files: list[OutputFile], casts: Casts, progress: Progress) -> None:
    """Create the files with their headers, fill them chunk by chunk, and write the shards' indexes."""
    slots_by_file = []
    placed_casts = []
    for file in files:
        # A scaled tensor is written as two arrays: its values and its scales.
        arrays_by_tensor = {name: casts[name].specs(written_name) for name, written_name in file.names.items()}
        arrays = {name: spec for specs in arrays_by_tensor.values() for name, spec in specs.items()}
        if len(arrays) < sum(map(len, arrays_by_tensor.values())) or METADATA_KEY in arrays:
            raise NumstabError(f"In {file.path}, two tensors, or a tensor and a scale, would have the same name.")
        slots = reserve(folder / file.path, arrays, metadata={"format": "pt"} | file.metadata)
        for name, specs in arrays_by_tensor.items():
            placed_casts.append(replace(casts[name], slots=tuple(slots[array_name] for array_name in specs)))
        slots_by_file.append((file, slots))
    for _ in reduce_chunks([cast for cast in placed_casts if cast.size], write_chunk, progress):
        pass
    write_indexes(folder, slots_by_file)
