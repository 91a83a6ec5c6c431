"""Finds the model that a caller means: a module, `file.py:function`, a Hugging Face id or folder, or an ONNX file."""

import importlib.util
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numstab_core.backends.torch.isolation import isolated, seeded
from numstab_core.backends.torch.memory import RunOptions
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.files.sources.checkpoint import as_place, place_label
from numstab_core.files.sources.onnx_files import graph_at
from numstab_core.models.inputs.array_inputs import array_inputs
from numstab_core.models.inputs.data_files import Medium, read_data
from numstab_core.models.inputs.prompt import InputOptions
from numstab_core.models.inputs.saved_step import SavedStep, is_saved_step, read_step
from numstab_core.models.sources.subject import GraphSubject, Subject, batches_of, subject_of
from numstab_core.models.tasks.registry import OutputOptions
from numstab_core.results.run import Skipped


def resolve(
    model: Any, prompt: InputOptions, judging: OutputOptions, effort: RunOptions, progress: Progress
) -> Subject:
    """For an analysis that needs a torch module."""
    return torch_only(resolve_any(model, prompt, judging, effort, progress))


def torch_only(subject: Subject | GraphSubject) -> Subject:
    if isinstance(subject, GraphSubject):
        raise NumstabError(
            f"{subject.label} is an ONNX graph, but this needs a torch model. Only trace, plan and diff take graphs."
        )
    return subject


def resolve_any(
    model: Any, prompt: InputOptions, judging: OutputOptions, effort: RunOptions, progress: Progress
) -> Subject | GraphSubject:
    subject: Subject | GraphSubject
    with isolated(effort.device):
        places: list[Any] = prompt.data if isinstance(prompt.data, list) else [prompt.data]
        if len(places) == 1 and is_saved_step(places[0]):
            subject = _at_a_step(model, read_step(places[0]), effort, progress)
        else:
            subject = _subject(model, prompt, effort, progress)
    return replace(subject, task=judging.applied_to(subject.task))


def _subject(model: Any, prompt: InputOptions, effort: RunOptions, progress: Progress) -> Subject | GraphSubject:
    if not isinstance(model, str | os.PathLike):
        return _with_data(subject_of(model, prompt.text if prompt.data is None else ()), prompt)
    if is_script(model):
        if prompt.text is not None or prompt.target or prompt.image:
            raise NumstabError(f"{model} brings its own inputs. Text and images are for Hugging Face models.")
        return _with_data(from_script(str(model)), prompt)
    if path := graph_at(place := as_place(model), progress):
        from numstab_core.models.sources import onnx_models  # it needs the onnx extra

        return onnx_models.load(path, prompt, progress, place_label(place))
    from numstab_core.models.sources import pretrained  # transformers is slow to import

    return pretrained.load(pretrained.Whereabouts(place), prompt, effort, progress)


def _at_a_step(model: Any, step: SavedStep, effort: RunOptions, progress: Progress) -> Subject:
    is_named = isinstance(model, str | os.PathLike)
    prompt = InputOptions() if is_named and is_script(model) else InputOptions(step.inputs.kwargs or step.inputs.args)
    subject = torch_only(_subject(model, prompt, effort, progress))
    note = f"The weights, the inputs and the random state are those of {step.label}."
    unread = subject.unread
    if not step.phase:
        unread += (Skipped("The step's failure", "it happened after the model ran, for example in the loss", unread=1),)
    elif step.phase == "backward" and not effort.whole_copies:
        unread += (Skipped("The step's failure", "it is in the backward pass, so trace it with --backward", unread=1),)
    subject = replace(subject, model=step.put_on(subject.model), batches=(step.inputs,), unread=unread)
    return replace(subject, notes=(note,), labels=(step.label,))


def _with_data(subject: Subject, prompt: InputOptions) -> Subject:
    """Nothing says how to prepare text or pictures for a bare module, so its data is arrays."""
    if prompt.data is None:
        return subject
    inputs = array_inputs(subject.model, read_data(prompt.data, Medium.ARRAYS, subject.label))
    return replace(subject, batches=batches_of(inputs.batches)).described_by(inputs)


def is_script(model: object) -> bool:
    if str(model).lower().endswith(".py"):
        raise NumstabError(f"Name the function that returns (module, inputs): {model}:function")
    return str(model).rpartition(":")[0].lower().endswith(".py")


def from_script(reference: str) -> Subject:
    """Run `file.py:function`, which returns `(module, inputs)`. The dashboard never calls this."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    specification = importlib.util.spec_from_file_location(f"numstab_model_{path.stem}", path)
    if not path.is_file() or specification is None or specification.loader is None:
        raise NumstabError(f"{file} does not exist.")
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    sys.path.insert(0, str(path.parent.resolve()))  # for the modules beside it, as when it is run
    try:
        with seeded(torch.device("cpu")):
            specification.loader.exec_module(module)
            built = getattr(module, name)()
    except Exception as error:
        raise NumstabError(f"{reference} could not build the model: {one_line(error)}") from error
    finally:
        sys.path.remove(str(path.parent.resolve()))
    if not isinstance(built, tuple) or len(built) != 2:
        raise NumstabError(f"{reference} must return (module, inputs), not {type(built).__name__}.")
    return subject_of(built[0], built[1], f"{path.name}:{name}")
