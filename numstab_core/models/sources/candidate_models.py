"""Opens a second model that is to run on another's inputs: a port, an export or a quantised checkpoint."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from numstab_core.backends.backend import BackendModel
from numstab_core.backends.llama_cpp.library import required_library
from numstab_core.backends.llama_cpp.llama_model import LlamaCppModel
from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.diffusion.diffusers_model import DiffusersModel
from numstab_core.backends.torch.exported.reading import read_export
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.backends.torch.structure import stored_bytes
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress
from numstab_core.engine.precision import LayerFormats
from numstab_core.files.llama_cpp.as_in_transformers import settings_of
from numstab_core.files.llama_cpp.split_files import with_other_parts
from numstab_core.files.quantised.config import config_in
from numstab_core.files.readers.gguf_model import read_metadata
from numstab_core.files.sources.checkpoint import Checkpoint, commonest_formats, locate, open_layout, open_source
from numstab_core.files.sources.exported_files import export_in
from numstab_core.files.sources.grouping import model_folder
from numstab_core.files.sources.onnx_files import graph_in
from numstab_core.files.tensor import ReadOptions, Tensor
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.sources.exported_models import unknown_types
from numstab_core.models.sources.functions import check_holds_its_tensors
from numstab_core.models.sources.loaded_model import LoadedModel, from_module
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.sources.scripts import from_script
from numstab_core.numerics.formats import FORMATS, FP32, MODEL_FORMATS, Format
from numstab_core.numerics.scaled.targets import Target
from numstab_core.results.skipped import Skipped
from numstab_core.rules.ports import OtherPart


@dataclass(frozen=True)
class GgufContents:
    """What a diff needs to know of a GGUF file, beside how it runs."""

    differences: tuple[OtherPart, ...]  # of its settings, tokenizer and chat template, from the reference's
    tables: Mapping[str, Tensor]  # its embeddings and experts, by the reference's names
    vocabulary_size: int  # the tokens for which it gives logits


@dataclass(frozen=True)
class CandidateModel:
    """A model without examples or a task of its own, which takes those of its reference."""

    executable: BackendModel
    label: str
    quantised_in: Sequence[str] = ()  # the formats of its weights, if they are quantised
    weight_formats: Mapping[str, Target] = field(default_factory=dict)  # the nearest to each quantised weight's own
    activations: dict[str, LayerFormats] = field(default_factory=dict)  # how it says to round its layers' inputs
    unread: tuple[Skipped, ...] = ()
    processors: Processors = field(default_factory=Processors)  # its own config and files, as far as it has any
    gguf: GgufContents | None = None  # if it is a GGUF file
    size: int | None = None  # of its files of weights, in bytes
    unquantised_in: Format = FP32  # of a quantised checkpoint, the format of most of what is not


def open_candidate(
    source: ModelSource, reference: LoadedModel, progress: Progress, runtime: str | None = None
) -> CandidateModel:
    """Open any source that `open_model` takes, or a file with other weights for the reference.

    With the `runtime` llama.cpp, a GGUF file runs there. Any other candidate runs as it would without.
    """
    executable: TorchModel
    with isolated(CPU):
        if isinstance(reference.executable, DiffusersModel):
            from numstab_core.models.sources.diffusion.candidates import open_beside  # transformers is slow to import

            opened = open_beside(source, reference.executable, progress)
            return CandidateModel(opened.executable, opened.executable.label, unread=opened.unread)
        if source.script or source.is_in_memory:
            model = from_script(source.script) if source.script else from_module(source.module, (), source.label)
            if not isinstance(model.executable, TorchModel):
                return CandidateModel(model.executable, model.label)
            executable = _taking_inputs_of(reference, model.module, model.label)
            check_holds_its_tensors(executable, reference.batches)
            return CandidateModel(executable, model.label, processors=model.task.processors)
        exported_file = export_in(source.places)
        if exported_file:
            export = read_export(exported_file, source.place_label)
            executable = _taking_inputs_of(reference, export.module, source.place_label)
            size = stored_bytes(export.module)
            return CandidateModel(executable, source.place_label, unread=unknown_types(export), size=size)
        graph_file = graph_in(source.places, progress)
        if graph_file:
            from numstab_core.models.sources import onnx_models  # it needs the onnx extra

            graph_model = onnx_models.load_beside(graph_file, source.place_label, reference)
            return CandidateModel(
                executable=graph_model,
                label=source.place_label,
                quantised_in=onnx_models.quantised_formats(graph_model.graph),
                processors=onnx_models.processors_beside(graph_file, source.place_label),
                size=_size_of(open_source(graph_file, ReadOptions()).checkpoints[-1]),
            )
        return _stored_candidate(source, reference, progress, runtime)


def _stored_candidate(
    source: ModelSource, reference: LoadedModel, progress: Progress, runtime: str | None
) -> CandidateModel:
    """A Hugging Face model, or only weights, which are then put into the reference's architecture."""
    from numstab_core.models.sources.hugging_face import (  # transformers is slow to import
        pretrained,
        quantised_checkpoints,
    )

    label = source.place_label
    paths, layout = locate(source.places, progress)
    if with_other_parts(paths) != paths:
        paths, layout = locate(with_other_parts(paths), progress)
    possible_folders = (*paths, *(path.parent for path in paths)) if len(paths) > 1 else paths
    folder = next(filter(None, map(model_folder, possible_folders)), None)
    architecture = reference.module if isinstance(reference.executable, TorchModel) else None
    if folder is None and not (architecture is not None and is_pretrained(architecture)):
        raise NumstabError(
            f"{label} has no config.json, and the reference is not a Hugging Face model whose config could be used."
        )
    stored = open_layout(label, layout, ReadOptions(progress=progress))
    progress(0, f"Loading {label}")
    not_run = _not_run(folder)
    size = _size_of(stored.checkpoints[-1])
    with pretrained.explaining(f"{label} cannot be built"):
        if settings_of(stored.checkpoints[-1]):
            return replace(_gguf_candidate(stored.checkpoints[-1], reference, label, runtime), size=size)
        if folder and not any(tensor.quantised for tensor in stored.checkpoints[-1].tensors.values()):
            loaded = pretrained.loaded_from(folder, label)
            quantised_checkpoints.check_no_weight_missing(loaded, architecture, label)
            executable = _taking_inputs_of(reference, loaded.model, label, loaded.origin.dtype)
            _lend_generation_settings(architecture, loaded.model, folder)
            processors = Processors(loaded.model.config, folder, label)
            return CandidateModel(executable, label, unread=not_run, processors=processors, size=size)
        decoded = quantised_checkpoints.decoded_model(stored, folder, architecture)
    _lend_generation_settings(architecture, decoded.model, folder)
    return CandidateModel(
        executable=_taking_inputs_of(reference, decoded.model, label, _stored_format(stored.checkpoints[-1])),
        label=label,
        quantised_in=decoded.formats,
        weight_formats=decoded.nearest,
        activations=decoded.inputs,
        unread=(*decoded.unread, *not_run),
        processors=Processors(decoded.model.config, folder, label),
        size=size,
        unquantised_in=_unquantised_format(stored.checkpoints[-1]),
    )


def _gguf_candidate(checkpoint: Checkpoint, reference: LoadedModel, label: str, runtime: str | None) -> CandidateModel:
    """A GGUF file, which runs by its own settings: in llama.cpp, or else in torch as llama.cpp would run it."""
    from numstab_core.models.sources.gguf import gguf_comparison, gguf_model, settings  # these load transformers

    file = gguf_model.file_of(checkpoint)
    if file is None:
        raise NumstabError(f"{label} has llama.cpp's tensors, but is no plain .gguf file. Give that file, unpacked.")
    metadata = read_metadata(file)
    as_run = settings.run_by(metadata, gguf_model.rope_factors_in(checkpoint), reference.module.config)
    as_run.check_sizes(label)
    in_llama_cpp = LlamaCppModel(required_library(), file, label) if runtime else None
    comparison = gguf_comparison.compare_gguf(metadata, as_run, reference, in_llama_cpp)
    contents = GgufContents(
        differences=comparison.differences,
        tables=gguf_model.tables_in(checkpoint, reference.module),
        vocabulary_size=gguf_model.vocabulary_size(checkpoint, metadata, label),
    )
    if in_llama_cpp:
        formats = commonest_formats(checkpoint) or [_stored_format(checkpoint).name]
        return CandidateModel(in_llama_cpp, label, formats, unread=comparison.unread, gguf=contents)
    reference.check_has_no_adapter()
    decoded = gguf_model.model_of_gguf(checkpoint, as_run.config, reference.module, label)
    _lend_generation_settings(reference.module, decoded.model, folder=None)
    return CandidateModel(
        executable=_taking_inputs_of(reference, decoded.model, label, FP32),
        label=label,
        quantised_in=decoded.formats,
        weight_formats=decoded.nearest,
        activations=decoded.inputs,
        unread=(*decoded.unread, *comparison.unread),
        gguf=contents,
    )


def _size_of(checkpoint: Checkpoint) -> int:
    """The bytes of a checkpoint's files, or of its tensors if those lie in further files, as a graph's may."""
    in_files = sum(path.stat().st_size for path in {shard.path for shard in checkpoint.shards})
    return max(in_files, sum(tensor.stored_bytes for tensor in checkpoint.tensors.values()))


def _stored_format(checkpoint: Checkpoint) -> Format:
    """The 16-bit format that holds most of the values of a checkpoint which is not quantised, or else fp32."""
    is_quantised = any(tensor.quantised for tensor in checkpoint.tensors.values())
    return FP32 if is_quantised else _unquantised_format(checkpoint)


def _unquantised_format(checkpoint: Checkpoint) -> Format:
    tensors = [tensor for tensor in checkpoint.tensors.values() if not tensor.quantised]
    formats = (FP32, *(FORMATS[name] for name in MODEL_FORMATS))
    return max(formats, key=lambda format: sum(tensor.size for tensor in tensors if tensor.format is format))


def _not_run(folder: Path | None) -> tuple[Skipped, ...]:
    """What would decide the candidate's output where it is really loaded, and has no part in this run."""
    reasons = {}
    if folder and (folder / "adapter_config.json").is_file():
        reasons["The candidate's adapter"] = "only its base model's weights ran. Merge the adapter into them"
    quantisation = config_in(folder) if folder else None
    if quantisation and quantisation.method == "bitsandbytes" and quantisation.settings.get("load_in_8bit"):
        reasons["The candidate's rounding of activations"] = (
            "bitsandbytes rounds them to int8 as it runs, and numstab does not. Test it with bitsandbytes"
        )
    return tuple(Skipped(name, reason, unread=1) for name, reason in reasons.items())


def _lend_generation_settings(reference: Any, candidate: Any, folder: Path | None) -> None:
    """Have a candidate without generation settings of its own generate by those of the reference."""
    has_its_own = folder is not None and (folder / "generation_config.json").is_file()
    if not has_its_own and candidate.can_generate() and getattr(reference, "generation_config", None):
        candidate.generation_config = copy.deepcopy(reference.generation_config)


def _taking_inputs_of(
    reference: LoadedModel, module: nn.Module, label: str, stored_in: Format | None = None
) -> TorchModel:
    adapt = _graph_inputs_for if reference.executable.is_graph else _arguments_for
    return TorchModel(module, label, stored_in=stored_in, adapt_inputs=partial(adapt, module))


def _arguments_for(module: nn.Module, batch: Batch) -> Batch:
    """Fit a batch to a rewritten module, which may take fewer arguments, or have another name for its first."""
    parameters = inspect.signature(module.forward).parameters
    takes_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any_keyword or batch.kwargs.keys() <= parameters.keys():
        return batch
    known = {name: value for name, value in batch.kwargs.items() if name in parameters}
    is_first_renamed = not batch.args and next(iter(parameters), None) not in known
    return Batch(tuple(batch.kwargs.values())[:1] if is_first_renamed else batch.args, known)


def _graph_inputs_for(module: nn.Module, batch: Batch) -> Batch:
    """Pass a graph's inputs to a module by name if it has those names, and else in their order."""
    parameters = inspect.signature(module.forward).parameters
    known = {name: value for name, value in batch.kwargs.items() if name in parameters}
    if "input_ids" in known or len(known) == len(batch.kwargs):
        return Batch((), known)
    return Batch(tuple(batch.kwargs.values()), {})
