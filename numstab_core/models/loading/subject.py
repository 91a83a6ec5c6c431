"""A model with its inputs, as an analysis gets it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.workload import Batch, Subject
from numstab_core.base.errors import NumstabError


def subject_of(model: Any, inputs: Any, label: str | None = None) -> Subject:
    """`inputs` is a tensor, a tuple of arguments or a dict of keyword arguments; a list holds several of those."""
    if not isinstance(model, nn.Module):
        raise NumstabError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise NumstabError("TorchScript hides its ops. Pass the module as it was before scripting.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise NumstabError("The model has lazy parameters. Run it once first, to give them their shapes.")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise NumstabError("The model has parameters on the meta device. Load its weights first.")
    if inputs is None or (isinstance(inputs, list) and not inputs):
        raise NumstabError("The model needs inputs: a tensor, a tuple of arguments or a dict of keyword arguments.")
    batches = tuple(
        Batch((), dict(batch)) if isinstance(batch, Mapping) else Batch(batch if type(batch) is tuple else (batch,), {})
        for batch in (inputs if isinstance(inputs, list) else [inputs])
    )
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    return Subject(model, batches, label or type(model).__name__)
