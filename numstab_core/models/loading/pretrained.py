"""Builds a Hugging Face model and inputs for it, from transformers' own classes. No code from a model is run."""

import json
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from numstab_core.backends.torch.devices import check_fits
from numstab_core.backends.torch.workload import Subject
from numstab_core.base.errors import NumstabError, one_line
from numstab_core.base.progress import Progress
from numstab_core.files.readers.dispatch import SUFFIXES
from numstab_core.files.sources import hub
from numstab_core.files.sources.checkpoint import open_source, place_label
from numstab_core.files.tensor import ReadOptions
from numstab_core.models.loading.subject import subject_of
from numstab_core.models.tasks.sentences import PAIRS, TEXTS
from numstab_core.numerics.formats import FP32

MOST_TOKENS = 2048
_MOST_LAYERS = 10_000
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


@dataclass(frozen=True)
class Prompt:
    text: Any = None  # a string, or a list of them for one padded batch; or ready-made inputs
    target: str | None = None
    image: str | os.PathLike[str] | None = None
    with_loss: bool = False
    apart: bool = False  # each text is a batch of its own, and there are several built-in ones
    with_built_in: bool = False  # those follow the texts


@contextmanager
def quietly() -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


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
    folder = place if isinstance(place, Path) else hub.download(place, progress, weights=False)
    label = label or place_label(place)
    with _explaining(f"{label} cannot be built"):
        config = _config(folder, label)
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        kind = next((c for c in named if isinstance(c, type) and issubclass(c, transformers.PreTrainedModel)), None)
        with torch.device("meta"):
            empty: Any = kind(config) if kind else transformers.AutoModel.from_config(config, trust_remote_code=False)
        check_fits(label, empty.num_parameters(), FP32, torch.device("cpu"), loaded=False)
        if isinstance(place, str):
            hub.download(place, progress)
        open_source(folder, ReadOptions())  # for its messages about damaged files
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
    with _explaining(f"The inputs for {label} cannot be made"):
        return _with_inputs(model.eval(), folder, label, prompt)


def _config(folder: Path, label: str) -> Any:
    if not (folder / "config.json").is_file():
        problem = (
            "has no config.json" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        )
        raise NumstabError(f"{label} {problem}. A model is a Hugging Face id or folder, or file.py:function.")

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


def _with_inputs(model: Any, folder: Path, label: str, prompt: Prompt) -> Subject:
    texts = [prompt.text] if isinstance(prompt.text, str) else prompt.text
    if texts is not None and not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        return subject_of(model, prompt.text, label)
    tokenizer = None
    if model.main_input_name == "pixel_values" and not model.config.is_encoder_decoder:
        if texts or prompt.target:
            raise NumstabError(f"{label} takes an image, not text.")
        inputs, note = _image_inputs(model.config, folder, prompt.image)
    elif model.main_input_name != "input_ids":
        raise NumstabError(f"{label} takes {model.main_input_name}, which numstab cannot make. Pass them to ns.trace.")
    elif prompt.image or (prompt.target and not model.config.is_encoder_decoder):
        raise NumstabError(f"{label} takes no {'image' if prompt.image else 'target'}, only text.")
    elif any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=model.config, trust_remote_code=False)
        if prompt.apart:
            return _apart(model, tokenizer, label, texts, prompt)
        inputs, note = _text_inputs(model, tokenizer, texts, prompt.target)
    elif texts or prompt.target:
        raise NumstabError(f"{label} has no tokenizer files, so it cannot take text. Add tokenizer.json.")
    else:
        ids = torch.randint(model.config.vocab_size, (1, 32), generator=torch.Generator().manual_seed(0))
        inputs = {"input_ids": ids} | ({"labels": ids} if model.config.is_encoder_decoder else {})
        note = "There was no tokenizer, so the input is random token ids, which may hide what real text would show."
    if prompt.with_loss and model.can_generate():
        inputs.setdefault(
            "labels", inputs["input_ids"].masked_fill(inputs.get("attention_mask", torch.ones(1)) == 0, -100)
        )
    return replace(subject_of(model, inputs, label), notes=(note,) if note else (), tokenizer=tokenizer)


def _apart(model: Any, tokenizer: Any, label: str, texts: list[str] | None, prompt: Prompt) -> Subject:
    pairs = [] if texts is None else [(text, prompt.target) for text in texts or [""]]
    if texts is None or prompt.with_built_in:
        seq2seq, target = model.config.is_encoder_decoder and model.can_generate(), None if texts else prompt.target
        pairs += [(text, target or answer) for text, answer in PAIRS] if seq2seq else [(text, None) for text in TEXTS]
    batches, notes = zip(*(_text_inputs(model, tokenizer, [text], answer) for text, answer in pairs), strict=True)
    note = "The inputs are your text, then built-in sentences." if prompt.with_built_in else notes[0]
    note = note if texts else "The inputs are built-in sentences; your own would say more."
    return replace(subject_of(model, list(batches), label), notes=(note,) if note else (), tokenizer=tokenizer)


def _text_inputs(model: Any, tokenizer: Any, texts: list[str] | None, target: str | None) -> tuple[dict[str, Any], str]:
    seq2seq = model.config.is_encoder_decoder and model.can_generate()
    if texts is not None and not (texts and all(map(str.strip, texts))):
        raise NumstabError("The text is empty.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    limit = min(getattr(model.config, "max_position_embeddings", None) or MOST_TOKENS, MOST_TOKENS)

    def encoded(what: str, **text: Any) -> Mapping[str, Any]:
        found: Mapping[str, Any] = tokenizer(**text, return_tensors="pt", padding=len(texts or "x") > 1)
        if (length := found["input_ids"].shape[1]) > limit:
            raise NumstabError(f"The {what} has {length:,} tokens, and the limit for this model is {limit:,}.")
        return found

    inputs = dict(encoded("text", text=texts or [PAIRS[0][0] if seq2seq else TEXTS[0]]))
    note = "" if texts else "The input is a built-in sentence."
    if seq2seq:
        if texts and not target:
            labels = model.generate(**inputs, max_new_tokens=32, do_sample=False, num_beams=1)[:, 1:]
            inputs["labels"] = labels.masked_fill(labels == tokenizer.pad_token_id, -100)
            note = "The target is the model's own greedy answer."
        else:
            inputs["labels"] = encoded("target", text_target=[target or PAIRS[0][1]] * len(texts or "x"))["input_ids"]
    return inputs, note


def _image_inputs(config: Any, folder: Path, file: str | os.PathLike[str] | None) -> tuple[dict[str, Any], str]:
    if file and str(file).lower().endswith(SUFFIXES):
        tensor = next(iter(open_source(Path(file), ReadOptions()).checkpoints[0].tensors.values()))
        if len(tensor.shape) not in (3, 4) or tensor.size > 1 << 26:
            raise NumstabError(
                f"{Path(file).name} has shape {list(tensor.shape)}, not ([batch,] channels, height, width)."
            )
        pixels = torch.tensor(tensor.read(0, tensor.size).astype(np.float32))
        return {"pixel_values": pixels.reshape(-1, *tensor.shape[-3:])}, ""
    if not (folder / "preprocessor_config.json").is_file():
        raise NumstabError("There is no preprocessor_config.json to prepare an image by. Add it, or give a tensor.")
    image = Image.open(file) if file else Image.effect_mandelbrot((256, 256), (-2, -1.5, 1, 1.5), 40)
    processor = AutoImageProcessor.from_pretrained(folder, config=config, trust_remote_code=False)
    inputs = {"pixel_values": processor(image.convert("RGB"), return_tensors="pt")["pixel_values"]}
    return (
        inputs,
        "" if file else "The input is a built-in synthetic image, which may hide what a photograph would show.",
    )
