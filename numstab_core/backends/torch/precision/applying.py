"""Makes the candidate: a copy of the reference with its weights, inputs and modules as a Precision says."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.precision.hugging_face import reloaded
from numstab_core.backends.torch.precision.python_code import compiled, python_code
from numstab_core.backends.torch.workload import Workload, converter, copied, fresh
from numstab_core.execution.precision import Precision
from numstab_core.numerics.casting import cast
from numstab_core.numerics.formats import FORMATS
from numstab_core.results.vocabulary import Recipe


def applied(reference: Workload, precision: Precision, device: torch.device) -> Workload:
    """For one run, as from `fresh`. It shares the parameters that need no change, and never writes to them."""
    candidate = fresh(reference)
    for name, format in precision.rounded_weights.items():
        parameter = candidate.model.get_parameter(name)
        parameter.data = torch.from_numpy(cast(parameter, format)).to(parameter)
    inputs = precision.model.inputs
    convert = converter(dtype_of(FORMATS[inputs]), device) if inputs else torch.clone
    batches = tuple(batch.mapped(convert) for batch in reference.batches)
    return replace(candidate, model=_held(candidate.model, precision, device), batches=batches)


def _held(model: nn.Module, precision: Precision, device: torch.device) -> nn.Module:
    if precision.modules or precision.rescale:  # by the code that users get, so that it is what gets verified
        return compiled(python_code(precision))(model)
    if precision.model.weights is None:
        return model
    dtype = dtype_of(FORMATS[precision.model.weights])
    if precision.recipe == Recipe.LOAD:
        return reloaded(model, dtype, device)

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return copied(model, convert)
