"""Loads a .pt2 file from `torch.export.save`, with its example inputs and the task that its class implies."""

import math
from dataclasses import replace
from pathlib import Path

from numstab_core.backends.torch.exported.nodes import Node
from numstab_core.backends.torch.exported.reading import Export, read_export
from numstab_core.backends.torch.exported.signature import Signature
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.backends.torch.workload import Batch
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.engine.scorer import InputAxis
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of
from numstab_core.models.tasks.picking import NamedTensors
from numstab_core.models.tasks.scoring import LogitsSpec
from numstab_core.models.tasks.task import Task
from numstab_core.results.skipped import Skipped

_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "ForMaskedLM")


class ExportTask(Task):
    """The task of an exported model. Its inputs grow only along the axes that were exported as dynamic."""

    def __init__(self, signature: Signature, class_name: str) -> None:
        super().__init__()
        self._signature = signature
        self._predicts_tokens = class_name.startswith("transformers.") and class_name.endswith(_LANGUAGE_MODELS)

    def logits_spec(self, picked: NamedTensors) -> LogitsSpec:
        return LogitsSpec(frozenset(["logits"])) if self._predicts_tokens else super().logits_spec(picked)

    def axes_of(self, batch: Batch) -> list[InputAxis]:
        sizes = self._signature.largest_sizes(batch)
        axes = []
        for axis in super().axes_of(batch):
            doubled = self._signature.largest_sizes(axis.resized(2 * axis.size))
            rooms = [largest / size for (size, largest), (new, _) in zip(sizes, doubled, strict=True) if new != size]
            room = min(rooms, default=1)
            if room > 1:
                axes.append(replace(axis, limit=None if room == math.inf else round(room * axis.size)))
        return axes


def load(path: Path, inputs: InputOptions, label: str) -> LoadedModel:
    """The model with the caller's tensors, or else with its example. With `inputs.data`, it has no batches yet."""
    if inputs.input_size or inputs.target or inputs.image or (inputs.text is not None and not inputs.is_ready_made):
        raise NumstabError(
            f"{label} takes tensors. Give them as data, in .npz or .safetensors files, or give no inputs."
        )
    export = read_export(path, label)
    task = ExportTask(export.module.exported_program.signature, export.class_name)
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
