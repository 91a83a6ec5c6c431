"""What diffusers' from_pretrained does to a model's types, for the load recipe."""

from typing import Any

import torch
from torch import nn

from numstab_core.backends.torch.diffusion.pipeline import PipelineModule
from numstab_core.backends.torch.precision.hugging_face import is_pretrained, reloaded_in_dtype


def is_from_diffusers(model: Any) -> bool:
    """Whether it is one of diffusers' models or pipelines. This does not import diffusers."""
    names = {kind.__name__ for kind in type(model).__mro__ if kind.__module__.startswith("diffusers.")}
    return isinstance(model, PipelineModule) or bool(names & {"ModelMixin", "DiffusionPipeline"})


def components_of(model: nn.Module) -> dict[str, nn.Module]:
    """A pipeline's models by their names, or a lone component under the empty name."""
    return dict(model.named_children()) if isinstance(model, PipelineModule) else {"": model}


def loading_keeps_fp32(model: nn.Module) -> bool:
    """Whether loading it in 16 bits can differ from casting it."""
    return any(map(modules_kept_in_fp32, components_of(model).values()))


def modules_kept_in_fp32(component: nn.Module) -> set[str]:
    """The names that a model's class lists for from_pretrained to leave in fp32."""
    return set(getattr(component, "_keep_in_fp32_modules", None) or ())


def as_loaded_in(model: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Give our own copy of a model the types that `from_pretrained(torch_dtype=...)` would."""
    for name, component in components_of(model).items():
        if is_pretrained(component):
            model.add_module(name, reloaded_in_dtype(component, dtype, device))
            continue
        kept = modules_kept_in_fp32(component)
        for tensor_name, tensor in (*component.named_parameters(), *component.named_buffers()):
            if tensor.is_floating_point() and kept.isdisjoint(tensor_name.split(".")):
                tensor.data = tensor.data.to(dtype)
    return model
