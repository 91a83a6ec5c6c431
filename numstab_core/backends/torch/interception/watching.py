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
        self.work: Counter[torch.dtype] = Counter()  # floating-point operations, by the type of the first operand

    def handle(self, call: Call) -> Any:
        self._usage.note(call)
        is_product = call.op in op_names.MATMUL_LIKE and call.operands
        result = self._run_and_count(call) if is_product else super().handle(call)
        value = call.value(result)
        if value is None or call.is_view(value) or isinstance(value, LazyTensor):
            return result
        if value.dtype == self.narrow and self.narrow != torch.float32:
            self.peaks[call.key.site] = max(self.peaks.get(call.key.site, 0.0), _peak(value))
        elif call.op in op_names.OVERFLOWING and value.detach().max() == math.inf:
            self.peaks[call.key.site] = math.inf  # the reference may overflow there too, so this batch needs a trace
        return result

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


def _peak(value: Tensor) -> float:
    """The largest magnitude in a tensor. NaNs are left out, since they only mark an earlier failure."""
    peak = float(value.detach().abs().max())
    if math.isnan(peak):
        return float(value.detach().nan_to_num(nan=0, posinf=math.inf, neginf=math.inf).abs().max())
    return peak


def _uncounted_work(call: Call) -> int:
    """The floating-point operations of fused attention, a transposed convolution or a recurrent layer."""
    first, *others = call.operands
    if call.op in op_names.ATTENTION:
        return 4 * first.numel() * others[0].shape[-2]
    if call.op in op_names.TRANSPOSED_CONVOLUTIONS:
        return 2 * first.numel() * others[0].shape[1:].numel()
    return 2 * first.shape[:-1].numel() * sum(weight.numel() for weight in others if weight.dim() == 2)
