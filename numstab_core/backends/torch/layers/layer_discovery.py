"""Finds a model's layers, and reads their weights and inputs as matrices."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from numstab_core.engine import name_guesses
from numstab_core.engine.module_names import inside
from numstab_core.engine.precision import WeightLayout
from numstab_core.engine.quantising.quantised_layers import Layer, LayerKind

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_STACKED = (WeightLayout.STACKED_ROWS, WeightLayout.STACKED_COLUMNS)


def layers_of(
    model: nn.Module, used: Mapping[str, WeightLayout] | None = None, computed: Mapping[str, Tensor] | None = None
) -> list[Layer]:
    """The model's layers that can be quantised, as their modules' classes show them.

    `used` adds the weights of other classes that a run has multiplied by. `computed` adds the weights that are no
    parameters, as under weight norm or pruning.
    """
    used = used or {}
    computed = computed or {}
    modules = dict(model.named_modules())
    heads = set(_heads(model, modules))
    layers = []
    for module_name, module in modules.items():
        weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
        computed_weight = computed.get(f"{module_name}.weight".lstrip("."))
        if computed_weight is not None:
            weights["weight"] = computed_weight
        for weight_name, weight in weights.items():
            path = f"{module_name}.{weight_name}".lstrip(".")
            recognised = _by_class(module, weight_name, weight) or _by_use(weight, used.get(path))
            if recognised is None or not weight.is_floating_point() or not weight.numel():
                continue
            kind, layout = recognised
            if kind.is_usually_quantised:
                kind = LayerKind.HEAD if module_name in heads else _by_path(module_name, modules) or kind
            module_class = type(module).__name__
            shape = tuple(weight.shape)
            layers.append(Layer(weight=path, module_class=module_class, part=kind, form=layout, shape=shape))
    return layers


def _by_class(module: nn.Module, name: str, weight: Tensor) -> tuple[LayerKind, WeightLayout] | None:
    """The kind and layout of the module's weight of this name, if its class is a known one."""
    module_class = type(module).__name__
    if name_guesses.is_experts_class(module_class) and weight.dim() == 3 and hasattr(module, "is_transposed"):
        return LayerKind.EXPERTS, WeightLayout.STACKED_COLUMNS if module.is_transposed else WeightLayout.STACKED_ROWS
    if isinstance(module, nn.MultiheadAttention) and name.endswith("weight"):
        return LayerKind.LINEAR, WeightLayout.ROWS
    if name != "weight":
        return None
    if module_class == "Conv1D":  # GPT-2's linear layer
        return LayerKind.LINEAR, WeightLayout.COLUMNS
    if isinstance(module, nn.Linear):
        return LayerKind.LINEAR, WeightLayout.ROWS
    if isinstance(module, _TRANSPOSED):
        return LayerKind.CONVOLUTION, WeightLayout.COLUMNS
    if isinstance(module, _CONVOLUTIONS):
        return LayerKind.CONVOLUTION, WeightLayout.ROWS
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return LayerKind.EMBEDDING, WeightLayout.ROWS
    if name_guesses.is_norm_class(module_class):
        return LayerKind.NORM, WeightLayout.ROWS
    return None


def _by_use(weight: Tensor, layout: WeightLayout | None) -> tuple[LayerKind, WeightLayout] | None:
    """The kind and layout of a weight, if a run has multiplied by it in some layout."""
    if layout is None:
        return None
    if layout in _STACKED:
        return LayerKind.EXPERTS, layout
    return LayerKind.CONVOLUTION if weight.dim() > 2 else LayerKind.LINEAR, layout


def _heads(model: Any, modules: Mapping[str, nn.Module]) -> Iterator[str]:
    """The names of the modules in the model's head. In a Hugging Face model, that is all outside its base model."""
    if not hasattr(model, "get_output_embeddings"):
        yield from filter(name_guesses.is_in_head, modules)
        return
    unwrapped = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper
    base_name = next((name for name, module in modules.items() if module is unwrapped.base_model), "")
    output_layer = unwrapped.get_output_embeddings()
    for name, module in modules.items():
        if module is output_layer or name_guesses.is_in_timm_head(name) or not inside(name, base_name):
            yield name


def _by_path(name: str, modules: Mapping[str, nn.Module]) -> LayerKind | None:
    """Whether the module is part of an adapter or of a router, as the modules round it show. None if neither."""
    if name_guesses.is_in_adapter(name):
        return LayerKind.ADAPTER
    parts = name.split(".")
    for depth, part in enumerate(parts):
        if name_guesses.may_be_router(part) and hasattr(modules[".".join(parts[:depth])], "experts"):
            return LayerKind.ROUTER
    return LayerKind.ROUTER if name_guesses.is_router_class(type(modules[name]).__name__) else None


def rows_first(weight: Tensor, form: str) -> Tensor:
    """A view of a weight with three axes or more: the matrix, the output, and then the inputs."""
    if form in _STACKED:
        return weight.mT if form == WeightLayout.STACKED_COLUMNS else weight
    if weight.dim() < 2:
        return weight.view(1, 1, -1)
    return (weight.transpose(0, 1) if form == WeightLayout.COLUMNS else weight)[None]


def by_token(activations: Tensor, axis: int) -> Tensor:
    """The activations as a matrix, with a row for each token or pixel. `axis` has the channels."""
    return activations.movedim(axis, -1).reshape(-1, activations.shape[axis])
