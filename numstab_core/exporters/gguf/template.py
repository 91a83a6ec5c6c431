"""Takes the metadata and the names for a new GGUF file from another file of the same model."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from numstab_core.base.errors import NumstabError
from numstab_core.base.phrases import first_of
from numstab_core.base.progress import silent
from numstab_core.files.llama_cpp.as_in_transformers import partners_in, samples_of
from numstab_core.files.llama_cpp.split_files import with_other_parts
from numstab_core.files.llama_cpp.tensor_names import Place
from numstab_core.files.readers.gguf_model import ARCHITECTURE, GgufMetadata, read_metadata
from numstab_core.files.sources.checkpoint import as_place, locate, open_source
from numstab_core.files.tensor import ReadOptions, Tensor
from numstab_core.models.inputs.prompt import DataPath
from numstab_core.models.sources.gguf.gguf_model import file_of
from numstab_core.models.sources.gguf.tokenising import KEY
from numstab_core.models.sources.gguf.vocabulary import CHAT_TEMPLATE
from numstab_core.models.sources.hugging_face.originals import originals_of

# The starts of the keys that are not carried over, since they describe that file or its fine-tune.
_OF_THAT_FILE = ("general.", "quantize.", "split.", CHAT_TEMPLATE, f"{KEY}eot_token_id", f"{KEY}eom_token_id")
# Quantising and fine-tuning move a tensor by less than these. Reordering it, or adding 1 to it, moves it by more.
_MOST_ERROR = 0.4  # of its energy
_MOST_SHIFT = 0.25  # of its mean


class Template(NamedTuple):
    metadata: GgufMetadata
    places: dict[str, Place]  # by the model's name for each weight
    constants: dict[str, NDArray[Any]]  # RoPE's factors


def read_template(template: DataPath, model: Any) -> Template:
    """Raises NumstabError unless each of the template's tensors is one of the model's, laid out in a known way."""
    paths, _ = locate([as_place(template)], silent)
    source = open_source(with_other_parts(paths), ReadOptions())
    checkpoint = source.checkpoints[-1]
    file = file_of(checkpoint)
    if file is None:
        raise NumstabError(f"The template must be a GGUF file, and {source.label} is not one.")
    originals = originals_of(model)
    partners = partners_in(checkpoint, originals)
    for name, (place, tensor) in partners.items():
        if place.expert is not None or not _is_alike(originals[name], tensor):
            raise NumstabError(
                f"{source.label} cannot be the template, since its {place.names[0]} is not the model's {name}. It is "
                "of another model, or llama.cpp's converter changes that tensor in a way that numstab does not know."
            )
    constants = {
        name: np.asarray(tensor.read(0, tensor.size), np.float32)
        for name, tensor in checkpoint.tensors.items()
        if name.startswith("rope_")
    }
    used = {name for place, _ in partners.values() for name in place.names}
    left_over = [name for name in checkpoint.tensors if name not in used and name not in constants]
    left_over += [entry.name for entry in checkpoint.skipped]
    if left_over:
        raise NumstabError(f"{source.label} cannot be the template, since the model has no {first_of(left_over)}.")
    stored = read_metadata(file)
    metadata = {key: value for key, value in stored.items() if key == ARCHITECTURE or not key.startswith(_OF_THAT_FILE)}
    return Template(metadata, {name: place for name, (place, _) in partners.items()}, constants)


def _is_alike(original: Tensor, tensor: Tensor) -> bool:
    if original.shape != tensor.shape:
        return False
    expected = samples_of(original)
    error = samples_of(tensor) - expected
    return bool(np.square(error).sum() <= _MOST_ERROR * np.square(expected).sum() and abs(error.mean()) < _MOST_SHIFT)
