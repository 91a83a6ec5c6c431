"""Finds a model's layers, and reads their weights and inputs as matrices."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from numstab_core.engine.module_names import inside
from numstab_core.engine.precision import WeightLayout
from numstab_core.engine.quantised_layers import Layer, LayerKind

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_HEADS = ("lm_head", "head", "classifier")  # for a module that cannot say where its head is
_ROUTERS = ("gate", "router", "shared_expert_gate")


def layers_of(
    model: nn.Module, used: Mapping[str, WeightLayout] | None = None, computed: Mapping[str, Tensor] | None = None
) -> list[Layer]:
    """By their modules' classes. `used` adds the weights of other classes that a run has multiplied by.

    `computed` adds those that are no parameters, as under weight norm or pruning.
    """
    modules, found = dict(model.named_modules()), []
    heads = set(_heads(model, modules))
    for name, module in modules.items():
        weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        if (made := (computed or {}).get(f"{name}.weight".lstrip("."))) is not None:
            weights["weight"] = made
        for own, weight in weights.items():
            path = f"{name}.{own}".lstrip(".")
            known = _by_class(module, own, weight)
            part, form = known or (
                LayerKind.CONVOLUTION if weight.dim() > 2 else LayerKind.LINEAR,
                (used or {}).get(path),
            )
            if form and weight.is_floating_point() and weight.numel():
                part = LayerKind.EXPERTS if form in (WeightLayout.STACKED_ROWS, WeightLayout.STACKED_COLUMNS) else part
                if part.is_usually_quantised:
                    part = LayerKind.HEAD if name in heads else _by_place(name, modules) or part
                found.append(Layer(path, type(module).__name__, part, form, tuple(weight.shape)))
    return found


def _by_class(module: nn.Module, name: str, weight: Tensor) -> tuple[LayerKind, WeightLayout] | None:
    kind = type(module).__name__
    if "Experts" in kind and weight.dim() == 3 and hasattr(module, "is_transposed"):
        return LayerKind.EXPERTS, WeightLayout.STACKED_COLUMNS if module.is_transposed else WeightLayout.STACKED_ROWS
    if isinstance(module, nn.MultiheadAttention) and name.endswith("weight"):
        return LayerKind.LINEAR, WeightLayout.ROWS
    if name != "weight":
        return None
    if isinstance(module, nn.Linear) or kind == "Conv1D":
        return LayerKind.LINEAR, WeightLayout.COLUMNS if kind == "Conv1D" else WeightLayout.ROWS
    if isinstance(module, _CONVOLUTIONS + _TRANSPOSED):
        return LayerKind.CONVOLUTION, WeightLayout.COLUMNS if isinstance(module, _TRANSPOSED) else WeightLayout.ROWS
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return LayerKind.EMBEDDING, WeightLayout.ROWS
    return (LayerKind.NORM, WeightLayout.ROWS) if "Norm" in kind else None


def _heads(model: Any, modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """In a Hugging Face model, all that lies outside its base model."""
    if not hasattr(model, "get_output_embeddings"):
        yield from (name for name in modules if name.partition(".")[0] in _HEADS)
        return
    owner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    base = next((name for name, module in modules.items() if module is owner.base_model), "")
    output = owner.get_output_embeddings()
    for name, module in modules.items():
        is_timms = name.partition("timm_model.")[2].partition(".")[0] in (*_HEADS, "fc")
        if module is output or is_timms or not inside(name, base):
            yield name


def _by_place(name: str, modules: Mapping[str, nn.Module]) -> LayerKind | None:
    path = name.split(".")
    if any(step.startswith("lora_") for step in path):
        return LayerKind.ADAPTER
    routes = (step in _ROUTERS and hasattr(modules[".".join(path[:at])], "experts") for at, step in enumerate(path))
    return LayerKind.ROUTER if any(routes) or "Router" in type(modules[name]).__name__ else None


def rows_first(weight: Tensor, form: str) -> Tensor:
    """A view with three axes or more: the matrix, the output, and then the inputs."""
    if form in (WeightLayout.STACKED_ROWS, WeightLayout.STACKED_COLUMNS):
        return weight.mT if form == WeightLayout.STACKED_COLUMNS else weight
    if weight.dim() < 2:
        return weight.view(1, 1, -1)
    return (weight.transpose(0, 1) if form == WeightLayout.COLUMNS else weight)[None]


def by_token(activations: Tensor, axis: int) -> Tensor:
    """A row for each token or place, where `axis` has the channels."""
    return activations.movedim(axis, -1).reshape(-1, activations.shape[axis])
