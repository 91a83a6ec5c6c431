"""Makes the candidate: a copy of the reference with its weights, inputs and modules as a Precision says."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.diffusion.loading_rules import as_loaded_in, is_from_diffusers
from numstab_core.backends.torch.precision.hugging_face import reloaded_in_dtype
from numstab_core.backends.torch.precision.python_code import compile_fix, python_code
from numstab_core.backends.torch.workload import Batch, Workload, converter, fresh
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.vocabulary import Recipe


def batches_under_precision(batches: Sequence[Batch], precision: Precision, device: torch.device) -> tuple[Batch, ...]:
    """Copies of the batches, with their floats in the type that the precision gives the model's inputs."""
    inputs = precision.model.inputs
    convert = converter(dtype_of(FORMATS[inputs]), device) if inputs else torch.clone
    return tuple(batch.mapped(convert) for batch in batches)


def model_under_precision(reference: Workload, precision: Precision, device: torch.device) -> nn.Module:
    """A copy of the reference's model under this precision.

    It shares the parameters that need no change, and never writes to them.
    """
    return _convert_in_place(fresh(replace(reference, batches=())).model, precision, device)


def _convert_in_place(model: nn.Module, precision: Precision, device: torch.device) -> nn.Module:
    if precision.modules or precision.rescale:  # by the code that users get, so that it is what gets verified
        return compile_fix(python_code(precision))(model)
    if precision.model.weights is None:
        return model
    dtype = dtype_of(FORMATS[precision.model.weights])
    if precision.recipe == Recipe.LOAD:
        load = as_loaded_in if is_from_diffusers(model) else reloaded_in_dtype
        return load(model, dtype, device)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(dtype)
    return model
