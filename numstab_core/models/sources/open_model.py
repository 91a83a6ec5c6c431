"""The one way to open a model: a module, a function, `file.py:function`, a Hugging Face model, or a graph's file."""

from dataclasses import replace
from functools import partial
from typing import Any

from numstab_core.backends.torch.diffusion.loading_rules import is_from_diffusers
from numstab_core.backends.torch.isolation import isolated
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.backends.torch.torch_model import TorchModel
from numstab_core.base.errors import NumstabError
from numstab_core.base.progress import Progress, silent
from numstab_core.files.sources.companions import diffusers_class_in
from numstab_core.files.sources.exported_files import export_in
from numstab_core.files.sources.onnx_files import graph_in
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.data_loaders import doubtful_items, first_items, is_data_loader, taken_by
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.saved_step import SavedStep, is_saved_step, read_step
from numstab_core.models.sources import exported_models
from numstab_core.models.sources.functions import check_holds_its_tensors
from numstab_core.models.sources.loaded_model import LoadedModel, OnCluster, batches_of, from_module
from numstab_core.models.sources.model_source import ModelSource, fetched
from numstab_core.models.sources.other_frameworks import check_is_no_other_frameworks_file
from numstab_core.models.sources.scripts import from_script
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.results.skipped import Skipped


def open_model(
    source: ModelSource, inputs: InputOptions, outputs: OutputOptions, run_options: RunOptions, progress: Progress
) -> LoadedModel:
    """Load a model, make its batches and find its task.

    `run_options` says what the analysis will ask of it, so that weights are only fetched if that work will fit.
    """
    cluster = None
    if run_options.scheduler:
        source.check_workers_can_open()
        reopen = partial(open_model, source, inputs, outputs, replace(run_options, scheduler=None), silent)
        cluster = OnCluster(run_options.scheduler, reopen)
    with isolated(run_options.device):
        data: list[Any] = inputs.data if isinstance(inputs.data, list) else [inputs.data]
        if len(data) == 1 and is_saved_step(data[0]):
            inputs.check_data_is_alone()
            model = _at_saved_step(source, read_step(data[0]), run_options, progress)
        elif is_data_loader(inputs.text):
            model = _on_data_loader(source, inputs, run_options, progress)
        else:
            model = _load(source, inputs, run_options, progress)
            model = replace(model, input_options=inputs, input_style=model.task.style)
        check_holds_its_tensors(model.executable, model.batches)
    return replace(model, task=outputs.applied_to(model.task), cluster=cluster)


def _load(source: ModelSource, inputs: InputOptions, run_options: RunOptions, progress: Progress) -> LoadedModel:
    """Hand the source to its loader. For a module in memory, `inputs.text` holds its batches as they are."""
    if is_from_diffusers(source.module) and not inputs.is_ready_made:
        return _from_diffusers(source, inputs, run_options, progress)
    if inputs.input_size and (source.script or source.is_in_memory):
        raise NumstabError("input_size is for the built-in inputs. With your own, give one of that size.")
    if source.script:
        if inputs.text is not None or inputs.target or inputs.image:
            raise NumstabError(f"{source.script} brings its own inputs. Text and images are for Hugging Face models.")
        return _with_array_data(from_script(source.script), inputs)
    if source.is_in_memory:
        ready_made = inputs.text if inputs.data is None else ()
        return _with_array_data(from_module(source.module, ready_made, source.label), inputs)
    exported_file = export_in(source.places)
    if exported_file:
        return _with_array_data(exported_models.load(exported_file, inputs, source.place_label), inputs)
    check_is_no_other_frameworks_file(source.places)
    graph_file = graph_in(source.places, progress)
    if graph_file:
        from numstab_core.models.sources import onnx_models  # it needs the onnx extra

        return onnx_models.load(graph_file, inputs, progress, source.place_label)
    folder = fetched(source.places[0], "config", progress)
    if diffusers_class_in(folder) is not None:
        return _from_diffusers(source, inputs, run_options, progress)
    progress(0, "Loading transformers")
    from numstab_core.models.sources.hugging_face import pretrained  # transformers is slow to import

    return pretrained.load(source, folder, inputs, run_options, progress)


def _from_diffusers(
    source: ModelSource, inputs: InputOptions, run_options: RunOptions, progress: Progress
) -> LoadedModel:
    progress(0, "Loading diffusers")
    from numstab_core.models.sources.diffusion import loading  # it imports transformers, which is slow

    return loading.load(source, inputs, run_options, progress)


def _on_data_loader(
    source: ModelSource, inputs: InputOptions, run_options: RunOptions, progress: Progress
) -> LoadedModel:
    """The model with a DataLoader's first batches, less the labels and whatever else it does not take."""
    items, note = first_items(inputs.text)
    model = _load(source, replace(inputs, text=items), run_options, progress)
    if isinstance(model.executable, TorchModel):
        taken = tuple(taken_by(model.module, batch) for batch in model.batches)
        doubtful = doubtful_items(model.module, model.batches[0], taken[0])
        model = replace(model, batches=taken, unread=(*model.unread, *doubtful))
    return replace(model, notes=(*model.notes, note))


def _at_saved_step(source: ModelSource, step: SavedStep, run_options: RunOptions, progress: Progress) -> LoadedModel:
    """The model with the weights and the inputs of a training step that the recorder saved."""
    inputs = InputOptions() if source.script else InputOptions(step.inputs.kwargs or step.inputs.args)
    model = _load(source, inputs, run_options, progress)
    unread = model.unread
    if not step.phase:
        unread += (Skipped("The step's failure", "it happened after the model ran, for example in the loss", unread=1),)
    elif step.phase == "backward" and not run_options.whole_copies:
        unread += (Skipped("The step's failure", "it is in the backward pass, so trace it with --backward", unread=1),)
    return replace(
        model,
        executable=TorchModel(step.put_on(model.module), model.label),
        batches=(step.inputs,),
        unread=unread,
        notes=(f"The weights, the inputs and the random state are those of {step.label}.",),
        batch_labels=(step.label,),
    )


def _with_array_data(model: LoadedModel, inputs: InputOptions) -> LoadedModel:
    """Read a bare module's data as arrays, since nothing says how to prepare text or pictures for it."""
    if inputs.data is None:
        return model
    inputs.check_data_is_alone()
    prepared = array_inputs(model.module, read_data(inputs.data, Medium.ARRAYS, model.label))
    described = model.described_by(prepared)
    return replace(described, batches=batches_of(prepared.batches), notes=(*model.notes, *described.notes))
