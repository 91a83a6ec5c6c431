"""Builds a Hugging Face model with its task and inputs. No code from a model is run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from numstab_core.backends.torch.devices import CPU
from numstab_core.backends.torch.memory import RunOptions, checked_forecast
from numstab_core.backends.torch.precision.hugging_face import transformers_silenced
from numstab_core.backends.torch.workload import Workload, fresh, infer
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress, stage_progress
from numstab_core.files.sources.checkpoint import open_source
from numstab_core.files.sources.grouping import LOADED_NAMES
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.inputs.pretrained_inputs import inputs_for
from numstab_core.models.inputs.processors import Processors, has_tokenizer
from numstab_core.models.inputs.prompt import InputOptions, PreparedInputs
from numstab_core.models.sources.hugging_face import adapters, configs, stored_weights
from numstab_core.models.sources.loaded_model import LoadedModel, batches_of, from_module
from numstab_core.models.sources.model_source import ModelSource, fetched
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Task


@contextmanager
def explaining(problem: str) -> Iterator[None]:
    try:
        with transformers_silenced():
            yield
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{problem}: {one_line(error)}") from error


def load(
    source: ModelSource, own_folder: Path, input_options: InputOptions, run_options: RunOptions, progress: Progress
) -> LoadedModel:
    """Load a model as from_pretrained would, in fp32. Its weights are fetched only once the work is known to fit.

    `own_folder` is the source's folder, with as much fetched as its config. An adapter's base is in another.
    """
    label = source.place_label
    place = source.places[0]
    folder = own_folder
    adapter = None
    with explaining(f"{label} cannot be built"):
        if (folder / adapters.CONFIG).is_file():
            adapter = adapters.Adapter(fetched(place, "model", progress), label)
            if not any((folder / name).is_file() for name in LOADED_NAMES):
                place = _base_of(adapter, source)
                folder = fetched(place, "config", progress)
        config = configs.read_config(folder, f"{label}'s base, {adapter.base}," if adapter else label)
        if adapter:
            adapter.adapt_config(config)
        empty = configs.without_weights(config, label)

    with explaining(f"The inputs for {label} cannot be made"):
        task = task_for(empty, Processors(empty.config, own_folder if has_tokenizer(own_folder) else folder, label))
        inputs = inputs_for(empty, task.processors, task.style, input_options)
    forecast = checked_forecast(label, empty, batches_of(inputs.batches), run_options)
    progress = stage_progress(progress, 0, 1, f"Expect {forecast}")

    with explaining(f"{label} cannot be built"):
        open_source(fetched(place, "model", progress), ReadOptions())  # first, for its messages about damaged files
        progress(0, f"Loading {label}")
        module, missing, unused, origin = stored_weights.with_weights(empty, folder, label)
        if adapter:
            missing = adapter.put_on(module, missing)

    with explaining(f"The inputs for {label} cannot be made"), torch.no_grad():
        model = from_module(module, _completed(module, task, inputs, input_options, progress), label, origin.dtype)
        idle = stored_weights.zero_missing_weights(module, missing, label, lambda: _is_finite(model, task))
    head = () if configs.named_class(config) else stored_weights.lost_head(config, unused)
    return replace(model.described_by(inputs), task=task, unread=(*head, *task.unread, *idle), origin=origin)


def config_of(source: ModelSource, progress: Progress) -> Any:
    """The config of a model's folder or id, without fetching its weights. None for any other source."""
    folder = fetched(source.places[0], "config", progress) if source.places else None
    if folder is None or not (folder / "config.json").is_file():
        return None
    with explaining(f"{source.place_label} cannot be built"):
        return configs.read_config(folder, source.place_label)


def loaded_from(folder: Path, label: str) -> stored_weights.LoadedWeights:
    """Load only the model of a folder, without a task or inputs."""
    return stored_weights.with_weights(
        configs.without_weights(configs.read_config(folder, label), label), folder, label
    )


def _base_of(adapter: adapters.Adapter, source: ModelSource) -> Path | str:
    try:
        return source.locate_base(adapter.base)
    except NumstabError as error:
        raise NumstabError(f"{adapter.label} is an adapter, and its base cannot be opened. {error}") from error


def _completed(model: Any, task: Task, inputs: PreparedInputs, options: InputOptions, progress: Progress) -> list[Any]:
    if options.is_ready_made:
        return inputs.batches
    batches: list[Any] = []
    for batch in inputs.batches:
        progress(0, f"Preparing input {len(batches) + 1:,} of {len(inputs.batches):,}")
        batches.append(task.completed(model, batch, options.with_loss))
    return batches


def _is_finite(model: LoadedModel, task: Task) -> bool:
    first = fresh(Workload(model.module, model.batches[:1]))
    return task.scorer(infer(first, CPU), first.batches).finite
