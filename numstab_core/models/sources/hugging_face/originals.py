"""A torch model's tensors, in the form in which a file's are matched with them."""

from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray

from numstab_core.backends.torch.weights.lazy_tensors import in_memory
from numstab_core.files.tensor import Tensor, flat_range
from numstab_core.numerics.arrays import as_array
from numstab_core.numerics.formats import FP32


def originals_of(model: Any) -> dict[str, Tensor]:
    """Each of the model's floating-point tensors, to be read in fp32."""
    return {
        name: Tensor(name, tuple(weight.shape), FP32, partial(flat_range, weight, convert=_in_fp32), identity=name)
        for name, weight in model.state_dict().items()
        if isinstance(weight, torch.Tensor) and weight.is_floating_point()
    }


def _in_fp32(rows: torch.Tensor) -> NDArray[Any]:
    return as_array(in_memory(rows).float().cpu())


def outside_language_model(model: Any) -> set[str]:
    """The weights of a model's other towers, such as its vision encoder. llama.cpp keeps those in a file apart."""
    if model.config.get_text_config() is model.config:
        return set()
    parts = (model.get_decoder(), model.get_output_embeddings())
    inside = {id(weight) for part in parts if part is not None for weight in part.parameters()}
    return {name for name, weight in model.named_parameters(remove_duplicate=False) if id(weight) not in inside}
