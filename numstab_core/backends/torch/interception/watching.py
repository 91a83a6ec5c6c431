"""Notes each op's peak, and how much matmul work is done in each type, while a candidate runs."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.interception.weight_usage import WeightUsage
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.backends.torch.weights.lazy_tensors import LazyTensor
from numstab_core.engine.ops import op_names
from numstab_core.engine.precision import Precision
from numstab_core.results.sites import Site


class PeakWatcher(UnderPrecision):
    """Runs a candidate under its precision, and notes peaks and work. Unlike a trace, it is cheap on every batch."""

    def __init__(self, precision: Precision, device: torch.device, usage: WeightUsage) -> None:
        super().__init__(precision, device)
        self._usage = usage
        self.peaks: dict[Site, float] = {}  # of results in the format, and of wider ones that overflow
        self.is_finite_throughout = self.narrow != torch.float32  # so far. A run in fp32 is not checked for that.
        self.work: Counter[torch.dtype] = Counter()  # floating-point operations, by the type of the first operand

    def handle(self, call: Call) -> Any:
        self._usage.note(call)
        is_product = call.op in op_names.MATMUL_LIKE and call.operands
        result = self._run_and_count(call) if is_product else super().handle(call)
        value = call.real_or_complex_value(result)
        if value is not None and not call.is_view(value):
            self._note(call, value)
        return result

    def missed(self, site: Site, result: Any) -> None:
        self.is_finite_throughout = False

    def _note(self, call: Call, value: Tensor) -> None:
        site = call.key.site
        if isinstance(value, LazyTensor):  # a weight, which is too large to read at each use
            self.is_finite_throughout &= call.op in op_names.CASTS and value.dtype != self.narrow
        elif value.is_complex() or value.is_nested:
            self.is_finite_throughout = False
        elif value.dtype == self.narrow != torch.float32:
            low, high = self._extremes(value)
            self.peaks[site] = max(self.peaks.get(site, 0.0), -low, high)
        elif self.is_finite_throughout or call.op in op_names.OVERFLOWING:
            _, high = self._extremes(value)
            if high == math.inf and call.op in op_names.OVERFLOWING:
                self.peaks[site] = math.inf  # the reference may overflow there too, so this batch needs a trace

    def _extremes(self, value: Tensor) -> tuple[float, float]:
        """The lowest and the highest value. NaNs are left out, since they only mark an earlier failure."""
        value = value.float() if value.itemsize == 1 else value  # fp8 has no comparisons
        value = value.detach() if value.requires_grad else value
        low, high = map(Tensor.item, value.aminmax())
        if math.isfinite(low) and math.isfinite(high):
            return low, high
        self.is_finite_throughout = False
        low, high = map(float, value.nan_to_num(nan=0, posinf=math.inf, neginf=-math.inf).aminmax())
        return low, high

    def _run_and_count(self, call: Call) -> Any:
        if call.op in ("linear", "addmm", "grouped_mm"):  # the counter costs as much as a small one of these
            result = super().handle(call)
            left_factor = call.operands[1 if call.op == "addmm" else 0]  # addmm takes its bias first
            work = 2 * result.numel() * left_factor.shape[-1]
        elif call.op in op_names.ATTENTION | op_names.TRANSPOSED_CONVOLUTIONS:
            # The counter may raise on grouped queries, and would count both devices' runs of a transposed convolution.
            result = super().handle(call)
            work = _uncounted_work(call)
        else:
            with FlopCounterMode(display=False) as counter:
                result = super().handle(call)
            work = counter.get_total_flops() or _uncounted_work(call)
        self.work[call.operands[0].dtype] += work
        return result


def _uncounted_work(call: Call) -> int:
    """The floating-point operations of fused attention, a transposed convolution or a recurrent layer."""
    first, *others = call.operands
    if call.op in op_names.ATTENTION:
        return 4 * first.numel() * others[0].shape[-2]
    if call.op in op_names.TRANSPOSED_CONVOLUTIONS:
        return 2 * first.numel() * others[0].shape[1:].numel()
    return 2 * first.shape[:-1].numel() * sum(weight.numel() for weight in others if weight.dim() == 2)
