"""Runs each op under a Precision: natively on a GPU, and on a CPU as the worse of the two devices would."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from numstab_core.backends.torch.devices import dtype_of
from numstab_core.backends.torch.interception.full_precision import was_made_at_full_precision
from numstab_core.backends.torch.interception.intercept import Call, Interceptor
from numstab_core.backends.torch.isolation import tf32_set
from numstab_core.backends.torch.precision import tf32
from numstab_core.backends.torch.precision.autocast import autocast
from numstab_core.backends.torch.precision.operand_rounding import LayerRounder, RoundedCall
from numstab_core.backends.torch.precision.partial_sums import split_product
from numstab_core.backends.torch.precision.worse_device import devices_may_differ, run_on_worse_device
from numstab_core.backends.torch.private import cuda_autocast_allowed
from numstab_core.backends.torch.tree import tensors_in
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import Precision
from numstab_core.numerics.formats import FP32, MODEL_FORMATS, TF32
from numstab_core.results.sites import Site
from numstab_core.results.skipped import Skipped
from numstab_core.results.vocabulary import Recipe
from numstab_core.rules.running.device_notes import Kernel

# Both devices sum these in fp32 and round once. That is also quicker than a CPU's own 16-bit kernels.
_SUMMED_IN_FP32 = op_names.MATMUL_LIKE - op_names.TRANSPOSED_CONVOLUTIONS
_KEYED = ("transformers.", "diffusers.")  # these libraries cache a tensor under its type
_FROM_A_CACHE = "it takes a tensor that the full-precision run left in a cache outside the model"


@contextmanager
def switches_for(precision: Precision, device: torch.device) -> Iterator[None]:
    """Sets torch's switches for autocast and TF32 as the Precision asks.

    CUDA's are set even on a CPU, so that a model can see them and turn them off.
    """
    enabled = precision.recipe == Recipe.AUTOCAST
    with ExitStack() as stack:
        if precision.narrow is TF32:
            stack.enter_context(tf32_set(True))
        if device.type == "cpu":
            stack.enter_context(cuda_autocast_allowed())
        for kind in {device.type, "cuda"}:
            stack.enter_context(torch.autocast(kind, dtype_of(precision.narrow) if enabled else None, enabled))
        yield


class UnderPrecision(Interceptor):
    """Runs each op as a Precision asks. Every candidate's run goes through it, or through a subclass.

    It sees only to single ops. applying.py has cast the weights and the inputs before. On a CPU, a Precision
    whose `sums` are None leaves all rounding to the CPU's kernels, and any other stands for either device.
    """

    splits_products = True

    def __init__(self, precision: Precision, device: torch.device) -> None:
        super().__init__()
        self.precision = precision
        self._device_type = device.type
        self._device = device
        self.narrow = dtype_of(precision.narrow)
        self.last_kernel: Kernel | None = None  # whose result the last op was given, if the devices differ on it
        self.unmeasured: dict[Site, Skipped] = {}
        self._emulates_cuda = device.type == "cpu" and precision.model.sums == FP32.name
        # Random numbers are drawn in fp32 everywhere, so that they are the reference's.
        self._widened = op_names.RANDOM
        if device.type == "cpu" and precision.format in MODEL_FORMATS:
            self._widened |= _SUMMED_IN_FP32
        self._layers: LayerRounder | None = None
        self._checked_for_caches: set[str] = set()  # the names of modules

    @contextmanager
    def watching(self, model: nn.Module, prefix: str = "") -> Iterator[None]:
        if self.precision.layers or self.precision.caches:
            self._layers = LayerRounder(self.precision, model)
        if self.narrow != torch.float32:
            modules = model.named_modules(prefix=prefix)
            self._checked_for_caches = {name for name, part in modules if not type(part).__module__.startswith(_KEYED)}
        with switches_for(self.precision, self._device), super().watching(model, prefix):
            yield

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """The type that autocast now casts to, or None if it is off.

        The switches for the CPU and for CUDA were both set by the recipe. If the model has changed one, that decides.
        """
        was_set_on = self.precision.recipe == Recipe.AUTOCAST
        kind = "cuda" if torch.is_autocast_enabled("cuda") != was_set_on else self._device_type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    @contextmanager
    def without_autocast(self) -> Iterator[None]:
        was_on = torch.is_autocast_enabled(self._device_type)
        torch.set_autocast_enabled(self._device_type, False)
        try:
            yield
        finally:
            torch.set_autocast_enabled(self._device_type, was_on)

    def is_in_tf32(self, call: Call) -> bool:
        return self.precision.narrow is TF32 and tf32.uses_tf32(call)

    def needs_widening(self, call: Call) -> bool:
        """Whether the op has to run in fp32 and be rounded once."""
        return call.op in self._widened and not call.rounds_inside

    def quantised(self, call: Call) -> RoundedCall | None:
        """The call with its quantised operands rounded, or None if it has none."""
        rounded = self._layers.rounded(call) if self._layers else None
        use = rounded.use if rounded and not rounded.activations and call.op != "embedding" else None
        if use and self.precision.layers[use.name].inputs:
            self._leave_out(call.key.site, f"the inputs of {use.name} cannot be rounded there", unknown=1)
        return rounded

    def _leave_out(self, site: Site, reason: str, unknown: int = 0) -> None:
        """Lists an op as not measured.

        The output still shows what such an op does. Only a failure of ours leaves values `unknown`.
        """
        self.unmeasured[site] = Skipped(str(site), reason, unread=unknown)

    def handle(self, call: Call) -> Any:
        rounded = self.quantised(call)
        return self.execute(rounded.call if rounded else call)

    def execute(self, call: Call) -> Any:
        """Runs a call whose quantised operands are rounded already, and sets `last_kernel`."""
        self.last_kernel = None
        if call.op.startswith("foreach_") and self.narrow != torch.float32:
            self._leave_out(call.key.site, "it works on a list of tensors at once", unknown=1)
        if call.key.site.module in self._checked_for_caches and any(map(was_made_at_full_precision, call.operands)):
            self._leave_out(call.key.site, _FROM_A_CACHE, unknown=1)
        if self._device_type != "cpu" and call.op not in self._widened:
            return call.run()
        autocast_dtype = self.autocast_dtype
        if not (autocast_dtype or torch.is_autocast_enabled(self._device_type)):
            return self._run_emulated(call)
        with self.without_autocast():
            return self._run_emulated(autocast(call, autocast_dtype) if autocast_dtype else call)

    def _run_emulated(self, call: Call) -> Any:
        if self.is_in_tf32(call):
            return tf32.in_tf32(call)
        if self._emulates_cuda and devices_may_differ(call):
            result, self.last_kernel = run_on_worse_device(call)
            return result
        if self.needs_widening(call) and self._can_be_widened(call):
            return self._run_in_fp32(call)
        return call.run()

    def _can_be_widened(self, call: Call) -> bool:
        """Whether the call is dense and all in the format. With mixed types it must raise as it would for the user."""
        if any(tensor.layout != torch.strided for tensor in tensors_in(call.args)):
            return False
        named = call.kwargs.get("dtype")
        dtypes = {named} if named else {operand.dtype for operand in call.operands}
        return dtypes == {self.narrow}

    def _run_in_fp32(self, call: Call) -> Any:
        """Runs the call on widened operands, and rounds its result once, or its partial sums where they matter."""
        split = split_product(call) if self._emulates_cuda and self.splits_products else None
        if split:
            result, rounds_partial_sums = split.rounded()
            self.last_kernel = Kernel.CUDA_PARTIAL_SUMS if rounds_partial_sums else None
            return result
        wide = call.mapped(Tensor.float, {self.narrow: torch.float32})
        result = wide.run()
        if call.target is not None and wide.target is not None:
            return call.target.copy_(wide.target)
        if call.op in op_names.RANDOM and wide.operands and result is wide.operands[0]:  # dropout that is off
            return call.operands[0]
        return wide.with_value(result, lambda value: value.to(self.narrow))


class DecodingUnderPrecision(UnderPrecision):
    """Runs a model that generates one token at a time, without widening its weights anew for each token.

    A CPU's kernel for a single row sums in fp32 too, so the values are the same. No partial sums are rounded.
    """

    splits_products = False

    def needs_widening(self, call: Call) -> bool:
        if call.op not in ("linear", "addmm") or any(isinstance(operand, LazyTensor) for operand in call.operands):
            return super().needs_widening(call)
        inputs = call.operands[1] if call.op == "addmm" else call.operands[0]
        return inputs.shape[:-1].numel() > 1 and super().needs_widening(call)
