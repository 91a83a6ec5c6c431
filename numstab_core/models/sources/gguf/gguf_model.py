"""Builds a torch model that computes what llama.cpp would with a GGUF file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numstab_core.backends.torch.layers.layer_discovery import layers_of
from numstab_core.base.errors import NumstabError
from numstab_core.engine.precision import LayerFormats, Operand
from numstab_core.engine.quantising.quantised_layers import LayerKind
from numstab_core.files.llama_cpp.as_in_transformers import as_in_transformers, partners_in
from numstab_core.files.llama_cpp.tensor_names import EMBEDDING, HEAD, ROPE_FACTORS
from numstab_core.files.readers.gguf_model import ARCHITECTURE, MAGIC, GgufMetadata
from numstab_core.files.sources.checkpoint import Checkpoint
from numstab_core.files.tensor import Tensor
from numstab_core.models.sources.gguf.rope import RopeFactors
from numstab_core.models.sources.gguf.tokenising import KEY
from numstab_core.models.sources.hugging_face.originals import originals_of, outside_language_model
from numstab_core.models.sources.hugging_face.quantised_checkpoints import DequantisedModel, dequantised
from numstab_core.numerics.formats import FP32
from numstab_core.numerics.rounding import widen
from numstab_core.numerics.scaled.targets import GgmlFormat, ScaledFormat, Target
from numstab_core.results.skipped import Skipped


def file_of(checkpoint: Checkpoint) -> Path | None:
    """The GGUF file that has a checkpoint's settings. None if it is packed in an archive, or is no GGUF."""
    for shard in checkpoint.shards:
        if ARCHITECTURE in shard.metadata:
            with shard.path.open("rb") as file:
                return shard.path if file.read(len(MAGIC)) == MAGIC else None
    return None


def rope_factors_in(checkpoint: Checkpoint) -> RopeFactors:
    factors = checkpoint.tensors.get(ROPE_FACTORS)
    return np.asarray(factors.read(0, factors.size), np.float32) if factors else None


def vocabulary_size(checkpoint: Checkpoint, metadata: GgufMetadata, label: str) -> int:
    """The number of tokens for which a file gives logits. Raises NumstabError unless it lists as many."""
    head = checkpoint.tensors.get(HEAD) or checkpoint.tensors.get(EMBEDDING)
    if head is None:
        raise NumstabError(f"llama.cpp cannot run {label}, since it lacks {EMBEDDING}.")
    rows, tokens = head.shape[0], len(metadata.get(f"{KEY}tokens", ()))
    if tokens and tokens != rows:
        raise NumstabError(f"llama.cpp cannot run {label}, since {head.name} has {rows:,} rows for {tokens:,} tokens.")
    return rows


def activations_with(weights: Target) -> Operand | None:
    """How llama.cpp's CPU kernels round a layer's inputs, where its weights are in this format."""
    if isinstance(weights, ScaledFormat):
        return Operand(f"int8:group{weights.superblock if isinstance(weights, GgmlFormat) else 32}")
    return None if weights is FP32 else Operand(weights.name)


def tables_in(checkpoint: Checkpoint, original: Any) -> dict[str, Tensor]:
    """The file's embeddings and stacks of experts, of which any one input uses only a part."""
    originals = originals_of(original)
    names = [layer.weight for layer in layers_of(original) if layer.part in (LayerKind.EMBEDDING, LayerKind.EXPERTS)]
    partners = partners_in(checkpoint, {name: originals[name] for name in names})
    return {name: tensor for name, (_, tensor) in partners.items()}


def model_of_gguf(checkpoint: Checkpoint, config: Any, original: Any, label: str) -> DequantisedModel:
    """The file's weights in a model with `config`, which is the one that its settings give.

    The `original` lends what llama.cpp would not need, and the tensors whose layout is not known.
    """
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 1 and (tensor.quantised or tensor.format is not FP32):
            raise NumstabError(f"llama.cpp cannot run {label}, since {name} is in {tensor.stored_as}, and not in fp32.")
    originals = originals_of(original)
    renamed = as_in_transformers(checkpoint, originals)
    tensors = {name: tensor for name, tensor in renamed.tensors.items() if name in originals}
    by_token = {name for tie in _ties(original).items() for name in tie}
    padded = {name: _with_all_rows(tensors[name], originals[name]) for name in by_token & tensors.keys()}
    not_known = [entry for entry in renamed.skipped if entry.name in originals]
    left_over = [name for name in renamed.tensors if name not in originals and not name.startswith("rope_")]
    lent = outside_language_model(original) | {entry.name for entry in not_known}
    ties = _ties(original) if HEAD not in checkpoint.tensors else {}
    for part in (config, config.get_text_config()):
        part.tie_word_embeddings = bool(ties)

    whole = replace(checkpoint, tensors=tensors | padded | {name: originals[name] for name in lent})
    built = dequantised(whole, config, None, original, label)
    formats = {name: tensor.quantised.like if tensor.quantised else tensor.format for name, tensor in tensors.items()}
    formats |= {head: formats[embedding] for head, embedding in ties.items() if embedding in formats}
    formats = {name: format for name, format in formats.items() if format is not FP32}
    inputs = {
        layer.weight: LayerFormats(None, activations_with(formats[layer.weight]), layer.form.value)
        for layer in layers_of(built.model)
        if layer.weight in formats and layer.part not in (LayerKind.EMBEDDING, LayerKind.NORM)
    }
    unused = [Skipped(name, "the original has no such tensor", unread=renamed.tensors[name].size) for name in left_over]
    names = built.formats or list(dict.fromkeys(format.name for format in formats.values()))
    return DequantisedModel(built.model, names, nearest=formats, inputs=inputs, unread=(*not_known, *unused))


def _ties(model: Any) -> dict[str, str]:
    """The head's weight with the embedding's, which llama.cpp uses in its place if a file has no head."""
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    return {} if head is None else {names[head]: names[model.get_input_embeddings()]}


def _with_all_rows(tensor: Tensor, original: Tensor) -> Tensor:
    """Converters drop the rows of an embedding that only pad the vocabulary. Those are taken from the original."""
    if tensor.shape[1:] != original.shape[1:] or tensor.size >= original.size:
        return tensor
    return replace(tensor, shape=original.shape, format=FP32, read=partial(_read_both, tensor, original))


def _read_both(first: Tensor, rest: Tensor, start: int, stop: int) -> NDArray[Any]:
    ranges = ((first, start, min(stop, first.size)), (rest, max(start, first.size), stop))
    return np.concatenate([widen(tensor.read(begin, end)) for tensor, begin, end in ranges if begin < end])
