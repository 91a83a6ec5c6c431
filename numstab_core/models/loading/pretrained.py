"""Builds a Hugging Face model with its task and inputs, from transformers' own classes. No code from a model is run."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from numstab_core.backends.torch.devices import check_fits
from numstab_core.backends.torch.precision.hugging_face import quietly
from numstab_core.base.errors import MissingFileError, NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.files.sources import hub
from numstab_core.files.sources.checkpoint import Source, open_source, place_label
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.loading.subject import Subject, subject_of
from numstab_core.models.tasks.registry import task_for
from numstab_core.models.tasks.task import Prompt
from numstab_core.numerics.formats import FP32
from numstab_core.results.run import Skipped

_MOST_LAYERS = 10_000


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except NumstabError:
        raise
    except Exception as error:
        raise NumstabError(f"{problem}: {one_line(error)}") from error


def load(place: Path | str, prompt: Prompt, progress: Progress, label: str | None = None) -> Subject:
    """The model of a folder or a hub id, in fp32 and eval mode, with eager attention so that its ops show."""
    # The weights are fetched only once they are known to fit.
    folder = place if isinstance(place, Path) else hub.download(place, progress, "config").path
    label = label or place_label(place)
    with _explaining(f"{label} cannot be built"):
        config = _config(folder, label)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        kind = next((c for c in named if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)), None)
        with torch.device("meta"):
            empty: Any = kind(config) if kind else transformers.AutoModel.from_config(config, trust_remote_code=False)
        check_fits(label, empty.num_parameters(), FP32, torch.device("cpu"), loaded=False)
        if isinstance(place, str):
            hub.download(place, progress, "model")
        source = open_source(folder, ReadOptions())  # first, for its messages about damaged files
        progress(0, f"Loading {label}")
        model, report = type(empty).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            weights_only=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise NumstabError(
            f"{label}'s weights do not fit its config: {len(missing):,} are missing, such as {missing[0]}."
        )
    if beyond := _further_layers(model, report["unexpected_keys"]):
        raise NumstabError(f"{label}'s weights do not fit its config, which has too few layers for {beyond[0]}.")
    model.eval()
    unread = () if kind else _lost_head(config, source, report["unexpected_keys"])
    with _explaining(f"The inputs for {label} cannot be made"):
        if prompt.is_ready_made:
            return replace(subject_of(model, prompt.text, label), unread=unread)
        task = task_for(model, folder, label)
        inputs = task.inputs(model, prompt)
        return replace(
            subject_of(model, inputs.batches, label),
            task=task,
            unread=unread,
            notes=(inputs.note,) if inputs.note else (),
        )


def _further_layers(model: Any, unused: Collection[str]) -> list[str]:
    """Weights that were not loaded, and whose names differ from a loaded one's only in a number or a prefix."""

    def kind(name: str) -> str:
        return re.sub(r"\d+", "#", name.removeprefix(f"{model.base_model_prefix}."))

    loaded = {kind(name) for name, _ in model.named_parameters()}
    return sorted(name for name in unused if "#" in kind(name) and kind(name) in loaded)


def _lost_head(config: Any, source: Source, unused: Collection[str]) -> tuple[Skipped, ...]:
    """Without a class that transformers knows, only the base model is built. A tied head leaves no weight unused."""
    if not config.architectures and not unused:
        return ()
    tensors = source.checkpoints[-1].tensors
    size = sum(tensors[name].size for name in unused if name in tensors)
    named = (
        f"transformers has no class {config.architectures[0]}" if config.architectures else "its config names no class"
    )
    reason = f"{named}, so only the base model was built. Set `architectures` in config.json to one that it has"
    return (Skipped("The model's head", reason, unread=max(size, 1)),)


def _config(folder: Path, label: str) -> Any:
    if not (folder / "config.json").is_file():
        problem = (
            "has no config.json" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        )
        raise MissingFileError(f"{label} {problem}. A model is a Hugging Face id or folder, or file.py:function.")

    def checked(settings: dict[str, Any]) -> dict[str, Any]:
        if any("layer" in key and type(value) is int and value > _MOST_LAYERS for key, value in settings.items()):
            raise NumstabError(f"{label} claims more than {_MOST_LAYERS:,} layers, which is the limit.")
        # These can name code or files for transformers to load.
        dropped = ("auto_map", "transformers_weights", "custom_pipelines")
        return {key: value for key, value in settings.items() if key not in dropped and "_implementation" not in key}

    settings = json.loads((folder / "config.json").read_bytes(), object_hook=checked)
    if settings.get("quantization_config"):
        raise NumstabError(f"{label} is already quantised, so there is no full-precision model to compare with.")
    if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise NumstabError(
            f"transformers has no model of type {model_type!r}, and numstab never runs a model's own code. "
            "Build it yourself, and pass it to ns.trace."
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    config.use_cache = False
    return config
