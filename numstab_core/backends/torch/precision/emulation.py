"""The three things that people mean by "run it in fp16", and how ops are run under each."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import parse_device
from numstab_core.backends.torch.interception.intercept import HALVES, Call, Interceptor
from numstab_core.backends.torch.precision.autocast import autocast
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.workload import Subject, converter, copied, fresh
from numstab_core.base.errors import NumstabError
from numstab_core.execution import op_names
from numstab_core.numerics.formats import MODEL_FORMATS, Format, parse_format
from numstab_core.results import vocabulary

# Half-precision kernels for these are slow on a CPU. GPUs accumulate them in fp32 and round once.
_ACCUMULATED_IN_FP32 = op_names.MATMULS | op_names.ATTENTION | op_names.CONVOLUTIONS


@dataclass(frozen=True)
class Recipe:
    name: str
    format: Format
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.format.dtype.name)
        return dtype

    @property
    def place(self) -> str:
        if self.device.type == "cuda":
            return f"on {torch.cuda.get_device_name(self.device)}"
        rules = " and CUDA's autocast rules" if self.name == "autocast" else ""
        return f"on CPU, with matmuls accumulated in fp32 as on a GPU{rules}"


def parse_recipe(name: str, format: str, device: str) -> Recipe:
    if name not in list(vocabulary.Recipe):
        raise NumstabError(f"{name!r} is not a recipe. Choose from {', '.join(vocabulary.Recipe)}.")
    if (parsed := parse_format(format)).name not in MODEL_FORMATS:
        raise NumstabError(
            f"A model can be run in {' or '.join(MODEL_FORMATS)}, not {parsed.name}. A scan covers the rest."
        )
    return Recipe(name, parsed, parse_device(device))


def is_pretrained(model: nn.Module) -> bool:
    return hasattr(model, "from_pretrained") and hasattr(model, "config")


def lowered(reference: Subject, recipe: Recipe) -> Subject:
    """A copy of the reference, as the recipe leaves it."""
    if recipe.name == "autocast":
        if all(parameter.dtype != torch.float64 for parameter in reference.model.parameters()):
            model = fresh(reference).model
        else:
            model = copied(reference.model, converter(torch.float32, recipe.device))
    elif recipe.name == "cast":
        model = copied(reference.model, converter(recipe.dtype, recipe.device))
    else:
        model = _loaded(reference.model, recipe)
    convert = converter(torch.float32 if recipe.name == "autocast" else recipe.dtype, recipe.device)
    return replace(reference, model=model, batches=tuple(batch.mapped(convert) for batch in reference.batches))


def _loaded(model: Any, recipe: Recipe) -> nn.Module:
    """The model's weights as they are now, through the same loader that would read them from disk."""
    if not is_pretrained(model):
        raise NumstabError("The load recipe is from_pretrained(dtype=...), so it needs a Hugging Face model.")
    from numstab_core.models.loading.pretrained import quietly  # transformers is slow to import

    config = copy.deepcopy(model.config)
    with quietly():
        loaded: nn.Module = type(model).from_pretrained(
            None,
            config=config,
            state_dict=model.state_dict(),
            dtype=recipe.dtype,
            attn_implementation=config._attn_implementation,
        )
    return loaded.to(recipe.device).train(model.training)


class LowPrecision(Interceptor):
    """Runs each op as the recipe would on a GPU: natively if this is one, else as close as a CPU can."""

    def __init__(self, recipe: Recipe, emulate_matmuls: bool = True) -> None:
        super().__init__()
        self.recipe = recipe
        on_cpu = recipe.device.type == "cpu"
        # Random numbers are drawn in fp32 everywhere, so that they are the reference's.
        self._widened = op_names.RANDOM | (_ACCUMULATED_IN_FP32 if on_cpu and emulate_matmuls else frozenset())

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        # Real autocast is on even on a CPU, so that a model can see it, and turn it off for a region.
        enabled = self.recipe.name == "autocast"
        with torch.autocast(self.recipe.device.type, self.recipe.dtype, enabled), super().watching(model):
            yield

    @contextmanager
    def without_autocast(self) -> Iterator[bool]:
        """Yields whether it was on."""
        device = self.recipe.device.type
        was_on = torch.is_autocast_enabled(device)
        torch.set_autocast_enabled(device, False)
        try:
            yield was_on
        finally:
            torch.set_autocast_enabled(device, was_on)

    def handle(self, call: Call) -> Any:
        if self.recipe.device.type != "cpu" and call.op not in self._widened:
            return call.run()
        with self.without_autocast() as was_on:
            if was_on:
                call = autocast(call, torch.get_autocast_dtype(self.recipe.device.type))
            if call.op not in self._widened or call.rounds_inside:
                return call.run()
            if any(tensor.layout != torch.strided for tensor in tensors_in(call.args)):
                return call.run()
            # With mixed types the op runs as it is, and raises as it would for the user.
            named = call.kwargs.get("dtype")
            dtypes = {named} if named else {operand.dtype for operand in call.operands}
            if len(dtypes) != 1 or (dtype := dtypes.pop()) not in HALVES:
                return call.run()
            wide = call.mapped(Tensor.float, torch.float32)
            result = wide.run()
            if call.target is not None and wide.target is not None:
                return call.target.copy_(wide.target)
            if call.op in op_names.RANDOM and wide.operands and result is wide.operands[0]:  # dropout that is off
                return call.operands[0]
            return wide.with_value(result, lambda value: value.to(dtype))
