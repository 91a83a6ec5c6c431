"""One of the two models of a diff, ready to run as it is, or wider."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import format_of_dtype
from numstab_core.backends.torch.interception.block_calls import around_blocks
from numstab_core.backends.torch.interception.intercept import Interceptor
from numstab_core.backends.torch.isolation import reseed
from numstab_core.backends.torch.lazy_tensors import lazy_tensor
from numstab_core.backends.torch.memory import CPU
from numstab_core.backends.torch.pairing.activation_cache import ModuleHooks
from numstab_core.backends.torch.pairing.activation_patching import ActivationPatcher, EnoughError
from numstab_core.backends.torch.pairing.execution_modes import ExecutionMode, plainly
from numstab_core.backends.torch.precision.applying import model_applied
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.precision.hugging_face import is_pretrained, quietly
from numstab_core.backends.torch.workload import Batch, Workload, converter, copied, drawing, private_model
from numstab_core.base.errors import NumstabError
from numstab_core.engine.precision import IN_FP32, Precision, SiteFormats, expand_recipe
from numstab_core.numerics.formats import FP32, MODEL_FORMATS, Format
from numstab_core.results.vocabulary import Recipe


@dataclass(frozen=True)
class Side:
    model: nn.Module  # a copy of our own
    precision: Precision = IN_FP32  # that it has been put under
    way: ExecutionMode = plainly
    inputs_in: torch.dtype = torch.float32
    autocast: torch.dtype | None = None  # as a model's own code would turn it on

    def run(self, batch: Batch, hooks: ModuleHooks | None = None, interceptor: Interceptor | None = None) -> Any:
        """None if the hooks ended it early."""
        if interceptor is None and self.precision != IN_FP32:
            interceptor = UnderPrecision(self.precision, CPU)
        own = batch.mapped(converter(self.inputs_in, CPU))
        line_up: Callable[[Any], None] = hooks.line_up if isinstance(hooks, ActivationPatcher) else lambda window: None
        with ExitStack() as stack, suppress(EnoughError):
            stack.enter_context(quietly() if is_pretrained(self.model) else nullcontext())
            stack.enter_context(drawing(Workload(self.model, (own,)), CPU))
            stack.enter_context(interceptor.watching(self.model) if interceptor else nullcontext())
            stack.enter_context(torch.autocast("cpu", self.autocast) if self.autocast else nullcontext())
            if hooks:
                stack.enter_context(hooks.attached(self.model, interceptor.paused if interceptor else nullcontext))
            if isinstance(hooks, ActivationPatcher):
                stack.enter_context(around_blocks(self.model, hooks.passing_over))
            reseed(CPU)
            return self.way(self.model, own, line_up)

    def widened(self, dtype: torch.dtype = torch.float32) -> "Side":
        return Side(private_model(self.model, dtype, CPU, defer=True), IN_FP32, self.way, dtype)

    def in_format(self, format: Format, recipe: str = Recipe.LOAD) -> "Side":
        """By default, as its library would load it."""
        precision = expand_recipe(recipe if is_pretrained(self.model) else Recipe.CAST, format.name)
        model = model_applied(Workload(self.widened().model, ()), precision, CPU)
        return replace(self, model=model, precision=precision, inputs_in=getattr(torch, format.dtype.name))


def _is_packed(module: nn.Module) -> bool:
    is_of_a_library = type(module).__module__.startswith(("bitsandbytes.", "torch.ao.nn.quantized"))
    return is_of_a_library or any(each.itemsize == 1 and each.dim() > 1 for each in module.parameters(recurse=False))


def as_it_is(model: nn.Module, way: ExecutionMode = plainly) -> Side:
    """With each weight in its own type."""

    if packed := next((name for name, module in model.named_modules() if _is_packed(module)), None):
        raise NumstabError(f"{packed} holds its weights quantised in memory. Save the model, and give its folder.")

    def own(tensor: Tensor) -> Tensor:
        return lazy_tensor(tensor, tensor.dtype)

    copy = copied(model, lambda buffer: buffer.to(CPU, copy=True), own).requires_grad_(False)
    largest = max(
        (each for each in copy.parameters() if each.is_floating_point()), key=Tensor.numel, default=torch.zeros(())
    )
    if (name := format_of_dtype(largest.dtype).name) not in MODEL_FORMATS:
        return Side(copy, IN_FP32, way, largest.dtype)
    return Side(copy, Precision(name, SiteFormats(None, name, sums=FP32.name)), way, largest.dtype)
