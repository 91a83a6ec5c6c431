"""What is noted of a candidate on every batch: each op's peak, and how much matmul work is outside the format."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from numstab_core.backends.torch.interception.intercept import Call
from numstab_core.backends.torch.lazy_tensors import LazyTensor
from numstab_core.backends.torch.precision.emulation import UnderPrecision
from numstab_core.engine import op_names
from numstab_core.engine.precision import Precision
from numstab_core.results.sites import Site


class PeakWatcher(UnderPrecision):
    def __init__(self, precision: Precision, device: torch.device) -> None:
        super().__init__(precision, device)
        self.peaks: dict[Site, float] = {}  # of results in the format; infinite where one is
        self.work: Counter[torch.dtype] = Counter()  # floating-point operations

    def handle(self, call: Call) -> Any:
        result = self._counted(call) if call.op in op_names.MATMUL_LIKE and call.operands else super().handle(call)
        value = call.value(result)
        if (
            value is not None
            and value.dtype == self.narrow != torch.float32
            and not (call.is_view(value) or isinstance(value, LazyTensor))
        ):
            self.peaks[call.key.site] = max(self.peaks.get(call.key.site, 0.0), _peak(value))
        return result

    def _counted(self, call: Call) -> Any:
        if call.op in ("linear", "addmm", "grouped_mm"):  # the counter costs as much as a small one of these
            result = super().handle(call)
            work = 2 * result.numel() * call.operands[call.op == "addmm"].shape[-1]
        else:
            with FlopCounterMode(display=False) as counter:
                result = super().handle(call)
            work = counter.get_total_flops() or _uncounted_work(call)
        self.work[call.operands[0].dtype] += work
        return result


def _peak(value: Tensor) -> float:
    """A NaN is the mark of an earlier failure, and no peak."""
    peak = float(value.detach().abs().max())
    return float(value.detach().nan_to_num(0, math.inf, math.inf).abs().max()) if math.isnan(peak) else peak


def _uncounted_work(call: Call) -> int:
    """torch has no count for fused attention and recurrent layers on a CPU."""
    first, *others = call.operands
    if call.op in op_names.ATTENTION:
        return 4 * first.numel() * others[0].shape[-2]
    return 2 * first.shape[:-1].numel() * sum(weight.numel() for weight in others if weight.dim() == 2)
