"""Loads a .pt2 file from `torch.export.save`, with its example inputs and the task that its class implies."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path

from numstab_core.backends.torch.exported.nodes import Node
from numstab_core.backends.torch.exported.reading import Export, read_export
from numstab_core.backends.torch.exported.signature import Signature
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.engine.scorer import InputAxis
from numstab_core.models.inputs.processors import Processors
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.models.tasks.embeddings import EmbeddingTask
from numstab_core.models.tasks.task import LogitsTask, Task
from numstab_core.results.skipped import Skipped

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


def load(path: Path, inputs: InputOptions, label: str) -> LoadedModel:
    """The model with the caller's tensors, or else with its example. With `inputs.data`, it has no batches yet."""
    if inputs.input_size or inputs.target or inputs.image or (inputs.text is not None and not inputs.is_ready_made):
        raise NumstabError(
            f"{label} takes tensors. Give them as data, in .npz or .safetensors files, or give no inputs."
        )
    export = read_export(path, label)
    task = _task_of(export.class_name)
    task.free_axes = partial(_dynamic_axes, export.module.exported_program.signature)
    model = LoadedModel(TorchModel(export.module, label), (), label, task, unread=unknown_types(export))
    if export.assumed_types:
        note = f"The file does not show the type at {_places_of(export.assumed_types)}. It was taken as the model's."
        model = replace(model, notes=(note,))
    if inputs.data is not None:
        return model
    if inputs.text is not None:
        return replace(model, batches=batches_of(inputs.text))
    if export.example is None:
        raise NumstabError(f"{label} has no example inputs. Give some as data, in .npz or .safetensors files.")
    note = "The input is the example that the model was exported with. If that is not real data, give some."
    return replace(model, batches=(export.example,), notes=(*model.notes, note), batch_labels=("its example input",))


def unknown_types(export: Export) -> tuple[Skipped, ...]:
    """What keeps the file from standing for the original in 16 bits."""
    if export.is_decomposed:
        reason = "`run_decompositions` has dropped them. Save the program as `torch.export.export` gives it"
        return (Skipped("The effect of the model's own casts", reason, unread=1),)
    if not export.unknown_types:
        return ()
    reason = (
        "the file does not say whether it stays float32 or follows the model into 16 bits. Give the module itself, "
        "or export it after casting it"
    )
    return (Skipped(f"The type at {_places_of(export.unknown_types)}", reason, unread=1),)


def _places_of(nodes: list[Node]) -> str:
    return first_of(list(dict.fromkeys(node.line or node.name for node in nodes)))


def _task_of(class_name: str) -> Task:
    """The task that the original's class implies. Only transformers' are known to give what their names say."""
    if not class_name.startswith("transformers."):
        return Task()
    if class_name.endswith(_LANGUAGE_MODELS):
        return LogitsTask()
    return EmbeddingTask(Processors()) if class_name.endswith("Model") else Task()


def _dynamic_axes(signature: Signature, batch: Batch, axes: list[InputAxis]) -> list[InputAxis]:
    """Those of the axes that were exported as dynamic, each with the largest size that the graph accepts."""
    sizes = signature.largest_sizes(batch)
    dynamic = []
    for axis in axes:
        doubled = signature.largest_sizes(axis.resized(2 * axis.size))
        rooms = [largest / size for (size, largest), (new, _) in zip(sizes, doubled, strict=True) if new != size]
        room = min(rooms, default=1)
        if room > 1:
            dynamic.append(replace(axis, limit=None if room == math.inf else round(room * axis.size)))
    return dynamic
