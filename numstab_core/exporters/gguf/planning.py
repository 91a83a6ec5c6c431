"""Lays a model out as a GGUF file, or refuses it before any work if llama.cpp would compute something else."""

from functools import partial
from typing import Any

import numpy as np

from numstab_core.backends.llama_cpp.library import find_library
from numstab_core.backends.torch.precision.hugging_face import is_pretrained
from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.base.progress import Progress
from numstab_core.exporters.gguf.gguf_layout import GgufLayout
from numstab_core.exporters.gguf.template import Template, read_template
from numstab_core.exporters.libraries import check_libraries
from numstab_core.files.llama_cpp.architectures import ARCHITECTURES, architecture_for
from numstab_core.files.llama_cpp.tensor_names import ROPE_FACTORS, Place, TensorNames
from numstab_core.files.readers.gguf_model import GgufMetadata
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.gguf import tokenising, vocabulary
from numstab_core.models.sources.gguf.rope import rope_factors
from numstab_core.models.sources.gguf.settings import CONTEXT, change_text, run_by, settings_for
from numstab_core.models.sources.gguf.text_differences import plain_texts, stored_differences, token_difference
from numstab_core.models.sources.hugging_face.originals import outside_language_model
from numstab_core.models.sources.hugging_face.pretrained import config_of
from numstab_core.models.sources.loaded_model import LoadedModel
from numstab_core.models.sources.model_source import ModelSource
from numstab_core.models.tasks.generation import GenerationTask

_GIVE_A_TEMPLATE = "Give any GGUF of the same model as its template, with --template."
_QUANTIZATION_VERSION = 2  # of llama.cpp's formats


def check_before_loading(source: ModelSource, template: DataPath | None, progress: Progress) -> None:
    """Raise NumstabError for what can be refused without fetching the model's weights."""
    check_libraries(for_gguf=True)
    find_library()
    config = None if template else config_of(source, progress)
    if config is not None:
        _architecture_of(config, source.place_label)


def _architecture_of(config: Any, label: str) -> str:
    """The architecture in which a model is written without a template. Raises NumstabError if there is none."""
    model_type = config.get_text_config().model_type
    architecture = architecture_for(model_type)
    if architecture is None:
        known = ", ".join(name for known in ARCHITECTURES.values() for name in known.model_types)
        raise NumstabError(
            f"{label} is of the kind {model_type}, and numstab writes GGUF for {known}. {_GIVE_A_TEMPLATE}"
        )
    return architecture


def layout_for(loaded: LoadedModel, template: DataPath | None = None) -> GgufLayout:
    """Lay a model out by its config, or as the `template` is. Raises NumstabError if no faithful file can be made."""
    model: Any = loaded.module
    label, tokenizer = loaded.label, loaded.task.processors.published_tokenizer
    loaded.check_has_no_adapter()
    if not (is_pretrained(model) and isinstance(loaded.task, GenerationTask)) or model.config.is_encoder_decoder:
        raise NumstabError(f"numstab writes GGUF for causal language models with their heads, and {label} is not one.")
    if tokenizer is None or loaded.origin is None:
        raise NumstabError(f"A GGUF file holds its tokenizer, and {label} has none. Give a folder or id that has one.")
    ends = vocabulary.end_tokens(tokenizer, model.generation_config)
    metadata, places, constants = read_template(template, model) if template else _by_config(model, tokenizer, label)
    metadata |= vocabulary.own_tokens(tokenizer, metadata.get(f"{tokenising.KEY}tokens", []), ends)
    metadata["general.name"] = label.rpartition("/")[2]
    metadata["general.quantization_version"] = np.uint32(_QUANTIZATION_VERSION)

    as_run = run_by(metadata, constants.get(ROPE_FACTORS), model.config)
    problems = [change_text(name, *values) for name, values in as_run.changes.items() if name != CONTEXT]
    problems += [*stored_differences(metadata, tokenizer, ends), *_token_problems(metadata, tokenizer)]
    if problems:
        part, how = problems[0]
        raise NumstabError(f"{label} cannot be written as GGUF, since its {part} would not be the original's: {how}.")
    towers = outside_language_model(model)
    _check_all_placed(model, places, towers, label)

    notes = []
    if towers:
        notes.append("Only the language model is written. llama.cpp takes a model's other towers as a file apart.")
    if CONTEXT in as_run.changes and not template:
        _, context = as_run.changes[CONTEXT]
        notes.append(f"llama.cpp would not keep its attention window, so its context is {context:,} tokens.")
    return GgufLayout(model, metadata, places, loaded.origin.dtype, constants, tuple(notes))


def _by_config(model: Any, tokenizer: Any, label: str) -> Template:
    """All that a template would give, for a model that needs none."""
    config = model.config.get_text_config()
    architecture = _architecture_of(config, label)
    try:
        metadata = settings_for(config, architecture) | vocabulary.vocabulary_for(tokenizer, config.vocab_size)
    except NumstabError as error:
        raise NumstabError(f"{label} cannot be written as GGUF, since {error}. {_GIVE_A_TEMPLATE}") from error
    factors = rope_factors(config) if architecture == "llama" else None
    return Template(metadata, _places(model, architecture), {} if factors is None else {ROPE_FACTORS: factors})


def _places(model: Any, architecture: str) -> dict[str, Place]:
    """Where each weight goes. One that is tied to an earlier one is written once."""
    names = TensorNames(architecture, model.config.get_text_config().num_hidden_layers)
    towers = outside_language_model(model)
    places = {name: names.place_of(name) for name, _ in model.named_parameters() if name not in towers}
    return {name: place for name, place in places.items() if place}


def _check_all_placed(model: Any, places: dict[str, Place], towers: set[str], label: str) -> None:
    unplaced = [name for name, _ in model.named_parameters() if name not in places and name not in towers]
    if unplaced:
        raise NumstabError(f"{label} cannot be written as GGUF, since the file has no place for {first_of(unplaced)}.")


def _token_problems(metadata: GgufMetadata, tokenizer: Any) -> list[tuple[str, str]]:
    try:
        how = token_difference(tokenizer, partial(tokenising.tokenise, metadata), plain_texts(tokenizer))
    except NumstabError:  # a template's kind of tokenizer, which only the run of the written file can check
        return []
    return [("tokenizer", how)] if how else []
