"""Converts a Hugging Face model's folder to compressed-tensors, with its weights rounded to nearest."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from safetensors import safe_open

from numstab_core.analyses.convert.cast_choice import choose_casts, only_checkpoint
from numstab_core.analyses.convert.cast_survey import CastSurvey, survey_casts
from numstab_core.analyses.convert.conversion import Conversion
from numstab_core.analyses.convert.folder_formats import FolderFormats
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.engine.precision import IN_FP32
from numstab_core.engine.quantising.quantised_layers import LayerKind, refitted_notes
from numstab_core.engine.quantising.schemes import Scheme
from numstab_core.exporters.compressed_tensors.checkpoint_layout import CheckpointLayout, packed_bytes
from numstab_core.exporters.compressed_tensors.folder_exporter import CompressedTensorsExporter
from numstab_core.exporters.compressed_tensors.folder_loader import NotLoadableError
from numstab_core.exporters.compressed_tensors.vllm_limits import LEFT_FOR_VLLM
from numstab_core.files.quantised.config import config_in
from numstab_core.files.readers.safetensors import DTYPE_OF
from numstab_core.files.sources.checkpoint import Checkpoint, Source
from numstab_core.files.sources.companions import ADAPTER_CONFIG
from numstab_core.files.writers.carrying import Notes
from numstab_core.files.writers.destination import draft_for
from numstab_core.files.writers.notes import note_sentences
from numstab_core.models.sources.hugging_face import configs, pretrained
from numstab_core.numerics.formats import FORMATS, format_of
from numstab_core.numerics.scaled.targets import ScaledFormat, parse_scaled
from numstab_core.tensors.converting.selection import FormatsByPattern, without_parts


class _WrittenTensor(NamedTuple):
    format: str
    bytes: int


def convert_model(
    source: Source,
    folder: Path,
    destination: Path,
    by_pattern: FormatsByPattern,
    overflow: str,
    progress: Progress,
    announce: Callable[[str], None],
) -> Conversion:
    """Write the model in `folder`, whose tensors `source` holds, and check that from_pretrained loads the result.

    Raises NotLoadableError if it does not, and then nothing is written. `announce` is told, before the work, what vLLM
    could not load.
    """
    in_subfolders = [shard for shard in only_checkpoint(source).shards if shard.path.parent != folder]
    components = [shard.path for shard in in_subfolders]
    source, by_pattern = without_parts(source, by_pattern, [shard.part for shard in in_subfolders])
    checkpoint = only_checkpoint(source)
    casts = choose_casts(checkpoint, by_pattern)
    schemes = tuple(Scheme(format.name, format) for format in by_pattern.values() if isinstance(format, ScaledFormat))
    with isolated(CPU):
        layout = replace(_load_layout(folder, source.label), schemes=schemes)
        for note in FolderFormats(layout, casts, named=by_pattern).vllm_notes:
            announce(note)
        survey = survey_casts(casts, overflow, stage_progress(progress, 0, 0.25))
        formats = FolderFormats(layout, survey.casts.values(), named=by_pattern, with_nan=survey.with_nan)
        exporter = CompressedTensorsExporter(
            formats.layout, TorchModel(layout.model), other_tensors=formats.other_tensors, components=components
        )
        by_weight = {layer.weight: layer_formats for layer, layer_formats in formats.quantised.items()}
        precision = replace(IN_FP32, layers=by_weight)
        with draft_for(destination) as draft:
            stayed_behind = exporter.write(precision, draft, stage_progress(progress, 0.25, 0.9))
            progress(0.9, "Loading the folder with from_pretrained")
            exporter.open(precision, draft)
            written = _written_tensors(draft, formats, checkpoint)

    names_by_note = survey.notes | _notes_on_tensors(checkpoint, survey, formats, written)
    names_by_note["Copied as they are"] = [path.relative_to(folder).as_posix() for path in components]
    notes = [*note_sentences(names_by_note | stayed_behind), *refitted_notes(formats.asked.items())]
    notes += formats.vllm_notes
    if formats.has_fp4:
        notes.append("fp4 loads only in bf16, so everything else is stored in bf16.")
    notes.append("from_pretrained loads it, with compressed-tensors.")
    return Conversion(
        destination=str(destination),
        bytes_before=sum(checkpoint.tensors[name].stored_bytes for name in written),
        bytes_after=sum(tensor.bytes for tensor in written.values()),
        formats={name: tensor.format for name, tensor in written.items()},
        overflowed=tuple(survey.overflowed),
        notes=tuple(notes),
    )


def _load_layout(folder: Path, label: str) -> CheckpointLayout:
    """Load the folder's model. Raises NotLoadableError unless it is a whole model that is not yet quantised."""
    if config_in(folder).method:
        raise NotLoadableError(f"{label} is already quantised. Convert it to bf16 first, or start from the original.")
    if (folder / ADAPTER_CONFIG).is_file():
        raise NotLoadableError(f"{label} has an adapter. Merge it into its base, and convert the result.")
    try:
        with transformers_silenced():
            loaded = pretrained.loaded_from(folder, label)
    except NumstabError as error:
        raise NotLoadableError(str(error)) from error
    except Exception as error:  # a model's class may raise anything
        raise NotLoadableError(one_line(error)) from error
    if not configs.named_class(loaded.model.config) and loaded.unused:
        raise NotLoadableError(f"transformers has no class for all of {label}.")
    return CheckpointLayout(loaded.model, loaded.origin, dtype=loaded.origin.dtype)


def _written_tensors(draft: Path, formats: FolderFormats, checkpoint: Checkpoint) -> dict[str, _WrittenTensor]:
    """The format and size of each of the checkpoint's tensors that is in the written folder."""
    in_folder = _floats_in_files(draft) | _layers_as_stored_matrices(formats)
    by_canonical_name = {formats.canonical_name(name): tensor for name, tensor in in_folder.items()}
    return {
        name: by_canonical_name[formats.canonical_name(name)]
        for name in checkpoint.tensors
        if formats.canonical_name(name) in by_canonical_name
    }


def _floats_in_files(draft: Path) -> dict[str, _WrittenTensor]:
    """The floating-point tensors that the headers of the written files list."""
    written = {}
    for file in draft.glob("model*.safetensors"):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118
                tensor = tensors.get_slice(name)
                format = format_of(DTYPE_OF[tensor.get_dtype()])
                if format:
                    written[name] = _WrittenTensor(format.name, math.prod(tensor.get_shape()) * format.bits // 8)
    return written


def _layers_as_stored_matrices(formats: FolderFormats) -> dict[str, _WrittenTensor]:
    """The weights that the new files do not list as the source's did: packed layers, and stacks of experts."""
    dtype = formats.layout.dtype
    written = {}
    for layer, matrices in formats.layout.stored_matrices.items():
        if layer in formats.quantised:
            weights = formats.quantised[layer].weights
            assert weights
            format = weights.format
            layer_bytes = packed_bytes(layer, parse_scaled(format), dtype)
        elif layer.part is LayerKind.EXPERTS:
            format = dtype.name
            layer_bytes = layer.size * dtype.bits // 8
        else:
            continue
        for matrix in matrices:
            written[f"{matrix.module}.weight"] = _WrittenTensor(format, layer_bytes // len(matrices))
    return written


def _notes_on_tensors(
    checkpoint: Checkpoint, survey: CastSurvey, formats: FolderFormats, written: dict[str, _WrittenTensor]
) -> Notes:
    """The tensors that were not written as asked."""
    for_vllm = set(map(formats.canonical_name, formats.left_for_vllm))
    unquantised = [
        name
        for name, tensor in written.items()
        if isinstance(survey.casts[name].format, ScaledFormat)
        and tensor.format in FORMATS
        and formats.canonical_name(name) not in for_vllm
    ]
    tied = {formats.canonical_name(name) for name in formats.layout.model.all_tied_weights_keys}
    left_out = [name for name in checkpoint.tensors if name not in written and formats.canonical_name(name) not in tied]
    return {
        "Left unquantised, since transformers cannot load them in this format": unquantised,
        LEFT_FOR_VLLM: formats.left_for_vllm,
        "Left out as not part of the model": left_out,
    }
